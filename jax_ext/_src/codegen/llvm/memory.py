"""Emits loads and stores of vectors, at any stride."""

from collections.abc import Sequence
import dataclasses

import numpy as np

from .. import ir
from ..ir.expression import BOOL
from ..target import AVX512
from ..target import GPU
from . import llvm_ir
from .llvm_ir import Function
from .llvm_ir import Vector

_BYTE = np.dtype(np.uint8)


@dataclasses.dataclass(frozen=True)
class Pointer:
  """The address of an element. Memory holds each bool as a byte.

  Attributes:
    alignment: In bytes, if it is known to be more than the element's.
  """

  function: Function
  dtype: np.dtype
  name: str
  alignment: int = 1

  @property
  def _stored(self) -> np.dtype:
    return _BYTE if self.dtype == BOOL else self.dtype

  def __str__(self) -> str:
    return f"ptr {self.name}, align {max(self.alignment, self.dtype.itemsize)}"

  def __add__(self, elements: int | str) -> "Pointer":
    if elements == 0:
      return self
    element = llvm_ir.element_type(self._stored)
    text = f"getelementptr inbounds {element}, ptr {self.name}, i64 {elements}"
    return Pointer(self.function, self.dtype, self.function.compute(text))

  def prefetch(self, elements: int, level: int) -> None:
    """Asks for a line, which may be outside the array, in L1 or in L2."""
    f, offset = self.function, elements * self.dtype.itemsize
    f.module.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
    line = f.compute(f"getelementptr i8, ptr {self.name}, i64 {offset}")
    hints = f"i32 0, i32 {4 - level}, i32 1"
    f.emit(f"call void @llvm.prefetch.p0(ptr {line}, {hints})")

  def _pieces(self, width: int) -> list[tuple["Pointer", range]]:
    """Cuts a GPU's vector into aligned pieces, if LLVM would cut it finer."""
    if self.function.module.target is not GPU or width.bit_count() == 1:
      return []
    size = min(
      self.alignment // self.dtype.itemsize, 1 << (width.bit_length() - 1)
    )
    starts = range(0, width, size) if size > 1 else ()
    alignment = size * self.dtype.itemsize
    return [
      (
        dataclasses.replace(self + i, alignment=alignment),
        range(i, min(i + size, width)),
      )
      for i in starts
    ]

  def load_bits(self, width: int) -> Vector:
    if pieces := self._pieces(width):
      return joined([at.load_bits(len(own)) for at, own in pieces])
    dtype = self._stored
    llvm_type = llvm_ir.vector_type(llvm_ir.element_type(dtype), width)
    return self.function.vector(dtype, width, f"load {llvm_type}, {self}")

  def store_bits(self, x: Vector) -> None:
    for at, own in (pieces := self._pieces(x.width)):
      at.store_bits(self.function.shuffle(own, x))
    if not pieces:
      self.function.emit(f"store {x}, {self}")

  def _masked(self, verb: str, width: int) -> tuple[str, str]:
    """Returns the intrinsic that moves some elements, and its vector's type."""
    kind = "f" if self.dtype.kind == "f" else "i"
    name = f"@llvm.masked.{verb}.v{width}{kind}{8 * self.dtype.itemsize}.p0"
    return name, llvm_ir.vector_type(llvm_ir.element_type(self.dtype), width)

  def load_masked(self, mask: Vector) -> Vector:
    """Reads only the elements where `mask` is true. The others are zero."""
    f, (name, vector) = self.function, self._masked("load", mask.width)
    f.module.declare(
      f"declare {vector} {name}(ptr, i32, {mask.type}, {vector})"
    )
    args = f"ptr {self.name}, i32 1, {mask}, {vector} zeroinitializer"
    return f.vector(self.dtype, mask.width, f"call {vector} {name}({args})")

  def store_masked(self, x: Vector, mask: Vector) -> None:
    f, (name, vector) = self.function, self._masked("store", x.width)
    f.module.declare(f"declare void {name}({vector}, ptr, i32, {mask.type})")
    f.emit(f"call void {name}({x}, ptr {self.name}, i32 1, {mask})")

  def load(self, width: int, stride: int) -> Vector:
    f = self.function
    if width == 1 or stride == 0:
      x = splat(self.load_bits(1), width)
    elif stride == 1:
      x = self.load_bits(width)
    elif stride == -1:
      x = f.shuffle(range(width)[::-1], (self + (1 - width)).load_bits(width))
    elif stride == 2 and f.module.target is not GPU:
      x = f.shuffle(range(0, 2 * width, 2), self.load_bits(2 * width - 1))
    else:
      x = _packed([(self + i * stride).load_bits(1) for i in range(width)])
    return x.ne(0) if self.dtype == BOOL else x  # type: ignore[return-value]

  def load_interleaved(
    self, width: int, stride: int, starts: Sequence[int]
  ) -> list[Vector]:
    """Returns `(self + start).load(width, stride)` for each start < stride."""
    span = self.load_bits((width - 1) * stride + max(starts) + 1)
    parts = _deinterleaved(_resized(span, width * stride), stride)
    return [parts[i].ne(0) if self.dtype == BOOL else parts[i] for i in starts]  # type: ignore[misc]

  def _store_every_other(self, x: Vector) -> None:
    f, places = self.function, range(2 * x.width)
    wide = f.shuffle([i // 2 for i in places], x)
    flags = ", ".join(f"i1 {str(i % 2 == 0).lower()}" for i in places)
    mask = Vector(f, BOOL, wide.width, f"<{flags}>")
    dataclasses.replace(self, dtype=x.dtype).store_masked(wide, mask)

  def store(self, x: Vector, stride: int) -> None:
    f = self.function
    if self.dtype == BOOL:
      x = f.record("cast", [x], _BYTE)  # type: ignore[assignment]
    if x.width == 1 or stride == 1:
      self.store_bits(x)
    elif stride == 2 and f.module.target is AVX512:
      self._store_every_other(x)
    else:
      for i in range(x.width):
        (self + i * stride).store_bits(f.shuffle([i], x))


def _packed(scalars: Sequence[Vector]) -> Vector:
  """Returns the vector of these elements. A single one may be a vector."""
  first, width = scalars[0], len(scalars)
  if width == 1:
    return first
  x = Vector(first.builder, first.dtype, width, "poison")
  for i, element in enumerate(scalars):
    text = f"insertelement {x}, {element}, i32 {i}"
    x = first.builder.vector(x.dtype, width, text)
  return x


def splat(x: Vector, width: int) -> Vector:
  # Expansions have shortcuts for constants, which must not depend on the width.
  if x.number is not None:
    return x.builder.full(x.number, x.dtype, width)
  return x if x.width == width else x.builder.shuffle([0] * width, x)


def _resized(x: Vector, width: int) -> Vector:
  """Returns the first elements of `x`. Those past its end repeat the last."""
  if x.width == width:
    return x
  return x.builder.shuffle([min(i, x.width - 1) for i in range(width)], x)


def joined(pieces: Sequence[Vector]) -> Vector:
  """Returns the elements of all the vectors, in order."""
  if len(pieces) == 1 or all(x.width == 1 for x in pieces):
    return _packed(pieces)
  half = (len(pieces) + 1) // 2
  a, b = joined(pieces[:half]), joined(pieces[half:])
  wide = max(a.width, b.width)
  picks = [*range(a.width), *range(wide, wide + b.width)]
  return a.builder.shuffle(picks, _resized(a, wide), _resized(b, wide))


def _deinterleaved(x: Vector, count: int) -> list[Vector]:
  """Returns `x[i::count]` for each i."""
  step = 2 if count % 2 == 0 else count
  parts = [x.builder.shuffle(range(i, x.width, step), x) for i in range(step)]
  if step == count:
    return parts
  halves = (_deinterleaved(part, count // 2) for part in parts)
  return [part for pair in zip(*halves) for part in pair]


def interleaved(parts: Sequence[Vector]) -> Vector:
  """Undoes `_deinterleaved`."""
  if len(parts) > 2 and len(parts) % 2 == 0:
    parts = [interleaved(parts[::2]), interleaved(parts[1::2])]
  count, width = len(parts), parts[0].width
  picks = [n * width + i for i in range(width) for n in range(count)]
  return parts[0].builder.shuffle(picks, joined(parts))


def _read_rows(
  source: Pointer, stride: int, rows: int, columns: int
) -> list[Vector]:
  """Returns the block, padded to powers of two, in vectors of its long side."""
  f, tall, wide = (
    source.function,
    ir.next_power_of_two(rows),
    ir.next_power_of_two(columns),
  )
  size = max(tall, wide)
  if stride == columns < size:
    block = source.load_bits(rows * columns)
    picks = [
      min(r, rows - 1) * columns + min(c, columns - 1)
      for r in range(tall)
      for c in range(wide)
    ]
    return [
      f.shuffle(picks[i : i + size], block) for i in range(0, len(picks), size)
    ]
  loaded = [
    _resized((source + r * stride).load_bits(columns), wide)
    for r in range(rows)
  ]
  loaded += loaded[-1:] * (tall - rows)
  count = size // wide
  return [joined(loaded[i : i + count]) for i in range(0, tall, count)]


def _write_rows(
  to: Pointer, stride: int, rows: int, columns: int, vectors: Sequence[Vector]
) -> None:
  """Undoes `_read_rows`."""
  f, wide, size = to.function, ir.next_power_of_two(columns), vectors[0].width
  together = size // wide if stride == columns else 1
  for first in range(0, rows, together):
    picks = [
      r * wide % size + c
      for r in range(first, min(rows, first + together))
      for c in range(columns)
    ]
    piece = f.shuffle(picks, vectors[first * wide // size])
    (to + first * stride).store_bits(piece)


def transpose(
  to: Pointer,
  to_stride: int,
  source: Pointer,
  source_stride: int,
  rows: int,
  columns: int,
) -> None:
  """Copies a block whose rows are contiguous to one whose columns are.

  Taking a list's even elements and then its odd ones rotates the bits of their
  positions by one, and interleaving its halves rotates them back. A few such
  rounds exchange the row's bits with the column's.
  """
  f = to.function
  vectors = _read_rows(source, source_stride, rows, columns)
  size, half = vectors[0].width, len(vectors) // 2
  for _ in range(len(vectors).bit_length() - 1):
    if columns <= rows:
      vectors = [
        f.shuffle(range(parity, 2 * size, 2), a, b)
        for parity in (0, 1)
        for a, b in zip(vectors[::2], vectors[1::2])
      ]
    else:
      vectors = [
        f.shuffle([start + i // 2 + i % 2 * size for i in range(size)], a, b)
        for a, b in zip(vectors[:half], vectors[half:])
        for start in (0, size // 2)
      ]
  _write_rows(to, to_stride, columns, rows, vectors)
