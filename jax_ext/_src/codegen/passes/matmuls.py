"""Hands large sums of products to a GEMM, the native or the generated one.

Weights that several steps share are packed once, outside their loop, and
matmuls that share their left operand merge into one:

    for t                                          v1[0] = pack w[k, j]
      v0[t, j] = reduce(add) h[t, k], w[k, j]  ->  for t
                                                     v0[t, j] = matmul h, v1

Weights that are bfloat16, float16 or int8 are not packed, but widened as they
are read. Nor are those that a few rows read from beyond the cache, or seldom.

Whether a step's matrix product goes to the GEMM depends on its depth and its
columns alone, so the forward pass and the gradient agree on its bits.
"""

import collections
from typing import Any

import numpy as np

from .. import ir
from ..ir.expression import F32
from ..options import Options
from . import cost

# Over so few steps, transposing a block at each use beats writing them all out.
MAX_TURNED_STEPS = 2
# The library reads weights in place for this many rows, at the speed of memory.
MAX_STREAMED_ROWS = 8
# Packing gains little on that over this many steps, or past this size.
_MAX_STREAMED_STEPS, _MIN_STREAMED_BYTES = 32, 2 << 20
# From this size, a matrix that one vector meets once is worth a call.
_MIN_SINGLE_USE = 1 << 16
# A packed matrix's columns are padded to a cache line of float32.
_COLUMN_GRAIN = 16


def _steps_along(access: ir.Access, axis: ir.Axis) -> bool:
  """Whether `axis` moves along one axis of the array, in steps of 1."""
  return [n for i in access.indices if (n := i.factor(axis))] == [1]


def _sharing(op: ir.Op, weights: ir.Access) -> tuple[ir.Axis, ...]:
  """Returns the loops all of whose steps share an operand."""
  return ir.loop_axes(op.axes)[len(ir.loop_axes(weights.keys())) :]


def _uses(op: ir.Op) -> int:
  """Returns how many steps read the same weights, in the last operand."""
  return ir.volume(_sharing(op, op.operands[-1]))


def turns(op: ir.Op) -> bool:
  """Whether narrow weights are worth transposing once, to be read in place."""
  if not isinstance(op, ir.Matmul) or not op.narrow:
    return False
  is_thin = ir.volume(ir.inner_axes(op.rows)) <= MAX_STREAMED_ROWS
  return is_thin and _uses(op) > MAX_TURNED_STEPS


def _as_matmul(
  op: ir.Op, minor: set[ir.Axis], options: Options
) -> ir.Matmul | None:
  """Returns a sum of products as a product of matrices, if that pays.

  Args:
    op: Any operation.
    minor: The axes along which the program's results are contiguous.
    options: The settings.
  """
  if not isinstance(op, ir.Reduce) or len(op.operands) != 2:
    return None
  if op.result.array.dtype.kind != "f" or op.order is ir.Order.TREE:
    return None
  summed = [axis for axis in op.reduced if isinstance(axis, ir.LoopAxis)]
  if ir.volume(summed[1:]) > options.max_matmul_steps:
    return None  # Only the outermost loop's chunks move the sum to float64.
  choices = []
  for left, right in (op.operands, op.operands[::-1]):
    lefts, rights = set(left.keys()), set(right.keys())
    kept = [axis for axis in op.axes if axis not in op.reduced]
    rows = [axis for axis in kept if axis not in rights]
    columns = [axis for axis in ir.inner_axes(kept) if axis not in lefts][-1:]
    if not columns or not _steps_along(right, columns[0]):
      continue
    sharing = _sharing(op, right)
    reused = bool(sharing) and not summed
    rows = list(ir.inner_axes(rows[-1:])) if summed else rows
    inner = rows if summed else op.reduced
    if not inner or not _steps_along(left, inner[0]):
      continue
    if not summed and not _steps_along(right, inner[0]):
      continue
    if not cost.is_large_matrix(inner[0].size, columns[0].size):
      continue
    is_large = inner[0].size * columns[0].size >= _MIN_SINGLE_USE
    if not (reused or summed or is_large or any(x in lefts for x in rows)):
      continue
    # One call covers two axes of a side. Any others are loops around it.
    matmul = ir.Matmul.of(
      op.axes,
      op.result,
      left,
      right,
      reduced=op.reduced,
      combine="add",
      order=ir.Order.BY_STEPS if summed else ir.Order.SEQUENCE,
      rows=tuple(rows[-2:]),
      depth=op.reduced[-2:],
      columns=tuple(columns),
      packed=reused and ir.volume(sharing) > MAX_TURNED_STEPS,
    )
    # Next to packing once, it is best if no result has to be transposed.
    rank = reused, columns[0] in minor, op.axes.index(columns[0])
    choices.append((rank, matmul))
  return max(choices, key=lambda choice: choice[0])[1] if choices else None


def is_matmul(op: ir.Op, options: Options) -> bool:
  return _as_matmul(op, set(), options) is not None


def _stored(program: ir.Program, x: ir.Access) -> tuple[ir.Access, str] | None:
  """Returns the narrow array that `x` widens exactly, and its type's name."""
  for function in "decode", "narrow", "convert":
    if not (sources := program.arguments(x, function)):
      continue
    if function == "convert":
      return (sources[0], "int8") if sources[0].array.dtype == np.int8 else None
    writer: Any = program.writers[x.array][0]
    if (dtype := writer.attribute).itemsize == 2:
      if function == "decode":
        return sources[0], dtype.name
      # Both half types hold every int8.
      found = _stored(program, sources[0])
      return found if found and found[1] == "int8" else None
  return None


