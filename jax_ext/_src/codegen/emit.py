"""Writes a nest as an LLVM function that runs one task."""

from collections.abc import Mapping
from typing import Any

from . import expression
from . import library
from . import llvm_ir
from . import memory
from .allocate import Allocation
from .arrays import Arrays
from .cursor import Cursor
from .llvm_ir import Vector
from .nest import Nest
from .program import Array
from .program import Axis
from .program import Home
from .program import Op
from .program import Order


class _Operations:
  """Emits the leaves of a nest."""

  def __init__(
    self, cursor: Cursor, allocation: Allocation, outside: Mapping[Array, str]
  ) -> None:
    self._at, self._f, self._places = cursor, cursor.function, allocation.places
    self._arrays = Arrays(cursor, allocation, outside)

  def emit(self, op: Op) -> None:
    if op.name in ("product", "pack"):
      self._call_library(op)
    elif op.name == "scatter":
      self._arrays.scatter(op)
    elif len(self._at.widths) == 2:
      self._arrays.transpose(op)
    else:
      self._arrays.store(op, self._compute(op))

  def _call_library(self, op: Op) -> None:
    located = list(map(self._arrays.locate, op.accesses))
    counts = {
      axis: 1
      if axis in self._at.positions
      else self._at.counts.get(axis, axis.size)
      for axis in op.detail.axes
    }
    library.call(self._f, op, located, counts)

  def _compute(self, op: Op) -> Any:
    dtype, width = op.result.array.dtype, self._at.vector()[1]
    if op.name == "constant":
      return self._f.full(op.detail, dtype, width)
    if op.name == "iota":
      return self._iota(op.axes[0], width).convert(dtype)
    if op.name == "fold":
      return self._fold(op).convert(dtype)
    if op.name == "gather":
      return self._arrays.gather(op)
    args = list(map(self._arrays.load, op.operands))
    if op.name == "copy":
      return args[0]
    if op.name == "accumulate":
      total = self._arrays.load(op.result)
      args = [x.convert(dtype) for x in args]  # type: ignore[misc]
      name = "muladd" if len(args) == 2 else op.detail.combine
      return expression.apply(name, *args, total)
    if op.name == "convert":
      return args[0].convert(dtype)
    return self._f.record(op.name, args, op.detail)

  def _iota(self, axis: Axis, width: int) -> Any:
    first = self._at.integer(
      "add", self._at.origins.get(axis, 0), self._at.positions[axis]
    )
    x = memory.splat(Vector(self._f, expression.I64, 1, str(first)), width)
    if width == 1:
      return x
    steps = ", ".join(f"i64 {i}" for i in range(width))
    return x + Vector(self._f, expression.I64, width, f"<{steps}>")

  def _fold(self, op: Op) -> Any:
    """Combines an accumulator's slots by halves, however they lie."""
    (access,), (combine, order) = op.operands, op.detail
    array = access.array
    if not array.axes or array.axes[-1] not in self._at.nest.slots:
      return self._arrays.load(access)
    pointer, steps = self._arrays.locate(access)
    count, stride = array.axes[-1].size, self._places[array].strides[-1]
    axis, width = self._at.vector()
    total: Any
    if axis is None:
      total = pointer.load(count, stride)
      while half := total.width // 2:
        halves = range(half), range(half, 2 * half)
        total = expression.apply(
          combine, *(self._f.shuffle(h, total) for h in halves)
        )
    else:
      terms: list[Any] = [
        (pointer + i * stride).load(width, steps[axis]) for i in range(count)
      ]
      while half := len(terms) // 2:
        terms = [
          expression.apply(combine, *pair) for pair in zip(terms, terms[half:])
        ]
      (total,) = terms
    return total + 0.0 if (combine, order) == ("add", Order.TREE) else total


def emit(
  module: llvm_ir.Module,
  name: str,
  nest: Nest,
  allocation: Allocation,
  shared: Mapping[Array, int],
) -> None:
  """Adds the entry point `name`, as `cpu_call` describes it.

  Args:
    module: The kernel.
    name: The function's name.
    nest: The task.
    allocation: Where its own arrays are.
    shared: The offset of each array that stages share.
  """
  program = nest.stage.program
  parameters = "ptr %buffers, i64 %task, ptr %shared, ptr %scratch"
  entry = module.function(f"void @{name}({parameters}, ptr %library)")
  buffers = [buffer.array for buffer in (*program.operands, *program.results)]
  pointers = {}
  for array in dict.fromkeys(
    x.array for op in program.ops for x in op.accesses
  ):
    if array.home is Home.SHARED:
      text = f"getelementptr i8, ptr %shared, i64 {shared[array]}"
      pointers[array] = entry.compute(text)
    elif array.home is not Home.TASK:
      text = f"getelementptr ptr, ptr %buffers, i64 {buffers.index(array)}"
      pointers[array] = entry.compute(f"load ptr, ptr {entry.compute(text)}")

  # Only parameters can be declared not to overlap, hence a second function.
  names = {array: f"%array{n}" for n, array in enumerate(pointers)}
  passed = "".join(f", ptr {pointer}" for pointer in pointers.values())
  taken = "".join(f", ptr noalias {name}" for name in names.values())
  entry.emit(
    f"call void @{name}_task(i64 %task, ptr %library, ptr %scratch{passed})"
  )
  entry.emit("ret void")
  parameters = f"i64 %task, ptr %library, ptr noalias align 64 %scratch{taken}"
  task = module.function(
    f"internal void @{name}_task({parameters})", "noinline"
  )
  cursor = Cursor(task, nest)
  cursor.run(nest.body, _Operations(cursor, allocation, names).emit)
  task.emit("ret void")
