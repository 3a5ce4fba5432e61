"""Adds a loop to a program: its states, its step, and its sums."""

import collections
from collections.abc import Callable, Sequence
import math
import operator
from typing import Any, NamedTuple

from jax.extend import core

from . import elements
from .elements import each_part
from .loop import Loop
from .loop import WHOLE
from .program import Clock
from .program import Index
from .tensors import in_order
from .tensors import Recorder
from .tensors import Tensor
from .totals import Totals

# Stands for zero in a sum whose first term is added elsewhere.
ABSENT: Any = object()


class _Accumulator(NamedTuple):
  """A carry that nothing reads but to add to it."""

  result: int
  # Whether only JAX's own sums of cotangents add to it.
  of_cotangents: bool


def _accumulators(loop: Loop) -> dict[int, _Accumulator]:
  """Returns them by their numbers as operands."""
  jaxpr: Any = loop.step.jaxpr
  readers = collections.defaultdict(list)
  for eqn in (*jaxpr.eqns, None):
    for atom in eqn.invars if eqn else jaxpr.outvars:
      if isinstance(atom, core.Var):
        readers[atom].append(eqn)
  found = {}
  for operand, result in loop.carries():
    first = var = jaxpr.invars[operand]
    # A narrow float's carry sticks when it grows, and a sum would not.
    if var.aval.dtype == bool or elements.is_narrow(var.aval.dtype):
      continue
    adders = set()
    while len(readers[var]) == 1 and (eqn := readers[var][0]):
      if eqn.primitive.name not in ("add", "add_any") or any(
        x.aval.shape != var.aval.shape for x in (*eqn.invars, *eqn.outvars)
      ):
        break
      adders.add(eqn.primitive.name)
      var = eqn.outvars[0]
    if var is not first and readers[var] == [None]:
      if jaxpr.outvars[result] is var:
        found[operand] = _Accumulator(result, adders == {"add_any"})
  return found


class _State:
  """One real array of a carry."""

  def __init__(self, clock: Clock, initial: Tensor) -> None:
    self._recorder, self._clock = initial.builder, clock
    self._last = self._copy(initial, clock.outer)
    self.current = self._copy(self._last, (*clock.outer, clock))

  def _copy(self, x: Tensor, steps: Sequence[Clock]) -> Tensor:
    copy = self._recorder.blank(x.dtype, x.shape, steps)
    self._recorder.write(copy.access, x)
    return copy

  def advance(self, new: Tensor) -> Tensor:
    """Sets the next step's value, and returns the value after the last step."""
    self._recorder.write(self._last.access, new, at_each=[self._clock])
    return self._copy(self._last, self._clock.outer)


def sliced(clock: Clock, axis: int, x: Tensor) -> Tensor:
  """Returns the slice of `x` that each step sees."""
  shape = x.shape[:axis] + x.shape[axis + 1 :]
  indices = in_order(len(shape))
  indices.insert(axis, Index.of(clock))
  return x.viewed(shape, indices)


def stacked(clock: Clock, axis: int, x: Tensor) -> Tensor:
  """Returns the values of `x` at all steps."""
  shape = (*x.shape[:axis], clock.size, *x.shape[axis:])
  if not math.prod(shape):
    return x.builder.full(0, x.dtype, shape)
  result = x.builder.blank(x.dtype, shape, clock.outer)
  x.builder.write(sliced(clock, axis, result).access, x, at_each=[clock])
  return result


def run(
  recorder: Recorder,
  loop: Loop,
  clock: Clock,
  operands: Sequence[Any],
  step: Callable[[Any, Sequence[Any]], list[Any]],
) -> list[Any]:
  """Returns a loop's results. Stepwise ones, and operands, are one step's.

  Args:
    recorder: The program so far.
    loop: One with at least one step.
    clock: Its steps.
    operands: Its operands.
    step: Evaluates a jaxpr.
  """
  args, accumulators = list(operands), _accumulators(loop)
  states: dict[int, Any] = {}
  for operand, result in loop.carries():
    if operand in accumulators:
      args[operand] = ABSENT
    elif math.prod(loop.step.in_avals[operand].shape):
      states[result] = each_part(_State, clock, operands[operand])
      args[operand] = each_part(lambda state: state.current, states[result])
  values = step(loop.step, args)

  for result, state in states.items():
    values[result] = each_part(_State.advance, state, values[result])
  gradients = Totals(recorder, clock, of_cotangents=True)
  others = Totals(recorder, clock, of_cotangents=False)
  for operand, (result, of_cotangents) in accumulators.items():
    total = each_part(
      (gradients if of_cotangents else others).of, values[result]
    )
    values[result] = each_part(operator.add, operands[operand], total)
  for n, (aval, port) in enumerate(zip(loop.step.out_avals, loop.results)):
    if port == WHOLE and math.prod(aval.shape):
      total = each_part(gradients.of, values[n])
      values[n] = elements.rounded(total, aval.dtype)
  return values
