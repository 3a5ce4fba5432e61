"""Keeps the weights of a step's large products in the registers of a team.

Each thread loads its share before the loop: some columns `c`, and of those
every few terms. The threads `r` that share a column add their sums by shuffles:

  Before:  for t
             v0[t, j] = reduce x[t, k], w[k, j]
  After:   v1[p, h, r, s, c] = copy w[8h+4r+s, 2p+c]
           for t
             v2[t, p, c] = reduce x[t, 8h+4r+s], v1[p, h, r, s, c]
             v3[t, p, c] = allreduce v2[t, p, c]
             v0[t, 2p+c] = copy v3[t, p, c]

The order of a sum depends on the shape of the weights alone, so all kernels
agree on its bits.
"""

from collections.abc import Collection, Mapping, Sequence
import math
from typing import NamedTuple

from .. import ir
from ..errors import Unsupported
from ..llvm.team import WARP
from ..passes import cost
from ..target import GPU
from .operations import new_rows
from .operations import Operations

# The most threads in a block, and the most that leave each 128 registers.
_MAX_BLOCK, _MAX_TEAM = 1024, 512
# Each term that a thread reads from shared memory serves this many columns.
_COLUMNS = 2
# One load of 16 bytes reads this many terms.
_RUN = 4
# A product takes more threads while each would hold more weights than this.
_WEIGHTS_PER_THREAD = 64
# The gradient computes a shallower product again, perhaps on a single thread,
# so its terms must add in sequence.
_MIN_SPLIT_DEPTH = 32
# What registers cannot hold of this many words still fits the L1 cache.
_MAX_WORDS = 80 << 10
_MAX_WORDS_PER_THREAD = 320
# A block's registers, and about how many a thread needs besides its weights.
_REGISTERS, _OTHER_WORDS = 64 << 10, 56


class Product(NamedTuple):
  """A sum of products in a loop, all of whose steps share its weights."""

  op: ir.Op
  left: ir.Access
  weights: ir.Access
  columns: ir.Axis

  @property
  def depth(self) -> ir.Axis:
    return self.op.reduced[0]


def _as_product(op: ir.Op, lanes: Collection[ir.Axis]) -> Product | None:
  steps = ir.loop_axes(op.axes)
  if not isinstance(op, ir.Reduce) or op.order is not ir.Order.SEQUENCE:
    return None
  if len(op.operands) != 2 or len(op.reduced) != 1 or not steps:
    return None
  (depth,), dtype = op.reduced, op.result.array.dtype
  if dtype.kind != "f" or depth in (*steps, *lanes):
    return None
  for left, weights in op.operands, op.operands[::-1]:
    keys = list(weights.keys())
    own = [x for x in ir.inner_axes(keys) if x not in (*left.keys(), *lanes)]
    if own and depth in keys and depth in left.keys() and steps[-1] not in keys:
      columns = max(own, key=lambda axis: axis.size)
      if cost.is_large_matrix(depth.size, columns.size):
        return Product(op, left, weights, columns)
  return None


def products(program: ir.Program, lanes: Collection[ir.Axis]) -> list[Product]:
  return [x for op in program.ops if (x := _as_product(op, lanes))]


