"""Collects the operations with which a pass replaces one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .. import ir
from ..ir.expression import BOOL
from ..ir.expression import I64


def new_rows(
  axes: Sequence[ir.Axis], lanes: Collection[ir.Axis]
) -> dict[ir.Axis, ir.Axis]:
  """Returns new axes for those that a reduction keeps within a lane.

  The reduction takes some threads for its terms, so these axes need other
  threads than they have in the rest of the step.
  """
  own = (x for x in ir.inner_axes(axes) if x not in lanes)
  return {x: ir.Axis(x.size, f"{x}_row") for x in own}


class Operations:
  """Operations in order, each with a new array for its result."""

  def __init__(self, name: str) -> None:
    self.name, self.ops = name, list[ir.Op]()

  def add(
    self, kind: Any, dtype: Any, axes: Sequence[ir.Axis], *args: Any, **kw: Any
  ) -> ir.Access:
    """Adds an operation, and returns its result."""
    kept = tuple(x for x in axes if x not in kw.get("reduced", ()))
    result = ir.Array(dtype, kept, name=f"{self.name}_{len(self.ops)}").whole()
    self.ops.append(kind.of(axes, result, *args, **kw))
    return result

  def clamped(
    self, index: ir.Index, axes: Sequence[ir.Axis], size: int
  ) -> tuple[ir.Access, ir.Access]:
    """Returns an index's value, kept below `size`, and whether it was below."""
    value = self.add(ir.Iota, I64, axes, index=index)
    args = axes, value, self.add(ir.Constant, I64, (), value=size - 1)
    return (
      self.add(ir.Elementwise, I64, *args, function="min"),
      self.add(ir.Elementwise, BOOL, *args, function="le"),
    )

  def gather(
    self, x: ir.Access, axis: ir.Axis, at: ir.Access, axes: Sequence[ir.Axis]
  ) -> ir.Access:
    """Returns `x`, with the value of `at` in place of an axis's position."""
    if axis not in x.keys():
      return self.add(ir.Copy, x.array.dtype, axes, x)
    x = x.substituted({axis: ir.Index.of(ir.Offset(1))})
    return self.add(ir.Gather, x.array.dtype, axes, x, at)

  def where(self, flag: ir.Access, x: ir.Access, fill: Any) -> ir.Access:
    """Returns `x` where `flag` is true, and else a number."""
    dtype, axes = x.array.dtype, x.array.axes
    other = self.add(ir.Constant, dtype, (), value=fill)
    return self.add(
      ir.Elementwise, dtype, axes, flag, x, other, function="select"
    )

  def reduce_across(
    self,
    op: ir.Op,
    threads: ir.Axis,
    part: ir.Access,
    places: Mapping[ir.Axis, ir.Index],
    order: ir.Order = ir.Order.ANY,
  ) -> list[ir.Op]:
    """Combines the threads' parts into `op`'s result, and returns all the ops.

    Args:
      op: The reduction that is replaced.
      threads: The axis of the threads that share a result.
      part: What each of them has reduced.
      places: Where the axes of `op` lie along those of `part`.
      order: In which the parts combine.
    """
    dtype, kept = part.array.dtype, part.array.axes
    how = dict(reduced=(threads,), combine=op.combine, order=order)
    total = self.add(ir.AllReduce, dtype, (*kept, threads), part, **how)
    return [*self.ops, ir.copy(op.result.substituted(places), total, kept)]
