"""Gives each lane of a loop a GPU thread, which takes it through all the steps.

A task is a warp. Its threads reduce across their lanes by shuffles, and a later
stage combines the warps' partial results:

    for t                                 for i<4096 in tasks of 32
      v0[t] = reduce(add) x[t, i]           for i<4096 on 32 threads
                                   ->         for t
                                                v0_own[t] = reduce(add) x[t, i]
                                                v0[t] = allreduce(add) v0_own[t]
                                                v0_parts[i_warp, t] = copy v0[t]

Where lanes are few and their steps wide, a task is instead one lane, which
`spread` shares among a team of threads.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
import itertools
import math

from .. import ir
from ..llvm.team import WARP
from ..passes import cost
from ..passes import lanes as lanes_lib
from ..passes import split_reductions
from ..target import GPU
from .spread import spread

# Past this many, more threads do not hide any more latency.
_BUSY_THREADS = 1 << 16
# A thread adds up this many warps' parts by itself.
_MAX_SERIAL_PARTS = 64
_MAX_LANES = 6
# Partial results may take this many times as much memory as on a CPU, since the
# other choice is a device that is mostly idle.
_PARTS_FACTOR = 2

# How many positions of each lane one warp covers, innermost first. They are
# powers of 2, so each lane has its own bits of the thread's index.
_Tiles = Mapping[ir.Axis, int]


def _tiles(lanes: Sequence[ir.Axis]) -> _Tiles:
  tiles, left = {}, WARP
  for axis in reversed(lanes):
    tiles[axis] = min(ir.next_power_of_two(axis.size), left)
    left //= tiles[axis]
  return tiles


def _counters(tiles: _Tiles) -> dict[ir.Axis, ir.Axis]:
  """Returns an axis that counts the warps, for each lane that takes several."""
  counts = {axis: ir.ceil_div(axis.size, tile) for axis, tile in tiles.items()}
  return {x: ir.Axis(n, f"{x}_warp") for x, n in counts.items() if n > 1}


def _fits(program: ir.Program, tiles: _Tiles) -> bool:
  """Whether there is room for the partial results of sums across warps."""
  counters = _counters(tiles)
  size = split_reductions.halves(program, counters).partial_bytes(counters)
  allowed = _PARTS_FACTOR * split_reductions.partial_bytes_allowed(program)
  return size <= allowed


def _leanest_tiles(program: ir.Program, lanes: Sequence[ir.Axis]) -> _Tiles:
  """Returns the shape of a warp that leaves the fewest partial results."""
  halves, usual = split_reductions.halves(program, lanes), _tiles(lanes)
  choices = itertools.combinations_with_replacement(
    usual, WARP.bit_length() - 1
  )
  shapes = ({x: 1 << bits.count(x) for x in usual} for bits in choices)
  full = (x for x in shapes if all(n < 2 * axis.size for axis, n in x.items()))
  return min(
    full, key=lambda x: halves.partial_bytes(_counters(x)), default=usual
  )


def _threaded(program: ir.Program, lanes: Sequence[ir.Axis]) -> _Tiles:
  """Returns the lanes that get threads, and the shape of a warp."""
  # Every thread repeats the work that lacks its lane.
  shares = cost.shares_of_work(program.ops)
  largest = sorted(lanes, key=lambda axis: -shares[axis])[:_MAX_LANES]
  useful = [x for x in lanes if x in largest and shares[x] > 0.3]
  work = collections.Counter[tuple[ir.Axis, ...]]()
  for op in program.ops:
    work[tuple(x for x in op.axes if x in useful)] += cost.work(op)  # type: ignore[assignment]
  carried = [op.writes[1] for op in program.carries]
  carried = [x for x in carried if not ir.loop_axes(x.axes)]

  def merit(chosen: Sequence[ir.Axis]) -> tuple[bool, float, int]:
    def threads(axes: Sequence[ir.Axis]) -> int:
      return ir.volume(x for x in axes if x in chosen)

    most = GPU.max_stack_array_bytes
    spills = any(x.nbytes // threads(x.axes) > most for x in carried)
    own = sum(total / threads(axes) for axes, total in work.items())
    rounds = max(1, threads(chosen) / _BUSY_THREADS)
    return spills, round(math.log2(own * rounds), 1), -len(chosen)

  choices = (
    chosen
    for count in range(len(useful) + 1)
    for chosen in itertools.combinations(useful, count)
  )
  for chosen in sorted(choices, key=merit):
    if not chosen:
      break
    if _fits(program, tiles := _tiles(chosen)):
      return tiles
    if _fits(program, tiles := _leanest_tiles(program, chosen)):
      return tiles
  return {}


def _teamed(program: ir.Program, lanes: Sequence[ir.Axis]) -> _Tiles:
  """Returns the lanes of which each position gets a team."""
  shares = cost.shares_of_work(program.ops)
  # A team's threads take the axes that much of the work lacks.
  chosen = [x for x in ir.inner_axes(lanes) if shares[x] > 0.8]
  while chosen and not _fits(program, dict.fromkeys(chosen, 1)):
    chosen.pop()
  return dict.fromkeys(reversed(chosen), 1)


def _on_threads(program: ir.Program, tiles: _Tiles) -> ir.Program:
  def with_shuffles(op: ir.Op) -> Iterator[ir.Op]:
    if not (across := tuple(x for x in op.reduced if x in tiles)):
      yield op
      return
    total = op.result.array
    own = total.replace(name=f"{total}_own")
    # A thread has only its own terms, which need no tree.
    yield op.replace(
      results=(op.result.redirected({total: own}),), order=ir.Order.ANY
    )
    axes, args = (*total.axes, *across), (total.whole(), own.whole())
    yield ir.AllReduce.of(axes, *args, reduced=across, combine=op.combine)

  body = program.rewritten(with_shuffles).body
  # A loop whose steps go to threads is a loop no longer.
  inlined = (x.body if getattr(x, "axis", None) in tiles else [x] for x in body)  # type: ignore[union-attr]
  body, first_bit = tuple(itertools.chain(*inlined)), 0
  for axis, tile in tiles.items():
    body = (ir.ThreadFor(body, axis, threads=tile, first_bit=first_bit),)
    first_bit += tile.bit_length() - 1
  team = max(program.team, WARP)
  return program.replace(body=body, team=team, repeats_stores=True)


def grid(
  program: ir.Program,
  warps: Collection[ir.Axis] = (),
  *,
  in_teams: bool = False,
) -> list[ir.Program]:
  """Returns the stages, in order.

  Args:
    program: A program of values.
    warps: The axes that count the warps of earlier stages.
    in_teams: Whether the first stage gives each lane a team, and not a thread.
  """
  # Those come last, so that a warp spans them and leaves fewer parts.
  lanes = lanes_lib.find(program, with_steps=True)
  lanes.sort(key=warps.__contains__)
  whole = {axis for axis in warps if axis.size <= _MAX_SERIAL_PARTS}
  # A thread's own sum over all steps could be far larger than the whole one.
  by_steps = (op for op in program.ops if op.order is ir.Order.BY_STEPS)
  whole.update(x for op in by_steps for x in ir.inner_axes(op.reduced))
  free = [x for x in lanes if x not in whole and x.size > 1]
  tiles = (_teamed if in_teams else _threaded)(program, free)
  counters = _counters(tiles)
  first, rest = split_reductions.halves(program, counters).through_memory(
    counters
  )
  first = spread(first, tiles) if in_teams else first
  blocks = {axis: tiles[axis] for axis in reversed(counters)}
  stage = _on_threads(first, tiles).in_tasks(blocks, counters)
  stage = stage.replace(lanes=ir.inner_axes(lanes))
  return [stage, *(grid(rest, (*warps, *counters.values())) if rest else ())]
