"""Turns a stage into a nest, in which every axis has a loop.

An operation's loops are ordered steps first, then lanes, then the others.
Neighbours fuse, reductions get accumulators, and small loops are unrolled:

    v0[i] = exp x[i]          along i         v1_sum[slot] = constant(-0.0)
    v1[] = reduce(add) v0[i]  along i   ->    for i<64 in vectors of 16 unrolled
                                                v0[i] = exp x[i]
                                                v1_sum[i] = accumulate v0[i]
                                              v1[] = horizontalreduce v1_sum[0]
"""

from collections.abc import Iterator, Sequence
import functools
import itertools
import math
from typing import Any

from .. import ir
from ..options import Options
from ..passes import cost
from ..passes import widening
from ..passes.accumulators import Accumulator
from . import fusion
from . import vectorise
from .partition import GRAIN

# Loops are unrolled up to this many instructions, and this many times.
_UNROLLED_COST = 400
_MAX_UNROLLED_TRIPS = 16
_MAX_UNROLLED_STEPS = 8
_MAX_UNROLLED_COPIES = 3
# More vectors than this would not stay in registers anyway.
_MAX_UNROLLED_VECTORS = 4
# Past this many instructions in all, LLVM takes seconds, so less is unrolled.
_TASK_COST = 8000
# The most elements that a CPU's registers hold.
_MAX_REGISTER_ARRAY = 512
# A transpose loads, shuffles and stores each vector of its block.
_TRANSPOSE_SIZE = 6

_Axes = frozenset[ir.Axis]


