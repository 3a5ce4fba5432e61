"""The CPU back end's numbers, on each instruction set and at every size."""

import functools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jax_ext import fused
from jax_ext import prims
from jax_ext._src import native
from tests import test_util
from tests.fused import cases
from tests.fused import random_regions


class Base(test_util.TestCase):
  def evaluate(self, function, *args):
    compiled = jax.jit(fused(function)).lower(*args).compile()
    calls = test_util.native_calls(compiled.as_text())
    self.assertEqual(calls, ["jax_ext_fused"])
    return jax.block_until_ready(compiled(*args))

  def use(self, name):
    if name not in test_util.instruction_sets():
      self.skipTest(f"This machine has no {name}.")
    self.enter_context(test_util.instruction_set(name))


class Sse2Test(cases.Cases, Base):
  def setUp(self):
    super().setUp()
    self.use("SSE2")


class Avx2Test(cases.Cases, Base):
  def setUp(self):
    super().setUp()
    self.use("AVX2")


class Avx512Test(cases.Cases, Base):
  def setUp(self):
    super().setUp()
    self.use("AVX3")


class SizesTest(Base):
  @parameterized.parameters(
    [((3, 70_001),), ((2, 140_001),), ((300, 1000),), ((100_003, 3),)]
  )
  def test_layer_norm_gradients(self, shape):
    x, dy = self.rng.standard_normal((2, *shape), np.float32)
    scale, bias = self.rng.standard_normal((2, shape[-1]), np.float32)
    with jax.enable_x64():
      args = [np.float64(a) for a in (x, scale, bias, dy)]
      actual = self.evaluate(cases.layer_norm_vjp, *args)
    self.assert_close(actual, cases.layer_norm_vjp_oracle(*args), atol=1e-9)

  def test_one_very_long_row(self):
    x = self.rng.standard_normal(3_000_001, np.float32)
    y = self.evaluate(lambda x: (jax.nn.softmax(x), x.argmax()), x)
    self.assert_close(y[0], scipy.special.softmax(np.float64(x)), rtol=2e-6)
    self.assertEqual(y[1], x.argmax())

  def test_long_sums_do_not_drift(self):
    x = np.full((2, 3_000_000), 0.1, np.float32)
    sums = self.evaluate(lambda a, b: (a.sum(-1), b.sum(0)), x, x.T)
    self.assert_close(sums, (np.full(2, 3e5),) * 2, rtol=1e-6)

  def test_wide_columns_with_sums_and_row_results(self):
    def function(x, s):
      return x * s, (x * s).sum(0), (2 * s).sum(), s + 1

    x = self.rng.integers(-9, 9, (70, 40_001)).astype(np.float32)
    self.assert_close(
      self.evaluate(function, x, x[:, :1]), function(x, x[:, :1])
    )

  def test_random_numbers_across_tiles_and_threads(self):
    draw = functools.partial(prims.random, shape=(31, 3001))
    self.assert_close(self.evaluate(draw, cases.SEED), draw(cases.SEED))

  @parameterized.parameters([((1000, 512), 0), ((2, 200_000), 1)])
  def test_temporaries_do_not_grow_with_the_input(self, shape, axis):
    def function(x):
      dx = jax.vjp(jax.nn.softmax, x)[1](x)[0]
      return dx, dx.sum(0) if axis == 0 else dx.sum()

    sizes = []
    for factor in (1, 10):
      x = np.ones([n * factor if i == axis else n for i, n in enumerate(shape)])
      compiled = jax.jit(fused(function)).lower(x).compile()
      native.module("cpu").take_peak_scratch_bytes()
      jax.block_until_ready(compiled(x))
      scratch = native.module("cpu").take_peak_scratch_bytes()
      sizes.append(scratch + compiled.memory_analysis().temp_size_in_bytes)
    self.assertBetween(sizes[1], 1, 1.1 * sizes[0])
    self.assertLess(sizes[1], 600_000)

  def test_a_bad_plan_is_an_error(self):
    self.assertIsNone(native.unavailable("cpu"))
    x = jnp.ones(4)
    call = jax.ffi.ffi_call("jax_ext_fused", x)
    plan = "stage 0 0 -1 5;columns;load f32 0 0;store f32 0 1 0;"
    with self.assertRaisesRegex(Exception, "load f32 0 0.*wrong shape"):
      call(x, plan=plan).block_until_ready()


class RandomRegionTest(test_util.TestCase):
  @parameterized.parameters(range(28))
  def test_values_and_gradients(self, seed):
    function, args = random_regions.make(seed)
    plain = functools.partial(function, jnp)
    expected = function(np, *args)
    weights = tuple(self.rng.standard_normal(np.shape(y)) for y in expected)

    @functools.partial(jax.jit, static_argnums=0)
    def run(f, args):
      values, pullback = jax.vjp(f, *args)
      return values, pullback(weights)

    with jax.enable_x64():
      region = fused(plain, implementation="cpu")
      values, gradients = run(region, args)
      self.assert_close(values, expected, rtol=1e-11, atol=1e-11)
      self.assert_close(gradients, run(plain, args)[1], rtol=1e-9, atol=1e-9)
    self.assert_close(region(*args), expected, rtol=2e-4, atol=2e-4)


if __name__ == "__main__":
  test_util.main()
