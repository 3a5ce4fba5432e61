"""The work around a loop moves into its kernel, and results stay the same."""

import functools
import random

from absl.testing import parameterized
import jax
from jax import lax
from jax.experimental import io_callback
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.codegen.frontend.loop import scan_p
from tests.helpers import test_util
from tests.scan import util

# All sides are equal, so that a wrong axis gives wrong numbers and no error.
_SIDE = 4


def _random_work(rng, values, bias, count):
  """Appends random functions of the arrays, which all have three equal axes."""
  for _ in range(count):
    x, y, axis = values[-1], rng.choice(values), rng.randrange(3)
    order = rng.sample(range(3), 3)
    choices = [
      lambda x=x, y=y: x * jnp.tanh(y),
      lambda x=x, y=y: jnp.where(x > y, x, 0.5),
      lambda x=x: rng.choice([jax.nn.softplus, jax.nn.silu, jax.nn.relu])(x),
      lambda x=x, order=order: x.transpose(order),
      lambda x=x, order=order: x + bias[None, None].transpose(order),
      lambda x=x, axis=axis: jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis),
      lambda x=x, axis=axis: x * lax.slice_in_dim(x, 1, 2, axis=axis),
      lambda x=x, axis=axis: x - x.mean(axis, keepdims=True),
      lambda x=x, axis=axis: jnp.flip(x, axis),
      lambda x=x: jnp.sin(x.reshape(_SIDE, -1)).reshape(x.shape),
      lambda x=x: jnp.sin(x.reshape(-1, _SIDE)).reshape(x.shape),
      lambda x=x, y=y: x + y * jnp.cos(x.sum()),
    ]
    values.append(
      rng.choices(choices, [4, 2, 3, 4, 3, 2, 1, 1, 1, 1, 1, 1])[0]()
    )


def _random_program(seed, bias, *arrays):
  rng, values = random.Random(seed), list(arrays)
  for _ in range(rng.choice([1, 1, 2])):
    _random_work(rng, values, bias, rng.randrange(5))
    step = lambda h, x: (jnp.tanh(h * x[0] + x[1]), h + x[1])
    xs = values[-1], rng.choice(values)
    last, ys = lax.scan(step, arrays[0][0], xs, reverse=rng.random() < 0.3)
    values += [ys + last] * (rng.random() < 0.2) + [ys]
  _random_work(rng, values, bias, rng.randrange(6))
  axes = tuple(rng.sample(range(3), rng.randrange(4)))
  # XLA's own gradient of a maximum is NaN if it rounds the terms in two ways.
  largest = lambda x, axes: lax.stop_gradient(x).max(axes)
  total = rng.choice([jnp.sum, jnp.sum, jnp.mean, largest])(values[-1], axes)
  return total, rng.sample(values, rng.randrange(2))


def _min_gru_loss(gates, candidates):
  z = jax.nn.sigmoid(gates)
  pairs = (
    (1 - z).swapaxes(0, 1),
    (z * jax.nn.softplus(candidates)).swapaxes(0, 1),
  )
  step = lambda h, x: (x[0] * h + x[1],) * 2
  _, hs = lax.scan(step, jnp.zeros_like(z[:, 0]), pairs)
  return jnp.mean(jax.nn.relu(hs.swapaxes(0, 1)) ** 2)


def _states(xs):
  return lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs)[1]


def _large_equations(function, *args):
  """Returns the primitives that touch sequences."""
  size, eqns = args[0].size, jax.make_jaxpr(function)(*args).eqns
  is_large = lambda x: any(y.aval.size >= size for y in (*x.invars, *x.outvars))
  return [x.primitive for x in eqns if is_large(x)]


