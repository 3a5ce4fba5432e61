"""The one cost model. Its unit is an instruction on one vector."""

import collections
from collections.abc import Iterable
import math

from jax.extend import core

from .. import ir
from ..frontend import dtypes
from ..frontend import jaxprs
from ..frontend.loop import scan_p
from ..llvm.math import expansions

# Smaller matrix products are quicker as loops that fuse with their neighbours.
MIN_MATRIX_SIDE = 8
MIN_MATRIX_SIZE = 1024
# A matmul's multiply-adds run this much faster than other operations.
_MATMUL_SPEED = 4
# A branch that is hard to predict costs as much as this many instructions, or
# fewer if its test does not wait for a carry.
BRANCH = 40
EARLY_BRANCH = 12
# A GPU's barrier, with the wait for shared memory that follows it.
_BARRIER = 30
# These primitives become indices, or nothing at all.
_FREE = frozenset(
  """may_contract broadcast_in_dim reshape squeeze slice stop_gradient empty
  empty2""".split()
)
# The instructions that a Threefry hash takes, for each element that it draws.
_HASH = 100
_HASHES = frozenset(
  "random_bits random_fold_in random_split threefry2x32".split()
)


def is_large_matrix(rows: int, columns: int) -> bool:
  """Whether weights of this shape are worth a call of the GEMM."""
  size = rows * columns
  return min(rows, columns) >= MIN_MATRIX_SIDE and size >= MIN_MATRIX_SIZE


def instructions(op: ir.Op) -> float:
  """Returns the cost of an operation on one vector."""
  if isinstance(op, ir.Elementwise):
    return expansions.cost(op.function, op.operands[-1].array.dtype)
  if isinstance(op, ir.Gather | ir.Scatter | ir.Pack):
    return 2.0
  if isinstance(op, ir.Carry | ir.Empty | ir.Prefetch):
    return 0.0
  if op.combine and not isinstance(op, ir.Matmul):
    return expansions.cost(op.combine, op.result.array.dtype)
  return 0.5


def work(op: ir.Op) -> float:
  """Returns the cost of a whole operation, were its vectors single elements."""
  return instructions(op) * ir.volume(op.axes)


def shares_of_work(ops: Iterable[ir.Op]) -> dict[ir.Axis, float]:
  """Returns, for each axis, the share of all work that runs along it."""
  along, total = collections.defaultdict[ir.Axis, float](float), 0.0
  for op in ops:
    total += (own := work(op))
    for axis in op.axes:
      along[axis] += own
  return {axis: own / (total or 1) for axis, own in along.items()}


def of_one_step(nest: ir.Program, body: ir.Body) -> float:
  """Returns what one thread runs for `body`, with one step of outer loops."""
  total = 0.0
  for item in body:
    if isinstance(item, ir.Op):
      total += instructions(item)
      continue
    total += _BARRIER * isinstance(item, ir.Barrier)
    trips = 1 / item.steps.step if isinstance(item, ir.AtSteps) else 1
    if isinstance(item, ir.For) and not item.has_blocks:
      if ir.loop_axes([item.axis]) != (item.axis,):
        trips = ir.ceil_div(nest.extent(item.axis), item.step)
    total += trips * of_one_step(nest, item.body)
  return total


def matmul_depth(eqn: core.JaxprEqn) -> int:
  """Returns how many terms each result of a matrix product has, or else 0."""
  if eqn.primitive.name != "dot_general":
    return 0
  (dims, _), _ = eqn.params["dimension_numbers"]
  return math.prod(jaxprs.operand_type(eqn).shape[dim] for dim in dims)


def of_equation(eqn: core.JaxprEqn) -> float:
  """Returns an equation's instructions for each element of its result."""
  name = eqn.primitive.name
  if name in expansions.EXPANSIONS:
    return expansions.cost(
      name, dtypes.computed_as(jaxprs.operand_type(eqn).dtype)
    )
  if name in _HASHES:
    return _HASH
  return 0 if name in _FREE else max(1, matmul_depth(eqn) / _MATMUL_SPEED)


def of_equations(eqns: Iterable[core.JaxprEqn], width: int = 1) -> float:
  """Returns the instructions on single elements that flat equations take.

  Args:
    eqns: The equations. All branches count, and a `while` loop never ends.
    width: Each array's size is rounded up to a multiple of this.
  """
  total = 0.0
  for eqn in eqns:
    name, inner = eqn.primitive.name, core.jaxprs_in_params(eqn.params)
    if name == "while":
      return math.inf
    if name == "cond" or eqn.primitive is scan_p:
      if steps := eqn.params.get("length", 1):
        total += steps * sum(of_equations(x.eqns, width) for x in inner)
    else:
      reduces = name.startswith(("reduce_", "arg"))
      avals = jaxprs.types(eqn.invars if reduces else eqn.outvars)
      size = sum(ir.round_up(aval.size, width) for aval in avals)
      total += size * of_equation(eqn)
  return total