def _with_narrow_weights(program: ir.Program, op: ir.Matmul) -> ir.Matmul:
  """Returns a matmul that reads its weights as they are stored."""
  if op.accumulates or op.result.array.dtype != F32:
    return op
  (left, right), (depth,), (columns,) = op.operands, op.depth, op.columns
  factors = program.arguments(right, "mul")
  for *scales, weights in [
    [right],
    *([factors, factors[::-1]] * bool(factors)),
  ]:
    if not (found := _stored(program, weights)):
      continue
    if any(depth in x.keys() or not _steps_along(x, columns) for x in scales):
      continue
    is_matrix = all(_steps_along(found[0], axis) for axis in (depth, columns))
    if is_matrix and (found[1] == "int8" or not scales):
      operands = left, *scales, found[0]
      return op.replace(operands=operands, narrow=found[1], packed=False)
  return op


def _is_streamed(op: ir.Matmul, is_serial: bool) -> bool:
  """Whether the library would read a matmul's weights as fast in place."""
  right, (columns,) = op.operands[1], op.columns
  if right.array.is_private or right.stride(columns) != 1:
    return False
  # Steps that no carry waits for become rows too.
  rows = ir.volume(ir.inner_axes(op.rows) if is_serial else op.rows)
  size = ir.volume([*op.depth, columns]) * right.array.dtype.itemsize
  is_brief = _uses(op) <= _MAX_STREAMED_STEPS and not ir.is_dynamic(op.axes)
  return rows <= MAX_STREAMED_ROWS and (is_brief or size >= _MIN_STREAMED_BYTES)


def _with_conversions(op: ir.Matmul) -> list[ir.Op]:
  """Returns a matmul, after any conversions of its operands to its dtype."""
  result, operands, ops = op.result.array, list(op.operands), []
  for n, x in enumerate(op.operands[: -1 if op.narrow else None]):
    if x.array.dtype != result.dtype:
      keys = {*x.keys(), *ir.loop_axes(op.axes)}
      axes = tuple(axis for axis in op.axes if axis in keys)
      wide = ir.Array(result.dtype, axes, name=f"{result}_operand{n}")
      operands[n] = wide.whole()
      ops.append(ir.copy(wide.whole(), x))
  return [*ops, op.replace(operands=tuple(operands))]


def _with_packing(op: ir.Op) -> list[ir.Op]:
  """Returns an operation, after what packs its weights if it needs that."""
  if not isinstance(op, ir.Matmul) or not op.packed:
    return [op]
  (left, right), (depth,), (columns,) = op.operands, op.depth, op.columns
  keys = {*right.keys(), *ir.loop_axes(right.keys())} - {depth, columns}
  batch = [axis for axis in op.axes if axis in keys]
  size = depth.size * ir.round_up(columns.size, _COLUMN_GRAIN)
  axes, name = (*batch, ir.Axis(size, "packed")), f"{op.result.array}_weights"
  array = ir.Array(right.array.dtype, axes, name=name)
  packed = ir.Access(array, (*map(ir.Index.of, batch), ir.Index()))
  pack = ir.Pack.of((*batch, depth, columns), packed, right)
  return [pack, op.replace(operands=(left, packed))]


def _merged(group: list[ir.Matmul]) -> list[ir.Op]:
  """Returns matmuls that share their left operand as one, and its slices."""
  first = group[0]
  (depth,), dtype = first.depth, first.result.array.dtype
  name = f"{first.result.array}_merged"
  columns = ir.Axis(sum(op.columns[0].size for op in group), f"{name}_columns")
  rows = [a for a in first.result.array.axes if a not in first.columns]
  weights = ir.Array(dtype, (depth, columns), name=f"{name}_right").whole()
  result = ir.Array(dtype, (*rows, columns), name=name).whole()
  joins, slices, start = [], [], 0
  for op in group:
    (own,) = op.columns
    place = {columns: ir.Index.of(own, 1, start)}
    joins.append(
      ir.copy(weights.substituted(place), op.operands[1], (depth, own))
    )
    slices.append(ir.copy(op.result, result.substituted(place), (*rows, own)))
    start += own.size
  matmul = first.replace(
    axes=(*rows, columns, depth),
    results=(result,),
    operands=(first.operands[0], weights),
    columns=(columns,),
  )
  return [*joins, matmul, *slices]


def matmuls(program: ir.Program, options: Options) -> ir.Program:
  minor = {x.array.axes[-1] for x in program.results if x.array.axes}
  replaced: dict[ir.Op, list[ir.Op]] = {}
  groups = collections.defaultdict(list)
  carried = [x for op in program.carries for x in op.writes]
  serial = program.downstream(carried) & program.upstream(carried)
  for op in program.ops:
    if matmul := _as_matmul(op, minor, options):
      matmul = _with_narrow_weights(program, matmul)
      if matmul.packed and _is_streamed(matmul, op in serial):
        matmul = matmul.replace(packed=False)
      replaced[op] = _with_conversions(matmul)
      left, *_, right = matmul.operands
      if matmul.packed and set(right.keys()) == {
        *matmul.depth,
        *matmul.columns,
      }:
        if not ir.loop_axes(right.array.axes) and len(replaced[op]) == 1:
          groups[left, matmul.depth, ir.loop_axes(op.axes)].append(op)
  for first, *others in (x for x in groups.values() if len(x) > 1):
    replaced[first] = _merged([replaced[op][0] for op in (first, *others)])  # type: ignore[misc]
    replaced.update((op, []) for op in others)
  if not replaced:
    return program
  return program.rewritten(
    lambda op: (y for x in replaced.get(op, [op]) for y in _with_packing(x))
  ).pruned()
