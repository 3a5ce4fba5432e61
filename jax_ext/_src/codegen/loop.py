"""What the generator compiles: a step, and how its arrays relate to time."""

import dataclasses
import enum
from typing import Any, NamedTuple

from jax.extend import core


class Kind(enum.Enum):
  # An operand that every step sees, or a result that is summed over the steps.
  WHOLE = "whole"
  # The n-th carried result of one step is the n-th carried operand of the next.
  CARRY = "carry"
  # An operand that is sliced, or a result that is stacked.
  STEPWISE = "stepwise"


class Port(NamedTuple):
  """An operand or result of a loop.

  Attributes:
    axis: If it is stepwise, where time is.
    saved: Whether it is a result that only a derivative reads.
  """

  kind: Kind
  axis: int = 0
  saved: bool = False

  def __repr__(self) -> str:
    name = "saved" if self.saved else self.kind.value
    return f"{name}@{self.axis}" if self.axis else name


WHOLE, CARRY, STEPWISE = map(Port, Kind)


@dataclasses.dataclass(frozen=True)
class Loop:
  """`length` applications of `step`, whose constants are all operands."""

  step: core.ClosedJaxpr
  operands: tuple[Port, ...]
  results: tuple[Port, ...]
  length: Any
  reverse: bool

  def replace(self, **changes: Any) -> "Loop":
    return dataclasses.replace(self, **changes)

  def carries(self) -> list[tuple[int, int]]:
    """Returns the number of each carry as an operand and as a result."""
    return list(
      zip(
        (i for i, port in enumerate(self.operands) if port == CARRY),
        (i for i, port in enumerate(self.results) if port == CARRY),
        strict=True,
      )
    )