class _Scheduler:
  """Builds one nest. `done` is always the axes of the loops that are open."""

  def __init__(self, program: ir.Program, options: Options) -> None:
    self._extent, self._options = program.extent, options
    self._width = vectorise.register_width(program, options)
    self.minor = dict(program.minor)
    self._groups: dict[ir.Axis, int] = {}
    self._rank = {axis: n for n, axis in enumerate(program.lanes)}

  def _vector_width(self, axis: ir.Axis) -> int:
    # One vector of two registers makes their instructions take turns, however
    # long the step. Larger groups have short steps, which unrolling overlaps.
    if size := self._groups.get(axis):
      return size if size <= 2 * self._width else self._width
    extent = self._extent(axis)
    if extent <= self._width or extent == axis.size:
      return min(extent, self._width)
    # Only the last block may end in a partial vector.
    return math.gcd(extent, self._width)

  def _terms(self, op: ir.Op, axes: Sequence[ir.Axis]) -> int:
    """Returns how many terms each accumulator takes along some axes."""
    # An accumulator stays through all the chunks of a loop.
    sizes = {
      a: a.size if isinstance(a, ir.LoopAxis) else self._extent(a) for a in axes
    }
    return math.prod(
      ir.ceil_div(size, self._vector_width(axis)) if axis in op.vector else size
      for axis, size in sizes.items()
    )

  def _is_large_pass(self, op: ir.Op) -> bool:
    """Whether `op` streams more than L1 holds, outside all loops."""
    if ir.loop_axes(op.axes) or op.reduced or cost.instructions(op) > 1:
      return False
    size = (
      math.prod(map(self._extent, op.axes)) * op.result.array.dtype.itemsize
    )
    return size > self._options.chunk_bytes

  def _next_loop(self, op: ir.Op, done: _Axes) -> fusion.Header:
    covered = op.covered if isinstance(op, ir.Call) else ()
    covered += tuple(x for x in op.vector if isinstance(x, ir.SlotAxis))
    left = [a for a in op.axes if a not in done and a not in covered]
    if not left:
      return None
    if self._is_large_pass(op):
      # With its vectors outermost, each pass would use a part of every line.
      left = [a for a in left if a not in op.vector] or left
    axis = left[0]
    if not isinstance(axis, ir.LoopAxis):
      axis = min(left, key=lambda a: self._rank.get(a, len(self._rank)))
    return axis, self._vector_width(axis) if axis in op.vector else 1

  def _accumulator(self, op: ir.Op) -> tuple[Accumulator, ir.Axis | None]:
    """Returns a reduction's accumulator, and the axis that picks the slot."""
    result, summed = op.result.array, op.reduced or op.serial
    kept = [axis for axis in op.axes if axis not in summed]
    # A fixed order must not depend on the vectors or on the blocks.
    terms, limit = ir.volume(summed) - 1, widening.Limit.EXPENSIVE
    if op.order is ir.Order.ANY:
      terms, limit = self._terms(op, summed), widening.Limit.REORDERED
    dtype = widening.accumulator_dtype(result.dtype, op.combine, terms, limit)
    along, slots = next((x for x in op.vector if x in summed), None), None
    if op.order is ir.Order.TREE:
      along, slots = summed[0], ir.TREE_WIDTH
    elif along:
      slots = ir.next_power_of_two(self._vector_width(along))
    total = Accumulator(
      f"{result}_sum", dtype, kept, slots, combine=op.combine, order=op.order
    )
    for axis in op.vector:
      self.minor[total.array] = total.slots[0] if axis is along else axis
    return total, along

  def _lowered(self, op: ir.Op) -> tuple[ir.Op, list[ir.Op], list[ir.Op]]:
    """Returns a reduction's work before, inside and after its first loop."""
    total, along = self._accumulator(op)
    minor = (self.minor[total.array],) if op.vector else ()
    kept = tuple(axis for axis in op.vector if axis is not along)
    add = total.add(op.axes, along, *op.operands, vector=op.vector)
    if isinstance(op, ir.Cumulate):
      return (
        total.clear(minor),
        [add, total.finish(op.axes, op.result, kept)],
        [],
      )
    steps, dtype = ir.loop_axes(op.axes), op.reads[0].dtype
    terms = self._terms(op, ir.inner_axes(op.reduced))
    # Summing each step apart is the order of a sum that goes step by step. It
    # also spares a sum that is wider than its terms most of its conversions.
    widens = dtype != total.array.dtype and op.order is ir.Order.ANY
    few = terms <= widening.Limit.REORDERED
    apart = op.order is ir.Order.BY_STEPS or (widens and few)
    inside = [add]
    if apart and ir.loop_axes(op.reduced) and terms > 1:
      by_slots = along is not None and along not in steps
      axes = tuple(dict.fromkeys((*steps, *total.kept)))
      slots = total.slots[0].size if by_slots else None
      part = Accumulator(
        f"{total.array}_step", dtype, axes, slots, combine="add"
      )
      vector = part.slots or op.vector
      self.minor.update((part.array, axis) for axis in vector)
      inside = [
        part.clear(vector),
        part.add(op.axes, along, *op.operands, vector=op.vector),
        total.add(
          part.array.axes,
          (*part.slots, along)[0],
          part.array.whole(),
          vector=vector,
        ),
      ]
    return (
      total.clear(minor),
      inside,
      [total.finish(total.kept, op.result, kept)],
    )

  def _loop(self, loop: ir.For, done: _Axes) -> Iterator[ir.Op | ir.Scope]:
    """Yields a loop, between the starts and the ends of its reductions."""
    before, after = [], []

    def lower(op: ir.Op) -> list[ir.Op]:
      if not isinstance(op, ir.Reduce | ir.Cumulate):
        return [op]
      if op.role(loop.axis) is ir.Role.PARALLEL:
        return [op]
      clear, inside, finish = self._lowered(op)
      before.append(clear)
      after.extend(finish)
      return inside

    body = loop.body
    # Each task and each thread ends its own part of a reduction.
    if loop.kind not in (ir.LoopKind.TASKS, ir.LoopKind.THREADS):
      body = ir.substituted(body, lower)
    inner = done if loop.has_blocks else done | {loop.axis}
    yield from self.nest(tuple(before), done)
    groups = self._groups
    if loop.kind is ir.LoopKind.GROUPS:
      self._groups = {**groups, loop.axis: loop.width}
    loop, self._groups = (
      loop.replace(body=tuple(self.nest(body, inner))),
      groups,
    )
    yield loop
    yield from self.nest(tuple(after), done)

  def _leaf(self, op: ir.Op, done: _Axes) -> Iterator[ir.Op | ir.Scope]:
    if isinstance(op, ir.Reduce):  # A GPU thread has a single term of it.
      clear, inside, finish = self._lowered(op)
      yield from self.nest((clear, *inside, *finish), done)
    else:
      yield op

  def nest(self, body: ir.Body, done: _Axes) -> Iterator[ir.Op | ir.Scope]:
    items: Any
    for are_ops, items in itertools.groupby(
      body, lambda x: isinstance(x, ir.Op)
    ):
      if not are_ops:
        for scope in items:
          is_loop = isinstance(scope, ir.For)
          yield from self._loop(scope, done) if is_loop else [scope]
        continue
      next_loop = functools.partial(self._next_loop, done=done)
      for header, ops in fusion.fuse(list(items), next_loop):
        if header is None:
          yield from (x for op in ops for x in self._leaf(op, done))
        else:
          axis, width = header
          kind = ir.LoopKind.VECTOR if width > 1 else ir.LoopKind.SERIAL
          yield from self._loop(ir.For(tuple(ops), axis, kind, width), done)


