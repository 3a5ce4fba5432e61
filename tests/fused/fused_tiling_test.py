"""Regions whose shapes lie on both sides of the limits of the GPU's tiling.

The data are whole numbers, so every order of a sum gives NumPy's result.
"""

import unittest
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import fused
from jax_ext._src.codegen.gpu import tiling as gpu_tiling
from jax_ext._src.codegen.llvm.memory import Pointer
from jax_ext._src.codegen.regions import tiling
from tests.codegen import backend
from tests.helpers import test_util


def _centred(xp, x):
  return x - x.max(-1, keepdims=True) + x.sum(-1, x.dtype, keepdims=True)


@unittest.skipIf(backend.NAME != "gpu", "It is about the GPU's back end.")
class TilingTest(backend.TestCase):
  def check(self, function, shape, dtype=np.int32):
    """Compares `function(xp, x)` with NumPy's, and returns its tilings."""
    calls = self.spy(tiling, "tiling_of")
    x = self.rng.integers(-99, 99, shape).astype(dtype)
    region = fused(
      lambda x: function(jnp, x), strict=False, implementation="gpu"
    )
    self.assert_close(jax.jit(region)(x), function(np, x))
    # A region is tiled once to check it, and once more to compile it.
    return list({str(found): found for _, found in calls}.values())

  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_a_thread_with_several_results_has_one_total_for_each(self, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 40), rng.integers(2, 6), 4 * rng.integers(9, 70)
    calls = self.spy(tiling.Tiling, "slots")

    def function(xp, x):
      return (x - x.max((1, 2), keepdims=True)).sum((0, 2), x.dtype)

    self.check(function, shape, [np.int32, np.float32, np.int16][seed % 3])
    self.assertIn(1, [n for (_, x), n in calls if x.mapping.width > 1])

  @parameterized.parameters(test_util.seeds(10, quick=5))
  def test_rows_around_each_size_of_team(self, seed):
    rng = np.random.default_rng(seed)
    # A thread holds half as many elements of a row that is read twice.
    twice = lambda xp, x: _centred(xp, x * x[::-1])
    function, lengths, teams = [
      (_centred, (2, 128), (1, 2, 4, 8)),
      (_centred, (129, 1024), (16, 32)),
      (_centred, (1025, 4096), (128, 256)),
      (_centred, (4097, 16384), (512,)),
      (twice, (8193, 16384), (1024,)),
    ][seed % 5]
    length = rng.choice([*lengths, rng.integers(*lengths)])
    (found,) = self.check(function, (rng.integers(2, 6), length))
    self.assertIn(found.team, teams)

  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_a_long_row_takes_several_blocks_unless_rows_are_many(self, seed):
    rng = np.random.default_rng(seed)
    # Smaller limits keep the arrays small enough to run on the host.
    self.enter_context(mock.patch.object(gpu_tiling, "_LONG_ROW", (300, 900)))
    self.enter_context(mock.patch.object(gpu_tiling, "_MANY_ROWS", 8))
    rows, limit = [(7, 300), (8, 900), (rng.integers(9, 20), 900)][seed % 3]
    self.assertLen(self.check(_centred, (rows, limit)), 1)
    longer = self.check(_centred, (rows, limit + rng.integers(1, 99)))
    self.assertGreater(len(longer), 1)

  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_strides_around_the_last_that_interleaves(self, seed):
    rng = np.random.default_rng(seed)
    stride = [rng.integers(5, 16), 16, 17][seed % 3]
    first, second = rng.integers(stride, size=2)
    function = lambda xp, x: x[first::stride] - 3 * x[second::stride]
    (found,) = self.check(function, stride * 4 * rng.integers(300, 600))
    (mapping,) = found.mappings
    self.assertEqual(mapping.width == 1, stride <= 16)

  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_sums_of_columns_with_few_or_many_parts(self, seed):
    rng = np.random.default_rng(seed)
    parts = [rng.integers(2, 32), 32, rng.integers(33, 90)][seed % 3]
    shape = 16 * parts - rng.integers(16), rng.integers(130, 300)
    first, last = self.check(lambda xp, x: x.sum(0, x.dtype), shape)
    self.assertEqual(first.num_parts(*first.sums()), parts)
    # With few parts, a thread finishes a result. With many, a team does.
    (total,) = last.sums()
    self.assertEqual(total.keeps(total.mapping.flat), parts <= 32)

  @parameterized.parameters(test_util.seeds(8, quick=4))
  def test_accesses_of_odd_widths_go_in_aligned_pieces(self, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([3, 5, 6, 7]))
    rows, calls = 8 * rng.integers(20, 90), self.spy(Pointer, "_pieces")
    picks = rng.integers(count, size=2)

    def load(xp, x):
      return x[:, 0] - 3 * x[:, -1] + x[:, picks[0]] * x[:, picks[1]]

    def store(xp, x):
      return xp.stack([x * (i + 1) for i in range(count)], -1)

    if seed % 2:
      self.check(load, (rows, count), np.int8)
    else:
      self.check(store, rows, np.int8)
    self.assertTrue(any(pieces for _, pieces in calls))


if __name__ == "__main__":
  test_util.main()
