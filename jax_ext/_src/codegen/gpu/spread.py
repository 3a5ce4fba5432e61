"""Spreads one lane's step over a team of threads, which is a block.

An axis that is no lane gets threads, each of which holds its own elements in
registers. What a thread reads from another passes through the block's shared
memory, in a copy of the array that has axes of its own:

    for t                                for j<64 on 64 threads
      v1[t, j] = neg v0[t, -j+63]   ->     for t
                                             v0_team[t, j] = copy v0[t, j]
                                             v1[t, j] = neg v0_team[t, -j+63]

Axes that meet in no operation share threads. All threads that differ only along
other axes repeat an operation, a short reduction too, so no result's bits
change. `barriers` then orders the reads after the writes.
"""

import collections
from collections.abc import (
  Collection,
  Container,
  Iterable,
  Iterator,
  Mapping,
  Sequence,
)
import functools
import operator
from typing import NamedTuple

from .. import ir
from ..llvm.team import WARP
from ..passes import cost
from ..passes import forward_copies
from .resident_weights import resident_weights
from .team_reductions import team_reductions


class _Threads(NamedTuple):
  """How threads take an axis.

  Attributes:
    parts: The axes that stand for it. The last has a thread for each position.
      If there are too few threads, a loop over the first takes the rest.
    first_bit: The lowest bit of the thread's index that tells them apart.
  """

  parts: tuple[ir.Axis, ...]
  first_bit: int

  @property
  def size(self) -> int:
    return ir.next_power_of_two(self.parts[-1].size)

  @property
  def bits(self) -> int:
    return (self.size - 1) << self.first_bit

  @property
  def position(self) -> ir.Index:
    strides = (self.parts[-1].size, 1)[-len(self.parts) :]
    return ir.Index(tuple(zip(self.parts, strides)))


def _in_order(op: ir.Op) -> tuple[ir.Axis, ...]:
  """Returns the axes along which one thread must take all of an operation."""
  return ir.inner_axes((*op.reduced, *op.serial))


def _bits(axes: Iterable[ir.Axis], threads: Mapping[ir.Axis, _Threads]) -> int:
  """Returns the bits of the thread's index that some axes use."""
  each = (threads[x].bits for x in axes if x in threads)
  return functools.reduce(operator.or_, each, 0)


