"""What each of JAX's primitives becomes in a graph."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import graph
from .graph import BOOL
from .graph import Graph
from .graph import I32
from .graph import Node
from .graph import squeezed


class Refusal(Exception):
  """An operation does not fit a kernel. The message completes "it ..."."""


# A JaxprEqn, all of whose variables are arrays.
Equation = Any
# Takes the graph, the equation and a node per operand. Returns the result.
Rule = Callable[..., Node]

_FLOAT_FUNCTIONS = """sqrt exp exp2 expm1 log log1p tanh logistic erf erfc sin
  cos tan asin acos atan sinh cosh asinh acosh atanh cbrt atan2""".split()
# Their results need no rounding to a half type.
_EXACT = frozenset(
  """neg abs sign max min clamp select_n floor ceil round reduce_max reduce_min
  broadcast_in_dim reshape squeeze transpose""".split()
)
# They change at most a type's annotations.
IDENTITIES = frozenset(
  """copy stop_gradient name device_put pvary reshard sharding_constraint
  mesh_cast stage""".split()
)


def _dims(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
  """Returns what `axes` are called once the axes of size 1 are gone."""
  return [len(squeezed(shape[:axis])) for axis in axes if shape[axis] != 1]


def broadcast(
  g: Graph,
  x: Node,
  source: Sequence[int],
  target: Sequence[int],
  axes: Sequence[int],
) -> Node:
  """Broadcasts a node, given shapes and axes that include those of size 1."""
  kept = [axis for axis, size in zip(axes, source) if size != 1]
  if kept != sorted(kept):
    raise Refusal("reorders axes")
  return g.view(x, squeezed(target), _dims(target, kept))


def _elementwise(function: Callable[..., Node]) -> Rule:
  """Makes a rule of `function(g, *nodes of one shape, **params)`."""

  def rule(g: Graph, eqn: Equation, *operands: Node) -> Node:
    shape = eqn.outvars[0].aval.shape
    nodes = [
      broadcast(g, x, v.aval.shape, shape, range(v.aval.ndim))
      for x, v in zip(operands, eqn.invars)
    ]
    return function(g, *nodes, **eqn.params)

  return rule


def _is_float(x: Node) -> bool:
  return x.dtype.kind == "f"


def _numbers(g: Graph, *nodes: Node) -> list[Node]:
  return [g.convert(x, I32) if x.dtype == BOOL else x for x in nodes]


def _direct(op: str, g: Graph, *nodes: Node, **params: Any) -> Node:
  if (dtype := params.get("out_dtype")) is not None:
    nodes = tuple(g.convert(x, graph.computed_as(dtype)) for x in nodes)
  if nodes[0].dtype == BOOL:
    op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
  return g.map(op, *nodes)


def _compare(op: str, swap: bool, g: Graph, a: Node, b: Node) -> Node:
  return g.map(op, *_numbers(g, *((b, a) if swap else (a, b))))


def _neg(g: Graph, x: Node, **_: Any) -> Node:
  return g.map("neg", x) if _is_float(x) else g.map("sub", 0, x)


def _abs(g: Graph, x: Node, **_: Any) -> Node:
  return g.map("abs", x) if _is_float(x) else g.map("max", x, _neg(g, x))


def _sign(g: Graph, x: Node) -> Node:
  rest = g.map("select", g.map("lt", x, 0), -1, x)
  return g.map("select", g.map("lt", 0, x), 1, rest)


def _round(g: Graph, x: Node, *, rounding_method: Any) -> Node:
  nearest = g.map("rint", x)
  if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
    return nearest
  tie = g.map("eq", g.map("abs", g.map("sub", x, nearest)), 0.5)
  away = g.map("add", x, g.map("mul", _sign(g, x), 0.5))
  return g.map("select", tie, away, nearest)


def _integer_pow(g: Graph, x: Node, *, y: int) -> Node:
  if y < 0:
    return g.map("div", 1, _integer_pow(g, x, y=-y))
  if y < 2:
    return x if y else g.view(g.const(1, x.dtype), x.shape, ())
  half = _integer_pow(g, x, y=y // 2)
  square = g.map("mul", half, half)
  return g.map("mul", square, x) if y % 2 else square


def _select_n(g: Graph, which: Node, *cases: Node) -> Node:
  result = cases[0]
  for i, case in enumerate(cases[1:], 1):
    chosen = which if which.dtype == BOOL else g.map("le", i, which)
    result = g.map("select", chosen, case, result)
  return result


def _shift_arithmetic(g: Graph, x: Node, count: Node) -> Node:
  sign = g.map("sub", 0, g.map("shr", x, 8 * x.dtype.itemsize - 1))
  return g.map("xor", g.map("shr", g.map("xor", x, sign), count), sign)


def _bitcast(g: Graph, eqn: Equation, x: Node) -> Node:
  source, target = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
  if source.itemsize != target.itemsize or source.itemsize < 4:
    raise Refusal(f"reinterprets {source} as {target}")
  return g.bitcast(x, target)


def _convert(g: Graph, eqn: Equation, x: Node) -> Node:
  return g.convert(x, graph.computed_as(eqn.outvars[0].aval.dtype))


def _reduce_precision(g: Graph, eqn: Equation, x: Node) -> Node:
  info = jnp.finfo(eqn.invars[0].aval.dtype)
  bits = eqn.params["exponent_bits"], eqn.params["mantissa_bits"]
  if bits[0] >= info.nexp and bits[1] >= info.nmant:
    return x
  if bits == (8, 7) and x.dtype == graph.F32:
    return g.round(x, graph.BF16)
  raise Refusal("rounds to a format other than bfloat16")


def _broadcast_in_dim(g: Graph, eqn: Equation, x: Node) -> Node:
  source, target = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
  return broadcast(g, x, source, target, eqn.params["broadcast_dimensions"])


def _reshape(g: Graph, eqn: Equation, x: Node) -> Node:
  source, target = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
  order = _dims(
    source, eqn.params.get("permutation") or eqn.params.get("dimensions") or ()
  )
  if eqn.primitive.name != "squeeze" and order != sorted(order):
    raise Refusal("reorders axes")
  if squeezed(target) != x.shape:
    raise Refusal(f"merges or splits axes, from {source} to {target}")
  return x


def _positions(g: Graph, shape: graph.Shape, dim: int, dtype: Any) -> Node:
  counter = graph.I64 if shape[dim] > 2**31 or dtype == graph.I64 else I32
  line = g.convert(g.node("iota", counter, (shape[dim],)), dtype)
  return g.view(line, shape, [dim])


def _iota(g: Graph, eqn: Equation) -> Node:
  aval = eqn.outvars[0].aval
  shape, dtype = squeezed(aval.shape), graph.computed_as(aval.dtype)
  for dim in _dims(aval.shape, [eqn.params["dimension"]]):
    return _positions(g, shape, dim, dtype)
  return g.view(g.const(0, dtype), shape, ())


def _reduced_dims(eqn: Equation, x: Node, trailing: bool) -> list[int]:
  axes = eqn.params["axes"]
  dims = sorted(_dims(eqn.invars[0].aval.shape, axes))
  if trailing and dims and dims[0] != len(x.shape) - len(dims):
    raise Refusal(f"reduces axes {tuple(axes)}, which are not the last ones")
  return dims


def _reduce(kind: str, g: Graph, eqn: Equation, x: Node) -> Node:
  dims = _reduced_dims(eqn, x, trailing=kind != "sum")
  if x.dtype != BOOL and eqn.primitive.name in ("reduce_and", "reduce_or"):
    raise Refusal("reduces the bits of integers")
  return g.convert(g.reduce(kind, _numbers(g, x)[0], dims), x.dtype)


def _arg_reduce(kind: str, g: Graph, eqn: Equation, x: Node) -> Node:
  dims, dtype = _reduced_dims(eqn, x, trailing=True), eqn.outvars[0].aval.dtype
  if not dims:
    return g.view(g.const(0, dtype), x.shape, ())
  (x,) = _numbers(g, x)
  best = g.view(g.reduce(kind, x, dims), x.shape, range(dims[0]))
  found = g.map("or", g.map("eq", x, best), g.map("ne", x, x))
  positions = _positions(g, x.shape, dims[0], dtype)
  candidates = g.map("select", found, positions, np.iinfo(dtype).max)
  return g.reduce("min", candidates, dims)


def fma(g: Graph, a: Node, b: Node, c: Node, dtype: np.dtype) -> Node:
  """Returns `a * b + c`, such that rounding it to `dtype` rounds only once."""
  total = g.map("fma", a, b, c)
  if dtype == total.dtype:
    return total
  # Products of halves are exact, so TwoSum finds what `total` lost. If it lost
  # anything, its odd neighbour on that side is never mistaken for a tie.
  product = g.map("mul", a, b)
  of_c = g.map("sub", total, product)
  of_product = g.map("sub", total, of_c)
  error = g.map("add", g.map("sub", product, of_product), g.map("sub", c, of_c))
  bits = g.bitcast(total, I32)
  outward = g.map("eq", _sign(g, error), _sign(g, total))
  odd = g.map("or", g.map("select", outward, bits, g.map("sub", bits, 1)), 1)
  inexact = g.map("lt", 0, g.map("abs", error))
  return g.map("select", inexact, g.bitcast(odd, total.dtype), total)


def _multiply_add(g: Graph, eqn: Equation, *operands: Node) -> Node:
  dtype = eqn.outvars[0].aval.dtype
  return _elementwise(functools.partial(fma, dtype=dtype))(g, eqn, *operands)


def _polynomial(g: Graph, x: Node, *coefficients: Node, **_: Any) -> Node:
  def step(total: Node, coefficient: Node) -> Node:
    if _is_float(x):
      return g.map("fma", total, x, coefficient)
    return g.map("add", g.map("mul", total, x), coefficient)

  return functools.reduce(step, reversed(coefficients))


_ELEMENTWISE: dict[str, Callable[..., Node]] = {
  **{
    name: functools.partial(_direct, name)
    for name in _FLOAT_FUNCTIONS
    + "add sub mul div rem max min and or xor floor ceil".split()
  },
  "add_any": functools.partial(_direct, "add"),
  "shift_left": functools.partial(_direct, "shl"),
  "shift_right_logical": functools.partial(_direct, "shr"),
  "shift_right_arithmetic": _shift_arithmetic,
  **{op: functools.partial(_compare, op, False) for op in graph.COMPARISONS},
  "gt": functools.partial(_compare, "lt", True),
  "ge": functools.partial(_compare, "le", True),
  "neg": _neg,
  "abs": _abs,
  "sign": _sign,
  "round": _round,
  "integer_pow": _integer_pow,
  "select_n": _select_n,
  "polynomial": _polynomial,
  "not": lambda g, x: g.map("xor", x, -1),
  "square": lambda g, x: g.map("mul", x, x),
  "one_minus_square": lambda g, x: g.map(
    "mul", g.map("add", 1, x), g.map("sub", 1, x)
  ),
  "rsqrt": lambda g, x, **_: g.map("div", 1, g.map("sqrt", x)),
  "log2": lambda g, x, **_: g.map("div", g.map("log", x), np.log(2)),
  "pow": lambda g, x, y: g.map("pow", x, g.convert(y, x.dtype)),
  "is_finite": lambda g, x: g.map("lt", g.map("abs", x), np.inf),
  "clamp": lambda g, low, x, high: _direct(
    "min", g, _direct("max", g, x, low), high
  ),
}

RULES: dict[str, Rule] = {
  **{name: _elementwise(f) for name, f in _ELEMENTWISE.items()},
  **{
    f"reduce_{kind}": functools.partial(_reduce, kind)
    for kind in ("sum", "prod", "max", "min")
  },
  "reduce_or": functools.partial(_reduce, "max"),
  "reduce_and": functools.partial(_reduce, "min"),
  "argmax": functools.partial(_arg_reduce, "max"),
  "argmin": functools.partial(_arg_reduce, "min"),
  "fma": _multiply_add,
  "fmuladd": _multiply_add,
  "convert_element_type": _convert,
  "bitcast_convert_type": _bitcast,
  "reduce_precision": _reduce_precision,
  "broadcast_in_dim": _broadcast_in_dim,
  "reshape": _reshape,
  "squeeze": _reshape,
  "transpose": _reshape,
  "iota": _iota,
}


def apply(g: Graph, eqn: Equation, operands: Sequence[Node]) -> Node:
  """Returns the node of an equation that is in RULES."""
  result = RULES[eqn.primitive.name](g, eqn, *operands)
  if eqn.primitive.name in _EXACT:
    return result
  return g.round(result, eqn.outvars[0].aval.dtype)
