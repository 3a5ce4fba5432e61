"""What hopper.matmul means, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .activations import Activation
from .plan import ceil_div

FP8 = (np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2))
INT8 = (np.dtype(jnp.int8), np.dtype(jnp.uint8))


def epilogue_dtype(operand_dtype: np.dtype, out_dtype: np.dtype) -> Any:
  """Returns the type in which the bias and the activation are applied."""
  if out_dtype == jnp.int32:
    return jnp.int32
  return jnp.float64 if operand_dtype == jnp.float64 else jnp.float32


def _by_integers(a: jax.Array, b: jax.Array) -> jax.Array:
  if jnp.uint8 in (a.dtype, b.dtype):  # Not every platform multiplies these.
    a, b = a.astype(jnp.int32), b.astype(jnp.int32)
  return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def _by_floats(a: jax.Array, b: jax.Array) -> jax.Array:
  """Multiplies bytes as floats, in blocks whose sums float32 holds exactly."""
  size = 256 if jnp.uint8 in (a.dtype, b.dtype) else 1024
  count = ceil_div(b.shape[0], size)
  rest = count * size - b.shape[0]
  a = jnp.pad(a, ((0, 0), (0, rest))).reshape(a.shape[0], count, size)
  b = jnp.pad(b, ((0, rest), (0, 0))).reshape(count, size, b.shape[1])

  def product(*blocks: jax.Array) -> jax.Array:
    x, y = (block.astype(jnp.bfloat16) for block in blocks)
    sums = jnp.matmul(
      x, y, precision="default", preferred_element_type=jnp.float32
    )
    return sums.astype(jnp.int32)

  # An empty product gives zeros that are sharded as the others are.
  zeros = product(a.sum(1)[:, :0], b.sum(0)[:0])
  add = lambda total, blocks: (total + product(*blocks), None)
  return jax.lax.scan(add, zeros, (a.swapaxes(0, 1), b))[0]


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
  if a.dtype in INT8:
    # On an H100, some of XLA's int8 kernels return twice the right sums.
    result = jax.lax.platform_dependent(
      a, b, cuda=_by_floats, default=_by_integers
    )
  else:
    if a.dtype in FP8:  # This is exact, and every platform can multiply it.
      a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    result = jnp.matmul(a, b, preferred_element_type=dtype)
  result = result.astype(dtype)
  if bias is not None:
    result += bias.astype(dtype)[None]
  if activation is not None:
    result = activation(result)
  return result.astype(out_dtype)
