"""Finds storage for each private array of a nest, as small as its loops allow.

An array keeps only the axes inside the innermost loop around all its uses. Here
`v0` becomes one register, and not an array of 1000 x 64:

    for t<1000
      for i<64 in vectors of 16
        v0[t, i] = exp in0[t, i]
        out0[t, i] = neg v0[t, i]

A small array at constant positions goes on the stack, where LLVM makes
registers of it. The others share the task's scratch memory.
"""

from collections.abc import Iterator, Mapping, Sequence
import dataclasses
import enum
import math
from typing import NamedTuple, TypeGuard

from .. import ir
from ..target import GPU
from ..target import Processor

CACHE_LINE = 64
_MAX_STACK_BYTES = 256 << 10


class Storage(enum.Enum):
  REGISTER = "register"
  STACK = "stack"
  SCRATCH = "scratch"
  TEAM = "shared memory"


@dataclasses.dataclass
class Placement:
  """Where a private array lives.

  Attributes:
    contracted: The axes of which it holds only the current trip's positions.
    grouped: The axes of which it holds only the current group's positions.
    strides: In elements, for each of the array's axes.
    copies: How many threads that share a loop each need one of their own.
    offset: In bytes, from the start of the scratch memory or the team's.
  """

  storage: Storage
  contracted: frozenset[ir.Axis]
  grouped: frozenset[ir.Axis]
  strides: tuple[int, ...]
  nbytes: int
  copies: int = 1
  offset: int = 0

  @property
  def padded_bytes(self) -> int:
    return ir.round_up(self.nbytes, CACHE_LINE)


@dataclasses.dataclass(frozen=True)
class Allocation:
  """A nest, and where its private arrays live."""

  nest: ir.Program
  placements: Mapping[ir.Array, Placement]
  scratch_bytes: int
  team_bytes: int = 0

  def __str__(self) -> str:
    lines = [f"{self.scratch_bytes} bytes of scratch"]
    for array, x in self.placements.items():
      if x.storage is not Storage.REGISTER:
        at = f" at {x.offset}" * (x.storage is Storage.SCRATCH)
        lines.append(f"{array}: {x.nbytes} bytes of {x.storage.value}{at}")
    return "\n".join(lines)


class _Use(NamedTuple):
  path: ir.Path
  user: ir.Op | ir.Scope
  access: ir.Access
  writes: bool


def _uses(
  body: ir.Body, path: ir.Path, spans: dict[ir.Op | ir.Scope, tuple[int, int]]
) -> Iterator[_Use]:
  """Yields each access, and notes when each operation and scope runs."""
  for item in body:
    begin = len(spans)
    if isinstance(item, ir.Op):
      for n, access in enumerate(item.accesses):
        yield _Use(path, item, access, n < len(item.results))
    else:
      yield from (_Use(path, item, x.whole(), False) for x in item.reads)
      yield from _uses(item.body, (*path, item), spans)
    spans[item] = begin, len(spans)


def _common_depth(uses: Sequence[_Use]) -> int:
  levels = list(zip(*{use.path for use in uses}))
  differing = (n for n, level in enumerate(levels) if len(set(level)) > 1)
  return next(differing, len(levels))


def _stepping(path: ir.Path) -> list[ir.For]:
  return [x for x in path if isinstance(x, ir.For) and not x.has_blocks]


def _is_unrolled(path: ir.Path) -> bool:
  """Whether LLVM may fold what the innermost loop counts to constants."""
  loops = [x for x in _stepping(path) if x.is_ordered]
  return bool(loops) and 1 < loops[-1].axis.size <= loops[-1].unroll


def _is_constant(
  nest: ir.Program, use: _Use, contracted: set[ir.Axis], depth: int
) -> bool:
  """Whether each copy of an access in the code has a constant position."""
  if isinstance(use.user, ir.Call):
    return False
  loops = _stepping(use.path)
  rolled = {x.axis: x for x in loops if not nest.is_straight(x, use.path)}
  for axis, index in zip(use.access.array.axes, use.access.indices):
    for key, _ in index.terms:
      if ir.group_size(use.path[depth:], key):
        return False
      if isinstance(key, ir.Offset) and not _is_unrolled(use.path):
        return False
      if axis not in contracted and (loop := rolled.get(key)):
        if not isinstance(axis, ir.SlotAxis) or axis.rotates(
          loop.step * loop.unroll
        ):
          return False
  return True


def _is_shared(scope: ir.Scope) -> TypeGuard[ir.For]:
  return isinstance(scope, ir.For) and scope.kind is ir.LoopKind.SHARES


