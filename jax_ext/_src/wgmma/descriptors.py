"""How a matrix in shared memory is described to wgmma. Plain Python.

The hardware reads a matrix as atoms of 8 rows by `swizzle` bytes, each of them
contiguous. A 64-bit descriptor says where the first one is, and how far apart
they lie:

  bits  0-13  start address
  bits 16-29  leading offset: between atoms along M or N, if that is contiguous
  bits 32-45  stride offset: between one group of 8 rows and the next
  bits 62-63  swizzle

Addresses and offsets count units of 16 bytes.
"""

from collections.abc import Sequence
import dataclasses
import itertools

from . import isa

_ATOM_ROWS = 8
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
UNIT_BITS = 4
ADDRESS_MASK = 0x3FFFF


def check_swizzle(swizzle: int) -> None:
  if swizzle not in _SWIZZLE_CODES:
    raise ValueError(
      f"wgmma: swizzle={swizzle!r} is not one of {sorted(_SWIZZLE_CODES)}."
    )


def encode(*, start: int, leading: int, stride: int, swizzle: int) -> int:
  """Returns the descriptor with these fields, all given in bytes."""
  check_swizzle(swizzle)
  descriptor = _SWIZZLE_CODES[swizzle] << 62
  for value, position in ((start, 0), (leading, 16), (stride, 32)):
    if value % (1 << UNIT_BITS) or not 0 <= value <= ADDRESS_MASK:
      raise ValueError(
        f"wgmma: a descriptor cannot hold an offset of {value} bytes: it must "
        f"be a multiple of 16 below {ADDRESS_MASK + 1}."
      )
    descriptor |= value >> UNIT_BITS << position
  return descriptor


@dataclasses.dataclass(frozen=True)
class Axis:
  """One axis of a tiled matrix, with strides in bytes."""

  tiles: int
  tile_size: int
  tile_stride: int
  element_stride: int

  @property
  def size(self) -> int:
    return self.tiles * self.tile_size

  def offset(self, index: int) -> int:
    tile, element = divmod(index, self.tile_size)
    return tile * self.tile_stride + element * self.element_stride


@dataclasses.dataclass(frozen=True)
class SharedMatrix:
  """A tiled, swizzled operand that wgmma can read.

  Attributes:
    name: "a" or "b".
    mn: The axis that is not contracted: M for a, N for b.
    k: The contracted axis.
    itemsize: The bytes in an element.
    swizzle: The bytes in a row of an atom.
  """

  name: str
  mn: Axis
  k: Axis
  itemsize: int
  swizzle: int

  @classmethod
  def from_memref(
    cls,
    name: str,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
    *,
    itemsize: int,
    swizzle: int,
  ) -> "SharedMatrix":
    """Checks a memref's type, in elements; `offset` is None if dynamic."""
    if len(shape) != 4 or min(shape) < 1:
      raise ValueError(
        f"wgmma: {name} has shape {tuple(shape)}, but it must be tiled: (row "
        "tiles, column tiles, tile rows, tile columns), all positive."
      )
    rows, columns = (
      Axis(shape[i], shape[i + 2], *(s * itemsize for s in strides[i::2]))
      for i in range(2)
    )
    mn, k = (rows, columns) if name == "a" else (columns, rows)
    matrix = cls(name, mn, k, itemsize, swizzle)
    along, across = matrix._contiguous, matrix._strided
    width = swizzle // itemsize
    # The only tile along M or N may be part of a full-width one.
    narrow = matrix.transposed and along.tiles == 1 and along.tile_size < width
    if (
      along.element_stride != itemsize
      or (along.tile_size != width and not narrow)
      or across.element_stride != swizzle
      or across.tile_size % _ATOM_ROWS
    ):
      raise ValueError(
        f"wgmma: {name} has tiles of shape {tuple(shape[2:])} and strides "
        f"{tuple(strides[2:])}. With swizzle={swizzle}, a tile must be stored "
        f"as contiguous rows of {width} elements, a multiple of 8 of them."
      )
    # The swizzle is a function of the address, and repeats with each atom.
    atom = _ATOM_ROWS * swizzle
    steps = [axis.tile_stride for axis in (mn, k) if axis.tiles > 1]
    for distance in [*steps, (offset or 0) * itemsize]:
      if distance % atom:
        raise ValueError(
          f"wgmma: a tile of {name} starts {distance} bytes into its buffer. "
          f"With swizzle={swizzle}, that must be a multiple of {atom}."
        )
    return matrix

  @property
  def transposed(self) -> bool:
    """Whether it is contiguous along M or N, rather than K."""
    return self.k.element_stride != self.itemsize

  @property
  def _contiguous(self) -> Axis:
    return self.mn if self.transposed else self.k

  @property
  def _strided(self) -> Axis:
    return self.k if self.transposed else self.mn

  def descriptor(self, mn: range, k: int) -> int:
    """Describes one instruction's operand, as if the matrix were at address 0.

    Args:
      mn: The rows of a, or columns of b, that it reads.
      k: Where it starts along K.
    """
    axis = self._strided
    rows = range(k, k + isa.K_BYTES // self.itemsize) if self.transposed else mn
    tall = axis.tile_size > _ATOM_ROWS
    stride = _ATOM_ROWS * self.swizzle if tall else axis.tile_stride
    atoms = [axis.offset(row) for row in rows[::_ATOM_ROWS]]
    if any(b - a != stride for a, b in itertools.pairwise(atoms)):
      raise ValueError(
        f"wgmma: one instruction reads {len(rows)} rows of {self.name}, from "
        f"tiles of {axis.tile_size} rows that are not adjacent in memory. Use "
        f"tiles of 8 rows, or of a multiple of {len(rows)}."
      )
    return encode(
      start=self.mn.offset(mn.start) + self.k.offset(k),
      leading=self.mn.tile_stride if self.transposed else 0,
      stride=stride,
      swizzle=self.swizzle,
    )
