"""How the matmul kernel divides a product among blocks."""

import dataclasses
from typing import Any

from jax import lax
import jax.numpy as jnp
import numpy as np

# The unit of every copy is a box of 64 rows by 128 bytes: one swizzled tile,
# and the rows of one wgmma.
BOX_ROWS = 64
BOX_BYTES = 128
# Warpgroups that multiply. Each has one box of A, and all share B's.
CONSUMERS = 2
TILE_M = CONSUMERS * BOX_ROWS
# Boxes per consumer for results on their way out: one fills as another drains.
OUT_SLOTS = 2

# Hopper's 227 KiB of shared memory, in boxes, less those for results.
_OPERAND_BOXES = 227 * 1024 // (BOX_ROWS * BOX_BYTES) - CONSUMERS * OUT_SLOTS
# Blocks take tiles in bands of this many rows, so that those running together
# cover a near square of the output and share operands in the L2 cache.
_BAND_ROWS = 2048
# What a tile costs besides its columns, in columns: narrow ones reread A more.
_TILE_OVERHEAD = 48
_TILE_WIDTHS = (256, 128, 64)
# An estimate: below this, a tile takes about as long as a launch.
_LONG_K = 512


def ceil_div(x: int, y: int) -> int:
  return -(-x // y)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TilePlan:
  """One launch of the kernel.

  Attributes:
    m: The product's rows. `n` is its columns, and `k` the contracted size.
    a_dtype: A's type. `b_dtype` is B's.
    a_along_k: Whether A is contiguous along K, that is, stored as (M, K).
    b_along_k: Whether B is, that is, stored as (N, K).
    tile_n: The columns of the tile that a block computes at a time.
    cluster: The blocks, on tiles one above the other, that share B's loads.
    stages: The slots in the ring of operand buffers.
    multiprocessors: The most blocks to launch.
  """

  m: int
  n: int
  k: int
  a_dtype: np.dtype
  b_dtype: np.dtype
  a_along_k: bool
  b_along_k: bool
  tile_n: int
  cluster: int
  stages: int
  multiprocessors: int

  @property
  def sum_dtype(self) -> Any:
    return (
      jnp.int32 if jnp.issubdtype(self.a_dtype, jnp.integer) else jnp.float32
    )

  @property
  def promotes(self) -> bool:
    """Whether each step's product is added up outside the tensor cores.

    They keep fewer bits than float32 when they accumulate fp8 products.
    """
    return self.a_dtype.itemsize == 1 and self.sum_dtype == jnp.float32

  @property
  def tile_k(self) -> int:
    return BOX_BYTES // self.a_dtype.itemsize

  @property
  def steps(self) -> int:
    return ceil_div(self.k, self.tile_k)

  @property
  def tile_grid(self) -> tuple[int, int]:
    """The rows and columns of tiles, counting a cluster's as one."""
    rows = ceil_div(self.m, self.cluster * TILE_M)
    return rows, ceil_div(self.n, self.tile_n)

  @property
  def tiles(self) -> int:
    return self.tile_grid[0] * self.tile_grid[1]

  @property
  def clusters(self) -> int:
    return min(self.tiles, self.multiprocessors // self.cluster)

  def corner(self, tile: Any, block: Any) -> tuple[Any, Any]:
    """Returns the first row and column for a block of the cluster on `tile`."""
    rows, columns = self.tile_grid
    band_height = np.int32(min(rows, _BAND_ROWS // (self.cluster * TILE_M)))
    # Truncating division is cheaper than Python's, and nothing is negative.
    top = lax.div(tile, band_height * columns) * band_height
    within = tile - top * columns
    height = lax.min(rows - top, band_height)
    row = (top + lax.rem(within, height)) * self.cluster + block
    return row * TILE_M, lax.div(within, height) * self.tile_n


def has_few_tiles(m: int, n: int, k: int, multiprocessors: int) -> bool:
  """Whether a long product would leave most of the chip idle.

  A block takes a tile through all of K. cuBLAS splits K among blocks.
  """
  tiles = ceil_div(m, TILE_M) * ceil_div(n, _TILE_WIDTHS[-1])
  return k >= _LONG_K and tiles <= multiprocessors // 4


def choose(**problem: Any) -> TilePlan:
  """Returns the plan that should finish first, given all other fields."""
  plans = [
    TilePlan(
      **problem,
      tile_n=tile_n,
      cluster=cluster,
      stages=_OPERAND_BOXES // (CONSUMERS + tile_n // BOX_ROWS),
    )
    for tile_n in _TILE_WIDTHS
    for cluster in (2, 1)
  ]
  # Promoting needs two accumulators, and there is room for 256 columns.
  plans = [p for p in plans if not (p.promotes and p.tile_n > 128)]
  plans = [p for p in plans if p.cluster == 1 or p.m > TILE_M]

  def cost(plan: TilePlan) -> int:
    return ceil_div(plan.tiles, plan.clusters) * (plan.tile_n + _TILE_OVERHEAD)

  return min(plans, key=cost)
