"""Removes copies of whole arrays, where an operation can write in place."""

import collections

from .program import Array
from .program import Home
from .program import Op
from .program import Program


def _is_plain_copy(op: Op) -> bool:
  """Whether it copies between arrays with the same axes, clocks aside."""
  return op.name == "copy" and all(x == x.array.whole() for x in op.accesses)


def without_copies(program: Program) -> Program:
  """Returns the program, with fewer arrays.

  A carry that a step only scatters into is updated in place, so a step does not
  cost the carry's size. An inner loop's outputs go straight to the results.
  """
  order = {op: n for n, op in enumerate(program.ops)}
  writers, readers = (collections.defaultdict(list) for _ in range(2))  # type: ignore[var-annotated]
  for op in program.ops:
    writers[op.result.array].append(op)
    for operand in op.operands:
      readers[operand.array].append(op)

  homes: dict[Array, Array] = {}
  dropped: set[Op] = set()
  for op in filter(_is_plain_copy, program.ops):
    to, source = op.result.array, op.operands[0].array
    first, *others = writers[source] or [None]
    if first is None or source in homes or not set(to.axes) <= set(source.axes):
      continue
    if to.home is Home.RESULT:
      if (
        first.name == "copy"
        and not others
        and len(first.axes) == len(to.axes) == len(source.axes)
        and readers[source] == [op]
        and first.result.follows(to.axes[-1] if to.axes else None)
      ):
        homes[source] = to
        dropped.add(op)
    elif op.advances and others and _is_plain_copy(first):
      current = first.operands[0].array
      read, *_ = writers[current] or [None]
      if (
        all(x.name == "scatter" and not x.reduced for x in others)
        and read is not None
        and _is_plain_copy(read)
        and read.operands[0].array is to
        and source.axes == current.axes == read.axes
        and all(order[x] < order[others[0]] for x in readers[current])
      ):
        homes[source] = homes[current] = to
        dropped.update([op, first, read])

  kept = tuple(op for op in program.ops if op not in dropped)
  return program.replace(ops=kept).with_arrays(homes)