class NeighboursTest(util.RandomTestCase):
  def compare(self, function, *args, transform=lambda f: f, tolerance=2e-5):
    ours = transform(util.fuse_loops(function, strict=True))
    actual = jax.block_until_ready(jax.jit(ours)(*args))
    with jax.enable_x64():
      expected = test_util.jit_oracle(transform(function))(*util.widened(args))
    self.assert_near(actual, expected, tolerance)

  @parameterized.parameters(test_util.seeds(16, quick=8))
  def test_random_programs(self, seed):
    self.vary_the_plan(seed)
    self.rng = np.random.default_rng(seed)
    args = self.normal(_SIDE), *self.normal(2, _SIDE, _SIDE, _SIDE)

    def with_gradients(f):
      loss = lambda *args: util.energy(f(*args))
      return lambda *args: (f(*args), jax.grad(loss, (0, 1, 2))(*args))

    function = functools.partial(_random_program, seed)
    # Later seeds can amplify float32's rounding greatly, in plain JAX too.
    if seed < 16:
      self.compare(function, *args, transform=with_gradients)
    with jax.enable_x64():
      args = util.widened(args)
      self.compare(function, *args, transform=with_gradients, tolerance=1e-11)

  def test_no_loss_and_no_cotangent_is_stored(self):
    args = self.normal(2, 3, 50, 16)
    gradient = jax.grad(jax_ext.fuse_loops(_min_gru_loss), (0, 1))
    self.assertEqual(_large_equations(gradient, *args), [scan_p] * 2)
    self.compare(_min_gru_loss, *args, transform=jax.value_and_grad)

  @parameterized.named_parameters(
    ("hessian", lambda f: lambda x, y: jax.jvp(jax.grad(f), (x, y), (y, x))),
    ("vmap", lambda f: jax.vmap(lambda x, y: jax.grad(f)(x[None], y[None]))),
    ("checkpoint", lambda f: jax.value_and_grad(jax.checkpoint(f))),
  )
  def test_transformations(self, transform):
    self.compare(_min_gru_loss, *self.normal(2, 3, 9, 5), transform=transform)

  def test_what_would_store_more_stays_outside(self):
    def function(a, b, c):
      ys = lax.scan(lambda h, x: (h + x, h), a[0], a + b + c)[1]
      return ys[..., None] * jnp.ones(9)

    found = _large_equations(
      jax_ext.fuse_loops(function), *self.normal(3, 7, 5)
    )
    self.assertEqual(found.count(lax.add_p), 2)
    self.assertIn(lax.mul_p, found)

  def test_xla_sums_the_steps_as_they_were_written(self):
    def function(xs):
      return lax.scan(lambda h, x: (jnp.maximum(h, x), x), xs[0], xs)[1].sum()

    xs = np.full(10**6, 0.1, np.float32)
    exported = jax.export.export(jax.jit(jax_ext.fuse_loops(function)))(xs)
    for run in exported.call, jax_ext.fuse_loops(function):
      self.assert_close(run(xs), np.float32(1e5), rtol=1e-5)

  @parameterized.parameters(1, 4)
  def test_a_call_with_a_result_that_is_no_sequence(self, size):
    terms = jax.jit(lambda xs, w: (xs**2, w**2))

    def loss(xs, w):
      xs, before = terms(xs, w)
      ys, after = terms(_states(xs), w)
      return ys.mean() + (before + after).sum()

    transform = functools.partial(jax.value_and_grad, argnums=(0, 1))
    self.compare(
      loss, self.normal(9, 4), self.normal(size), transform=transform
    )

  @parameterized.product(function=(jnp.sign, jax.nn.relu), per_operand=(0, 1))
  def test_a_users_rule_for_a_jax_function(self, function, per_operand):
    own, rule = jax.custom_jvp(function), lambda t, _, x: t / abs(x).max()
    if per_operand:
      own.defjvps(rule)
    else:
      own.defjvp(lambda x, t: (function(*x), rule(*t, None, *x)))
    loss = lambda xs: own(_states(xs)).sum()
    self.compare(loss, self.normal(6, 4), transform=jax.grad)

  @parameterized.parameters("logs", "export", "kernel")
  def test_the_gradient_of_a_bias_does_not_drift(self, route):
    spy = jax.custom_vjp(lambda x: x)
    log = lambda g: route == "logs" and jax.debug.callback(lambda _: None, g)
    spy.defvjp(lambda x: (x, None), lambda _, g: (log(g), g)[1:])

    def loss(bias, xs):
      ys = lax.scan(lambda h, x: (x, spy(x + 0 * h)), xs[0], xs + bias)[1]
      return ys.astype(np.float32).sum() / 8

    args = jnp.zeros(8, jnp.bfloat16), jnp.zeros((4096, 8), jnp.bfloat16)
    run = jax.jit(jax.grad(jax_ext.fuse_loops(loss)))
    run = jax.export.export(run)(*args).call if route == "export" else run
    np.testing.assert_array_equal(run(*args), 512)

  def test_long_float64_sums_stay_outside(self):
    with jax.enable_x64():
      ones = lambda xs: lax.scan(lambda h, x: (h + x, x), 0.0, xs)[1]
      total = jax_ext.fuse_loops(lambda xs: ones(xs).sum())(np.full(10**6, 0.1))
      self.assertAlmostEqual(float(total), 1e5, delta=1e-8)

  def test_export_with_a_symbolic_length(self):
    run = jax.jit(jax.grad(jax_ext.fuse_loops(lambda xs: _states(xs).sum())))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 6"), np.float32)
    xs = self.normal(7, 6)
    self.assert_near(jax.export.export(run)(shape).call(xs), run(xs), 1e-6)

  def test_the_variance_of_equal_samples_is_zero(self):
    def variance(x):
      both = jnp.stack([x, x], 1)
      return (both**2).mean(1) - both.mean(1) ** 2

    self.assertFalse(util.in_a_step(self, variance, self.normal(3, 99)).any())

  def test_effects_keep_their_order(self):
    seen = []
    note = lambda x: io_callback(seen.append, None, x, ordered=True)

    def function(xs):
      ys = lax.scan(lambda h, x: (h + x, h + x), 0, xs)[1]
      note(ys[-1])
      scale = io_callback(lambda: np.int32(len(seen)), xs[0], ordered=True)
      return (ys * scale).sum()

    self.assertEqual(jax.jit(jax_ext.fuse_loops(function))(jnp.arange(4)), 10)
    self.assertEqual(seen, [6])


