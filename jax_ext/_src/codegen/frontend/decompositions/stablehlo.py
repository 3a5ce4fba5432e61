"""Evaluates a StableHLO module with `lax`, so that it can be traced."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
import jax.numpy as jnp
import numpy as np

from ...errors import Unsupported

# These take no attribute, and have the same name in `lax`.
_SAME = """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil clamp
  complex conj cosh digamma erf erf_inv erfc floor imag is_finite lgamma log
  logistic population_count real rsqrt select shift_left shift_right_arithmetic
  shift_right_logical sign sinh sqrt square tan tanh""".split()
_RENAMED = {
  "and": "bitwise_and",
  "cosine": "cos",
  "count_leading_zeros": "clz",
  "divide": "div",
  "exponential": "exp",
  "exponential_minus_one": "expm1",
  "log_plus_one": "log1p",
  "maximum": "max",
  "minimum": "min",
  "multiply": "mul",
  "negate": "neg",
  "next_after": "nextafter",
  "not": "bitwise_not",
  "or": "bitwise_or",
  "power": "pow",
  "remainder": "rem",
  "round_nearest_afz": "round",
  "sine": "sin",
  "subtract": "sub",
  "xor": "bitwise_xor",
}
_ELEMENTWISE = {name: name for name in _SAME} | _RENAMED
_DTYPES: dict[str, Any] = {
  "i1": np.bool_,
  "bf16": jnp.bfloat16,
  "complex<f32>": np.complex64,
  "complex<f64>": np.complex128,
  **{f"f{n}": f"float{n}" for n in (16, 32, 64)},
  **{f"i{n}": f"int{n}" for n in (8, 16, 32, 64)},
  **{f"ui{n}": f"uint{n}" for n in (8, 16, 32, 64)},
}


def _type(value: Any) -> jax.ShapeDtypeStruct:
  tensor = ir.RankedTensorType(value.type)
  dtype = np.dtype(_DTYPES[str(tensor.element_type)])
  if jax.dtypes.canonicalize_dtype(dtype) != dtype:
    raise Unsupported(f"is lowered to {dtype}, which JAX has turned off")
  return jax.ShapeDtypeStruct(tensor.shape, dtype)


def _constant(attribute: Any, result: Any) -> jax.Array:
  if attribute.is_splat and result.dtype.kind != "c":
    value = np.asarray(attribute.get_splat_value().value).astype(result.dtype)
    return jnp.full(result.shape, value)
  return jnp.asarray(np.asarray(attribute, result.dtype).reshape(result.shape))


def _compare(op: Any, x: jax.Array, y: jax.Array) -> jax.Array:
  if "TOTALORDER" in str(op.compare_type):
    raise Unsupported("is lowered to a comparison in total order")
  direction = stablehlo.ComparisonDirectionAttr(op.comparison_direction)
  return getattr(lax, direction.value.lower())(x, y)


def _dot(op: Any, x: jax.Array, y: jax.Array, result: Any) -> jax.Array:
  if "algorithm" in op.attributes:
    raise Unsupported("is lowered to a product with an algorithm")
  n = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
  contracted = n.lhs_contracting_dimensions, n.rhs_contracting_dimensions
  batch = n.lhs_batching_dimensions, n.rhs_batching_dimensions
  return lax.dot_general(x, y, (contracted, batch), "highest", result.dtype)


def _single(name: str, op: Any, args: Sequence[Any]) -> jax.Array:
  """Returns the result of an operation that has no regions."""
  result = _type(op.result)
  ints = lambda *keys: [list(op.attributes[key]) for key in keys]
  match name:
    case "constant":
      return _constant(op.value, result)
    case "iota":
      dim = op.iota_dimension.value
      return lax.broadcasted_iota(result.dtype, result.shape, dim)
    case "convert":
      x = args[0] if result.dtype.kind == "c" else jnp.real(args[0])
      return x.astype(result.dtype)
    case "bitcast_convert":
      return lax.bitcast_convert_type(args[0], result.dtype)
    case "round_nearest_even":
      return jnp.rint(*args)
    case "compare":
      return _compare(op, *args)
    case "broadcast_in_dim":
      (dims,) = ints("broadcast_dimensions")
      x = args[0].transpose(np.argsort(dims))
      return lax.broadcast_in_dim(x, result.shape, sorted(dims))
    case "reshape":
      return args[0].reshape(result.shape)
    case "transpose":
      return lax.transpose(args[0], *ints("permutation"))
    case "reverse":
      return lax.rev(args[0], *ints("dimensions"))
    case "slice":
      keys = "start_indices", "limit_indices", "strides"
      return lax.slice(args[0], *ints(*keys))
    case "concatenate":
      return lax.concatenate(args, op.dimension.value)
    case "pad":
      keys = "edge_padding_low", "edge_padding_high", "interior_padding"
      return lax.pad(args[0], args[1], list(zip(*ints(*keys))))
    case "dynamic_slice":
      return lax.dynamic_slice_p.bind(*args, slice_sizes=result.shape)
    case "dynamic_update_slice":
      return lax.dynamic_update_slice_p.bind(*args)
    case "dot_general":
      return _dot(op, args[0], args[1], result)
  if name not in _ELEMENTWISE:
    raise Unsupported(f"is lowered to {op.operation.name}")
  return getattr(lax, _ELEMENTWISE[name])(*args)


class _Interpreter:
  """Runs the functions of one module."""

  def __init__(self, module: ir.Module) -> None:
    self._symbols = ir.SymbolTable(module.operation)

  def call(self, name: str, args: Sequence[Any]) -> list[Any]:
    return self._region(self._symbols[name].regions[0], {}, *args)

  def _region(
    self, region: Any, outer: dict[Any, Any], *args: Any
  ) -> list[Any]:
    (block,) = region.blocks
    values = outer | dict(zip(block.arguments, args, strict=True))
    *body, last = block.operations
    for op in body:
      inner = [functools.partial(self._region, x, values) for x in op.regions]
      results = self._operation(op, [values[x] for x in op.operands], inner)
      values.update(zip(op.results, results, strict=True))
    return [values[x] for x in last.operands]

  def _operation(
    self, op: Any, args: list[Any], inner: Sequence[Callable[..., list[Any]]]
  ) -> Sequence[Any]:
    match name := op.operation.name.partition(".")[2]:
      case "call":
        return self.call(op.callee.value, args)
      case "while":
        goes_on = lambda state: inner[0](*state)[0]
        return lax.while_loop(goes_on, lambda state: inner[1](*state), args)
      case "case":  # A negative index takes the last branch.
        return lax.switch(jnp.where(args[0] < 0, len(inner), args[0]), inner)
      case "if":
        return lax.cond(args[0], inner[0], inner[1])
      case "reduce":
        count, combine = len(args) // 2, lambda x, y: inner[0](*x, *y)
        return lax.reduce(
          args[:count], args[count:], combine, list(op.dimensions)
        )
    return [_single(name, op, args)]


def run(module: ir.Module, args: Sequence[Any]) -> list[Any]:
  """Returns the results of a module's main function."""
  with module.context:
    return _Interpreter(module).call("main", args)