def _geometry(product: Product) -> tuple[int, int]:
  """Returns a thread's columns, and how many threads share each."""
  depth, columns = product.depth.size, product.columns.size
  if depth < _MIN_SPLIT_DEPTH:
    return math.gcd(columns, ir.ceil_div(columns, _MAX_TEAM)), 1
  own = math.gcd(columns, max(_COLUMNS, ir.ceil_div(columns, _MAX_TEAM)))
  sharers = 1
  most = min(_MAX_TEAM // ir.next_power_of_two(columns // own), WARP)
  while own * depth > _WEIGHTS_PER_THREAD * sharers and 2 * sharers <= most:
    sharers *= 2
  return own, sharers


class _Rewriter:
  """Makes the operations that replace one product.

  Attributes:
    sharers, holders: The axes of the threads that share a column, and of those
      that hold different ones.
    words: The registers that a thread's weights take.
  """

  def __init__(
    self, program: ir.Program, product: Product, lanes: Collection[ir.Axis]
  ) -> None:
    self._program, self._product, op = program, product, product.op
    self._new = Operations(str(op.result.array))
    self._parts: dict[ir.Access, ir.Access] = {}
    own, sharers = _geometry(product)
    runs = ir.ceil_div(product.depth.size, sharers * _RUN)
    self.sharers = ir.Axis(sharers, "r")
    self.holders = ir.Axis(product.columns.size // own, "p")
    h, s, c = map(ir.UnrolledAxis, (runs, _RUN, own), "hsc")
    self._terms, self._columns = (h, self.sharers, s), (self.holders, c)
    self._term = ir.Index(((h, sharers * _RUN), (self.sharers, _RUN), (s, 1)))
    self._padded = runs * sharers * _RUN
    self._outer = [
      x for x in op.axes if x not in (*op.reduced, product.columns)
    ]
    self._rows = new_rows(self._outer, lanes)
    self._places = {x: ir.Index.of(y) for x, y in self._rows.items()}
    self._places[product.columns] = ir.Index(((self.holders, own), (c, 1)))
    keys = set(product.weights.keys())
    copies = ir.volume(x for x in self._rows if x in keys)
    size = op.result.array.dtype.itemsize // 4
    self.words = runs * _RUN * own * copies * size

  def _around(self, x: ir.Access) -> list[ir.Axis]:
    """Returns the loops, lanes and rows along which an operand varies."""
    keys = {*x.keys(), *ir.loop_axes(x.keys())}
    return [axis for axis in self._outer if axis in keys]

  def _held(
    self, x: ir.Access, axes: Sequence[ir.Axis], term: ir.Access | None
  ) -> ir.Access:
    """Returns a thread's part of `x`, which it computes if that is elementwise.

    Args:
      x: The weights, or something that they are computed from.
      axes: Those of the part.
      term: The position along the depth, if that is an operand and no index.
    """
    dtype, writers = x.array.dtype, self._program.writers[x.array]
    if not x.array.axes:
      return x
    if x.array.is_private and len(writers) == 1 and writers[0].result.is_whole:
      if type(op := writers[0]) is ir.Elementwise:
        places = dict(zip(x.array.axes, x.indices))
        args = [y.substituted(places) for y in op.operands]
        for y in args:
          self._parts[y] = self._parts.get(y) or self._held(y, axes, term)
        fields = dict(function=op.function, attribute=op.attribute)
        return self._new.add(
          ir.Elementwise, dtype, axes, *map(self._parts.get, args), **fields
        )
    x, depth = x.substituted(self._places), self._product.depth
    if term is not None:
      return self._new.gather(x, depth, term, axes)
    return self._new.add(
      ir.Copy, dtype, axes, x.substituted({depth: self._term})
    )

  def _weights(self) -> ir.Access:
    """Returns a thread's weights, with zeros past the end of the depth."""
    weights, depth = self._product.weights, self._product.depth.size
    around = (self._rows.get(x, x) for x in self._around(weights))
    axes = (*around, self.holders, *self._terms, self._columns[1])
    if self._padded == depth:
      return self._held(weights, axes, None)
    term, is_inside = self._new.clamped(self._term, self._terms, depth)
    return self._new.where(is_inside, self._held(weights, axes, term), 0)

  def _left(self) -> ir.Access:
    """Returns the other operand, padded with zeros likewise."""
    left, depth = self._product.left, self._product.depth
    if rest := self._padded - depth.size:
      around, tail = self._around(left), ir.Axis(rest, "tail")
      dtype, axes = left.array.dtype, (*around, ir.Axis(self._padded, "padded"))
      whole = ir.Array(dtype, axes, name=f"{self._new.name}_padded").whole()
      head, end = (
        whole.substituted({axes[-1]: x})
        for x in (ir.Index.of(depth), ir.Index.of(tail, 1, depth.size))
      )
      zero = self._new.add(ir.Constant, dtype, (), value=0)
      self._new.ops.append(ir.copy(head, left, (*around, depth)))
      self._new.ops.append(ir.copy(end, zero, (*around, tail)))
      left = head
    return left.substituted({**self._places, depth: self._term})

  def ops(self) -> list[ir.Op]:
    op, (holders, own) = self._product.op, self._columns
    outer = [self._rows.get(x, x) for x in self._outer]
    args = self._left(), self._weights()
    # With the columns innermost, each term is loaded once for all of them.
    axes = (*outer, holders, *self._terms, own)
    how = dict(reduced=self._terms, combine="add")
    part = self._new.add(ir.Reduce, op.result.array.dtype, axes, *args, **how)
    return self._new.reduce_across(op, self.sharers, part, self._places)


def resident_weights(
  program: ir.Program, lanes: Collection[ir.Axis]
) -> tuple[ir.Program, Mapping[ir.Axis, int], int]:
  """Rewrites a program's large products.

  Returns:
    The program, the first bit of each new axis that has threads, and the most
    threads that another axis should have.

  Raises:
    Unsupported: If a team cannot hold the weights.
  """
  found = {x.op: _Rewriter(program, x, lanes) for x in products(program, lanes)}
  if not found:
    return program, {}, _MAX_BLOCK
  first_bits, team = dict[ir.Axis, int](), WARP
  for x in found.values():
    first_bits |= {x.sharers: 0, x.holders: x.sharers.size.bit_length() - 1}
    team = max(team, ir.round_up(x.sharers.size * x.holders.size, WARP))
  words = sum(x.words for x in found.values())
  if team > _MAX_TEAM or words > min(_MAX_WORDS // team, _MAX_WORDS_PER_THREAD):
    raise Unsupported(
      "its step has large products, whose weights do not fit a multiprocessor"
    )
  rewrite = lambda op: found[op].ops() if op in found else [op]
  # Each further thread would hold a copy of some weights.
  has_room = (
    team == _MAX_TEAM or _MAX_TEAM * (words + _OTHER_WORDS) <= _REGISTERS
  )
  most = _MAX_TEAM if has_room else _MAX_TEAM // 2
  return program.rewritten(rewrite).pruned(), first_bits, most


def spilled_words(nest: ir.Program) -> int:
  """Estimates how many of a thread's weights its registers cannot hold."""
  held = {
    x.array
    for op in nest.ops
    if isinstance(op, ir.Accumulate)
    for x in op.operands[1:]
    if any(isinstance(axis, ir.UnrolledAxis) for axis in x.array.axes)
    and ir.loop_axes(x.array.axes) != ir.loop_axes(op.axes)
  }
  words = sum(
    math.prod(map(nest.extent, ir.inner_axes(x.axes))) * x.dtype.itemsize // 4
    for x in held
  )
  registers = min(_REGISTERS // nest.team, GPU.registers)
  return max(words + _OTHER_WORDS - registers, 0)
