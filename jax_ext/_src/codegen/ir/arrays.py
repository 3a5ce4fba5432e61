"""Arrays, their axes, and the affine indices through which they are used."""

from collections.abc import Iterable, Iterator, Mapping
import dataclasses
import enum
import math
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass(eq=False)
class Axis:
  """A range of integers that operations run over and arrays extend along."""

  size: int
  name: str = ""

  def __post_init__(self) -> None:
    # JAX's shapes may hold NumPy's integers, which overflow.
    self.size = int(self.size)

  def __repr__(self) -> str:
    return self.name or f"a{id(self) % 9973}"


@dataclasses.dataclass(eq=False, repr=False)
class LoopAxis(Axis):
  """The steps of one of the user's loops.

  Attributes:
    reverse: Whether the loop starts at its last step.
    outer: The axes of the loops around it, outermost first. An array or an
      operation that has this axis has those too.
  """

  reverse: bool = False
  outer: tuple["LoopAxis", ...] = ()


@dataclasses.dataclass(eq=False, repr=False)
class DynamicAxis(LoopAxis):
  """The trips of a `while` loop, or of a branch, which takes one or none.

  Their number is not known until the kernel runs, so `size` is only a guess for
  the cost model, and no array holds more than the current trip.
  """

  repeats: bool = False


class UnrolledAxis(Axis):
  """An axis whose loops are always unrolled, so that registers can hold it."""


class SlotAxis(Axis):
  """The last axis of an accumulator. An index along it wraps around."""

  def rotates(self, step: int) -> bool:
    """Whether the trips of a loop with this step start at different slots.

    If the step does not divide the slots, every trip starts at the first.
    """
    return step < self.size and self.size % step == 0


def loop_axes(keys: Iterable[Any]) -> tuple[LoopAxis, ...]:
  """Returns the loops that a value indexed by `keys` is in, outermost first."""
  nests = [(*key.outer, key) for key in keys if isinstance(key, LoopAxis)]
  return max(nests, key=len, default=())


def is_dynamic(axes: Iterable[Any]) -> bool:
  """Whether a value with these axes is inside a `while` loop or a branch."""
  return any(isinstance(axis, DynamicAxis) for axis in axes)


def inner_axes(axes: Iterable[Any]) -> tuple[Axis, ...]:
  """Returns the axes that lie within one step, which are all but the loops'."""
  return tuple(axis for axis in axes if not isinstance(axis, LoopAxis))


def volume(sized: Iterable[Any]) -> int:
  return math.prod(x.size for x in sized)


def ceil_div(a: int, b: int) -> int:
  return -(-a // b)


def round_up(size: int, multiple: int) -> int:
  return ceil_div(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
  return 1 << (size - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class Offset:
  """In an index, the value of one of the operation's integer operands."""

  operand: int

  def __repr__(self) -> str:
    return f"operand{self.operand}"


class Index(NamedTuple):
  """`offset` plus the sum of `factor * key` over the terms.

  In a program the keys are axes and `Offset`s. In the builder's tensors they
  may also be dimension numbers.
  """

  terms: tuple[tuple[Any, int], ...] = ()
  offset: int = 0

  @classmethod
  def of(cls, key: Any, factor: int = 1, offset: int = 0) -> "Index":
    return cls(((key, factor),), offset)

  def substituted(self, values: Mapping[Any, "Index"]) -> "Index":
    if (key := self.plain) is not None:  # This is by far the commonest case.
      return values.get(key, self)
    factors: dict[Any, int] = {}
    offset = self.offset
    for key, factor in self.terms:
      value = values.get(key)
      if value is None:
        value = Index.of(key)
      offset += factor * value.offset
      for inner, scale in value.terms:
        factors[inner] = factors.get(inner, 0) + factor * scale
    return Index(tuple(item for item in factors.items() if item[1]), offset)

  @property
  def plain(self) -> Any:
    """The key, if the index is just that key, or else None."""
    if self.offset or len(self.terms) != 1 or self.terms[0][1] != 1:
      return None
    return self.terms[0][0]

  def factor(self, key: Any) -> int:
    return dict(self.terms).get(key, 0)

  def bounds(self) -> tuple[int, int]:
    """Returns the least and the greatest value, if every key has a size."""
    reaches = [factor * (key.size - 1) for key, factor in self.terms]
    return (
      self.offset + sum(min(x, 0) for x in reaches),
      self.offset + sum(max(x, 0) for x in reaches),
    )

  def __repr__(self) -> str:
    parts = [f"{key}" if n == 1 else f"{n}*{key}" for key, n in self.terms]
    parts += [str(self.offset)] * bool(self.offset or not parts)
    return "+".join(parts).replace("+-", "-").replace("-1*", "-")


class Space(enum.Enum):
  """The memory space of an array, which says who can see it."""

  PRIVATE = "v"  # One task on a CPU, or one thread on a GPU.
  TEAM = "team"  # The GPU threads of one task, which is private to them.
  SHARED = "shared"  # All tasks of all stages.
  OPERAND = "in"
  RESULT = "out"


@dataclasses.dataclass(eq=False)
class Array:
  """Elements of one dtype. Unless it is private, it is stored row-major."""

  dtype: np.dtype
  axes: tuple[Axis, ...]
  space: Space = Space.PRIVATE
  name: str = ""

  @property
  def is_private(self) -> bool:
    return self.space is Space.PRIVATE or self.space is Space.TEAM

  @property
  def nbytes(self) -> int:
    return self.dtype.itemsize * volume(self.axes)

  @property
  def strides(self) -> tuple[int, ...]:
    """In elements, for a row-major layout."""
    return tuple(volume(self.axes[n + 1 :]) for n in range(len(self.axes)))

  def whole(self) -> "Access":
    return Access(self, tuple(map(Index.of, self.axes)))

  def replace(self, **changes: Any) -> "Array":
    return dataclasses.replace(self, **changes)

  def __repr__(self) -> str:
    return self.name or f"{self.space.value}{id(self) % 99991}"


class Access(NamedTuple):
  """An element of an array, for each point of an operation's axes."""

  array: Array
  indices: tuple[Index, ...]

  @property
  def is_whole(self) -> bool:
    return all(i.plain is a for i, a in zip(self.indices, self.array.axes))

  def substituted(self, values: Mapping[Any, Index]) -> "Access":
    return Access(
      self.array, tuple(i.substituted(values) for i in self.indices)
    )

  def redirected(self, arrays: Mapping[Array, Array]) -> "Access":
    """Returns the access to the array's replacement, which has no new axis."""
    if (new := arrays.get(self.array)) is None:
      return self
    indices = dict(zip(self.array.axes, self.indices))
    return Access(new, tuple(indices[axis] for axis in new.axes))

  def keys(self) -> Iterator[Any]:
    return (key for index in self.indices for key, _ in index.terms)

  def follows(self, axis: Axis) -> bool:
    """Whether the array has `axis`, and is indexed by just that along it."""
    axes = self.array.axes
    return axis in axes and self.indices[axes.index(axis)].plain is axis

  def stride(self, key: Any) -> int:
    """Returns how far one step of `key` moves in a row-major array."""
    pairs = zip(self.indices, self.array.strides)
    return sum(index.factor(key) * stride for index, stride in pairs)

  def __repr__(self) -> str:
    return f"{self.array}{list(self.indices)}"