class AxisTest(util.ScanTestCase):
  @parameterized.parameters(1, 2, -1, -2)
  def test_nothing_is_transposed(self, axis):
    step = lambda h, x: (jnp.tanh(h + x), h * x)

    def function(scan, xs):
      first = xs.take(0, axis)
      if scan is not lax.scan:
        return scan(step, first, xs, axis=axis)
      last, ys = scan(step, first, jnp.moveaxis(xs, axis, 0))
      return last, jnp.moveaxis(ys, 0, axis)

    xs = self.normal(3, 18, 20)
    self.check_with_gradients(function, xs)
    loss = lambda xs: function(util.scan, xs)[1].var()
    self.assertNotIn(lax.transpose_p, _large_equations(jax.grad(loss), xs))
    plain = functools.partial(jax_ext.scan, implementation="xla")
    self.assert_near(function(plain, xs), function(lax.scan, xs), 1e-6)

  def test_bad_axes(self):
    step, xs = lambda h, x: (h, x.sum()), jnp.ones((2, 3))
    with self.assertRaisesRegex(TypeError, "scan: axis=1.0 is not"):
      jax_ext.scan(step, 0, xs, axis=1.0)
    with self.assertRaisesRegex(ValueError, r"axis=2 .* xs\['a'\].*\(2, 3\)"):
      jax_ext.scan(step, 0, {"a": xs}, axis=2)
    with self.assertRaisesRegex(ValueError, r"axis=1 .* ys, .*\(3,\)"):
      jax_ext.scan(step, 0, xs, axis=1)


if __name__ == "__main__":
  test_util.main()
