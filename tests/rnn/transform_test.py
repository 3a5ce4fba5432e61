"""The native RNN under JAX's transformations, beside the reference."""

import functools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import rnn
from tests.helpers import test_util
from tests.rnn import oracle
from tests.rnn.cases import Case

_FORWARD, _BACKWARD = "jax_ext_rnn_forward", "jax_ext_rnn_backward"


def _loss(apply):
  squares = lambda tree: sum((a**2).sum() for a in jax.tree.leaves(tree))
  return lambda *args: squares(apply(*args))


def _grad(apply):
  return jax.grad(_loss(apply), (0, 1, 2))


class TransformTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    self.case = Case(num_layers=2, lengths=True, reset=True, dropout=0.2)
    self.args, self.options = self.case.arguments(self.rng)
    self.apply = functools.partial(rnn.apply, **self.options)

  def like(self, tree):
    draw = lambda a: self.rng.normal(size=a.shape).astype(a.dtype)
    return jax.tree.map(draw, tree)

  def stacked(self, *axes):
    """Returns the arguments, with four variants along each axis not None."""
    draws = [self.case.arguments(self.rng)[0] for _ in range(4)]
    return tuple(
      same[0]
      if axis is None
      else jax.tree.map(lambda *a, axis=axis: np.stack(a, axis), *same)
      for axis, same in zip(axes, zip(*draws))
    )

  def compare(self, transform, *args):
    """Checks `transform(apply)` against the reference; returns its HLO."""
    compiled = jax.jit(transform(self.apply)).lower(*args).compile()
    reference = transform(functools.partial(self.apply, implementation="xla"))
    expected = test_util.jit_oracle(reference)(*args)
    self.assert_close(compiled(*args), expected, rtol=2e-5, atol=2e-5)
    return compiled.as_text()

  def assert_calls(self, hlo, *targets, looped=False):
    self.assertCountEqual(test_util.native_calls(hlo), targets)
    # JAX's random bits come from a loop too, so look for a call inside one.
    calls = [line for line in hlo.splitlines() if '"jax_ext_rnn' in line]
    self.assertEqual(any("/while/" in line for line in calls), looped)

  def test_eager_equals_jit(self):
    for function in (self.apply, _grad(self.apply)):
      self.assert_close(
        function(*self.args), jax.jit(function)(*self.args), rtol=1e-6
      )
    with jax.disable_jit():
      result = self.apply(*self.args)
    self.assert_close(
      result, oracle.apply(*self.args, **self.options), atol=1e-6
    )

  def test_grad(self):
    self.assert_calls(self.compare(_grad, *self.args), _FORWARD, _BACKWARD)

  def test_jvp_and_linearize(self):
    tangents = self.like(self.args)
    exact = functools.partial(oracle.apply, **self.options)
    expected = oracle.derivative(exact, self.args, tangents)
    jvp = jax.jit(functools.partial(jax.jvp, self.apply))
    self.assert_close(jvp(self.args, tangents)[1], expected, atol=1e-5)
    _, linear = jax.linearize(self.apply, *self.args)
    self.assert_close(linear(*tangents), expected, atol=1e-5)
    report = jax_ext.explain(jvp, self.args, tangents)
    self.assertEqual(
      [(op.name, op.implementation) for op in report.ops],
      [("rnn", "cpu"), ("rnn_tangent", "xla")],
    )

  def test_forward_over_reverse(self):
    product = lambda f: functools.partial(jax.jvp, _grad(f))
    self.compare(product, self.args, self.like(self.args))

  def test_reverse_over_reverse(self):
    self.compare(lambda f: _grad(_grad(f)), *self.args)

  def test_jacobian(self):
    final_h = lambda f: jax.jacrev(lambda *args: f(*args)[1][0], 1)
    hlo = self.compare(final_h, *self.args)
    self.assert_calls(hlo, _FORWARD, _BACKWARD)

  def test_checkpoint_saves_nothing_on_its_first_pass(self):
    def transform(f):
      return jax.value_and_grad(_loss(jax.checkpoint(f)))

    hlo = self.compare(transform, *self.args)
    self.assert_calls(hlo, _FORWARD, _FORWARD, _BACKWARD)
    records = "f32[2,5,3,36]"
    calls = [line for line in hlo.splitlines() if f'"{_FORWARD}"' in line]
    self.assertCountEqual([records in line for line in calls], [False, True])

  def test_inside_scan(self):
    def chunked(f):
      def run(params, chunks, state):
        step = lambda state, x: f(params, x, state)[::-1]
        return jax.lax.scan(step, state, chunks)

      return _grad(run)

    hlo = self.compare(chunked, *self.stacked(None, 0, None))
    self.assert_calls(hlo, _FORWARD, _BACKWARD, looped=True)

  @parameterized.parameters((None, 0, None), (None, 2, 1), (None, None, 0))
  def test_vmap_over_inputs_is_one_call(self, *axes):
    hlo = self.compare(lambda f: _grad(jax.vmap(f, axes)), *self.stacked(*axes))
    self.assert_calls(hlo, _FORWARD, _BACKWARD)

  def test_nested_vmap_over_lengths_and_keys_is_one_call(self):
    def transform(f):
      one = lambda n, key: f(*self.args, lengths=n, key=key)
      return jax.vmap(jax.vmap(one, (0, None)), (None, 0))

    lengths = self.rng.integers(0, 6, (4, 3))
    hlo = self.compare(transform, lengths, jax.random.split(jax.random.key(0)))
    self.assert_calls(hlo, _FORWARD)

  @parameterized.parameters((0, None, None), (0, 0, None))
  def test_ensemble_is_one_call(self, *axes):
    hlo = self.compare(lambda f: _grad(jax.vmap(f, axes)), *self.stacked(*axes))
    self.assert_calls(hlo, _FORWARD, _BACKWARD)

  def test_networks_mapped_along_two_axes_are_one_call(self):
    def transform(f):
      def one(matrices, biases, x, state):
        return f(rnn.Params(matrices | biases, "lstm"), x, state)

      inner = jax.vmap(
        jax.vmap(one, (None, None, 0, None)), (0, None, None, None)
      )
      return _grad(jax.vmap(inner, (None, 0, None, 0)))

    params, x, state = self.stacked(0, 0, 0)
    matrices, biases = (
      {name: w for name, w in params.weights.items() if name.startswith(kind)}
      for kind in ("weight", "bias")
    )
    matrices = jax.tree.map(lambda w: w[:3], matrices)
    hlo = self.compare(transform, matrices, biases, x, state)
    self.assert_calls(hlo, _FORWARD, _BACKWARD)

  def test_per_example_gradients(self):
    axes = None, 0, None
    hlo = self.compare(lambda f: jax.vmap(_grad(f), axes), *self.stacked(*axes))
    self.assert_calls(hlo, _FORWARD, _BACKWARD)

  def test_vmap_over_nothing(self):
    params, x, state = self.args
    mapped = jax.vmap(_grad(self.apply), (None, 0, None))
    gradients = mapped(params, np.zeros((0, *x.shape), x.dtype), state)
    self.assertEqual(gradients[1].shape, (0, *x.shape))

  def test_export_with_symbolic_batch_and_length(self):
    params, x, _ = self.args
    key = jax.random.key(1)

    def model(params, x, lengths, reset):
      options = {"lengths": lengths, "reset": reset, "dropout": 0.2, "key": key}
      return rnn.apply(params, x, **options)[0]

    b, t = jax.export.symbolic_shape("b, t")
    exported = jax.export.export(
      jax.jit(model), platforms=["cpu", "cuda", "tpu"]
    )(
      params,
      jax.ShapeDtypeStruct((b, t, 4), x.dtype),
      jax.ShapeDtypeStruct((b,), np.int32),
      jax.ShapeDtypeStruct((b, t), bool),
    )
    self.assertNotIn("@jax_ext", exported.mlir_module())
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    for batch, steps in ((3, 5), (1, 9)):
      x = self.like(np.zeros((batch, steps, 4), np.float32))
      rest = np.full(batch, 4, np.int32), self.rng.random((batch, steps)) < 0.3
      both = lambda f, x=x, rest=rest: jax.value_and_grad(
        lambda params: jnp.sum(f(params, x, *rest) ** 2)
      )(params)
      self.assert_close(both(loaded.call), both(model), atol=1e-5)

  def test_export_of_a_gradient_with_fixed_shapes(self):
    gradient = jax.jit(_grad(self.apply))
    expected = gradient(*self.args)
    exported = jax.export.export(gradient)(*self.args)
    self.assertNotIn("@jax_ext", exported.mlir_module())
    self.assert_close(exported.call(*self.args), expected, atol=1e-5)
    self.assertIn(_FORWARD, gradient.lower(*self.args).as_text())


if __name__ == "__main__":
  test_util.main()
