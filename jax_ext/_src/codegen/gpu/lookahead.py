"""Loads the slices of a batch of steps while the batch before it runs.

That hides the latency of GPU memory. A warp can only wait for all of the loads
that it has under way, so they start together, and the loop is unrolled by a
batch:

    for t<99                            for a<4 unrolled
      v0[t] = exp in0[t]                  next[a] = copy in0[a]
                               ->       for t<99 unrolled
                                          at steps 0 to 96 of t, every 4
                                            for a<4 unrolled
                                              now[a] = copy next[a]
                                          at steps 0 to 88 of t, every 4
                                            for a<4 unrolled
                                              next[a] = copy in0[t+a+4]
                                          at steps 92 to 92 of t, every 4
                                            for a<3 unrolled
                                              next[a] = copy in0[t+a+4]
                                          v0[t] = exp now[t]
"""

from collections.abc import Iterable, Iterator, Sequence
import math

from .. import ir
from ..llvm.team import WARP
from ..loops import distribute
from ..passes import cost
from . import resident_weights

# A load takes about as long as this many of a lone thread's instructions.
_LATENCY = 1200
_MAX_BATCH = 32
# The registers that a batch may take, which a thread needs twice.
_MAX_WORDS = 72
# From this many warps on, they hide some of each other's latency, and registers
# decide how many fit the device. The same holds within a large team.
_MANY_WARPS = 1024
_MAX_BATCH_OF_MANY, _MAX_WORDS_OF_MANY = 8, 24


def _words(nest: ir.Program, access: ir.Access) -> int:
  size = math.prod(map(nest.extent, ir.inner_axes(set(access.keys()))))
  return size * ir.ceil_div(access.array.dtype.itemsize, 4)


def _streams(nest: ir.Program, loop: ir.For, words: int) -> list[ir.Access]:
  """Returns the reads to make early, which take at most `words` a step."""
  # Registers cannot hold what a loop that is not unrolled picks from.
  found, rolled = [], set[ir.Access]()
  for path, op in ir.walk(loop.body):
    loops = (x for x in path if isinstance(x, ir.For))
    axes = {x.axis for x in loops if not nest.is_straight(x, path)}
    rolled.update(x for x in op.operands if not axes.isdisjoint(x.keys()))
  for x in {x: 0 for op in ir.leaves(loop.body) for x in op.operands}:
    if x.array.is_private or nest.writers[x.array] or not x.follows(loop.axis):
      continue
    keys = set(x.keys())
    if x in rolled or any(isinstance(key, ir.Offset) for key in keys):
      continue
    if ir.loop_axes(keys) == (loop.axis,) and _words(nest, x) <= words:
      found.append(x)
      words -= _words(nest, x)
  return found


class _Stream:
  """The registers in which one read's elements wait."""

  def __init__(
    self, read: ir.Access, batch: int, threaded: Sequence[ir.Axis]
  ) -> None:
    self._read, self._threaded = read, threaded
    self._own = ir.inner_axes(dict.fromkeys(read.keys()))
    self._slots = ir.SlotAxis(batch, "slot")
    axes, array = (*self._own, self._slots), read.array
    self._next, self._now = (
      ir.Array(array.dtype, axes, name=f"{array}_{x}") for x in ("next", "now")
    )

  def _at(self, array: ir.Array, step: ir.Axis) -> ir.Access:
    return array.whole().substituted({self._slots: ir.Index.of(step)})

  def _copy(self, to: ir.Access, source: ir.Access) -> ir.Op | ir.Scope:
    item: ir.Op | ir.Scope = ir.copy(to, source, self._own)
    for x in reversed([x for x in self._own if x not in self._threaded]):
      item = ir.For((item,), x, unroll=x.size)
    return item

  def now(self, step: ir.Axis) -> ir.Access:
    return self._at(self._now, step)

  def take(self, slot: ir.Axis) -> ir.Op | ir.Scope:
    return self._copy(self.now(slot), self._at(self._next, slot))

  def load(
    self, slot: ir.Axis, axis: ir.Axis, step: ir.Index
  ) -> ir.Op | ir.Scope:
    source = self._read.substituted({axis: step})
    return self._copy(self._at(self._next, slot), source)


def _loads(
  streams: Iterable[_Stream], axis: ir.LoopAxis, count: int, ahead: int | None
) -> ir.For:
  """Loads `count` steps, from `ahead` after this one, or else the first."""
  slot, sign = ir.Axis(count, "a"), -1 if axis.reverse else 1
  step = ir.Index.of(slot, sign, (axis.size - 1) * axis.reverse)
  if ahead is not None:
    step = ir.Index(((axis, 1), (slot, sign)), sign * ahead)
  body = tuple(x.load(slot, axis, step) for x in streams)
  return ir.For(body, slot, unroll=count)


def _pipelined(
  nest: ir.Program, loop: ir.For, threaded: Sequence[ir.Axis]
) -> Iterator[ir.Scope]:
  most, words = _MAX_BATCH, _MAX_WORDS
  if nest.tasks * nest.team >= _MANY_WARPS * WARP or nest.team > 8 * WARP:
    most, words = _MAX_BATCH_OF_MANY, _MAX_WORDS_OF_MANY
  # Registers are better spent on weights, and a team's step is long anyway.
  most = 1 if resident_weights.spilled_words(nest) else most
  axis, reads = loop.axis, _streams(nest, loop, words)
  if not reads or not isinstance(axis, ir.LoopAxis):
    yield loop
    return
  batch = min(
    math.ceil(_LATENCY / cost.of_one_step(nest, loop.body)),
    words // sum(_words(nest, x) for x in reads),
    most,
    axis.size,
  )
  streams = {x: _Stream(x, batch, threaded) for x in reads}
  batches, rest = divmod(axis.size, batch)
  slot, last_whole = ir.Axis(batch, "a"), (batches - 1) * batch
  takes = tuple(x.take(slot) for x in streams.values())
  parts = [(range(0, axis.size, batch), ir.For(takes, slot, unroll=batch))]
  for steps, count in (
    (range(0, last_whole, batch), batch),
    (range(last_whole, last_whole + batch, batch), rest),
  ):
    if steps and count:
      parts.append((steps, _loads(streams.values(), axis, count, batch)))
  early = (ir.AtSteps((part,), axis, steps) for steps, part in parts)
  change = lambda x: streams[x].now(axis) if x in streams else x
  body = ir.substituted(loop.body, lambda op: [op.mapped(change)])
  yield _loads(streams.values(), axis, batch, None)
  yield loop.replace(body=(*early, *body), unroll=batch)


def lookahead(nest: ir.Program) -> ir.Program:
  threaded = [x.axis for x in nest.loops if isinstance(x, ir.ThreadFor)]

  def visit(body: ir.Body) -> Iterator[ir.Op | ir.Scope]:
    for item in body:
      if isinstance(item, ir.Op):
        yield item
      elif distribute.is_counted(item):
        yield from _pipelined(nest, item, threaded)
      else:
        yield item.replace(body=tuple(visit(item.body)))

  return nest.replace(body=tuple(visit(nest.body)))
