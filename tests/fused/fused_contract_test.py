"""A back end's numbers, at every size and on each instruction set."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jax_ext import fused
from jax_ext import prims
from jax_ext._src import native
from jax_ext._src.codegen import options
from jax_ext._src.codegen.regions import search
from tests.codegen import backend
from tests.codegen import guard_pages
from tests.fused import cases
from tests.fused import random_regions
from tests.helpers import test_util


class Base(backend.TestCase):
  def evaluate(self, function, *args):
    region = fused(function, implementation=backend.NAME)
    compiled = jax.jit(region).lower(*args).compile()
    # On a GPU, each of up to four sums along a long row takes two more.
    most = 1 if backend.NAME == "cpu" else 9
    self.assertBetween(backend.launches(compiled.as_text()), 1, most)
    return jax.block_until_ready(compiled(*args))


class CasesTest(cases.Cases, Base):
  pass


@backend.cpu_only
class NarrowestVectorsTest(cases.Cases, Base):
  """The other instruction sets differ from the machine's own by width alone."""

  def setUp(self):
    super().setUp()
    narrowest = test_util.instruction_sets()[-1]
    self.enter_context(test_util.instruction_set(narrowest))
    self.enter_context(guard_pages.guard_pages("end"))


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
  @backend.cpu_only
  @test_util.needs_native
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


class RandomRegionTest(backend.TestCase):
  @parameterized.parameters(test_util.seeds(30, quick=15))
  def test_values_and_gradients(self, seed):
    function, args = random_regions.make(seed)
    plain = functools.partial(function, jnp)
    expected = function(np, *args)
    weights = tuple(self.rng.standard_normal(np.shape(y)) for y in expected)
    if backend.NAME == "cpu":
      sets = test_util.instruction_sets()
      self.enter_context(test_util.instruction_set(sets[seed % len(sets)]))
      self.enter_context(guard_pages.guard_pages(guard_pages.MODES[seed % 2]))
    if seed % 5 == 4:  # Then the kernel computes positions for each element.
      self.enter_context(mock.patch.object(search, "_MAX_DOMAINS", 1))
    if seed % 3 == 2:
      self.enter_context(options.overridden(max_function_size=8))

    region = fused(plain, implementation=backend.NAME)

    @functools.partial(jax.jit, static_argnums=0)
    def run(region, args):
      values, pullback = jax.vjp(region, *args)
      return values, pullback(weights)

    with jax.enable_x64():
      try:
        values, gradients = run(region, args)
      except ValueError as error:
        # A gradient that is compiled as a loop's step can be too large for a
        # GPU's thread. By default, XLA then runs that part.
        self.assertRegex(str(error), "'gpu' cannot run .*a thread needs")
        values, gradients = run(fused(plain), args)
    self.assert_close(values, expected, rtol=1e-11, atol=1e-11)
    # A tiny imaginary step gives NumPy's derivative, with no cancellation.
    for n, gradient in enumerate(map(np.asarray, gradients)):
      direction = self.rng.standard_normal(gradient.shape)
      moved = [
        x + 1e-30j * (direction if i == n else 0) for i, x in enumerate(args)
      ]
      pairs = zip(weights, function(np, *moved))
      slope = sum(np.sum(w * y.imag) for w, y in pairs) / 1e-30
      self.assert_close(
        np.sum(gradient * direction), slope, rtol=1e-9, atol=1e-9
      )
    self.assert_close(region(*args), expected, rtol=2e-4, atol=2e-4)


if __name__ == "__main__":
  test_util.main()
