"""The first pass: from a loop over a jaxpr to a program."""

import collections
from collections.abc import Sequence
import math
from typing import Any

from jax.extend import core

from . import elements
from . import evaluate
from . import naming
from . import program as program_lib
from .complex_numbers import Complex
from .elements import each_part
from .jaxprs import Obstacle
from .loop import Kind
from .loop import Loop
from .loop import Port
from .loop import WHOLE
from .program import Access
from .program import Array
from .program import Axis
from .program import Buffer
from .program import Home
from .program import Index
from .program import Program
from .rules import full
from .shape_rules import stack
from .tensors import Recorder
from .tensors import Tensor
from .totals import Totals


def _long_dims(shape: Sequence[int]) -> list[int]:
  return [dim for dim, size in enumerate(shape) if size != 1]


def _buffer(aval: Any, port: Port, time: Axis, home: Home) -> Buffer:
  dims = [None if size == 1 else Axis(size) for size in aval.shape]
  if port.kind is Kind.STEPWISE:
    dims.insert(port.axis, time)
  parts = [Axis(2)] * elements.is_complex(aval.dtype)
  axes = (*filter(None, dims), *parts)
  array = Array(elements.stored_as(aval.dtype), axes, home)
  return Buffer(array, tuple(dims), aval.dtype)


def _read(recorder: Recorder, buffer: Buffer, aval: Any) -> Any:
  if not math.prod(aval.shape):
    return full(recorder, 0, aval)
  if not elements.is_complex(aval.dtype):
    x = recorder.tensor(buffer.array, aval.shape, _long_dims(aval.shape))
    return elements.decoded(x, aval.dtype)
  shape = (*aval.shape, 2)
  pairs = recorder.tensor(buffer.array, shape, _long_dims(shape))
  index = list(map(Index.of, range(aval.ndim)))
  return Complex(
    *(pairs.viewed(aval.shape, [*index, Index((), i)]) for i in (0, 1))
  )


def _write(recorder: Recorder, buffer: Buffer, x: Any) -> None:
  if not buffer.array.nbytes:
    return
  if isinstance(x, Complex):
    shape = x.re.shape  # type: ignore[attr-defined]
    x = stack(*x, shape=(*shape, 2), axis=len(shape))  # type: ignore[arg-type]
  x = elements.encoded(x, buffer.dtype)
  recorder.write(
    recorder.tensor(buffer.array, x.shape, _long_dims(x.shape)).access, x
  )


def _accumulators(loop: Loop) -> dict[int, int]:
  """Maps the carries that nothing reads but to add to, operand to result."""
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
    while len(readers[var]) == 1 and (eqn := readers[var][0]):
      if eqn.primitive.name not in ("add", "add_any") or any(
        x.aval.shape != var.aval.shape for x in (*eqn.invars, *eqn.outvars)
      ):
        break
      var = eqn.outvars[0]
    if var is not first and readers[var] == [None]:
      if jaxpr.outvars[result] is var:
        found[operand] = result
  return found


class _State:
  """One real array of a carry."""

  def __init__(self, initial: Tensor) -> None:
    self._recorder, shape = initial.builder, initial.shape
    self._dims = _long_dims(shape)
    axes = tuple(Axis(shape[dim]) for dim in self._dims)
    self.last = self._recorder.tensor(
      Array(initial.dtype, axes), shape, self._dims
    )
    self._recorder.write(self.last.access, initial)
    now = Array(
      initial.dtype, (self._recorder.time, *(Axis(a.size) for a in axes))
    )
    self.current = self._recorder.tensor(now, shape, self._dims)
    self._recorder.write(self.current.access, self.last)

  def advance(self, new: Tensor) -> Tensor:
    """Sets the next step's value, and returns the value after the last step."""
    to: Access = self.last.access
    self._recorder.write(to, new, timed=True)
    return self.last


def translate(loop: Loop, platform: str, max_ops: int) -> Program:
  """Returns the program, or raises `Obstacle`.

  Args:
    loop: One with at least one step, whose jaxpr holds no constants.
    platform: What `lax.platform_dependent` chooses by.
    max_ops: The most operations that the step may come to.
  """
  time = Axis(loop.length, "t")
  recorder = Recorder(time)
  in_avals, out_avals = loop.step.in_avals, loop.step.out_avals
  try:
    operands, results = (
      [_buffer(aval, port, time, home) for aval, port in zip(avals, ports)]
      for avals, ports, home in (
        (in_avals, loop.operands, Home.OPERAND),
        (out_avals, loop.results, Home.RESULT),
      )
    )
  except elements.Refusal as refusal:
    raise Obstacle(f"the step {refusal}") from None
  given = [_read(recorder, *pair) for pair in zip(operands, in_avals)]

  args, accumulators = list(given), _accumulators(loop)
  states: dict[int, Any] = {}
  for operand, result in loop.carries():
    if operand in accumulators:
      args[operand] = evaluate.ABSENT
    elif math.prod(in_avals[operand].shape):
      states[result] = each_part(_State, given[operand])
      args[operand] = each_part(lambda state: state.current, states[result])
  values = evaluate.Evaluator(recorder, platform, max_ops).run(loop.step, args)

  for result, state in states.items():
    values[result] = each_part(_State.advance, state, values[result])
  exact = Totals(recorder, skip_rounding=False)
  for operand, result in accumulators.items():
    values[result] = each_part(
      lambda start, x: start + exact.of(x), given[operand], values[result]
    )
  gradients = Totals(recorder, skip_rounding=True)
  for buffer, port, x in zip(results, loop.results, values):
    if port == WHOLE and buffer.array.nbytes:
      x = elements.rounded(each_part(gradients.of, x), buffer.dtype)
    _write(recorder, buffer, x)
  ops = program_lib.upstream(recorder.ops, [b.array for b in results])
  whole = Program(
    tuple(ops), tuple(operands), tuple(results), time, loop.reverse
  )
  return naming.named(whole)
