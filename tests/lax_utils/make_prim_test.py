"""Tests `make_prim` on small ops, against the functions that they wrap."""

import dataclasses
import functools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

import jax_ext
from jax_ext.lax_utils import Kernel
from jax_ext.lax_utils import make_prim
from tests.helpers import test_util


def _layer(x, w):
  return jnp.tanh(x @ w)


def _backward(y, operands, dy, wanted):
  x, w = operands
  d = dy * (1 - y.reshape(dy.shape) ** 2)
  return d @ w.T if wanted[0] else None, x.T @ d if wanted[1] else None


_RULE = "b _, _ _ -> b _"
_KERNEL = Kernel(
  "fast", "cpu", _layer, lambda x, w: (_layer(x, w),) * 2, _backward, "b _"
)
_OPAQUE = dataclasses.replace(
  _KERNEL,
  save=lambda x, w: (_layer(x, w), _layer(x, w).ravel()),
  residual_sharding=None,
)
_ELSEWHERE = dataclasses.replace(_OPAQUE, name="far", platform="tpu")

_OPS = {
  "plain": make_prim("layer", _layer),
  "labelled": make_prim("layer", _layer, sharding=_RULE),
  "forward_only": make_prim(
    "layer", _layer, kernels=[Kernel("fast", "cpu", _layer)], sharding=_RULE
  ),
  "native": make_prim(
    "layer", _layer, kernels=[_ELSEWHERE, _KERNEL], sharding=_RULE
  ),
  "opaque": make_prim(
    "layer",
    _layer,
    kernels=[dataclasses.replace(_KERNEL, name="far", platform="tpu"), _OPAQUE],
    sharding=_RULE,
  ),
  "unlabelled": make_prim("layer", _layer, kernels=[_OPAQUE]),
}


def _grad(f):
  loss = lambda *args: sum((y**2).sum() for y in jax.tree.leaves(f(*args)))
  return jax.grad(loss, (0, 1))


def _stack(x):
  return jnp.stack([x, x / 2, -x, x + 1])


def _mapped(transform, *axes):
  def run(f):
    stack = lambda a, axis: a if axis is None else _stack(a)
    return lambda *args: transform(f, axes)(*map(stack, args, axes))

  return run


def _pull_transposed(f):
  def run(x, w):
    y, pull = jax.vjp(f, x, w)
    return jax.linear_transpose(pull, y)((x, w))

  return run


_TRANSFORMS = {
  "value": lambda f: f,
  "grad": _grad,
  "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
  "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
  "transposed vjp": _pull_transposed,
  "jacrev": lambda f: jax.jacrev(f),
  "hessian": lambda f: jax.hessian(lambda x, w: f(x, w).sum(), 1),
  "third order": lambda f: _grad(_grad(_grad(f))),
  "grad of jvp": lambda f: _grad(lambda *args: jax.jvp(f, args, args)),
  "checkpoint": lambda f: _grad(jax.checkpoint(f)),
  "scan": lambda f: _grad(
    lambda x, w: jax.lax.scan(lambda x, w: (f(x, w), x), x, _stack(w))
  ),
  "cond": lambda f: _grad(
    lambda x, w: jax.lax.cond(x.sum() < 99, f, jnp.dot, x, w)
  ),
  "grad of vmap": _mapped(lambda f, axes: _grad(jax.vmap(f, axes)), 0, None),
  "per example": _mapped(lambda f, axes: jax.vmap(_grad(f), axes), 0, None),
  "ensemble": _mapped(lambda f, axes: _grad(jax.vmap(f, axes)), None, 0),
  "ensemble of vmap": _mapped(
    lambda f, _: _grad(jax.vmap(jax.vmap(f, (0, None)), (None, 0))), 0, 0
  ),
  "vmap of ensemble": _mapped(
    lambda f, _: _grad(jax.vmap(jax.vmap(f, (None, 0)), (0, None))), 0, 0
  ),
}

_RNG = np.random.default_rng(0)
_X, _W = (_RNG.uniform(-0.5, 0.5, (n, 4)).astype(np.float32) for n in (8, 4))


@functools.cache
def _expected(name):
  return jax.device_get(test_util.jit_oracle(_TRANSFORMS[name](_layer))(_X, _W))


