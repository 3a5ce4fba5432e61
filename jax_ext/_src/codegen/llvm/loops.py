"""Emits the scopes of a nest, and knows where in them the code is."""

import collections
from collections.abc import Callable, Iterator, Sequence
import contextlib
import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from .. import ir
from ..ir import expression
from . import library
from . import llvm_ir
from .team import barrier
from .team import Team

# An int, or a scalar `Vector` of an unsigned dtype, whose sums wrap around.
Position = Any


def quotient(x: Position, size: int) -> Position:
  if isinstance(x, int):
    return x // size
  return x if size == 1 else expression.apply("quotient", x, size)


def weighted_sum(*terms: tuple[Position, int]) -> Position:
  """Returns the sum of positions times factors, with constants folded."""
  constant = sum(x * n for x, n in terms if isinstance(x, int))
  values = [x if n == 1 else x * n for x, n in terms if not isinstance(x, int)]
  return functools.reduce(
    operator.add, values + [constant] * bool(constant or not values)
  )


def all_of(conditions: Sequence[Any]) -> Any:
  """Returns the conjunction of scalars, of which None stands for true."""
  values = [x for x in conditions if x is not None]
  return functools.reduce(operator.and_, values) if values else None


class Trip(NamedTuple):
  """Where an open loop is.

  Attributes:
    local: The position within the thread's share of the axis.
    starts: Where each run starts on the whole axis. Only a `ThreadFor` has
      several runs.
    active: For each run, whether it counts, or None if it always does.
    length: The number of consecutive positions in a run.
    visited: How many positions the thread has taken before.
    phase: `visited`, modulo what all the copies of an unrolled body cover.
  """

  loop: ir.For
  local: Position
  starts: Sequence[Position]
  active: Sequence[Any]
  length: int
  visited: Position
  phase: int = 0


