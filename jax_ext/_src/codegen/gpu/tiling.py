"""Tiles a region for a GPU: a team of threads takes a task."""

from collections.abc import Sequence
import math
from typing import Any

from .. import ir
from ..llvm.team import WARP
from ..regions import graph as graph_lib
from ..regions import tiling as tiling_lib
from ..regions.row_loops import RowLoop
from ..regions.row_loops import Sweep
from ..regions.tiling import Sum
from ..regions.tiling import ThreadMapping
from ..regions.tiling import Tiling
from . import launch

# One block takes a row up to this long, or up to this if rows fill the device.
_LONG_ROW = 1 << 14, 1 << 18
_MANY_ROWS = 128
# The largest block leaves a thread only 64 registers. It suits a row that is
# read several times, since few such rows are then under way, and L2 holds them.
_LARGE_TEAM, _LARGEST_TEAM = 512, 1024
# With more instructions for each element, registers matter more than the cache.
_MAX_MEMORY_BOUND_COST = 80
# The registers that the values of a row may take in a thread.
_ROW_REGISTERS = 64
# A thread's code is repeated for each of its elements, up to this size.
_MAX_INSTRUCTIONS = 4000
# Enough threads to keep a large device's memory busy.
_BUSY_THREADS = 1 << 17
_MAX_PARTS = 512
# The elements that a thread takes in one trip of a loop, and along a long row,
# where few blocks must keep the memory busy.
_TRIP, _ROW_TRIP = 8, 16
# Accesses up to this stride interleave, and use each other's cache lines.
_MAX_INTERLEAVED = 16
_SPAN_BYTES = 16
_MAX_FINISHED_PARTS = 8192
_MAX_TOTALS = 512


def is_long(rows: int, length: int) -> bool:
  return length > _LONG_ROW[rows >= _MANY_ROWS]


def _steps(sweep: Sweep) -> list[tuple[int, int]]:
  """Returns each access's stride along the last loop, and its item size."""
  return [
    (abs(x.position.factor(last.counter)), x.array.dtype.itemsize)
    for last in sweep.ranges[-1:]
    for x in sweep.addresses()
  ]


def _interleaved_bytes(sweep: Sweep) -> int:
  """Returns the largest stride of the accesses that interleave, or 0."""
  strides = (n * size for n, size in _steps(sweep) if 1 < n <= _MAX_INTERLEAVED)
  return max(strides, default=0)


