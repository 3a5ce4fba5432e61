"""Emits a stage as the work of some blocks of GPU threads.

A team of up to a block of threads takes a row, with neighbouring threads on
neighbouring columns. All threads of a block run every loop equally often, so
that they meet at each shuffle and barrier. One that has no element reads a
valid position instead, and writes nothing.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import math
from typing import Any

from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import gpu
from jaxlib.mlir.dialects import memref
import numpy as np

from . import gpu_scalars as scalars
from . import graph
from .gpu_scalars import const
from .gpu_scalars import convert
from .gpu_scalars import Scalar
from .gpu_scalars import select
from .graph import I32
from .graph import I64
from .graph import U32
from .stage import Axes
from .stage import Output
from .stage import Phase
from .stage import Stage

THREADS, _WARP = 256, 32
# Shared memory has two words for each warp.
SHARED_WORDS = 2 * THREADS // _WARP
# Several loads in flight per thread hide the latency of memory.
_COLUMNS_PER_THREAD = 4
# Within these a row stays in registers between sweeps, and is read only once.
_MAX_UNROLLED_STEPS, _MAX_UNROLLED_INSTRUCTIONS = 16, 1024
# Each part of a group has its own sums, which one thread then adds up.
_MAX_SUM_PARTS, _MIN_SUM_ROWS = 512, 16

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _ceil_div(a: int, b: int) -> int:
  return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Geometry:
  """How a stage is spread over threads.

  Attributes:
    team: The threads that share a row, a power of two.
    steps: The columns that each of them takes.
    strips: The teams side by side on a row. Only one if the stage reduces rows.
    groups: Without sums, all rows form one group.
    rows: The rows of each group.
    parts: The teams that share those, taking every `parts`-th row each.
  """

  team: int
  steps: int
  strips: int
  groups: int
  rows: int
  parts: int

  @classmethod
  def of(cls, stage: Stage) -> "Geometry":
    wanted = _ceil_div(stage.width, _COLUMNS_PER_THREAD)
    team = min(THREADS, 1 << (wanted - 1).bit_length())
    steps = _ceil_div(stage.width, team)
    if not any(at.reduces for at in stage.instructions):
      steps = min(steps, _COLUMNS_PER_THREAD)
    groups = math.prod(stage.sizes[: stage.first_row])
    rows = parts = stage.size // stage.width // groups
    if any(out.summed for out in stage.outputs):
      parts = min(_MAX_SUM_PARTS, _ceil_div(rows, _MIN_SUM_ROWS))
    strips = _ceil_div(stage.width, team * steps)
    return cls(team, steps, strips, groups, rows, parts)

  @property
  def blocks(self) -> int:
    return self.strips * _ceil_div(
      self.groups * self.parts * self.team, THREADS
    )


@dataclasses.dataclass(frozen=True)
class Buffer:
  """A flat memref. With several parts, the array is the sum of that many."""

  ref: ir.Value
  dtype: np.dtype
  parts: int = 1

  @staticmethod
  def _index(offset: Scalar) -> list[ir.Value]:
    return [arith.index_cast(ir.IndexType.get(), offset.value)]

  def load(self, offset: Scalar) -> Scalar:
    stored = Scalar(memref.load(self.ref, self._index(offset)), self.dtype)
    return convert(stored, graph.computed_as(self.dtype))

  def store(self, x: Scalar, offset: Scalar) -> None:
    memref.store(convert(x, self.dtype).value, self.ref, self._index(offset))


@dataclasses.dataclass
class _Point:
  """A thread's place in the stage, and the values that it has there."""

  coordinates: list[Scalar]
  valid: Scalar
  values: dict[int, Scalar]


def _identity(kind: str, dtype: np.dtype) -> Scalar:
  limits = (-np.inf, np.inf)
  if dtype.kind != "f":
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max
  neutral = {"sum": 0, "prod": 1, "max": limits[0], "min": limits[1]}
  return const(neutral[kind], dtype)