class LoopEmitter:
  """Emits scopes, and calls `leaf` for each operation where it stands.

  Attributes:
    trips: The open loops that take positions, by their axes.
    origins: Where the current block of an axis begins.
    counts: How long that block is.
    offsets: Where a thread's share of an axis begins in its task's block, and
      where the current group begins in that.
    share: The number of a thread's share, inside a loop that threads share.
  """

  def __init__(
    self,
    function: llvm_ir.Function,
    nest: ir.Program,
    task: llvm_ir.Vector,
    leaf: Callable[[ir.Op], None],
    read: Callable[[ir.Access], llvm_ir.Vector],
  ) -> None:
    """`task` is the task's number, whose dtype all positions take."""
    self.function, self.nest, self.dtype = function, nest, task.dtype
    self.team = Team(function, nest.team) if nest.team > 1 else None
    self._task, self._leaf, self._read = task, leaf, read
    self._inner_tasks = nest.tasks
    self._task_loops: list[ir.For] = []
    self.trips: dict[ir.Axis, Trip] = {}
    self.origins: dict[ir.Axis, Position] = {}
    self.counts: dict[ir.Axis, Position] = {}
    self.offsets = collections.defaultdict[ir.Axis, list[Position]](list)
    self.share: Position = None

  def scalar(self, x: Position, dtype: np.dtype | None = None) -> Any:
    dtype = dtype or self.dtype
    return (
      self.function.full(x, dtype, 1)
      if isinstance(x, int)
      else x.convert(dtype)
    )

  def starts(self, axis: ir.Axis) -> Sequence[Position]:
    """Returns where each run starts or, with no loop, where the block does."""
    trip = self.trips.get(axis)
    return trip.starts if trip else [self.origins.get(axis, 0)]

  def slot(self, axis: ir.Axis, slots: ir.SlotAxis) -> Position:
    """Returns the slot that the current position along an axis starts at."""
    if (trip := self.trips.get(axis)) is None:
      return 0
    if isinstance(trip.visited, int):
      return trip.visited % slots.size
    if slots.rotates(trip.loop.step * trip.loop.unroll):
      return trip.visited & (slots.size - 1)
    return trip.phase

  def is_owner(self, result: ir.Access, vector: ir.Axis | None) -> Any:
    """Returns whether this thread makes a store that others could make too.

    That leaves out whether each run of the vector is active. None means yes.
    """
    keys, conditions, bits = set(result.keys()), [], self.nest.team - 1
    for loop in self._task_loops:
      if (
        keys.isdisjoint([loop.axis, loop.counter])
        and loop.width < loop.axis.size
      ):
        conditions.append(self.origins[loop.counter].eq(0))  # type: ignore[index]
    if self.nest.repeats_stores:
      return all_of(conditions)
    for axis, trip in self.trips.items():
      if isinstance(trip.loop, ir.ThreadFor) and axis in keys:
        bits &= ~trip.loop.bits
        conditions += [] if axis is vector else trip.active[:1]
    if self.team and bits:
      conditions.append((self.team.thread & bits).eq(0))
    return all_of(conditions)

  def when(self, condition: Any) -> contextlib.AbstractContextManager[None]:
    if condition is None:
      return contextlib.nullcontext()
    return self.function.when(condition.name)

  def run(self, body: ir.Body) -> None:
    for item in body:
      match item:
        case ir.Op():
          self._leaf(item)
        case ir.ThreadFor():
          self._threads(item)
        case ir.For(kind=ir.LoopKind.TASKS):
          self._tasks(item)
        case ir.For(kind=ir.LoopKind.CHUNKS):
          self._chunks(item)
        case ir.For(kind=ir.LoopKind.GROUPS):
          self._groups(item)
        case ir.For(kind=ir.LoopKind.SHARES):
          self._shares(item)
        case ir.Conditional():
          self._conditional(item)
        case ir.For():
          self._positions(item)
        case ir.Barrier():
          barrier(self.function)
        case ir.AtSteps():
          self._at_steps(item)
        case _:
          with self.function.outlined():
            self.run(item.body)

  @contextlib.contextmanager
  def _repeat(self, trips: Position) -> Iterator[Position]:
    if isinstance(trips, int) and trips == 1:
      yield 0
    else:
      with self.function.repeat(self.scalar(trips)) as trip:
        yield trip

  def count(self, axis: ir.Axis) -> Position:
    return self.counts.get(axis, axis.size)

  def _block(self, loop: ir.For, number: Position) -> None:
    """Emits a loop's body for one block of its axis."""
    axis, size = loop.axis, loop.width
    origin, count = self.origins.get(axis, 0), self.count(axis)
    self.origins[axis] = weighted_sum((origin, 1), (number, size))
    if not isinstance(count, int) or (count % size and count > size):
      left = self.scalar(weighted_sum((count, 1), (number, -size)))
      self.counts[axis] = expression.apply("min", left, size)
    else:
      self.counts[axis] = min(count, size)
    self.run(loop.body)
    self.origins[axis], self.counts[axis] = origin, count

  def _tasks(self, loop: ir.For) -> None:
    assert loop.counter
    count, number = loop.counter.size, 0
    self._inner_tasks //= count
    if count > 1:
      number = quotient(self._task, self._inner_tasks)
      number -= quotient(number, count) * count
    self.origins[loop.counter] = number
    self._task_loops.append(loop)
    self._block(loop, number)

  def _chunks(self, loop: ir.For) -> None:
    last = quotient(self.count(loop.axis) - 1, loop.width)
    with self._repeat(last + 1) as trip:
      self._block(loop, last - trip if loop.reverse else trip)

  def _group(self, loop: ir.For, offset: Position, size: Position) -> None:
    axis = loop.axis
    origin, count = self.origins.get(axis, 0), self.count(axis)
    self.origins[axis] = weighted_sum((origin, 1), (offset, 1))
    self.counts[axis] = size
    self.offsets[axis].append(offset)
    self.run(loop.body)
    self.origins[axis], self.counts[axis] = origin, count
    self.offsets[axis].pop()

  def _groups(self, loop: ir.For) -> None:
    """Emits a partial group apart, so that every group's size is a constant."""
    count, size = self.count(loop.axis), loop.width
    whole = quotient(count, size)
    with self._repeat(whole) as trip:
      self._group(loop, weighted_sum((trip, size)), size)
    if rest := (count if isinstance(count, int) else loop.axis.size) % size:
      end = weighted_sum((whole, size))
      with self.when(None if isinstance(count, int) else end.ne(count)):
        self._group(loop, end, rest)

  def _shares(self, loop: ir.For) -> None:
    size, count = loop.axis.size, ir.ceil_div(loop.axis.size, loop.width)
    with library.shared(self.function, count) as self.share:
      offset = self.share * loop.width
      self._group(
        loop, offset, expression.apply("min", size - offset, loop.width)
      )

  def _conditional(self, scope: ir.Conditional) -> None:
    test = functools.partial(self._read, scope.condition)
    f = self.function
    with f.repeat_while(test) if scope.axis.repeats else self.when(test()):
      self.trips[scope.axis] = Trip(scope, 0, [0], [None], 1, 0)
      self.run(scope.body)
      del self.trips[scope.axis]

  def _at_steps(self, scope: ir.AtSteps) -> None:
    trip, steps = self.trips[scope.axis], scope.steps
    if isinstance(trip.visited, int):
      self.run(scope.body if trip.visited in steps else ())
    elif not trip.phase:
      is_always = steps == range(0, scope.axis.size, steps.step)
      is_due = (trip.visited >= steps[0]) & (trip.visited <= steps[-1])
      with self.when(None if is_always else is_due):
        self.run(scope.body)

  def _trip(
    self, loop: ir.For, visited: Position, length: int, phase: int = 0
  ) -> None:
    local = self.count(loop.axis) - 1 - visited if loop.reverse else visited
    start = weighted_sum((self.origins.get(loop.axis, 0), 1), (local, 1))
    self.trips[loop.axis] = Trip(
      loop, local, [start], [None], length, visited, phase
    )
    self.run(loop.body)
    del self.trips[loop.axis]

  def _positions(self, loop: ir.For) -> None:
    count, width, copies = self.count(loop.axis), loop.width, loop.unroll
    trips = quotient(count, width)
    if isinstance(trips, int) and trips <= copies:
      for n in range(trips):
        self._trip(loop, n * width, width)
    elif copies == 1:
      with self._repeat(trips) as trip:
        self._trip(loop, weighted_sum((trip, width)), width)
    else:
      with (
        self._repeat(ir.ceil_div(trips, copies)) as trip,
        contextlib.ExitStack() as past_the_end,
      ):
        for n in range(copies):
          number = weighted_sum((trip, copies), (n, 1))
          # In the last round, the copies from this one on are past the end.
          if n and n == trips % copies:
            past_the_end.enter_context(self.when(number < trips))
          self._trip(loop, weighted_sum((number, width)), width, n * width)
    # Only the last block or chunk has a partial vector, so its width is known.
    if rest := (count if isinstance(count, int) else loop.axis.size) % width:
      end = weighted_sum((trips, width))
      with self.when(None if isinstance(count, int) else end.ne(count)):
        self._trip(loop, end, rest)

  def _threads(self, loop: ir.ThreadFor) -> None:
    axis, size, gap = loop.axis, loop.axis.size, loop.threads * loop.width
    span, member = gap * loop.runs, 0
    if self.team:
      member = self.scalar((self.team.thread & loop.bits) >> loop.first_bit)
    trips: Position = self.nest.extent(axis) // loop.step
    if trips > 1:
      trips = quotient(self.count(axis) + (span - 1), span)
    with self._repeat(trips) as trip:
      origin = self.origins.get(axis, 0)
      first = weighted_sum((origin, 1), (trip, span), (member, loop.width))
      starts, active = [], []
      for n in range(loop.runs):
        start, inside = weighted_sum((first, 1), (n, gap)), None
        if size % span and (n + 1) * gap > size % span:
          inside = self.scalar(start) < size
          start = expression.select(
            inside, self.scalar(start), size - loop.width
          )
        starts.append(start)
        active.append(inside)
      local = weighted_sum((trip, loop.step))
      own = {axis: Trip(loop, local, starts, active, loop.width, local)}
      for derived, divisor in loop.quotients:
        positions = [quotient(start, divisor) for start in starts]
        own[derived] = Trip(loop, 0, positions, [None], 1, 0)
      self.trips |= own
      self.run(loop.body)
      self.trips = {x: y for x, y in self.trips.items() if x not in own}