def _mapping(sweep: Sweep) -> ThreadMapping:
  """Returns the loops that threads share, and the size of their accesses."""
  ranges = sweep.ranges
  if not ranges:
    return ThreadMapping(sweep, (), ())
  whole = ThreadMapping(sweep, (), ranges)
  sums = [Sum(whole, write) for write in sweep.writes if write.is_sum]
  # Each sum either keeps or reduces all of the flat range, so that each of a
  # thread's totals belongs to a single result.
  first = len(ranges) - 1
  while first and all(
    total.keeps(ranges[first - 1]) == total.keeps(ranges[-1]) for total in sums
  ):
    first -= 1
  last = ranges[-1]
  steps = _steps(sweep)
  smallest = min((size for step, size in steps if step), default=4)
  run = min(launch.ALIGNMENT // smallest, 8)
  # A warp's threads should not be far apart within one instruction.
  while run > 1 and run * _interleaved_bytes(sweep) > _SPAN_BYTES:
    run //= 2
  return ThreadMapping(
    sweep, ranges[:first], ranges[first:], math.gcd(run, last.size)
  )


def _elements_per_thread(row_loop: RowLoop) -> int:
  """Returns how many elements of a row a thread can hold at once."""
  held: set[Any] = set()
  for sweep in row_loop.sweeps:
    held.update(graph_lib.loads(sweep.varying))
    held.update(write for write in sweep.writes if write.is_sum)
  nodes = (x for sweep in row_loop.sweeps for x in sweep.varying)
  words = max((ir.ceil_div(x.dtype.itemsize, 4) for x in nodes), default=1)
  cost = sum(sweep.cost for sweep in row_loop.sweeps)
  most = min(
    _ROW_REGISTERS // words / (len(held) + 1), _MAX_INSTRUCTIONS / (cost + 1)
  )
  return max(1, ir.next_power_of_two(int(most) + 1) // 2)


def _wanted_team(row_loop: RowLoop, mappings: Sequence[ThreadMapping]) -> int:
  runs = max(ir.volume(mapping.inner) // mapping.run for mapping in mappings)
  if not row_loop.has_reductions:
    return min(ir.next_power_of_two(runs), launch.BLOCK_THREADS)
  most = _elements_per_thread(row_loop)
  size = max(ir.volume(mapping.inner) for mapping in mappings)
  # Half as many as fit leave room for more blocks, and a warp needs no barrier.
  team = ir.next_power_of_two(ir.ceil_div(size, max(most // 2, 1)))
  if team <= 2 * WARP:
    return min(ir.next_power_of_two(runs), max(team, 4), WARP)
  size = max(ir.volume(mapping.sweep.ranges) for mapping in mappings)
  is_cheap = sum(x.cost for x in row_loop.sweeps) <= _MAX_MEMORY_BOUND_COST
  limit = (
    _LARGEST_TEAM if is_cheap and size > most * _LARGE_TEAM else _LARGE_TEAM
  )
  return min(team, ir.next_power_of_two(runs), limit)


def _with_runs(
  row_loop: RowLoop, mapping: ThreadMapping, team: int
) -> ThreadMapping:
  """Returns a mapping whose vector is a thread's whole part, if that fits."""
  most = _elements_per_thread(row_loop)
  mapping = mapping._replace(run=min(mapping.run, most))
  needed = ir.ceil_div(ir.volume(mapping.inner), team * mapping.run)
  if row_loop.has_reductions and needed * mapping.run <= most:
    return mapping._replace(runs=needed)
  trip = _ROW_TRIP if row_loop.has_reductions else _TRIP
  if row_loop.is_flat and _interleaved_bytes(mapping.sweep):
    # With more at once, lines leave the cache before all their parts are used.
    trip = 1
  return mapping._replace(
    runs=min(needed, max(min(most, trip) // mapping.run, 1))
  )


def _threads_along_results(mapping: ThreadMapping) -> int:
  """Returns how many threads each of a sweep's sums has before it is split."""
  sums = [Sum(mapping, x) for x in mapping.sweep.writes if x.is_sum]
  keeps_vector = lambda x: mapping.inner and x.keeps(mapping.flat)
  counts = (
    ir.volume(filter(x.keeps, (*mapping.outer, *mapping.inner)))
    // mapping.width
    for x in sums
    if keeps_vector(x)
  )
  return max(min(counts, default=1), 1)


def tiler(row_loops: Sequence[RowLoop], finishing: bool) -> list[Tiling]:
  mappings = [list(map(_mapping, row_loop.sweeps)) for row_loop in row_loops]
  teams = list(map(_wanted_team, row_loops, mappings))
  if finishing:
    teams = [min(team, WARP) for team in teams]
  tilings = []
  for row_loop, own, team in zip(row_loops, mappings, teams):
    # A barrier holds a whole block, so a team of several warps is one.
    team = max(teams) if team > WARP else team
    parts = min(
      _BUSY_THREADS // team, _MAX_PARTS * max(launch.BLOCK_THREADS // team, 1)
    )
    own = [_with_runs(row_loop, mapping, team) for mapping in own]
    if row_loop.is_flat:
      # Threads that have results of their own leave less need for parts.
      parts = max(1, min(parts, _BUSY_THREADS // _threads_along_results(*own)))
    limits = tiling_lib.Limits(
      tasks=launch.MAX_BLOCKS // (2 * len(row_loops)),
      parts=parts,
      totals=_MAX_TOTALS,
      whole_terms=_MAX_FINISHED_PARTS if finishing else 0,
    )
    tilings.append(tiling_lib.tiling_of(row_loop, own, limits, team))
  return tilings