def _code_size(nest: ir.Program, op: ir.Op) -> float:
  """Returns an operation's instructions, with its moves of single elements."""
  sides = [min(nest.extent(axis), GRAIN) for axis in op.vector]
  if len(sides) == 2:
    return _TRANSPOSE_SIZE * min(sides)
  strided = (
    x for x in op.accesses if sides and vectorise.strides(x, op.vector[0])
  )
  return cost.instructions(op) + sum(sides[0] for _ in strided)


def _only_fills_memory(nest: ir.Program, loop: ir.For) -> bool:
  """Whether a loop copies or runs once, and registers cannot hold its work."""
  size = lambda x: math.prod(map(nest.extent, ir.inner_axes(x.axes)))
  ops = list(ir.leaves(loop.body))
  is_large = [size(op.result.array) > _MAX_REGISTER_ARRAY for op in ops]
  if not any(ir.loop_axes(op.axes) for op in ops):
    return any(is_large)
  return all(is_large) and all(isinstance(op, ir.Copy) for op in ops)


def _unrolled(
  nest: ir.Program, body: ir.Body, limit: float, path: ir.Path = ()
) -> tuple[ir.Body, float]:
  """Returns a body with its small loops unrolled, and the size of its code."""
  items, total = list[ir.Op | ir.Scope](), 0.0
  for item in body:
    if isinstance(item, ir.Op):
      size = _code_size(nest, item)
    else:
      inner, size = _unrolled(nest, item.body, limit, (*path, item))
      item = item.replace(body=inner)
    if type(item) is ir.For and not item.has_blocks:
      trips = nest.extent(item.axis, path) // item.width
      most = _MAX_UNROLLED_TRIPS if item.width == 1 else _MAX_UNROLLED_VECTORS
      if _only_fills_memory(nest, item):
        most = min(most, _MAX_UNROLLED_COPIES)
      is_fixed = nest.is_fixed(item.axis, path)
      if isinstance(item.axis, ir.UnrolledAxis):
        item = item.replace(unroll=trips)
      elif trips <= most and trips * size <= limit and is_fixed:
        # A short inner loop's counter, and what it indexes, become constants.
        is_inner = len(ir.loop_axes([item.axis])) > 1
        is_short = is_inner and trips <= _MAX_UNROLLED_STEPS
        if is_short or not isinstance(item.axis, ir.LoopAxis):
          item = item.replace(unroll=max(trips, 1))
      size *= item.unroll + bool(item.axis.size % item.width)
    items.append(item)
    total += size
  return tuple(items), total


def _with_ballot(op: ir.Op) -> list[ir.Op]:
  """Clears a vote's result first. In a nest, each vector adds to the result."""
  if not isinstance(op, ir.Vote):
    return [op]
  return [ir.Constant.of(op.writes[0].axes, op.result, value=False), op]


def schedule(program: ir.Program, options: Options) -> ir.Program:
  scheduler = _Scheduler(program, options)
  body = ir.substituted(program.body, _with_ballot)
  body = tuple(scheduler.nest(body, frozenset()))
  limit = _UNROLLED_COST
  unrolled, size = _unrolled(program, body, limit)
  while size > _TASK_COST and limit > 4:
    limit //= 2
    unrolled, size = _unrolled(program, body, limit)
  return program.replace(
    body=unrolled, form=ir.Form.NEST, minor=scheduler.minor
  )
