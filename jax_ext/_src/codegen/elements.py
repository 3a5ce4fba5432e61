"""How JAX's dtypes map to the few that programs compute in."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from . import expression
from .complex_numbers import Complex
from .elementwise import narrow_floats
from .tensors import Tensor

# A jaxpr's value.
Operand = Tensor | Complex


class Refusal(Exception):
  """Says why an equation cannot be compiled, to follow its name."""


def is_narrow(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def is_complex(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.complexfloating)


def computed_as(dtype: Any) -> np.dtype:
  """Returns the dtype that holds a value, or each part of a complex one."""
  if isinstance(dtype, np.dtype):
    if is_complex(dtype):
      return np.finfo(dtype).dtype
    if dtype in narrow_floats.DTYPES:
      return expression.F32
    if dtype.kind in "fiub" and not is_narrow(dtype):
      return dtype
  raise Refusal(f"works on {dtype}")


def stored_as(dtype: Any) -> np.dtype:
  """Returns the dtype of the elements in XLA's buffer."""
  computed = computed_as(dtype)
  return np.dtype(f"uint{8 * dtype.itemsize}") if is_narrow(dtype) else computed


def each_part(function: Callable[..., Any], *operands: Any) -> Any:
  """Applies `function` to real operands, or to each part of complex ones."""
  if not any(isinstance(x, Complex) for x in operands):
    return function(*operands)
  parts = [x if isinstance(x, Complex) else (x, x) for x in operands]
  re, im = (function(*chosen) for chosen in zip(*parts))
  if isinstance(re, list):
    return list(map(Complex, re, im))
  return Complex(re, im)


def rounded(x: Any, dtype: Any) -> Any:
  """Rounds a result to `dtype`, if that is narrower than what holds it."""
  return expression.apply("narrow", x, detail=dtype) if is_narrow(dtype) else x


def decoded(bits: Any, dtype: Any) -> Any:
  if not is_narrow(dtype):
    return bits.bitcast(dtype)
  unsigned = bits.bitcast(stored_as(dtype))
  return expression.apply("decode", unsigned, detail=dtype)


def encoded(x: Any, dtype: Any) -> Any:
  return expression.apply("encode", x, detail=dtype) if is_narrow(dtype) else x


def converted(x: Any, source: Any, dtype: Any) -> Any:
  """Converts a value of JAX's dtype `source`."""
  if source == dtype:
    return x
  held = computed_as(dtype)
  if is_complex(dtype):
    if isinstance(x, Complex):
      return Complex(x.re.convert(held), x.im.convert(held))
    return Complex(x.convert(held), x.builder.full(0, held, x.shape))
  if isinstance(x, Complex):
    x = x.re.ne(0) | x.im.ne(0) if held == expression.BOOL else x.re
  if not is_narrow(dtype):
    return x.convert(held)
  # Going through float32 first would round a float64 twice.
  wide = x if x.dtype == expression.F64 else x.convert(held)
  return rounded(wide, dtype).convert(held)