class MakePrimTest(test_util.TestCase):
  def assert_matches(self, actual, name):
    self.assert_close(actual, _expected(name), rtol=2e-5, atol=2e-5)

  @parameterized.parameters(*_OPS)
  def test_transformations(self, kind):
    self.enter_context(jax.enable_checks(True))
    for name, transform in _TRANSFORMS.items():
      with self.subTest(name):
        self.assert_matches(jax.jit(transform(_OPS[kind]))(_X, _W), name)
    self.assert_matches(_grad(_OPS[kind])(_X, _W), "grad")

  @parameterized.product(kind=[*_OPS], axis=(AxisType.Auto, AxisType.Explicit))
  def test_sharded_rows(self, kind, axis):
    op, mesh = _OPS[kind], test_util.mesh(rows=(4, axis))
    specs = P("rows"), P()
    manual = jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=specs[0])
    _expected("grad")
    with jax.set_mesh(mesh):
      args = jax.device_put((_X, _W), specs)
      for function in (op, manual):
        compiled = jax.jit(_grad(function)).lower(*args).compile()
        self.assert_matches(compiled(*args), "grad")
        gathers = kind == "unlabelled" and function is op
        self.assertEqual("all-gather" in compiled.as_text(), gathers)

  def test_two_split_axes_are_summed_apart(self):
    def backward(_, operands, dy, wanted):
      a, b = operands
      return dy @ b.T, a.T @ dy

    product = make_prim(
      "product",
      jnp.matmul,
      kernels=[Kernel("fast", "cpu", jnp.matmul, backward=backward)],
      sharding="m _, _ n -> m n",
    )
    mesh = test_util.mesh(x=(2, AxisType.Auto), y=(2, AxisType.Auto))
    for first, second in ("xy", "yx"):
      shardings = [NamedSharding(mesh, s) for s in (P(first), P(None, second))]
      args = jax.device_put([_X, _W], shardings)
      compiled = jax.jit(_grad(product)).lower(*args).compile()
      self.assert_close(compiled(*args), _grad(jnp.matmul)(_X, _W), atol=1e-6)
      self.assertNotIn("all-gather", compiled.as_text())

  def test_pytrees_integers_and_parameters(self):
    def reference(data, *, scale):
      value = data["x"][data["rows"]] * scale
      return {"value": value, "best": value.argmax(1), "nothing": None}

    op, rows = make_prim("take", reference), np.array([2, 2, 5])
    for scale in (2, 2.0, True):
      results = [
        jax.vjp(
          lambda x, f=f, s=scale: f({"x": x, "rows": rows}, scale=s)["value"],
          _X,
        )
        for f in (op, reference)
      ]
      self.assert_close(*[(y, pull(y)) for y, pull in results])
    data = {"x": _X, "rows": rows}
    self.assert_close(op(data, scale=3), reference(data, scale=3))
    integers = {"x": rows[:, None], "rows": rows % 2}
    self.assertEqual(op(integers, scale=2)["value"].dtype, np.int32)
    self.assertEqual(op(integers, scale=2.0)["value"].dtype, np.float32)

  def test_weak_types_follow_the_reference(self):
    double = make_prim("double", lambda x: x * 2)
    self.assertTrue(double(1.0).weak_type)
    self.assertFalse(double(np.float32(1)).weak_type)

  def test_linear_op_keeps_no_copy_of_its_operand(self):
    reference = lambda signs, x: jnp.where(signs, x, -x)
    op = make_prim(
      "flip",
      reference,
      sharding="..., ... -> ...",
      transpose=lambda dy, signs, **options: op(signs, dy, **options),
    )
    signs = _X > 0
    _, pull = jax.vjp(functools.partial(op, signs), _X)
    self.assertEqual([r.dtype for r in jax.tree.leaves(pull)], [bool])
    for axes in ((0, None), (None, 0)):
      args = [
        a if i is None else np.stack([a, a[::-1]])
        for a, i in zip((signs, _X), axes)
      ]
      gradients = [
        jax.grad(
          lambda s, x, f=f, axes=axes: (jax.vmap(f, axes)(s, x) ** 3).sum(), 1
        )(*args)
        for f in (op, reference)
      ]
      self.assert_close(*gradients)

  def test_kernels_run_and_not_the_reference(self):
    marked = Kernel(
      "marked",
      "cpu",
      lambda x: x + 1,
      backward=lambda _, __, dy, ___: (7 * dy,),
    )
    op = make_prim("same", lambda x: x, kernels=[marked])
    self.assertEqual(jax.value_and_grad(op)(1.0), (2, 7))
    xla = functools.partial(op, implementation="xla")
    self.assertEqual(jax.value_and_grad(xla)(1.0), (1, 1))

  def test_a_kernel_s_context(self):
    seen = {}

    def forward(x, w, *, context):
      seen["forward"] = context
      return _layer(x, w)

    def backward(_, operands, dy, wanted, *, context):
      seen["backward"] = context
      return _backward(_layer(*operands), operands, dy, wanted)

    kernel = Kernel("k", "cpu", forward, backward=backward, takes_context=True)
    op = make_prim("layer", _layer, kernels=[kernel], sharding=_RULE)
    device = jax.devices("cpu")[-1]
    jax.jit(_grad(op))(jax.device_put(_X, device), _W)
    self.assertLen(seen, 2)
    for context in seen.values():
      self.assertEqual(context.device, device)
      self.assertEqual(context.results.shape, _layer(_X, _W).shape)

  def test_gradient_falls_back_when_the_platform_has_no_kernel(self):
    op = make_prim("layer", _layer, kernels=[_ELSEWHERE], sharding=_RULE)
    self.assert_matches(_grad(op)(_X, _W), "grad")
    self.assert_runs_on("xla", _grad(op), _X, _W)
    with self.assertRaisesRegex(
      ValueError, "'far' cannot run.*on tpu, not on cpu"
    ):
      op(_X, _W, implementation="far")

  def test_declining(self):
    kernel = dataclasses.replace(
      _KERNEL, declines=lambda x, w: "too few rows" if x.shape[0] < 8 else None
    )
    op = make_prim("layer", _layer, kernels=[kernel])
    self.assert_runs_on("fast", _grad(op), _X, _W)
    self.assert_runs_on("xla", _grad(op), _X[:2], _W)
    named = functools.partial(op, implementation="fast")
    for function in (named, jax.grad(lambda *args: named(*args).sum())):
      with self.assertRaisesRegex(ValueError, "layer: .*too few rows"):
        jax.jit(function)(_X[:2], _W)

  def test_kernels_after_the_chosen_one_are_not_asked(self):
    def fail(*_):
      raise AssertionError("This might have started a library.")

    later = dataclasses.replace(_KERNEL, name="later", declines=fail)
    op = make_prim("two", _layer, kernels=[_KERNEL, later])
    self.assert_runs_on("fast", _grad(op), _X, _W)

  def test_unproven_kernel_warns_once_and_runs_by_name(self):
    kernel = dataclasses.replace(_KERNEL, automatic=False)
    op = make_prim("unproven", _layer, kernels=[kernel])
    with self.assertWarnsRegex(UserWarning, "pass implementation='fast'"):
      op(_X, _W)
    self.assert_runs_on("xla", op, _X[:3], _W)
    self.assert_runs_on(
      "fast", functools.partial(op, implementation="fast"), _X, _W
    )

  @parameterized.parameters(
    ("b _, _ _", "has no '->'"),
    ("b _ -> b _", "describes 1 arrays, but there are 2"),
    ("b, _ _ -> b _", r"does not fit an array of shape \(8, 4\)"),
    ("b b, _ _ -> b _", "distinct name"),
    ("b _, b _ -> b _", "has sizes 8 and 4"),
    ("b _, _ _ -> b n", "no operand has axis 'n'"),
  )
  def test_bad_sharding(self, rule, message):
    with self.assertRaisesRegex(ValueError, f"layer: .*{message}"):
      make_prim("layer", _layer, sharding=rule)(_X, _W)

  def test_bad_calls(self):
    op = _OPS["native"]
    with self.assertRaisesRegex(TypeError, "layer: operand 1 is 'w'"):
      op(_X, "w")
    with self.assertRaisesRegex(TypeError, r"layer: .*axes=\[0\] is not"):
      op(_X, _W, axes=[0])
    with self.assertRaisesRegex(ValueError, "layer: operand 0 is a Ref"):
      op(jax.new_ref(jnp.asarray(_X)), _W)
    short = Kernel("short", "cpu", lambda x, w: x[:1])
    with self.assertRaisesRegex(
      TypeError, r"layer: kernel 'short' returned .*\[1, 4\]"
    ):
      make_prim("layer", _layer, kernels=[short])(_X, _W)

  @parameterized.parameters("gpu", "CUDA", "")
  def test_unknown_platform(self, platform):
    with self.assertRaisesRegex(
      ValueError, f"Kernel 'mine': platform='{platform}' is not .*'cuda'"
    ):
      Kernel("mine", platform, _layer)

  @parameterized.named_parameters(
    ("too_few", lambda x, w: (x,), r"\(\*,\), but .* operand: \(\*, \*\)"),
    ("too_many", lambda x, w: (x, w, w), r"\(\*, \*, \*\), but"),
    ("bare_array", lambda x, w: x[:2], "one array, but"),
    ("nothing", lambda x, w: None, "None, but"),
    ("wanted_is_none", lambda x, w: (x, None), "None for operand 1"),
    ("nested", lambda x, w: ([x], w), r"\[\*\] for operand 0"),
    ("swapped", lambda x, w: (w, x), r".*\[4, 4\].*, but the reference"),
  )
  def test_bad_backward(self, gradients, message):
    backward = lambda _, operands, *__: gradients(*operands)
    kernel = dataclasses.replace(_KERNEL, backward=backward)
    op = make_prim("layer", _layer, kernels=[kernel], sharding=_RULE)
    for run in _grad(op), jax.jit(_grad(op)):
      with self.assertRaisesRegex(
        TypeError, f"^layer.* kernel 'fast' returned {message}"
      ):
        run(_X, _W)

  @parameterized.named_parameters(
    ("omitted", None, "kernel 'fast' has residual_sharding='b _', but save=No"),
    ("no_pair", _layer, "the save of kernel 'fast' returned one array, but"),
    (
      "other_residuals",
      lambda x, w: (_layer(x, w), (x, w)),
      "the residuals of kernel 'fast': .* describes 1 arrays, but there are 2",
    ),
  )
  def test_bad_save(self, save, message):
    kernel = dataclasses.replace(_KERNEL, save=save)
    op = make_prim("layer", _layer, kernels=[kernel], sharding=_RULE)
    with self.assertRaisesRegex((TypeError, ValueError), f"^layer: {message}"):
      _grad(op)(_X, _W)

  def test_backward_without_save_has_no_residuals(self):
    def backward(residuals, operands, dy, wanted):
      self.assertEqual(residuals, ())
      return list(_backward(_layer(*operands), operands, dy, wanted))

    kernel = Kernel("fast", "cpu", _layer, backward=backward)
    op = make_prim("layer", _layer, kernels=[kernel], sharding=_RULE)
    self.assert_runs_on("fast", _grad(op), _X, _W)
    for name in "grad", "grad of vmap", "ensemble":
      self.assert_matches(jax.jit(_TRANSFORMS[name](op))(_X, _W), name)

  def test_conflicting_explicit_shardings(self):
    add = make_prim("plus", jnp.add, sharding="..., ... -> ...")
    kind = AxisType.Explicit
    with jax.set_mesh(test_util.mesh(x=(2, kind), y=(2, kind))):
      with self.assertRaisesRegex(Exception, "plus: .*both 'x' and 'y'"):
        add(*jax.device_put((_W, _W), (P("x"), P("y"))))
      with self.assertRaisesRegex(Exception, "plus: .*one mesh axis twice"):
        add(*jax.device_put((_W, _W), (P("x"), P(None, "x"))))

  def test_forward_kernel_runs_under_grad(self):
    report = jax_ext.explain(_grad(_OPS["forward_only"]), _X, _W)
    self.assertEqual(
      {op.implementation for op in report.ops}, {"fast", "xla"}, str(report)
    )


if __name__ == "__main__":
  test_util.main()