def _unravel(position: Scalar, sizes: Sequence[int]) -> list[Scalar]:
  coordinates = []
  for size in sizes[:0:-1]:
    coordinates.append(position % size)
    position //= size
  return [position, *coordinates[::-1]][: len(sizes)]


def _shuffle(x: Scalar, distance: int) -> Scalar:
  """Returns `x` from the lane whose number differs in the bit `distance`."""

  def word(w: Scalar) -> Scalar:
    offset, width = (const(n, I32).value for n in (distance, _WARP))
    op = gpu.ShuffleOp(w.value, offset, width, gpu.ShuffleMode.XOR)
    return Scalar(op.results[0], U32)

  return scalars.from_words([word(w) for w in scalars.to_words(x)], x.dtype)


class Emitter:
  """Emits one stage, for the thread `thread` of the stage's block `block`."""

  def __init__(
    self,
    stage: Stage,
    inputs: Mapping[Any, Buffer],
    outputs: Mapping[Any, Buffer],
    origin: Buffer | None,
    shared: Buffer,
    block: Scalar,
    thread: Scalar,
  ) -> None:
    self.stage, self.geometry = stage, (geometry := Geometry.of(stage))
    self.inputs, self.outputs, self.origin = inputs, outputs, origin
    self.shared, self.thread = shared, thread
    self.unrolled = geometry.steps <= min(
      _MAX_UNROLLED_STEPS, _MAX_UNROLLED_INSTRUCTIONS // len(stage.instructions)
    )
    team = block // geometry.strips * (THREADS // geometry.team)
    team += thread // geometry.team
    self.group, self.part = team // geometry.parts, team % geometry.parts
    self.first_column = (
      block % geometry.strips * (geometry.team * geometry.steps)
    )
    self.first_column += thread % geometry.team

  def _position(self, value: int) -> Scalar:
    return const(value, self.thread.dtype)

  def emit(self) -> None:
    rounds = _ceil_div(self.geometry.rows, self.geometry.parts)
    scalars.loop(self._position(rounds), self._row)

  def _row(self, round_number: Scalar, _: Any) -> list[Scalar]:
    stage, geometry = self.stage, self.geometry
    index = round_number * geometry.parts + self.part
    valid = (index < geometry.rows) & (self.group < geometry.groups)
    position = select(valid, self.group * geometry.rows + index, 0)
    row = _Point(
      _unravel(position, stage.sizes[: stage.first_column]), valid, {}
    )
    first = round_number < 1
    columns = [
      self._column(row, self._position(step))
      for step in range(geometry.steps if self.unrolled else 0)
    ]
    for phase in stage.phases(len(stage.instructions) if self.unrolled else 0):
      if phase.wide:
        self._sweep(phase, row, columns, first)
        continue
      for i in phase.instructions:
        row.values[i] = self._compute(i, row, row.values)
      # Every thread of the row has these values, and the first writes them.
      writer = dataclasses.replace(row, valid=valid & (self.first_column < 1))
      for n in phase.outputs:
        self._write(stage.outputs[n], writer, row.values, first)
    return []

  def _column(self, row: _Point, step: Scalar) -> _Point:
    column = self.first_column + step * self.geometry.team
    inside = column < self.stage.width
    sizes = self.stage.sizes[self.stage.first_column :]
    coordinates = row.coordinates + _unravel(select(inside, column, 0), sizes)
    return _Point(coordinates, row.valid & inside, {})

  def _sweep(
    self, phase: Phase, row: _Point, columns: Sequence[_Point], first: Scalar
  ) -> None:
    code = self.stage.instructions
    kinds = {
      i: code[i].op.removeprefix("reduce_")
      for i in phase.instructions
      if code[i].reduces
    }

    def visit(point: _Point, totals: Sequence[Scalar]) -> list[Scalar]:
      values = point.values
      values.update(row.values)
      for i in phase.instructions:
        if i not in kinds and i not in values:
          values[i] = self._compute(i, point, values)
      for n in phase.outputs:
        self._write(self.stage.outputs[n], point, values, first)
      return [
        select(
          point.valid,
          scalars.apply(_COMBINERS[kind], total, values[code[i].args[0]]),
          total,
        )
        for (i, kind), total in zip(kinds.items(), totals)
      ]

    totals = [_identity(kind, code[i].dtype) for i, kind in kinds.items()]
    for point in columns:
      totals = visit(point, totals)
    if not self.unrolled:
      totals = scalars.loop(
        self._position(self.geometry.steps),
        lambda step, state: visit(self._column(row, step), state),
        totals,
      )
    for (i, kind), total in zip(kinds.items(), totals):
      row.values[i] = self._across_team(_COMBINERS[kind], total)

  def _across_team(self, op: str, x: Scalar) -> Scalar:
    """Combines `x` over a row's threads, and gives each the same bits."""
    team = self.geometry.team
    for bit in range(min(team, _WARP).bit_length() - 1):
      x = scalars.apply(op, x, _shuffle(x, 1 << bit))
    if team <= _WARP:
      return x
    warp, warps = self.thread // _WARP, team // _WARP
    words = list(enumerate(scalars.to_words(x)))

    def publish() -> None:
      for k, word in words:
        self.shared.store(word, warp * 2 + k)

    scalars.when(self.thread % _WARP < 1, publish)
    gpu.barrier()
    start = warp - warp % warps
    parts = [
      scalars.from_words(
        [self.shared.load((start + i) * 2 + k) for k, _ in words], x.dtype
      )
      for i in range(warps)
    ]
    gpu.barrier()
    return functools.reduce(functools.partial(scalars.apply, op), parts)

  def _offset(self, point: _Point, axes: Axes) -> Scalar:
    offset = self._position(0)
    for axis in axes:
      offset = offset * self.stage.sizes[axis] + point.coordinates[axis]
    return offset

  def _index(self, point: _Point, axis: int) -> Scalar:
    """Returns the index along an axis of the whole array, on all devices."""
    index = convert(point.coordinates[axis], I64)
    if self.origin:
      index += convert(self.origin.load(self._position(axis)), I64)
    return index

  def _compute(
    self, i: int, point: _Point, values: Mapping[int, Scalar]
  ) -> Scalar:
    at = self.stage.instructions[i]
    if at.args:
      return scalars.apply(at.op, *(values[arg] for arg in at.args))
    if at.op == "const":
      return const(np.frombuffer(at.detail, at.dtype)[0], at.dtype)
    if at.op == "iota":
      return convert(self._index(point, at.detail), at.dtype)
    read = self.stage.inputs[at.detail if at.op == "load" else at.detail[0]]
    buffer, offset = self.inputs[read.source], self._offset(point, read.axes)
    if at.op == "random":
      _, stream, strides = at.detail
      index = const(0, I64)
      for axis, stride in enumerate(strides):
        if stride:
          index += self._index(point, axis) * stride
      seed = [buffer.load(offset * 2 + word) for word in range(2)]
      return scalars.draw(stream, seed, index, at.dtype)
    if buffer.parts == 1:
      return buffer.load(offset)
    size = math.prod(self.stage.shape(read.axes))
    return scalars.loop(
      self._position(buffer.parts),
      lambda part, total: [total[0] + buffer.load(part * size + offset)],
      [const(0, at.dtype)],
    )[0]

  def _write(
    self,
    out: Output,
    point: _Point,
    values: Mapping[int, Scalar],
    first: Scalar,
  ) -> None:
    def write() -> None:
      buffer, x = self.outputs[out.root], values[out.value]
      offset = self._offset(point, out.axes)
      if out.summed:
        # Only this thread ever touches this sum.
        offset += self.part * math.prod(self.stage.shape(out.axes))
        x += select(first, 0, buffer.load(offset))
      buffer.store(x, offset)

    scalars.when(point.valid, write)
