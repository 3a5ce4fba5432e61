"""Finds the loop in which a node is cheapest to compute, and fills stages."""

from collections.abc import Collection, Iterator, Sequence
import dataclasses
import functools
import heapq
import math
from typing import Any

from . import graph
from .graph import Node
from .graph import Shape
from .stage import Axes
from .stage import Input
from .stage import Instruction
from .stage import Output
from .stage import Root
from .stage import Stage

# A sum with fewer results than this has too few rows to share out. It is taken
# in two steps, if that leaves rows as wide as _WIDE_ROW.
_FEW_ROWS = 64
_WIDE_ROW = 256


@dataclasses.dataclass(frozen=True)
class Loop:
  """The sizes of a stage's axes, and where its columns start."""

  sizes: Shape
  first_column: int

  @property
  def columns(self) -> Axes:
    return tuple(range(self.first_column, len(self.sizes)))

  def holds(self, node: Node, axes: Axes) -> bool:
    """Whether a reduction, at these axes, runs over just the columns."""
    rank = len(node.shape)
    return (
      node.detail[0] == rank
      and node.args[0].shape[rank:] == self.sizes[self.first_column :]
      and all(axis < self.first_column for axis in axes)
    )

  def arguments(self, node: Node, axes: Axes) -> list[tuple[Node, Axes]]:
    """Returns what the loop must compute for `node`, and at which axes."""
    if node.op == "view":
      axes = tuple(axes[dim] for dim in node.detail)
    elif node.reduces:
      if not self.holds(node, axes):
        return []
      axes += self.columns
    return [(arg, axes) for arg in node.args]

  def needs(self, node: Node, axes: Axes) -> list[tuple[Node, Axes]]:
    """Returns all that the loop computes for `node`, arguments first.

    One node may be needed at several axes, as in `i[:, None] < i[None, :]`.
    """
    found, pending = {(node, axes)}, [(-node.serial, axes, node)]
    order = []
    while pending:
      _, axes, node = heapq.heappop(pending)
      order.append((node, axes))
      for use in self.arguments(node, axes):
        if use not in found:
          found.add(use)
          heapq.heappush(pending, (-use[0].serial, use[1], use[0]))
    return order[::-1]


@dataclasses.dataclass(frozen=True)
class Placement:
  """`root` is `node`, on the loop's first axes, summed over `summed`."""

  root: Root
  loop: Loop
  node: Node
  summed: Axes = ()

  @functools.cached_property
  def nodes(self) -> list[tuple[Node, Axes]]:
    return self.loop.needs(self.node, tuple(range(len(self.node.shape))))

  @functools.cached_property
  def cuts(self) -> list[Node]:
    """The reductions that an earlier stage must provide."""
    return [n for n, a in self.nodes if n.reduces and not self.loop.holds(n, a)]


def _loops(node: Node) -> Iterator[Loop]:
  """Yields the loops in which `node` has every axis, or every row axis."""
  rank = len(node.shape)
  for first_column in reversed(range(max(rank, 1))):
    yield Loop(node.shape, first_column)
  below = Loop(node.shape, rank).needs(node, tuple(range(rank)))
  widths = (n.args[0].shape[len(n.shape) :] for n, _ in below if n.reduces)
  for width in dict.fromkeys(widths):
    yield Loop(node.shape + width, rank)


def _candidates(g: graph.Graph, root: Root) -> Iterator[Placement]:
  node = root.node
  for loop in _loops(node):
    yield Placement(root, loop, node)
  if node.op != "reduce_sum" or root.dtype != node.dtype:
    return
  (operand,), dims = node.args, node.detail
  g.call = node.call
  # Sum the last dimensions along each row, and the others over the rows.
  for count in range(len(dims), 0, -1):
    leading, trailing = dims[:count], dims[count:]
    if trailing and trailing[0] != len(operand.shape) - len(trailing):
      break
    inner = g.reduce("sum", operand, trailing)
    for loop in _loops(inner):
      if leading[-1] < loop.first_column:
        yield Placement(root, loop, inner, leading)


def place(g: graph.Graph, root: Root, in_use: Collection[Loop]) -> Placement:
  """Returns the placement that reads least, preferring the loops in use."""

  def cost(p: Placement) -> tuple[Any, ...]:
    two_steps = (
      math.prod(root.node.shape) < _FEW_ROWS
      and math.prod(p.loop.sizes[p.loop.first_column :]) >= _WIDE_ROW
    )
    size, earlier = math.prod(p.loop.sizes), [c.work for c in set(p.cuts)]
    return (
      # Only a small loop can follow other stages within their kernel.
      bool(earlier) and size >= max(earlier),
      size + sum(earlier),
      p.loop not in in_use,
      bool(p.summed) != two_steps,
    )

  # Leaving the root, or its first step, to another stage would get nowhere.
  return min(
    (
      p
      for p in _candidates(g, root)
      if all(cut.serial < root.node.serial for cut in p.cuts)
    ),
    key=cost,
  )


def make_stage(placements: Sequence[Placement]) -> Stage:
  """Returns the stage for placements with one loop and one set of sums."""
  loop = placements[0].loop
  summed = max(p.summed for p in placements)
  groups = [a for a in range(loop.first_column) if summed and a not in summed]
  order = groups + [a for a in range(len(loop.sizes)) if a not in groups]
  inputs: dict[Input, int] = {}
  code: dict[Instruction, int] = {}
  wide_values, values = set[int](), dict[tuple[Node, Axes], int]()

  def renumbered(axes: Sequence[int]) -> Axes:
    return tuple(map(order.index, axes))

  def read(source: Any, axes: Sequence[int]) -> int:
    return inputs.setdefault(Input(source, renumbered(axes)), len(inputs))

  def emit(node: Node, axes: Axes) -> int:
    args = tuple(values[use] for use in loop.arguments(node, axes))
    op = node.op
    detail: Any = None
    wide = any(axis >= loop.first_column for axis in axes)
    if op == "view":
      return args[0]
    if args:
      wide = not node.reduces and not wide_values.isdisjoint(args)
    elif node.reduces:
      op, detail = "load", read(Root(node, node.dtype), axes)
    elif op == "input":
      op, detail = "load", read(node.detail, axes)
    elif op == "random":
      stream = node.detail
      strides = dict(zip(axes, stream.strides))
      seeds = read(stream.seeds, [axes[dim] for dim in stream.seed_dims])
      detail = seeds, stream, tuple(strides.get(axis, 0) for axis in order)
    else:
      detail = order.index(axes[0]) if op == "iota" else node.detail
    at = Instruction(op, node.dtype, args, detail, wide)
    number = code.setdefault(at, len(code))
    if wide:
      wide_values.add(number)
    return number

  outputs = []
  for p in placements:
    for use in p.nodes:
      if use not in values:
        values[use] = emit(*use)
    rank = len(p.node.shape)
    axes = renumbered([a for a in range(rank) if a not in p.summed])
    wide = rank > loop.first_column
    outputs.append(
      Output(p.root, values[p.nodes[-1]], axes, wide, bool(p.summed))
    )
  sizes = tuple(loop.sizes[axis] for axis in order)
  return Stage(
    sizes, len(groups), loop.first_column, list(inputs), list(code), outputs
  )
