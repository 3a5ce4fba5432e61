"""What expansions need from LLVM beyond the core operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.expression import F32
from ...ir.expression import U64
from ...ir.expression import Value
from ...target import GPU
from .. import llvm_ir

_U16 = np.dtype(np.uint16)


def as_vector(x: Value) -> llvm_ir.Vector:
  assert isinstance(x, llvm_ir.Vector)
  return x


def has_fma(x: Value) -> bool:
  """Whether the target has FMA, and so also rounding and float16 casts."""
  return as_vector(x).builder.module.target.has_fma


def is_gpu(x: Value) -> bool:
  return as_vector(x).builder.module.target is GPU


def known(x: Value) -> Any:
  """Returns the number in every element of a constant, or else None."""
  number = as_vector(x).number
  if number is None or x.dtype.kind != "f":
    return number
  with np.errstate(over="ignore"):
    return x.dtype.type(number)


def call(name: str, *args: Value, flag: str = "") -> Value:
  vectors = [as_vector(x) for x in args]
  return vectors[0].builder.intrinsic(name, *vectors, flag=flag)


def negate_float(x: Value) -> Value:
  x = as_vector(x)
  return x.builder.vector(x.dtype, x.width, f"fneg {x}")


def high_product(a: Value, b: Value) -> Value:
  """Returns the upper half of the product of two integers."""
  a, b = as_vector(a), as_vector(b)
  function, bits = a.builder, 8 * a.dtype.itemsize
  wide = llvm_ir.vector_type(f"i{2 * bits}", a.width)
  extend = "sext" if a.dtype.kind == "i" else "zext"
  left, right = (function.compute(f"{extend} {x} to {wide}") for x in (a, b))
  product = function.compute(f"mul {wide} {left}, {right}")
  function.cost += 15 * (bits == 64)  # It takes one element at a time.
  count = f"splat (i{2 * bits} {bits})" if a.width > 1 else bits
  high = function.compute(f"lshr {wide} {product}, {count}")
  return function.vector(a.dtype, a.width, f"trunc {wide} {high} to {a.type}")


def to_half(x: Value) -> Value:
  """Returns the bits of the nearest float16 to a float32. Needs `has_fma`."""
  x = as_vector(x)
  if x.width == 1:
    # LLVM would merge this with a conversion from float64, into a library call.
    x = x.builder.intrinsic("arithmetic.fence", x)
  half, bits = (llvm_ir.vector_type(t, x.width) for t in ("half", "i16"))
  name = x.builder.compute(f"fptrunc {x} to {half}")
  return x.builder.vector(_U16, x.width, f"bitcast {half} {name} to {bits}")


def from_half(bits: Value) -> Value:
  """Returns the float32 that a float16's bits mean. Needs `has_fma`."""
  x = as_vector(bits)
  half, single = (llvm_ir.vector_type(t, x.width) for t in ("half", "float"))
  name = x.builder.compute(f"bitcast {x} to {half}")
  return x.builder.vector(F32, x.width, f"fpext {half} {name} to {single}")


def look_up(name: str, words: Sequence[int], index: Value) -> Value:
  """Returns a uint64 from a table, for one `index` that is inside it."""
  index = as_vector(index)
  assert index.width == 1
  function = index.builder
  items = ", ".join(str(function.full(word, U64, 1)) for word in words)
  function.module.declare(
    f"@{name} = internal constant [{len(words)} x i64] [{items}]"
  )
  address = function.compute(f"getelementptr i64, ptr @{name}, {index}")
  return function.vector(U64, 1, f"load i64, ptr {address}")
