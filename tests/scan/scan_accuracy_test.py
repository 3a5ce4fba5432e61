"""No order that a loop's passes choose adds an overflow or a cancellation."""

import functools
import math
from unittest import mock
import warnings

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.codegen.cpu import host
from jax_ext._src.scan import primitive
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import random_sums
from tests.scan import util


def _each(f, xs):
  return util.scan(lambda _, x: (None, f(x)), None, xs)[1]


class SumsOverStepsTest(util.ScanTestCase):
  def test_the_gradient_of_a_difference(self):
    x = np.full((100_000, 2, 4), 1000, "f")
    x[::1000, 0, 0] += 1 / 16

    def loss(w):
      step = lambda t, x: (t + ((x[0] * w).sum() - (x[1] * w).sum()), None)
      return util.scan(step, 0.0, x)[0]

    self.assert_close(jax.grad(loss)(1.0), 6.25)

  def test_a_small_factor_on_large_terms(self):
    x = np.full((1000, 4), 1e36, "f")
    loss = lambda w: _each(lambda x: (jnp.exp(w) * x).sum(), x).sum()
    self.assert_close(jax.grad(loss)(-60.0), np.exp(-60) * 4e39, rtol=1e-5)

  @parameterized.parameters((np.float32, 1e8), (np.float64, 1e17))
  def test_a_running_total(self, dtype, large):
    def total(step, start, xs):
      run = lambda t, x: (step(t, x), None)
      return util.scan(run, dtype(start), np.asarray(xs, dtype))[0]

    biggest = np.finfo(dtype).max * 0.75
    with jax.enable_x64(dtype == np.float64):
      rows = [[large, -large, 1]] * 100
      self.assertEqual(total(lambda t, x: t + x.sum(), 0, rows), 100)
      self.assertEqual(total(jnp.add, -large, [large] + [1] * 50), 50)
      self.assertEqual(total(jnp.add, 0, [biggest, -biggest] * 50), 0)
      self.assertEqual(total(jnp.add, -biggest, [biggest] * 2), dtype(biggest))
      twice = lambda t, x: t + x[0] + x[1]
      self.assertEqual(total(twice, -large, [[large, 1], [1, 1]]), 3)
      self.assertEqual(total(twice, 0, [[1e30, -1e30], [1, 0]]), 1)

  @parameterized.product(rows=[2, 5, 32, 258, 600], side=[32, 270])
  @backend.cpu_only
  def test_a_matrix_takes_each_steps_sum_whole(self, rows, side):
    """Every second step's rows cancel, and would swallow the total so far."""
    xs = np.zeros((6, rows, side), "f")
    xs[::2] = self.rng.integers(-9, 9, xs[::2].shape)
    xs[1::2, 0], xs[1::2, -1] = 2.0**40, -(2.0**40)
    weights = np.arange(side, dtype="f") % 7
    loss = lambda w: _each(lambda x: (x @ w) * weights, xs).sum()
    gradient = jax.jit(jax.grad(loss))(jnp.zeros((side, side)))
    self.assert_close(gradient, np.outer(xs[::2].sum((0, 1)), weights))

  def test_a_cotangent_that_cancels_the_carrys(self):
    """The written order is `(carry + a) + b`, where `a + b` would lose `b`."""

    def loss(h):
      step = lambda h, _: (h + 0, (h * 1, h * -1e8))
      last, (b, a) = util.scan(step, h, length=1)
      return 1e8 * last + a.sum() + b.sum()

    self.assertEqual(jax.grad(loss)(1.0), 1)

  @backend.not_on_a_gpu
  def test_parts_that_devices_hold(self):
    mesh = test_util.mesh(x=(4, jax.sharding.AxisType.Auto))
    x = np.full((1000, 4), 2.0**120, "f") * np.float32([1, 1, -1, -1])
    x[::10, 0] += 2.0**100
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "x")))
    loss = lambda w, x: _each(lambda x: w * 2.0**-100 * x, x).sum()
    gradient = jax.jit(jax.grad(loss))
    self.assertNotIn("all-gather", test_util.compiled_text(gradient, 0.0, x))
    self.assertEqual(gradient(0.0, x), 100)


