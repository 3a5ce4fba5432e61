"""Linear recurrences run as chunks of time, and lose no accuracy."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.scan import time_chunks
from tests.helpers import test_util
from tests.scan import util


def _biquad(scan, c, xs, **options):
  def step(s, x):
    y = c[0] * x + s[0]
    return (c[1] * x + s[1] - c[3] * y, c[2] * x - c[4] * y), y

  return scan(step, (xs[0], xs[1]), xs, **options)


def _matrix(scan, c, xs, **options):
  a = jnp.outer(c[:3], c[2:]) / 4
  return scan(lambda s, x: (a @ s + x, s[1]), xs[:3], xs, **options)


def _returns(scan, c, xs, **options):
  def step(later, x):
    return jnp.where(x > 2, 0, later) * jnp.tanh(x) + c[:2] * x, later

  return scan(step, xs[:2], xs, **options)


def _likelihood(scan, c, xs, **options):
  def step(state, x):
    variance = 0.1 + (c[0] * x) ** 2 + state[0] / 1.25
    return (variance, state[1] + jnp.log(variance) + x * x / variance), None

  return scan(step, (1 + xs[0] ** 2, xs[1]), xs, **options)[0]


def _rotation(scan, c, xs, **options):
  # The factor is exact in float32, and its magnitude is 0.988. The loop would
  # multiply any rounding of it a hundredfold, under `lax.scan` too.
  turn = c[4] * (1.875 + 0.625j)
  return scan(lambda z, x: (turn * z + x, z.imag), turn, xs, **options)


def _inner(scan, c, xs, **options):
  step = lambda c, _: (c * 0.99, _biquad(lax.scan, c, xs, **options))
  return scan(step, c, None, 2)


_LOOPS = _biquad, _matrix, _returns, _likelihood, _rotation, _inner
_FILTER = np.float32([0.2, 0.4, 0.2, -1.2, 0.5])


def _affine(scan, a, b, first):
  return scan(lambda h, x: (x[0] * h + x[1],) * 2, first, (a, b))


class TimeChunksTest(util.RandomTestCase):
  def chunked(self, function, *args):
    report = jax_ext.explain(function, *args)
    return ["parallel in time" in str(op) for op in report.ops]

  def serially(self, function, *args):
    jax.clear_caches()
    with mock.patch.object(time_chunks, "_MIN_LENGTH", 2**31):
      return jax.jit(function)(*args)

  @parameterized.parameters(test_util.seeds(len(_LOOPS)))
  def test_random_lengths(self, seed):
    self.vary_the_plan(seed)
    self.rng = np.random.default_rng(seed)
    loop, reverse = _LOOPS[seed % len(_LOOPS)], self.rng.random() < 0.5
    xs = self.normal(self.rng.choice([2048, self.rng.integers(1024, 7000)]))
    function = functools.partial(loop, reverse=reverse)
    self.check_with_gradients(function, _FILTER, xs)
    with mock.patch.object(
      time_chunks, "_Span", wraps=time_chunks._Span
    ) as spy:
      jax.clear_caches()
      jax.jit(functools.partial(function, util.scan)).lower(_FILTER, xs)
    spy.assert_called()

  def test_the_gradient_of_any_scalar_loop_is_linear(self):
    step = lambda w: lambda h, x: (jnp.tanh(w * h + x),) * 2
    function = lambda scan, w, xs: scan(step(w), xs[0], xs)[1]
    args = np.float32(0.9), self.normal(3000)
    loss = lambda *args: function(util.scan, *args).var()
    self.assertEqual(self.chunked(jax.grad(loss), *args), [False, True])
    self.check_with_gradients(function, *args)

  def test_a_sharp_resonance_is_no_less_accurate(self):
    c, xs = np.float32([1, 0, 0, -1.9989, 0.999]), self.normal(20_000)
    run = lambda *args: _biquad(util.scan, *args)[1]
    self.assertEqual(self.chunked(run, c, xs), [True])
    with jax.enable_x64():
      exact = np.asarray(_biquad(lax.scan, *util.widened((c, xs)))[1])
    ours, serial = jax.jit(run)(c, xs), self.serially(run, c, xs)
    self.assertLess(abs(ours - exact).max(), abs(serial - exact).max())

  def test_unstable_and_invalid_cases_are_the_serial_loops(self):
    cases = []
    for factor in 1.03125, 1.25, 2, -3, 1024:  # An exact, unstable fixed point.
      cases.append((np.full(5000, factor), np.full(5000, 1 - factor)))
    for where, value in (700, np.nan), (3000, np.inf), (4990, -np.inf):
      for a_or_b in 0, 1:
        cases.append((np.ones(5000), np.ones(5000)))
        cases[-1][a_or_b][where] = value
    # The serial loop overflows in float32, and float64 would come back.
    cases.append((np.ones(5000), np.zeros(5000)))
    cases[-1][0][100:108] = [2.0**40] * 4 + [2.0**-40] * 4
    run = functools.partial(_affine, util.scan, first=np.float32(1))
    self.assertEqual(self.chunked(run, *np.float32(cases[0])), [True])
    ours, serial = jax.jit(run), jax.jit(functools.partial(_affine, lax.scan))
    for a, b in np.float32(cases):
      expected = serial(a, b, np.float32(1))
      jax.tree.map(np.testing.assert_array_equal, ours(a, b), expected)

  def test_a_large_value_elsewhere_hides_no_error(self):
    a, b = np.ones(2048, np.float32), np.zeros(2048, np.float32)
    a[32:64], b[32:64], a[1500], b[1500] = 7, -6, 0, 1e25

    def run(scan):
      step = lambda h, x: ((x[0] * h[0] + x[1], h[1] * 0.999), h[0])
      return scan(step, (1.0, 1e12), (a, b))[1]

    np.testing.assert_array_equal(run(util.scan), run(lax.scan))

  def test_steps_that_rely_on_rounding(self):
    def compensated(state, x):
      total = state[0] + (term := x - state[1])
      return (total, (total - state[0]) - term), total

    xs = np.full(20_000, 0.1, np.float32)
    xs[0], shifter = 1e8, np.float32(1.5 * 2**23)
    ours, expected = (
      x(compensated, (0.0, 0.0), xs) for x in (util.scan, lax.scan)
    )
    np.testing.assert_array_equal(ours[1], expected[1])
    whole = lambda h, x: (((h + x[0]) + x[1]) - x[1], None)
    pairs = xs[1:], np.full_like(xs[1:], shifter)
    for first in 0.0, 2e4:
      self.assertEqual(util.scan(whole, first, pairs)[0], first)
    literal = lambda h, x: ((h + x - 12582912.0) + 12582912.0, None)
    self.assertEqual(
      self.chunked(lambda x: util.scan(literal, 0.0, x), xs), [False]
    )

  def test_the_last_carry_is_the_last_output(self):
    a, b = self.normal(2, 4096)
    last, ys = _affine(util.scan, np.tanh(a), b, np.float32(0))
    self.assertEqual(last, ys[-1])

  def test_what_cannot_be_widened_or_is_not_linear_stays_serial(self):
    a, b = self.normal(2, 4096)
    with jax.enable_x64():
      wide = *util.widened((a, b)), np.float64(0)
      self.assertEqual(
        self.chunked(functools.partial(_affine, util.scan), *wide), [False]
      )
    for step in (
      lambda h, x: h * h + x,
      lambda h, x: x / h,
      lambda h, x: abs(h) * x,
    ):
      run = lambda xs, step=step: util.scan(
        lambda h, x: (step(h, x), h), 1.0, xs
      )
      self.assertEqual(self.chunked(run, a), [False])

  def test_a_checkpoint_runs_the_loop_again_with_the_same_bits(self):
    def loss(xs):
      step = lambda s, x: ((0.99 * s[0] + x, jnp.tanh(s[1] + x)), s[0])
      (_, other), ys = util.scan(step, (0.0, 0.0), xs)
      return (ys * ys).sum() + lax.stop_gradient(other)

    gradient = jax.value_and_grad(jax.checkpoint(loss))
    self.assertEqual(self.chunked(gradient, self.normal(4096))[:2], [False] * 2)


if __name__ == "__main__":
  test_util.main()
