"""Tests of how products are divided among blocks."""

import itertools

import jax
import numpy as np

from jax_ext._src.hopper import plan as plan_lib
from tests.helpers import test_util
from tests.hopper import problems


def _plan(m, n, dtype=problems.BF16):
  dtype = np.dtype(dtype)
  return plan_lib.choose(
    m=m,
    n=n,
    k=64,
    a_dtype=dtype,
    b_dtype=dtype,
    a_along_k=True,
    b_along_k=True,
    multiprocessors=132,
  )


class PlanTest(test_util.TestCase):
  def test_every_tile_is_computed_once(self):
    for m, n in [
      (1, 1),
      (2049, 300),
      *self.rng.integers(1, 9000, (8, 2)).tolist(),
    ]:
      plan = _plan(m, n)
      tiles, blocks = np.indices((plan.tiles, plan.cluster), np.int32).reshape(
        2, -1
      )
      rows, columns = (x.tolist() for x in jax.jit(plan.corner)(tiles, blocks))
      inside = [corner for corner in zip(rows, columns) if corner[0] < m]
      expected = itertools.product(range(0, m, 128), range(0, n, plan.tile_n))
      self.assertCountEqual(inside, expected)

  def test_large_products_take_wide_tiles_in_clusters(self):
    for size in (4096, 8192):
      plan = _plan(size, size)
      self.assertEqual((plan.tile_n, plan.cluster, plan.stages), (256, 2, 4))
      self.assertEqual(plan.clusters, 66)

  def test_small_products_take_narrow_tiles_to_fill_the_chip(self):
    plan = _plan(16, 4096)
    self.assertEqual((plan.tile_n, plan.cluster, plan.clusters), (64, 1, 64))

  def test_fp8_leaves_room_for_a_second_accumulator(self):
    self.assertEqual(_plan(4096, 4096, problems.E4M3).tile_n, 128)


if __name__ == "__main__":
  test_util.main()
