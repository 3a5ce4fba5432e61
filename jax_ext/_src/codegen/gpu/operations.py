"""Collects the operations with which a pass replaces one."""

from collections.abc import Sequence
from typing import Any

from .. import ir
from ..ir.expression import BOOL
from ..ir.expression import I64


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