def _placement(
  nest: ir.Program, array: ir.Array, uses: Sequence[_Use], target: Processor
) -> Placement:
  depth = _common_depth(uses)
  around = uses[0].path[:depth]
  widths = {
    loop.axis: loop.step
    for loop in _stepping(around)
    if all(use.access.follows(loop.axis) for use in uses)
  }
  minor = nest.minor.get(array)
  stride, strides = 1, {}
  for axis in sorted(reversed(array.axes), key=lambda a: a is not minor):
    strides[axis] = stride
    size = widths.get(axis) or nest.extent(axis, around)
    if axis is minor:  # Keeps vectors from straddling cache lines.
      size = ir.round_up(size, min(16, ir.next_power_of_two(size)))
    stride *= size
  nbytes, storage = stride * array.dtype.itemsize, Storage.SCRATCH
  is_unrolled = any(isinstance(x, ir.UnrolledAxis) for x in array.axes)
  if array.space is ir.Space.TEAM:
    storage = Storage.TEAM
  elif (
    len(widths) == len(array.axes)
    and len(uses[0].path) == depth
    and not any(use.writes for use in uses[1:])
    and all(len(getattr(use.user, "vector", ())) < 2 for use in uses)
  ):
    storage = Storage.REGISTER
  elif nbytes <= target.max_stack_array_bytes or is_unrolled:
    # Another function would get a pointer, which keeps an array in memory.
    scopes = (scope for use in uses for scope in use.path[depth:])
    is_local = not any(
      isinstance(x, ir.Outlined) or _is_shared(x) for x in scopes
    )
    if is_local and all(_is_constant(nest, x, {*widths}, depth) for x in uses):
      storage = Storage.STACK
  in_order = tuple(strides[axis] for axis in array.axes)
  grouped = frozenset(x for x in array.axes if ir.group_size(around, x))
  whole = (x for x in array.axes if x not in widths and x not in grouped)
  apart = {x for x in whole if all(use.access.follows(x) for use in uses)}
  shares = (x for x in around if _is_shared(x) and x.axis not in apart)
  copies = math.prod(ir.ceil_div(x.axis.size, x.width) for x in shares)
  return Placement(
    storage, frozenset(widths), grouped, in_order, nbytes, copies
  )


def _runs_once(scope: ir.Scope, around: ir.Path) -> bool:
  """Whether a scope is the loop over the steps of a chunk that has only one."""
  if not isinstance(scope, ir.For) or scope.kind is not ir.LoopKind.SERIAL:
    return False
  return any(
    isinstance(x, ir.For)
    and (x.axis, x.kind, x.width) == (scope.axis, ir.LoopKind.CHUNKS, 1)
    for x in around
  )


def _held_during(use: _Use, depth: int) -> ir.Op | ir.Scope:
  """Returns the operation or scope for all of which a use needs its array.

  A loop needs it for the next trip too. The largest arrays make chunks of one
  step, where there is no next trip, so their storage is free sooner.
  """
  for n in range(depth, len(use.path)):
    if not _runs_once(use.path[n], use.path[:n]):
      return use.path[n]
  return use.user


def _pack(
  lifetimes: Sequence[tuple[int, int, Placement]], target: Processor
) -> int:
  """Sets the offsets, reusing what is dead, and returns the total size."""
  total = 0
  live: list[tuple[int, int, int]] = []  # Start, stop, and end of life.
  for begin, end, placement in sorted(lifetimes, key=lambda item: item[0]):
    live = sorted(block for block in live if block[2] >= begin)
    size = placement.copies * placement.padded_bytes
    if target is not GPU:
      # An odd number of lines spreads equal arrays over the cache's sets.
      size |= CACHE_LINE
    for start, stop, _ in live:
      if placement.offset + size <= start:
        break
      placement.offset = stop
    live.append((placement.offset, placement.offset + size, end))
    total = max(total, placement.offset + size)
  return total


def allocate(nest: ir.Program, target: Processor) -> Allocation:
  spans: dict[ir.Op | ir.Scope, tuple[int, int]] = {}
  by_array: dict[ir.Array, list[_Use]] = {}
  for use in _uses(nest.body, (), spans):
    if use.access.array.is_private:
      by_array.setdefault(use.access.array, []).append(use)
  placements, lifetimes, stack_bytes, team_bytes = {}, [], 0, 0
  for array, uses in by_array.items():
    placement = placements[array] = _placement(nest, array, uses, target)
    if placement.storage is Storage.TEAM:
      # To reuse this memory would take more barriers.
      placement.offset = team_bytes
      team_bytes += placement.padded_bytes
    if placement.storage is Storage.STACK:
      stack_bytes += placement.padded_bytes
      if stack_bytes > _MAX_STACK_BYTES:
        placement.storage = Storage.SCRATCH
    if placement.storage is Storage.SCRATCH:
      depth = _common_depth(uses)
      # Threads are at different places in a loop that they share.
      shared = (n for n, x in enumerate(uses[0].path[:depth]) if _is_shared(x))
      depth = next(shared, depth)
      # What only some steps write must last through the others.
      kept = {x.axis for x in uses[0].path if isinstance(x, ir.AtSteps)}
      for n, scope in enumerate(uses[0].path[:depth]):
        if isinstance(scope, ir.For) and scope.axis in kept:
          depth = min(depth, n)
      first, last = (_held_during(x, depth) for x in (uses[0], uses[-1]))
      lifetimes.append((spans[first][0], spans[last][1], placement))
  return Allocation(nest, placements, _pack(lifetimes, target), team_bytes)
