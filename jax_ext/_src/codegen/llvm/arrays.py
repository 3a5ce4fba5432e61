"""Emits the reads and writes of a nest's operations."""

from collections.abc import Mapping, Sequence
import dataclasses
import math
from typing import Any, NamedTuple

from .. import ir
from ..ir import expression
from ..passes import allocate
from . import memory
from . import team
from .llvm_ir import Vector
from .loops import all_of
from .loops import LoopEmitter
from .loops import Position
from .loops import weighted_sum
from .memory import Pointer


class Span(NamedTuple):
  """The elements that an operation works on at once: runs along an axis."""

  axis: ir.Axis | None = None
  length: int = 1
  runs: int = 1

  @property
  def width(self) -> int:
    return self.length * self.runs


class Location(NamedTuple):
  """Where an access is in its array, apart from what its `Offset`s add.

  Attributes:
    starts: The position of each run's first element.
    strides: How far one step of each key moves.
    multiple: A divisor of each start, with any offsets.
  """

  starts: list[Position]
  strides: dict[Any, int]
  multiple: int


class Run(NamedTuple):
  """Elements that one load or store can move."""

  first: Pointer
  length: int
  stride: int


class ArrayEmitter:
  """The arrays that a thread can see, from where its loops are."""

  def __init__(
    self,
    loops: LoopEmitter,
    allocation: allocate.Allocation,
    outside: Mapping[ir.Array, Pointer],
  ) -> None:
    self._loops, self._placements = loops, allocation.placements
    self._outside = outside
    self._slots: dict[tuple[ir.Array, object], str] = {}
    self._registers: dict[ir.Array, Vector] = {}

  def _base(self, array: ir.Array) -> Pointer:
    f, placement = self._loops.function, self._placements.get(array)
    if placement is None:
      return self._outside[array]
    if placement.storage is allocate.Storage.TEAM:
      offset = team.REDUCTION_BYTES + placement.offset
      return Pointer(f, array.dtype, f.address(team.shared_memory(f), offset))
    if placement.storage is allocate.Storage.SCRATCH:
      start: Any = placement.offset
      if placement.copies > 1:
        start = (self._loops.share * placement.padded_bytes + start).name
      return Pointer(f, array.dtype, f.address("%scratch", start))
    if (array, f.frame) not in self._slots:
      self._slots[array, f.frame] = f.slot(f"[{placement.nbytes} x i8]")
    return Pointer(f, array.dtype, self._slots[array, f.frame])

  def is_in_memory(self, array: ir.Array) -> bool:
    """Whether LLVM cannot see that the array is read before it is written."""
    placement = self._placements.get(array)
    return placement is None or placement.storage is allocate.Storage.SCRATCH

  def _is_register(self, array: ir.Array) -> bool:
    placement = self._placements.get(array)
    return (
      placement is not None and placement.storage is allocate.Storage.REGISTER
    )

  def spans(self, op: ir.Op) -> list[Span]:
    """Returns an operation's vector, or the two sides of its transpose."""
    found = []
    for axis in op.vector:
      trip = self._loops.trips.get(axis)
      if trip and trip.loop.kind is not ir.LoopKind.SERIAL:
        found.append(Span(axis, trip.length, len(trip.starts)))
      elif not trip and isinstance(axis, ir.SlotAxis):
        found.append(Span(axis, axis.size))
    return found or [Span()]

  def locate(self, access: ir.Access, span: Span) -> Location:
    loops, placement = self._loops, self._placements.get(access.array)
    own_strides = placement.strides if placement else access.array.strides
    strides: dict[Any, int] = {}
    constant, terms = 0, list[tuple[Sequence[Position], int]]()
    for own, index, stride in zip(
      access.array.axes, access.indices, own_strides
    ):
      constant += index.offset * stride
      for key, factor in index.terms:
        strides[key] = strides.get(key, 0) + factor * stride
        if isinstance(own, ir.SlotAxis):
          terms.append(([loops.slot(key, own)], stride))
        elif placement and own is key:
          # A private array holds only the thread's share of such an axis.
          if key in loops.trips and key not in placement.contracted:
            terms.append(([loops.trips[key].local], factor * stride))
          if key not in placement.grouped and key not in placement.contracted:
            terms += [([x], factor * stride) for x in loops.offsets[key]]
        elif not isinstance(key, ir.Offset):
          terms.append((loops.starts(key), factor * stride))
    starts = [
      weighted_sum(*((x[n % len(x)], step) for x, step in terms), (constant, 1))
      for n in range(1 if placement else span.runs)
    ]
    return Location(starts, strides, self.multiple(constant, strides, span))

  def multiple(
    self, offset: int, strides: Mapping[Any, int], span: Span
  ) -> int:
    """Returns a divisor of an affine function at the start of every run."""
    trip = self._loops.trips.get(span.axis)  # type: ignore[arg-type]
    grain = trip.loop.width if trip else 1
    steps = (n * grain if key is span.axis else n for key, n in strides.items())
    return math.gcd(offset, *steps)

  def pointer(
    self, array: ir.Array, position: Position, multiple: int = 1
  ) -> Pointer:
    base = self._base(array)
    if not isinstance(position, int):
      position = position.convert(expression.U64).name
    alignment = math.gcd(base.alignment, multiple * array.dtype.itemsize)
    return dataclasses.replace(base + position, alignment=alignment)

  def runs(
    self, op: ir.Op, access: ir.Access, span: Span, scalarised: bool = False
  ) -> list[Run]:
    """Returns the memory of an access, in the order of its elements."""
    loops, (starts, strides, multiple) = self._loops, self.locate(access, span)
    length, stride = span.width // len(starts), strides.get(span.axis, 0)
    offsets = [
      (self.load(op, op.operands[key.operand], span), step)
      for key, step in strides.items()
      if isinstance(key, ir.Offset)
    ]
    if scalarised:
      starts = [
        weighted_sum((x, 1), (i, stride)) for x in starts for i in range(length)
      ]
      length = multiple = 1
    found = []
    for n, start in enumerate(starts):
      own = (
        (loops.scalar(loops.function.shuffle([n * length], x)), step)
        for x, step in offsets
      )
      position = weighted_sum((start, 1), *own)
      found.append(
        Run(self.pointer(access.array, position, multiple), length, stride)
      )
    return found

  def load(self, op: ir.Op, access: ir.Access, span: Span) -> Vector:
    if self._is_register(access.array):
      return memory.splat(self._registers[access.array], span.width)
    if isinstance(span.axis, ir.SlotAxis) and (
      turn := access.indices[-1].offset
    ):
      x = self.load(op, access.array.whole(), span)
      return x.builder.shuffle(
        [(turn + i) % x.width for i in range(x.width)], x
      )
    runs = self.runs(op, access, span)
    return memory.joined(
      [at.load(length, stride) for at, length, stride in runs]
    )

  def store(self, op: ir.Op, access: ir.Access, x: Vector, span: Span) -> None:
    if self._is_register(access.array):
      self._registers[access.array] = x
    else:
      self.store_runs(access, self.runs(op, access, span), x, span)

  def store_runs(
    self, access: ir.Access, runs: list[Run], x: Vector, span: Span
  ) -> None:
    """Stores equal shares of `x`. What others can see has a single writer."""
    loops, share = self._loops, x.width // len(runs)
    conditions: list[Any] = [None] * len(runs)
    if not access.array.is_private:
      owner = loops.is_owner(access, span.axis)
      active = loops.trips[span.axis].active if span.axis else [None]
      conditions = [all_of([owner, flag]) for flag in active]
    for n, (run, condition) in enumerate(zip(runs, conditions, strict=True)):
      with loops.when(condition):
        own = range(n * share, (n + 1) * share)
        run.first.store(loops.function.shuffle(own, x), run.stride)
