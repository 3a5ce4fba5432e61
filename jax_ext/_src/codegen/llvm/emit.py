"""Emits a nest as LLVM IR, for a loop or a region, and for a CPU or a GPU."""

from collections.abc import Mapping
import functools
import math
from typing import Any

from .. import ir
from ..ir import expression
from ..passes import allocate
from ..target import GPU
from . import library
from . import llvm_ir
from . import memory
from .arrays import ArrayEmitter
from .arrays import Run
from .arrays import Span
from .llvm_ir import Vector
from .loops import all_of
from .loops import LoopEmitter

# These work on a float's bits. As a scalar, that would travel to the integer
# registers and back, so a CPU computes them sooner as a vector of two.
_ON_BITS = frozenset("exp log log1p max min pow sin".split())


class _Emitter:
  """Emits the operations of one nest."""

  def __init__(
    self,
    function: llvm_ir.Function,
    allocation: allocate.Allocation,
    outside: Mapping[ir.Array, memory.Pointer],
    task: Vector,
  ) -> None:
    self._f = function
    read = lambda x: self._arrays.load(ir.Op((), ()), x, Span())
    self.loops = LoopEmitter(function, allocation.nest, task, self._emit, read)
    self._arrays: ArrayEmitter = ArrayEmitter(self.loops, allocation, outside)

  def _emit(self, op: ir.Op) -> None:
    span, *other = spans = self._arrays.spans(op)
    match op:
      case ir.Call():
        self._call(op)
      case ir.Prefetch():
        self._prefetch(op, spans)
      case ir.Scatter():
        self._scatter(op, span)
      case ir.Accumulate():
        self._accumulate(op, span)
      case ir.Vote():
        self._vote(op, span)
      case ir.Empty() if self._arrays.is_in_memory(op.result.array):
        pass
      case ir.Deinterleave():
        self._deinterleave(op, span)
      case ir.Interleave():
        runs = [
          x._replace(stride=1) for x in self._arrays.runs(op, op.result, span)
        ]
        x = memory.interleaved(self._operands(op, span))
        self._arrays.store_runs(op.result, runs, x, span)
      case _ if other:
        self._transpose(op, spans)
      case _:
        self._arrays.store(op, op.result, self._value(op, span), span)

  def _operands(self, op: ir.Op, span: Span) -> list[Any]:
    return [self._arrays.load(op, x, span) for x in op.operands]

  def _value(self, op: ir.Op, span: Span) -> Any:
    dtype = op.result.array.dtype
    match op:
      case ir.Elementwise():
        return self._elementwise(op, self._operands(op, span))
      case ir.Constant():
        return self._f.full(op.value, dtype, span.width)
      case ir.Iota():
        return self._iota(op, span)
      case ir.Gather():
        runs = self._indexed(op, op.operands[0], span)
        return memory.joined([at.load(n, stride) for at, n, stride in runs])
      case ir.HorizontalReduce():
        return self._horizontal_reduce(op, span).convert(dtype)
      case ir.AllReduce():
        return self._all_reduce(op)
    assert isinstance(op, ir.Copy), op
    return self._operands(op, span)[0]

  def _elementwise(self, op: ir.Elementwise, args: list[Vector]) -> Any:
    f, x = self._f, args[-1]
    apply = f.call if op.outlined else f.record
    if x.width > 1 or op.function not in _ON_BITS or f.module.target is GPU:
      return apply(op.function, args, op.attribute)
    wide = [memory.splat(y, 2) for y in args]
    return f.shuffle([0], apply(op.function, wide, op.attribute))  # type: ignore[arg-type]

  def _iota(self, op: ir.Iota, span: Span) -> Any:
    f, loops, dtype = self._f, self.loops, op.result.array.dtype
    index = op.index or ir.Index.of(op.axes[0])
    step, runs = index.factor(span.axis), []
    for n in range(span.runs):
      first: Any = f.full(index.offset, dtype, 1)
      for key, factor in index.terms:
        if not isinstance(key, ir.Offset):
          starts = loops.starts(key)
          first += loops.scalar(starts[n % len(starts)], dtype) * factor
      ramp = memory.joined(
        [f.full(i * step, dtype, 1) for i in range(span.length)]
      )
      runs.append(memory.splat(first, span.length) + ramp)
    total: Any = memory.joined(runs)
    for n, x in enumerate(self._operands(op, span)):
      total += x.convert(dtype) * index.factor(ir.Offset(n))
    if step == 1 and not any(span.axis in x.keys() for x in op.operands):
      multiple = self._arrays.multiple(index.offset, dict(index.terms), span)
      total.counts_up = math.gcd(multiple, span.length)
    return total

  def _indexed(self, op: ir.Op, access: ir.Access, span: Span) -> list[Run]:
    scalarised = span.axis is not None and op.is_scalarised(span.axis)
    return self._arrays.runs(op, access, span, scalarised)

  def _scatter(self, op: ir.Op, span: Span) -> None:
    new, valid = (self._arrays.load(op, x, span) for x in op.operands[:2])
    update: Any = new.convert(op.result.array.dtype)
    runs = self._indexed(op, op.result, span)
    # On a CPU, a branch spares a whole vector the load of its old elements.
    is_uniform = span.axis not in op.operands[1].keys() and runs[0].length > 1
    with self.loops.when(self._f.shuffle([0], valid) if is_uniform else None):
      for n, (at, length, stride) in enumerate(runs):
        own = range(n * length, (n + 1) * length)
        x: Any = self._f.shuffle(own, update)
        old: Any = at.load(length, stride)
        if op.combine != "set":
          x = expression.apply(op.combine, old, x)
        if not is_uniform:
          x = expression.select(self._f.shuffle(own, valid), x, old)
        at.store(x, stride)

  def _vote(self, op: ir.Op, span: Span) -> None:
    so_far = self._arrays.load(op, op.result, Span())
    own = self._f.any(all_of(self._operands(op, span)))
    self._arrays.store(op, op.result, so_far | own, Span())

  def _masked(self, op: ir.Op, x: Any) -> Any:
    """Returns a reduction's terms, with the identity in inactive runs."""
    always = self._f.full(True, expression.BOOL, 1)
    for trip in (self.loops.trips[axis] for axis in op.reduced):
      if any(flag is not None for flag in trip.active):
        flags = (always if flag is None else flag for flag in trip.active)
        mask = memory.joined([memory.splat(y, trip.length) for y in flags])
        x = expression.select(mask, x, ir.identity(op.combine, x.dtype))
    return x

  def _accumulate(self, op: ir.Op, span: Span) -> None:
    (array, indices), terms = op.result, self._operands(op, span)
    widens = op.order is ir.Order.ANY and terms[0].dtype != array.dtype
    if widens and len(terms) == 2:  # One conversion is cheaper than two.
      terms = [terms[0] * terms[1]]
    terms = [self._masked(op, x).convert(array.dtype) for x in terms]
    # A vector with more elements than there are slots goes in piece by piece.
    size = span.width
    if indices and isinstance(array.axes[-1], ir.SlotAxis):
      size = array.axes[-1].size if indices[-1].factor(span.axis) else size
    for start in range(0, span.width, size):
      picks = range(start, min(start + size, span.width))
      own = [self._f.shuffle(picks, x) for x in terms]
      part = Span(span.axis, len(picks))
      total = self._arrays.load(op, op.result, part)
      args = ("muladd", *own, total) if own[1:] else (op.combine, total, *own)
      self._arrays.store(op, op.result, expression.apply(*args), part)  # type: ignore[arg-type]

  def _horizontal_reduce(self, op: ir.Op, span: Span) -> Any:
    array, (*kept, _) = op.operands[0]
    slots, f = array.axes[-1], self._f
    combine = functools.partial(expression.apply, op.combine)
    total: Any
    if span.axis is None:
      total = self._arrays.load(op, array.whole(), Span(slots, slots.size))
      while half := total.width // 2:
        total = combine(
          *(f.shuffle(range(i, i + half), total) for i in (0, half))
        )
    else:
      each = (
        ir.Access(array, (*kept, ir.Index((), i))) for i in range(slots.size)
      )
      terms: list[Any] = [self._arrays.load(op, x, span) for x in each]
      while half := len(terms) // 2:
        terms = list(map(combine, terms, terms[half:]))
      (total,) = terms
    return (
      total + 0.0 if (op.combine, op.order) == ("add", ir.Order.TREE) else total
    )

  def _all_reduce(self, op: ir.Op) -> Any:
    x, team = self._masked(op, *self._operands(op, Span())), self.loops.team
    loops: Any = (self.loops.trips[axis].loop for axis in op.reduced)
    assert team
    bits = sum(loop.bits for loop in loops) if op.reduced else team.size - 1
    if op.order is not ir.Order.TREE:
      return team.reduce(x, op.combine, bits)
    # By halves, the threads that are furthest apart combine first.
    for n in reversed(range(bits.bit_length())):
      x = team.reduce(x, op.combine, bits & 1 << n)
    return x + 0.0 if op.combine == "add" else x

  def _deinterleave(self, op: ir.Deinterleave, span: Span) -> None:
    runs = [
      at.load_interleaved(length, stride, op.starts)
      for at, length, stride in self._arrays.runs(op, op.operands[0], span)
    ]
    for result, parts in zip(op.results, zip(*runs)):
      self._arrays.store(op, result, memory.joined(parts), span)

  def _first(self, access: ir.Access) -> tuple[memory.Pointer, dict[Any, int]]:
    """Returns the address of an access's first element, and its strides."""
    (start,), strides, _ = self._arrays.locate(access, Span())
    return self._arrays.pointer(access.array, start), strides

  def _transpose(self, op: ir.Op, spans: list[Span]) -> None:
    (to, to_strides), (source, strides) = map(self._first, op.accesses)
    # With a stride of 1 along both, one of them is a single element.
    columns, rows = sorted(
      spans, key=lambda x: (strides[x.axis] != 1, to_strides[x.axis] == 1)
    )
    owner = (
      None if op.writes[0].is_private else self.loops.is_owner(op.result, None)
    )
    with self.loops.when(owner):
      to_stride, stride = to_strides[columns.axis], strides[rows.axis]
      memory.transpose(to, to_stride, source, stride, rows.width, columns.width)

  def _prefetch(self, op: ir.Prefetch, spans: list[Span]) -> None:
    (at, strides), offsets = self._first(op.operands[0]), {0}
    for axis, length, _ in spans:
      offsets = {
        x + i * strides.get(axis, 0) for x in offsets for i in range(length)
      }
    per_line = allocate.CACHE_LINE // at.dtype.itemsize
    for line in sorted({offset // per_line for offset in offsets}):
      at.prefetch(op.distance + line * per_line, op.level)

  def _call(self, op: ir.Call) -> None:
    loops = self.loops
    counts = {
      axis: loops.scalar(1 if axis in loops.trips else loops.count(axis))
      for axis in op.covered
    }
    library.call(self._f, op, list(map(self._first, op.accesses)), counts)


def emit(
  function: llvm_ir.Function,
  allocation: allocate.Allocation,
  outside: Mapping[ir.Array, memory.Pointer],
  task: Vector,
) -> None:
  """Adds one thread's work on one task to a function.

  Args:
    function: It has the pointer `%scratch`, and on a CPU also `%library`.
    allocation: The nest, and where its private arrays live.
    outside: The first element of each other array.
    task: The task's number, in the unsigned dtype that all positions take.
  """
  _Emitter(function, allocation, outside, task).loops.run(allocation.nest.body)
