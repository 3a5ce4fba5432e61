"""Gives each slot of a step's long reduction a thread of a team.

Term `i` goes to slot `i % 16`, and the slots combine by halves, as they do on
one thread. So the result has the same bits:

    v0[t] = reduce x[t, i]  ->  v1[t] = reduce x[t, 16h+q]
                                v0[t] = allreduce v1[t]
"""

from collections.abc import Collection, Mapping
import math

from .. import ir
from ..passes import widening
from .operations import new_rows
from .operations import Operations

# A thread takes more terms than this in a loop.
_MAX_UNROLLED = 32
# From this many terms on, a second barrier costs less than their loop.
_MIN_GROUPED = 512


def _is_long(op: ir.Op, lanes: Collection[ir.Axis]) -> bool:
  if not isinstance(op, ir.Reduce) or op.order not in (
    ir.Order.TREE,
    ir.Order.ANY,
  ):
    return False
  if len(op.reduced) != 1 or op.reduced[0] in (*lanes, *ir.loop_axes(op.axes)):
    return False
  return ir.TREE_WIDTH < op.reduced[0].size <= widening.Limit.EXPENSIVE


def _in_two(op: ir.Op, lanes: Collection[ir.Axis]) -> list[ir.Op]:
  """Cuts a very long reduction of any order into groups, for more threads."""
  if not isinstance(op, ir.Reduce) or op.order is not ir.Order.ANY:
    return [op]
  own = [x for x in ir.inner_axes(op.axes) if x not in lanes]
  if op.reduced != tuple(own) or len(own) != 1 or own[0].size < _MIN_GROUPED:
    return [op]
  if (size := math.gcd(own[0].size, 2 * ir.TREE_WIDTH)) <= ir.TREE_WIDTH:
    return [op]
  groups, terms = ir.Axis(own[0].size // size, "g"), ir.Axis(size, "u")
  index = ir.Index(((groups, size), (terms, 1)))
  axes = (*(x for x in op.axes if x not in own), groups)
  args = (x.substituted({own[0]: index}) for x in op.operands)
  new, dtype = Operations(f"{op.result.array}_groups"), op.result.array.dtype
  part = new.add(
    ir.Reduce,
    dtype,
    (*axes, terms),
    *args,
    reduced=(terms,),
    combine=op.combine,
  )
  return [*new.ops, op.replace(axes=axes, operands=(part,), reduced=(groups,))]


def _by_slots(
  op: ir.Op, lanes: Collection[ir.Axis], slots: ir.Axis
) -> list[ir.Op]:
  (along,), new = op.reduced, Operations(str(op.result.array))
  rounds = ir.ceil_div(along.size, slots.size)
  kind = ir.UnrolledAxis if rounds <= _MAX_UNROLLED else ir.Axis
  terms = kind(rounds, "h"), slots
  index = ir.Index(((terms[0], slots.size), (slots, 1)))
  outer = [x for x in op.axes if x is not along]
  rows = new_rows(outer, lanes)
  places = {x: ir.Index.of(y) for x, y in rows.items()}
  axes = (*(rows.get(x, x) for x in outer), *terms)
  args = [x.substituted({**places, along: index}) for x in op.operands]
  if along.size % slots.size:
    term, is_inside = new.clamped(index, terms, along.size)
    # Past the end, a term or a product of two is the identity.
    fills = ir.identity(op.combine, op.reads[0].dtype), 1
    for n, x in enumerate(op.operands):
      x = new.gather(x.substituted(places), along, term, axes)
      args[n] = new.where(is_inside, x, fills[n])
  how = dict(reduced=terms, combine=op.combine, order=ir.Order.SEQUENCE)
  part = new.add(ir.Reduce, op.result.array.dtype, axes, *args, **how)
  return new.reduce_across(op, slots, part, places, op.order)


def team_reductions(
  program: ir.Program, lanes: Collection[ir.Axis]
) -> tuple[ir.Program, Mapping[ir.Axis, int]]:
  """Returns the program, and the first bit of the slots' threads."""
  program = program.rewritten(lambda op: _in_two(op, lanes))
  if not (long := {op for op in program.ops if _is_long(op, lanes)}):
    return program, {}
  slots = ir.Axis(ir.TREE_WIDTH, "q")
  rewrite = lambda op: _by_slots(op, lanes, slots) if op in long else [op]
  return program.rewritten(rewrite), {slots: 0}