class WithinAStepTest(util.ScanTestCase):
  def test_a_sum_of_pairs_that_cancel(self):
    xs = np.tile(np.float32([3e38, -3e38]), (2, 50, 1))
    self.assert_close(_each(jnp.sum, xs), np.zeros(2))

  @parameterized.product(
    dtype=[np.float32, np.float64], shape=[(50, 2), (2, 2), (400,), (3, 2000)]
  )
  def test_a_product_of_large_and_small_factors(self, dtype, shape):
    factor = np.finfo(dtype).max ** 0.7
    x = np.resize(np.array([factor, -1 / factor], dtype), shape)
    expected = math.prod(x.ravel().tolist())
    with jax.enable_x64(dtype == np.float64):
      for result in (
        _each(jnp.prod, np.stack([x, x]))[0],
        jax_ext.fused(jnp.prod, implementation=backend.NAME)(x),
      ):
        self.assert_close(result, expected, rtol=x.size * np.finfo(dtype).eps)

  def test_products_at_the_ends_of_the_range(self):
    rows = [[0, 2], [-0.0, 2], [np.inf, -2], [np.inf, 0], [np.nan, 2], [-3, 5]]
    rows += [[1e30, 1e30], [1e-30, -1e-30], [2.0**64, 2.0**63], [2.0**-63] * 2]
    xs = np.pad(np.float32(rows), [(0, 0), (9, 9)], constant_values=1)
    with np.errstate(all="ignore"):
      expected = xs.prod(1)
    result = _each(jnp.prod, xs)
    self.assert_close(result, expected)
    self.assert_close(np.signbit(result[:3]), np.signbit(expected[:3]))

  @parameterized.parameters(
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("float32", "int32"),
    ("float64", "float32"),
    ("complex64", "float32"),
  )
  def test_a_dot_rounds_its_result_and_not_its_operands(self, operands, result):
    big = 2.0 ** (jnp.finfo(operands).nmant - 2)
    a, b = np.array([big + 1, big], operands), np.array([1, -1], operands)
    if np.iscomplexobj(a):
      a, b = a * 1j, b * -1j
    dot = lambda x: lax.dot(x, b, preferred_element_type=result)
    with jax.enable_x64(), warnings.catch_warnings():
      # JAX 0.12.2 deprecates a result of a lower kind, but still computes it.
      warnings.filterwarnings("ignore", "Input type is incompatible with")
      ours = _each(dot, np.stack([a, a]))
    self.assertEqual(ours.dtype, result)
    self.assert_close(ours.real, np.ones(2))


class RandomSumsTest(util.RandomTestCase):
  def problem(self, seed):
    dtype = np.float64 if seed % 4 == 3 else np.float32
    self.enter_context(jax.enable_x64(dtype == np.float64))
    function, args, description = random_sums.make(seed, dtype)
    gradient = lambda scan: jax.grad(functools.partial(function, scan))
    return gradient, args, description

  # With seed 349 and AVX-512, LLVM 22's optimiser makes invalid code.
  @parameterized.parameters(*test_util.seeds(24, quick=12), 349)
  def test_gradients_are_exact(self, seed):
    gradient, args, description = self.problem(seed)
    expected = test_util.jit_oracle(gradient(lax.scan))(*args)
    self.vary_the_plan(seed)
    try:
      result = jax.jit(gradient(util.scan))(*args)
    except ValueError as error:
      self.skip_if_left_to_xla(error)
    np.testing.assert_array_equal(result, expected, description)

  @parameterized.parameters(*test_util.seeds(4), 44, 85)
  @backend.cpu_only
  def test_so_are_products_that_leave_xlas_loop(self, seed):
    """On a GPU, XLA runs such a loop with its large products hoisted."""
    gradient, args, description = self.problem(seed)
    expected = test_util.jit_oracle(gradient(lax.scan))(*args)
    with (
      mock.patch.object(host, "unavailable", lambda: "it is away"),
      mock.patch.object(primitive, "_NO_HOISTING", ()),
    ):
      result = jax.jit(gradient(jax_ext.scan))(*args)
    np.testing.assert_array_equal(result, expected, description)


if __name__ == "__main__":
  test_util.main()
