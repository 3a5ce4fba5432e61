"""One loop over rows and columns: what the back ends turn into code."""

from collections.abc import Iterator, Sequence
import dataclasses
import math
from typing import Any

import numpy as np

from .graph import Node
from .graph import Shape
from .graph import Value

# A stage's axis for each dimension of an array.
Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Root:
  """A node that is written to memory."""

  node: Node
  dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Input:
  """An array that a stage reads. Seeds have one dimension more than `axes`."""

  source: Value | Root
  axes: Axes


@dataclasses.dataclass(frozen=True)
class Instruction:
  """An elementwise operation or a reduction over the columns, or one of these.

  op       | detail
  "load"   | The number of the input.
  "const"  | The bytes of the scalar.
  "iota"   | The axis.
  "random" | The input with the seeds, the Stream, and its stride for each axis.

  Attributes:
    args: The numbers of earlier instructions.
    wide: Whether it varies along the columns. If not it has a value per row.
  """

  op: str
  dtype: np.dtype
  args: tuple[int, ...]
  detail: Any
  wide: bool

  @property
  def reduces(self) -> bool:
    return self.op.startswith("reduce_")


@dataclasses.dataclass(frozen=True)
class Output:
  """An array that a stage writes.

  Attributes:
    value: The number of the instruction.
    wide: Whether it has the column axes.
    summed: Whether it is the sum of `value` over the rows of each group.
  """

  root: Root
  value: int
  axes: Axes
  wide: bool
  summed: bool


@dataclasses.dataclass(frozen=True)
class Phase:
  """Work that needs only the reductions of earlier phases.

  Attributes:
    wide: Whether it sweeps the columns, or runs once per row.
    instructions: Their numbers. A sweep may repeat those of an earlier one.
    outputs: The numbers of the outputs that it writes.
  """

  wide: bool
  instructions: Sequence[int]
  outputs: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Stage:
  """A loop over axes: first the groups', then the rows', then the columns'.

  Attributes:
    first_row: The first axis that is not a group's.
    first_column: The first of the columns' axes.
  """

  sizes: Shape
  first_row: int
  first_column: int
  inputs: Sequence[Input]
  instructions: Sequence[Instruction]
  outputs: Sequence[Output]

  @property
  def size(self) -> int:
    return math.prod(self.sizes)

  @property
  def width(self) -> int:
    return math.prod(self.sizes[self.first_column :])

  def shape(self, axes: Axes) -> Shape:
    return tuple(self.sizes[axis] for axis in axes)

  def phases(self, max_kept: int = 0) -> Iterator[Phase]:
    """Orders the work on a row.

    Args:
      max_kept: How many wide values a later sweep may take from an earlier one.
        It computes the others again.
    """
    code, levels = self.instructions, list[int]()
    for at in code:
      levels.append(max((levels[i] for i in at.args), default=0) + at.reduces)
    kept, computed = set[int](), set[int]()

    for level in range(max(levels) + 1):
      narrow, wide = (
        [
          n
          for n, out in enumerate(self.outputs)
          if levels[out.value] == level and out.wide == is_wide
        ]
        for is_wide in (False, True)
      )
      per_row = [
        i
        for i, at in enumerate(code)
        if levels[i] == level and not at.wide and not at.reduces
      ]
      if per_row or narrow:
        yield Phase(False, per_row, narrow)

      wanted = {self.outputs[n].value for n in wide}
      sweep = []
      for i, at in reversed(list(enumerate(code))):
        if at.reduces and levels[i] == level + 1:
          pass
        elif i not in wanted or not at.wide or i in kept:
          continue
        elif (
          i in computed
          and at.op not in ("load", "iota")
          and len(kept) < max_kept
        ):
          kept.add(i)
          continue
        sweep.append(i)
        wanted.update(at.args)
      computed.update(sweep)
      if sweep or wide:
        yield Phase(True, sweep[::-1], wide)
