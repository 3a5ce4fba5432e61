"""A loop as the generator takes it: a step, and the roles of its arrays."""

from collections.abc import Callable, Iterable, Mapping
import dataclasses
import enum
from typing import Any, NamedTuple

from jax.extend import core

from ... import compat
from ..primitives.options import Options


class Kind(enum.Enum):
  """How an operand or result relates to the steps."""

  # An operand that every step sees, or a result that is summed over the steps.
  WHOLE = "whole"
  # The n-th carried result of one step is the n-th carried operand of the next.
  CARRY = "carry"
  # An operand that is sliced, or a result that is stacked.
  STEPWISE = "stepwise"


class Port(NamedTuple):
  """An operand or result of a loop.

  Attributes:
    axis: The position of the loop axis in a stepwise array.
    saved: Whether it is a residual: a result that only a derivative reads.
    reduced: Whether the user wrote it outside the loop, as a sum over stacked
      steps or, for an operand, as a broadcast along them. XLA takes the sum, or
      the broadcast's gradient, that way too, since a running total would drift.
  """

  kind: Kind
  axis: int = 0
  saved: bool = False
  reduced: bool = False

  def __repr__(self) -> str:
    name = "saved" if self.saved else self.kind.value
    return f"{name}@{self.axis}" if self.axis else name


WHOLE, CARRY, STEPWISE = map(Port, Kind)


def map_stepwise(
  function: Callable[..., Any], ports: Iterable[Port], values: Iterable[Any]
) -> list[Any]:
  """Applies `function(value, axis)` to the stepwise values only."""
  return [
    function(x, port.axis) if port.kind is Kind.STEPWISE else x
    for port, x in zip(ports, values)
  ]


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

  @property
  def runs_once(self) -> bool:
    """Whether it is just a call of its step, as around a `while` loop."""
    ports = *self.operands, *self.results
    return self.length == 1 and all(x.kind is Kind.WHOLE for x in ports)

  def with_step(self, step: core.ClosedJaxpr) -> "Loop":
    """Returns the loop over a step that may take new constants first."""
    count = len(step.jaxpr.invars) - len(self.operands)
    return self.replace(step=step, operands=(WHOLE,) * count + self.operands)

  def stacked(self, ports: Iterable[Port], avals: Iterable[Any]) -> list[Any]:
    """Returns the types outside the loop, given those in one step."""
    stack = lambda aval, axis: compat.stacked_aval(self.length, axis, aval)
    return map_stepwise(stack, ports, avals)

  def carries(self) -> list[tuple[int, int]]:
    """Returns the number of each carry as an operand and as a result."""
    return list(
      zip(
        (i for i, port in enumerate(self.operands) if port == CARRY),
        (i for i, port in enumerate(self.results) if port == CARRY),
        strict=True,
      )
    )


def call_of(step: core.ClosedJaxpr) -> Loop:
  """Returns the loop that just calls a jaxpr."""
  takes, gives = ((WHOLE,) * len(x) for x in (step.in_avals, step.out_avals))
  return Loop(step, takes, gives, length=1, reverse=False)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LoopOptions(Options):
  """The options of a loop.

  Attributes:
    unroll: As in `lax.scan`, for when XLA runs the loop.
    is_block: Whether `scan/blocking.py` cut this loop out of a longer one.
    is_hoisted: Whether `scan/hoisting.py` took its large products out.
    is_serial: Whether it must not run as chunks of time.
    pauses: What the loop stops for, so that XLA can run that step.
  """

  unroll: int = 1
  is_block: bool = False
  is_hoisted: bool = False
  is_serial: bool = False
  pauses: tuple[str, ...] = ()


# The `scan` package registers this primitive's rules.
scan_p = core.Primitive("jax_ext_scan")
scan_p.multiple_results = True


def params_of(loop: Loop, options: LoopOptions) -> dict[str, Any]:
  """Returns `scan_p`'s parameters, unnested so that JAX finds the jaxpr."""
  return {**vars(loop), "options": options}


def loop_of(params: Mapping[str, Any]) -> tuple[Loop, LoopOptions]:
  fields = dict(params)
  options = fields.pop("options")
  return Loop(**fields), options


def of_lax_scan(eqn: core.JaxprEqn) -> tuple[Loop, LoopOptions]:
  consts, carries = compat.scan_counts(eqn)
  sliced = len(eqn.invars) - consts - carries
  stacked = len(eqn.outvars) - carries
  loop = Loop(
    eqn.params["jaxpr"],
    (WHOLE,) * consts + (CARRY,) * carries + (STEPWISE,) * sliced,
    (CARRY,) * carries + (STEPWISE,) * stacked,
    eqn.params["length"],
    eqn.params["reverse"],
  )
  name = loop.step.jaxpr.debug_info.func_name
  return loop, LoopOptions("scan", name=name, unroll=eqn.params["unroll"])
