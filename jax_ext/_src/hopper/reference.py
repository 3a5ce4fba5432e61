"""What hopper.matmul means, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .activations import Activation

FP8 = (np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2))
INT8 = (np.dtype(jnp.int8), np.dtype(jnp.uint8))


def epilogue_dtype(operand_dtype: np.dtype, out_dtype: np.dtype) -> Any:
  """Returns the type in which the bias and the activation are applied."""
  if out_dtype == jnp.int32:
    return jnp.int32
  return jnp.float64 if operand_dtype == jnp.float64 else jnp.float32


def matmul(
  a: jax.Array,
  b: jax.Array,
  bias: jax.Array | None,
  *,
  activation: Activation | None,
  out_dtype: np.dtype,
) -> jax.Array:
  """Returns `activation(a @ b + bias)`, rounded once at the end."""
  dtype = epilogue_dtype(a.dtype, out_dtype)
  sum_dtype = jnp.int32 if a.dtype in INT8 else dtype
  # Exact conversions, to types that every platform can multiply.
  if a.dtype in FP8:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
  elif jnp.uint8 in (a.dtype, b.dtype):
    a, b = a.astype(jnp.int32), b.astype(jnp.int32)
  result = jnp.matmul(a, b, preferred_element_type=sum_dtype).astype(dtype)
  if bias is not None:
    result += bias.astype(dtype)[None]
  if activation is not None:
    result = activation(result)
  return result.astype(out_dtype)
