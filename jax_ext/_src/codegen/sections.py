"""Decides when in a task each operation runs."""

from collections.abc import Iterator
import enum

from . import expression
from .program import Array
from .program import downstream
from .program import Home
from .program import Op
from .program import Program
from .program import upstream


class Section(enum.Enum):
  """The parts of a task, in order. The middle three repeat for each chunk."""

  PROLOGUE = "prologue"
  BEFORE = "before the recurrence"
  RECURRENCE = "recurrence"
  AFTER = "after the recurrence"
  EPILOGUE = "epilogue"


# A loop of no more steps than this is one chunk.
MIN_CHUNK = 16


def _with_total(op: Op, section: Section) -> Iterator[tuple[Op, Section]]:
  """Sums each chunk by itself, and the chunks in float64, so nothing drifts."""
  result = op.result.array
  axes, name = result.axes, result.name
  wide = expression.F64 if result.dtype.kind == "f" else result.dtype
  chunk = Array(result.dtype, axes, name=f"{name}_chunk").whole()
  term = Array(wide, axes, name=f"{name}_term").whole()
  total = Array(wide, axes, name=f"{name}_total").whole()
  yield op.replace(result=chunk), section
  yield Op("convert", axes, term, (chunk,), wide), Section.AFTER
  yield Op("constant", axes, total, (), 0), Section.PROLOGUE
  yield Op("add", axes, total, (total, term)), Section.AFTER
  yield Op("convert", axes, op.result, (total,), result.dtype), Section.EPILOGUE


def assign(program: Program, *, hoist: bool) -> dict[Op, Section]:
  """Returns the operations, in order within each section.

  Args:
    program: One stage's operations.
    hoist: Whether work that the next step does not wait for leaves the
      recurrence. It can then run along time, but its operands and results take
      a trip through memory.
  """
  time, states = program.time, program.states()
  timed = [op for op in program.ops if time in op.axes]
  dependent = set(downstream(timed, states))
  waited_for = dependent.intersection(upstream(timed, states))
  waited_for.update(
    op for op in timed if any(x.array in states for x in op.accesses)
  )
  sections: dict[Op, Section] = {}
  # What the loop writes, and what has been computed from that.
  final = {op.result.array for op in timed}
  for op in program.ops:
    if time not in op.axes:
      late = any(operand.array in final for operand in op.operands)
      sections[op] = Section.EPILOGUE if late else Section.PROLOGUE
      if late:
        final.add(op.result.array)
      continue
    result = op.result.array
    # Storing one step at a time would touch a cache line for each element.
    along_time = result.home is not Home.TASK and result.axes[-1:] == (time,)
    if not states or (along_time and len(op.axes) > 1):
      section = Section.AFTER
    elif not hoist or op in waited_for:
      section = Section.RECURRENCE
    else:
      section = Section.AFTER if op in dependent else Section.BEFORE
    if time in op.reduced and time.size > MIN_CHUNK:
      sections.update(_with_total(op, section))
    else:
      sections[op] = section
  return _after_earlier_writers(sections, states)


def _after_earlier_writers(
  sections: dict[Op, Section], states: list[Array]
) -> dict[Op, Section]:
  """Keeps the copies that assemble one array together, and so in order."""
  order = list(Section)
  latest: dict[Array, Section] = {}
  for op, section in sections.items():
    array = op.result.array
    if op.name == "copy" and array not in states:
      latest[array] = max(section, latest.get(array, section), key=order.index)
  return {op: latest.get(op.result.array, at) for op, at in sections.items()}
