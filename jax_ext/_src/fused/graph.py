"""A region as a graph of a few simple operations.

Nodes have no axes of size 1, so reshapes that add or drop those vanish. They
have no half types either: those are float32, rounded where the region rounds.
"""

from collections.abc import Sequence
import dataclasses
import itertools
import math
from typing import Any

from jax.extend import core
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
I32, U32 = np.dtype(np.int32), np.dtype(np.uint32)
I64, U64 = np.dtype(np.int64), np.dtype(np.uint64)
BOOL, BF16, F16 = np.dtype(bool), np.dtype(jnp.bfloat16), np.dtype(np.float16)

# The dtypes that a region may hold, and their short names.
TYPE_NAMES: dict[np.dtype, str] = {
  F32: "f32",
  F64: "f64",
  BF16: "bf16",
  F16: "f16",
  I32: "i32",
  U32: "u32",
  I64: "i64",
  U64: "u64",
  BOOL: "bool",
}
COMPARISONS = ("eq", "ne", "lt", "le")


def computed_as(dtype: np.dtype) -> np.dtype:
  return F32 if dtype in (BF16, F16) else dtype


def squeezed(shape: Sequence[int]) -> Shape:
  return tuple(size for size in shape if size != 1)


@dataclasses.dataclass(eq=False)
class Call:
  """An equation of the region, as XLA would run it.

  Attributes:
    serial: Its place among all nodes and calls, after those that it reads.
    site: The equation that tells the user's line.
    refusal: Why no kernel can hold it, and a way out; or None.
  """

  serial: int
  eqn: core.JaxprEqn
  site: core.JaxprEqn
  operands: Sequence["Value"]
  results: Sequence["Value"] = ()
  refusal: str | None = None


@dataclasses.dataclass(eq=False)
class Value:
  """An array of the region: an argument, a literal or the result of a call."""

  aval: Any
  call: Call | None = None
  literal: Any = None
  node: "Node | None" = None


@dataclasses.dataclass(frozen=True)
class Stream:
  """Random numbers.

  Attributes:
    seeds: The array of seeds, whose last axis has a seed's two words.
    seed_dims: The node's dimension for each other axis of `seeds`.
    strides: The step in the stream along each of the node's dimensions.
    name: "uniform", "normal", "word_of_2" or "word_of_4".
    parameter: The bits of a uniform, or which word it is, from 1.
  """

  seeds: Value
  seed_dims: Shape
  strides: Shape
  name: str
  parameter: int


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
  """An elementwise operation on arguments of its own shape, or one of these.

  op         | detail
  "input"    | The Value that XLA provides.
  "const"    | The bytes of the scalar.
  "iota"     | None; it has one dimension.
  "random"   | A Stream.
  "view"     | Its dimension for each of the argument's. The rest broadcast.
  "reduce_*" | The argument's dimensions that it reduces.

  Attributes:
    work: The most elements that anything that it is computed from has.
    call: The call that first needed it.
  """

  serial: int
  op: str
  dtype: np.dtype
  shape: Shape
  args: tuple["Node", ...]
  detail: Any
  work: int
  call: Call | None

  @property
  def reduces(self) -> bool:
    return self.op.startswith("reduce_")


class Graph:
  """Makes nodes, and each distinct one only once."""

  def __init__(self) -> None:
    self.serials = itertools.count()
    self.call: Call | None = None
    self._nodes: dict[Any, Node] = {}

  def node(
    self,
    op: str,
    dtype: np.dtype,
    shape: Shape,
    args: Sequence[Node] = (),
    detail: Any = None,
  ) -> Node:
    key = (op, dtype, shape, tuple(args), detail)
    if key not in self._nodes:
      work = max([math.prod(shape), *(arg.work for arg in args)])
      self._nodes[key] = Node(next(self.serials), *key, work, self.call)
    return self._nodes[key]

  def input(self, value: Value, dtype: np.dtype) -> Node:
    return self.node("input", dtype, squeezed(value.aval.shape), detail=value)

  def const(self, value: Any, dtype: np.dtype) -> Node:
    bits = np.asarray(value).astype(dtype).tobytes()
    return self.node("const", dtype, (), detail=bits)

  def view(self, x: Node, shape: Shape, dims: Sequence[int]) -> Node:
    if shape == x.shape:
      return x
    return self.node("view", x.dtype, shape, [x], tuple(dims))

  def map(self, op: str, *operands: Any, dtype: np.dtype | None = None) -> Node:
    """Applies `op` to nodes of one shape, scalar nodes and Python numbers."""
    nodes = [x for x in operands if isinstance(x, Node)]
    shape, common = max((x.shape for x in nodes), key=len), nodes[-1].dtype
    args = [
      self.view(x if isinstance(x, Node) else self.const(x, common), shape, ())
      for x in operands
    ]
    if dtype is None:
      dtype = BOOL if op in COMPARISONS else common
    return self.node(op, dtype, shape, args)

  def reduce(self, kind: str, x: Node, dims: Sequence[int]) -> Node:
    if not dims:
      return x
    shape = tuple(size for i, size in enumerate(x.shape) if i not in dims)
    return self.node(f"reduce_{kind}", x.dtype, shape, [x], tuple(sorted(dims)))

  def convert(self, x: Node, dtype: np.dtype) -> Node:
    """Converts to one of the dtypes that nodes have."""
    if x.dtype == dtype:
      return x
    if dtype == BOOL:
      return self.map("ne", x, 0)
    if x.dtype == BOOL:
      return self.map("select", x, 1, self.const(0, dtype))
    return self.map(f"to_{TYPE_NAMES[dtype]}", x, dtype=dtype)

  def bitcast(self, x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
      return x
    return self.map(f"as_{TYPE_NAMES[dtype]}", x, dtype=dtype)

  def round(self, x: Node, dtype: np.dtype) -> Node:
    """Rounds to `dtype` if that is a half type."""
    op = f"round_{TYPE_NAMES[dtype]}"
    if dtype not in (BF16, F16) or x.op == op:
      return x
    return self.map(op, x)
