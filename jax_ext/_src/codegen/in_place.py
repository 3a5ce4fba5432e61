"""Removes copies of whole arrays, where an operation can write in place."""

import collections
from collections.abc import Iterator

from .program import Array
from .program import clocks
from .program import Home
from .program import Op
from .program import Program
from .program import upstream

# The operations that are left, and the array that takes the place of others.
_Change = tuple[list[Op], dict[Array, Array]]


def _is_plain_copy(op: Op) -> bool:
  """Whether it copies between arrays with the same axes, clocks aside."""
  return op.name == "copy" and all(x == x.array.whole() for x in op.accesses)


def _readers_first(ops: list[Op], array: Array, scatter: Op) -> list[Op] | None:
  """Returns an order in which nothing reads `array` after the scatter."""
  at = ops.index(scatter)
  later = ops[at + 1 :]
  late = [op for op in later if any(x.array is array for x in op.operands)]
  moved = upstream(later, [op.result.array for op in late])
  # Only plain steps of the same loop can move, and not past what they read.
  if any(
    op.advances
    or op.name == "scatter"
    or len(clocks(op.axes)) > len(clocks(scatter.axes))
    or (op.reduced and clocks(op.reduced))
    or any(x.array is scatter.result.array for x in op.operands)
    for op in moved
  ) or any(x.array is array for x in scatter.operands):
    return None
  return [*ops[:at], *moved, scatter, *(op for op in later if op not in moved)]


def _changes(program: Program) -> Iterator[_Change]:
  def without(*dropped: Op) -> list[Op]:
    return [op for op in program.ops if op not in dropped]

  writers: dict[Array, list[Op]] = collections.defaultdict(list)
  readers: dict[Array, list[Op]] = collections.defaultdict(list)
  for op in program.ops:
    writers[op.result.array].append(op)
    for operand in op.operands:
      readers[operand.array].append(op)

  for op in filter(_is_plain_copy, program.ops):
    to, source = op.result.array, op.operands[0].array
    if source.home is not Home.TASK or set(op.axes) != set(source.axes):
      continue
    first, *others = writers[source]
    only_scatters = all(x.name == "scatter" and not x.reduced for x in others)
    # Whether `source` is a step's own copy of a state, perhaps updated.
    copies_a_state = (
      _is_plain_copy(first)
      and only_scatters
      and any(x.advances for x in writers[first.operands[0].array])
    )
    if to.home is Home.RESULT:
      # An inner loop's outputs go straight to the result.
      alone = first.name == "copy" and not others and readers[source] == [op]
      if (
        alone
        and set(to.axes) == set(source.axes)
        and len(clocks(first.axes)) > 1
      ):
        if first.result.follows(to.axes[-1]):
          yield without(op), {source: to}
    elif op.advances:
      if others and copies_a_state and first.operands[0].array is to:
        yield without(op, first), {source: to}
    elif copies_a_state and set(to.axes) == set(source.axes):
      # The scatters can go into `source`, if all its readers come first.
      head, *scatters = writers[to]
      if head is op and scatters and all(x.name == "scatter" for x in scatters):
        if ops := _readers_first(without(op), source, scatters[0]):
          yield ops, {to: source}


def without_copies(program: Program) -> Program:
  """Returns the program, with fewer arrays.

  A carry that a step only scatters into is updated in place, so that the step
  does not cost the carry's size.
  """
  while change := next(_changes(program), None):
    ops, homes = change
    program = program.replace(ops=tuple(ops)).with_arrays(homes)
  return program