def _fitted(axis: ir.Axis, taken: int, limit: int) -> _Threads | None:
  """Returns the most threads for an axis, on free bits below `limit`."""
  best, first_bit = 1, 0
  for first in range(limit):
    stop = next((n for n in range(first, limit) if taken >> n & 1), limit)
    most = min(1 << (stop - first), axis.size)
    if (
      size := next(n for n in range(most, 0, -1) if not axis.size % n)
    ) > best:
      best, first_bit = size, first
  if best == axis.size:
    return _Threads((axis,), first_bit)
  parts = (
    ir.Axis(axis.size // best, f"{axis}_high"),
    ir.Axis(best, f"{axis}_low"),
  )
  return _Threads(parts, first_bit) if best > 1 else None


def _by_work(program: ir.Program) -> list[ir.Axis]:
  """Returns the inner axes, those of most work first, then minor ones."""
  shares = cost.shares_of_work(program.ops)
  ops = sorted(program.ops, key=cost.work, reverse=True)
  axes = {x: 0 for op in ops for x in reversed(ir.inner_axes(op.axes))}
  return sorted(axes, key=lambda x: -round(shares[x], 1))


def _assigned(
  program: ir.Program,
  lanes: Collection[ir.Axis],
  first_bits: Mapping[ir.Axis, int],
  most: int,
) -> dict[ir.Axis, _Threads]:
  """Returns the axes that get threads, of which a team has at most `most`."""
  found = {x: _Threads((x,), bit) for x, bit in first_bits.items()}
  settled = {*lanes, *found}
  meets = collections.defaultdict[ir.Axis, set[ir.Axis]](set)
  for op in program.ops:
    if isinstance(op, ir.Vote):  # All threads must take the same branch.
      settled.update(op.axes)
    if isinstance(op, ir.Scatter):  # A thread updates only what it holds.
      for axis, index in zip(op.result.array.axes, op.result.indices):
        if index.plain is not axis:
          settled.update([axis, *dict(index.terms)])
    settled.update(x for x in op.axes if isinstance(x, ir.UnrolledAxis))
    parallel = {x for x in op.axes if x in first_bits or x not in _in_order(op)}
    for axis in parallel:
      meets[axis] |= parallel
  alike: dict[tuple[int, ...], _Threads] = {}
  looped = {x for op in program.ops if ir.loop_axes(op.axes) for x in op.axes}
  for axis in _by_work(program):
    if axis in settled or axis not in meets:
      continue
    # Work outside the loops is not worth a larger team.
    so_far = min(max(_bits(found, found), WARP - 1), most - 1)
    limit = (most - 1 if axis in looped else so_far).bit_length()
    if threads := _fitted(axis, _bits(meets[axis], found), limit):
      # Axes that threads take alike become one, and need no exchange.
      key = threads.first_bit, *(x.size for x in threads.parts)
      found[axis] = alike.setdefault(key, threads)
  return found


class _Exchanges:
  """Puts each array in registers, in shared memory, or in both."""

  def __init__(
    self,
    program: ir.Program,
    lanes: Collection[ir.Axis],
    threads: Mapping[ir.Axis, _Threads],
  ) -> None:
    self._program, self._threads = program, threads
    self._written_across, self._read_across = set[ir.Array](), set[ir.Array]()
    for op in program.ops:
      for x in op.results:
        # Each thread's copy of an axis without threads must be written whole.
        is_own = self._is_own(x) and all(
          axis in threads or threads.keys().isdisjoint(dict(index.terms))
          for axis, index in zip(x.array.axes, x.indices)
        )
        self._written_across.update([x.array] * (not is_own))
      self._read_across.update(
        x.array for x in op.operands if not self._is_own(x)
      )
    self._own: dict[ir.Array, ir.Array] = {}
    self._team: dict[ir.Array, ir.Array] = {}
    for array in (x for x in program.arrays if x.is_private):
      # A scope's condition, which is a scalar, must stay the same array.
      own = self._split(array.axes)
      self._own[array] = array if own == array.axes else array.replace(axes=own)
      kept = {*lanes, *ir.loop_axes(array.axes)}
      axes = (x if x in kept else ir.Axis(x.size, x.name) for x in array.axes)
      self._team[array] = array.replace(
        axes=tuple(axes), space=ir.Space.TEAM, name=f"{array}_team"
      )

  def _is_own(self, x: ir.Access) -> bool:
    """Whether a thread's share of an array has the element."""
    return all(
      x.follows(axis) for axis in x.array.axes if axis in self._threads
    )

  def _split(self, axes: Sequence[ir.Axis]) -> tuple[ir.Axis, ...]:
    each = (self._threads[x].parts if x in self._threads else [x] for x in axes)
    return tuple(x for parts in each for x in parts)

  def _placed(self, index: ir.Index) -> ir.Index:
    keys = (key for key, _ in index.terms if key in self._threads)
    return index.substituted({x: self._threads[x].position for x in keys})

  def _access(self, x: ir.Access, *, in_team: bool) -> ir.Access:
    if in_team or not x.array.is_private:
      array = self._team.get(x.array, x.array)
      return ir.Access(array, tuple(map(self._placed, x.indices)))
    indices: list[ir.Index] = []
    for axis, index in zip(x.array.axes, x.indices):
      own = map(ir.Index.of, self._split([axis]))
      indices += own if axis in self._threads else [self._placed(index)]
    return ir.Access(self._own[x.array], tuple(indices))

  def _copy(self, array: ir.Array, *, to_team: bool) -> ir.Op:
    to, source = (
      self._access(array.whole(), in_team=x) for x in (to_team, not to_team)
    )
    return ir.copy(to, source, self._split(array.axes))

  def rewrite(self, op: ir.Op) -> Iterator[ir.Op]:
    across, is_tied = self._written_across, isinstance(op, ir.Carry)
    operands = tuple(
      self._access(
        x, in_team=not is_tied and (x.array in across or not self._is_own(x))
      )
      for x in op.operands
    )
    results = tuple(
      self._access(x, in_team=x.array in across) for x in op.results
    )
    new = op.replace(
      axes=self._split(op.axes), results=results, operands=operands
    )
    if isinstance(new, ir.Scatter):
      new = new.replace(base=self._own[op.reads[-1]])
    if isinstance(new, ir.Iota):
      new = new.replace(
        index=self._placed(new.index or ir.Index.of(op.axes[0]))
      )
    yield new
    for x in op.writes:
      if x.is_private and op is self._program.writers[x][-1]:
        # Only ties need the copy to registers. Pruning removes the others.
        if x in across or x in self._read_across:
          yield self._copy(x, to_team=x not in across)


def _by_threads(op: ir.Op, threads: Mapping[ir.Axis, _Threads]) -> list[ir.Op]:
  """Has each thread sum over the steps by itself, so that a team meets once."""
  is_free = isinstance(op, ir.Reduce) and op.order is ir.Order.ANY
  if not is_free or not ir.loop_axes(op.reduced):
    return [op]
  total, own = op.result.array, list[ir.Axis]()
  for axis in filter(threads.__contains__, op.reduced):
    if not threads[axis].bits & _bits([*total.axes, *own], threads):
      own.append(axis)
  if not own:
    return [op]
  axes = (*total.axes, *own)
  part = ir.Array(total.dtype, axes, name=f"{total}_steps").whole()
  return [
    op.replace(
      results=(part,), reduced=tuple(x for x in op.reduced if x not in own)
    ),
    op.replace(axes=axes, operands=(part,), reduced=tuple(own)),
  ]


def _with_own_loops(op: ir.Op, spread: Container[ir.Axis]) -> ir.Op:
  """Gives `op` new axes, without threads, for those that it takes whole."""
  axes = {x: ir.Axis(x.size, f"{x}_all") for x in _in_order(op) if x in spread}
  places = {old: ir.Index.of(new) for old, new in axes.items()}
  each = lambda old: tuple(axes.get(x, x) for x in old)
  fields = dict(axes=each(op.axes), reduced=each(op.reduced))
  return op.mapped(lambda x: x.substituted(places), **fields) if axes else op


def _in_rounds(program: ir.Program) -> ir.Program:
  """Orders the operations by the exchanges before them, to share barriers."""
  rounds, ready = {}, collections.defaultdict[ir.Array, int](int)
  for op in program.ops:
    waits = (ready[x] + (x.space is ir.Space.TEAM) for x in op.reads)
    rounds[op] = max([*waits, *(ready[x] for x in op.writes)])
    ready.update(dict.fromkeys(op.writes, rounds[op]))
  ops = sorted(program.ops, key=rounds.__getitem__)
  return program.replace(body=ir.nested((program.paths[x], x) for x in ops))


def spread(program: ir.Program, lanes: Collection[ir.Axis]) -> ir.Program:
  """Returns a program for a team that takes one position of each of `lanes`."""
  program = forward_copies.with_pieces_in_results(program, min_size=2)
  program, slots = team_reductions(program, lanes)
  program, holders, most = resident_weights(program, lanes)
  first_bits = {**slots, **holders}
  threads = _assigned(program, lanes, first_bits, most)
  # The threads of those axes combine their terms by shuffles.
  unshuffled = threads.keys() - first_bits.keys()
  program = program.rewritten(
    lambda op: [
      _with_own_loops(x, unshuffled) for x in _by_threads(op, threads)
    ]
  )
  exchanges = _Exchanges(program, lanes, threads)
  program = _in_rounds(program.rewritten(exchanges.rewrite).pruned())
  # The team ends with the last thread that has a position of its own.
  last = {
    x.parts[-1]: x.parts[-1].size - 1 << x.first_bit for x in threads.values()
  }
  team = 1 + max(sum(last.get(x, 0) for x in op.axes) for op in program.ops)
  body = program.body
  for x in dict.fromkeys(threads.values()):
    loop = ir.ThreadFor(
      body, x.parts[-1], threads=x.size, first_bit=x.first_bit
    )
    body = (loop,)
  return program.replace(body=body, team=ir.round_up(team, WARP))
