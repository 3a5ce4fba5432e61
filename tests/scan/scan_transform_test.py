"""Loops under JAX's transformations, against `lax.scan` in float64."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
from jax import export
from jax import lax
from jax.experimental import checkify
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.codegen.gpu import plans
from tests.helpers import test_util
from tests.scan import util


def _cell(scan, w, h, xs):
  """Has an integer carry, a shared weight, and a custom derivative."""

  def step(state, x):
    n, h = state
    h = jnp.tanh(h @ w + x) + jax.nn.softplus(x) / (n + 1)
    return (n + 1, h), (h.sum(-1), x > 0)

  (_, h), (sums, _) = scan(step, (0, h), xs)
  return h, sums


def _loss(f):
  return lambda *args: util.energy(f(*args))


def _gradient(f):
  return jax.grad(_loss(f), (0, 1, 2))


def _tangent(f):
  return lambda *args: jax.jvp(f, args, tuple(map(jnp.cos, args)))


def _linearized(f):
  return lambda *args: jax.linearize(f, *args)[1](*map(jnp.cos, args))


def _pulled_back(f):
  def function(*args):
    results, pull = jax.vjp(f, *args)
    return pull(jax.tree.map(jnp.sin, results))

  return function


def _transposed_tangent(f):
  def function(*args):
    linear = lambda *dots: jax.jvp(f, args, dots)[1]
    return jax.linear_transpose(linear, *args)(f(*args))

  return function


def _ensemble(f):
  return lambda w, h, xs: jax.vmap(f, (0, None, None))(
    jnp.stack([w, -w]), h, xs
  )


_POLICIES = jax.checkpoint_policies


class TransformTest(util.ScanTestCase):
  def setUp(self):
    super().setUp()
    self.args = self.normal(4, 4) / 2, self.normal(5, 4), self.normal(20, 5, 4)

  @parameterized.named_parameters(
    ("grad", _gradient),
    ("grad_of_jit", lambda f: _gradient(jax.jit(f))),
    ("grad_in_one", lambda f: jax.grad(_loss(f), 2)),
    ("vjp", _pulled_back),
    ("jvp", _tangent),
    ("linearize", _linearized),
    ("transposed_jvp", _transposed_tangent),
    ("jacfwd", jax.jacfwd),
    ("jacrev", jax.jacrev),
    ("hessian", lambda f: jax.hessian(_loss(f))),
    ("grad_of_grad", lambda f: _gradient(_gradient(f))),
    ("grad_of_jvp", lambda f: _gradient(_tangent(f))),
    ("jvp_of_jvp", lambda f: _tangent(_tangent(f))),
    ("third_derivative", lambda f: _tangent(_gradient(_tangent(f)))),
    ("checkpoint", lambda f: _gradient(jax.checkpoint(_loss(f)))),
    (
      "checkpoint_saving",
      lambda f: _gradient(
        jax.checkpoint(f, policy=_POLICIES.everything_saveable)
      ),
    ),
    (
      "grad_of_grad_of_checkpoint",
      lambda f: _gradient(_gradient(jax.checkpoint(f))),
    ),
    ("vmap_of_grad", lambda f: _ensemble(_gradient(f))),
    ("grad_of_vmap", lambda f: _gradient(_ensemble(f))),
    (
      "in_a_branch",
      lambda f: _gradient(
        lambda *a: lax.cond(a[0][0, 0] > 0, f, lambda *b: f(-b[0], *b[1:]), *a)
      ),
    ),
  )
  def test_transformation(self, transform):
    self.check(_cell, *self.args, transform=transform, tolerance=3e-5)

  def test_eager_transformations(self):
    for transform in (_gradient, _tangent, _ensemble):
      actual = transform(functools.partial(_cell, util.scan))(*self.args)
      with jax.enable_x64():
        oracle = jax.jit(transform(functools.partial(_cell, lax.scan)))
        self.assert_near(actual, oracle(*util.widened(self.args)), 1e-5)

  def test_one_kernel_forward_and_one_more_backward(self):
    f = functools.partial(_cell, jax_ext.scan)
    # With a team for each lane, a GPU adds the lanes' gradients in one more.
    self.enter_context(mock.patch.object(plans, "_MIN_TEAM_GAIN", np.inf))
    self.assertEqual(util.kernel_count(f, *self.args), 1)
    self.assertEqual(util.kernel_count(_gradient(f), *self.args), 2)
    self.assertEqual(util.kernel_count(_tangent(f), *self.args), 1)
    self.assertEqual(util.kernel_count(_ensemble(_gradient(f)), *self.args), 2)
    self.assertEqual(util.kernel_count(lambda *a: (f(*a), 1)[1], *self.args), 0)

  def test_inside_a_loop_of_xlas(self):
    def outer(scan, w, h, xs):
      return lax.scan(
        lambda h, xs: _cell(scan, w, h, xs), h, xs.reshape(4, 5, 5, 4)
      )

    actual = _gradient(functools.partial(outer, util.scan))(*self.args)
    with jax.enable_x64():
      oracle = _gradient(functools.partial(outer, lax.scan))
      self.assert_near(actual, oracle(*util.widened(self.args)), 1e-5)

  def test_linear_transpose_with_a_counter(self):
    def linear(scan, xs):
      step = lambda c, x: ((c[0] + 1, c[1] / 2 + c[0] * x), c[1])
      return scan(step, (1.0, jnp.zeros_like(xs[0])), xs)[1]

    transposed = lambda f: lambda xs: jax.linear_transpose(f, xs)(xs)
    self.check(linear, self.normal(9, 3), transform=transposed)

  @parameterized.parameters(
    ((0, None, None), 0),
    ((None, 2, None), 1),
    ((None, None, 0), 0),
    ((None, None, 1), 1),
    ((1, 0, 3), 2),
  )
  def test_vmap(self, in_axes, out_axis):
    self.sample_one_in(2)
    args = [
      x if axis is None else np.stack([x, x / 2, -x], axis)
      for x, axis in zip(self.args, in_axes)
    ]
    mapped = lambda scan, *a: jax.vmap(
      functools.partial(_cell, scan), in_axes, out_axis
    )(*a)
    self.check_with_gradients(mapped, *args)

  def test_vmap_adds_lanes_and_transposes_nothing(self):
    smooth = lambda xs: jax_ext.scan(lambda h, x: (0.9 * h + x,) * 2, 0.0, xs)[
      1
    ]
    nested, xs = jax.vmap(jax.vmap(smooth)), self.normal(3, 37, 100)
    self.assertIn("lanes: 3 x 37", str(jax_ext.explain(nested, xs)))
    self.assertNotIn("transpose(", test_util.compiled_text(nested, xs))
    decay = np.tril(0.9 ** np.subtract.outer(np.arange(100.0), np.arange(100)))
    self.assert_near(nested(xs), xs @ decay.T, 1e-6)

  def test_a_shared_carry_beside_the_lanes(self):
    def filtered(scan, a, ys):
      def step(state, y):
        mean, variance = state
        gain = variance / (variance + 1)
        return (a * (mean + gain * (y - mean)), a * a * gain + 0.1), mean

      return jax.vmap(lambda ys: scan(step, (a, a * a), ys)[1])(ys)

    args = np.float32(0.8), self.normal(70, 30)
    with util.finely_divided(3):
      self.check_with_gradients(filtered, *args)
    gradient = jax.grad(_loss(functools.partial(filtered, util.scan)))
    for op in jax_ext.explain(gradient, *args).ops:
      self.assertIn("lanes: 70", str(op))

  def test_a_checkpointed_step(self):
    def function(scan, w, h, xs):
      step = jax.checkpoint(lambda h, x: (jnp.sin(h @ w + 2 * x),) * 2)
      return scan(step, h, xs)

    self.check_with_gradients(function, *self.args)

  def test_checkpoint_and_jvp_save_no_steps(self):
    f = functools.partial(_cell, jax_ext.scan)
    saved = lambda g: [
      op for op in jax_ext.explain(g, *self.args).ops if "saved" in str(op)
    ]
    self.assertLen(saved(lambda *a: jax.vjp(f, *a)), 1)
    self.assertEmpty(saved(lambda *a: jax.vjp(jax.checkpoint(f), *a)))
    self.assertEmpty(saved(_tangent(f)))

  def test_forward_mode_of_a_custom_vjp_fails_as_in_jax(self):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g,))
    f = lambda h: jax_ext.scan(lambda h, _: (2 * same(h), None), h, length=2)[0]
    with self.assertRaisesRegex(TypeError, "forward-mode"):
      jax.jvp(f, [1.0], [1.0])

  def test_export_uses_xla(self):
    f = jax.jit(_gradient(functools.partial(_cell, jax_ext.scan)))
    exported = export.export(f, platforms=["cpu", "cuda"])(*self.args)
    self.assertNotIn("jax_ext_generated", exported.mlir_module())
    self.assert_near(exported.call(*self.args), f(*self.args), 1e-5)

  def test_export_with_symbolic_sizes(self):
    f = jax.jit(functools.partial(_cell, jax_ext.scan))
    specs = export.symbolic_args_specs(self.args, ("4, 4", "b, 4", "t, b, 4"))
    exported = export.export(f)(*specs)
    self.assert_near(exported.call(*self.args), f(*self.args), 1e-5)

  def test_disable_jit_steps_through_real_arrays(self):
    seen = []

    def step(h, x):
      seen.append(float(x))
      return h + x, h

    with jax.disable_jit():
      result = jax_ext.scan(step, 0.0, jnp.array([1.0, 2]))
    self.assertEqual(seen, [1, 2])
    self.assert_close(result, (3, np.array([0, 1])))

  def test_checkify_sees_inside(self):
    logs = lambda xs: jax_ext.scan(lambda h, x: (h + jnp.log(x), h), 0.0, xs)
    checked = jax.jit(checkify.checkify(logs, checkify.float_checks))
    self.assertIsNone(checked(jnp.array([1.0, 2]))[0].get())
    self.assertIn("nan", checked(jnp.array([1.0, -2]))[0].get())

  def test_donation(self):
    f = functools.partial(_cell, util.scan)
    expected = f(*self.args)
    w, h, xs = map(jnp.array, self.args)
    self.assert_close(jax.jit(f, donate_argnums=1)(w, h, xs), expected)
    self.assertTrue(h.is_deleted())
    flip = lambda xs: util.scan(lambda h, x: (x, h[::-1]), xs[-1], xs)[1]
    expected = np.roll(self.args[2], 1, 0)[:, ::-1]
    self.assert_close(jax.jit(flip, donate_argnums=0)(xs), expected)


if __name__ == "__main__":
  test_util.main()
