"""hopper.matmul: its arguments, and its primitive."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..lax_utils import make_prim
from . import activations
from . import backend
from . import reference

_SAME_TYPE = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
# The types that may be multiplied with each other.
_FAMILIES = (
  *((np.dtype(t),) for t in _SAME_TYPE),
  reference.FP8,
  reference.INT8,
)


def _sharding(a: Any, b: Any, bias: Any, **params: Any) -> str:
  del a, b, params
  return "m _, _ n -> m n" if bias is None else "m _, _ n, n -> m n"


_matmul = make_prim.make_prim(
  "hopper.matmul",
  reference.matmul,
  kernels=[backend.KERNEL],
  sharding=_sharding,
)


def _check_operands(a: jax.Array, b: jax.Array, bias: jax.Array | None) -> None:
  if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
    raise ValueError(
      f"hopper.matmul: a has shape {a.shape} and b has shape {b.shape}, but "
      "they must be (M, K) and (K, N). Use jax.vmap for batches."
    )
  family = next((types for types in _FAMILIES if a.dtype in types), None)
  if family is None:
    allowed = [t.name for types in _FAMILIES for t in types]
    raise TypeError(
      f"hopper.matmul: a has dtype {a.dtype}, not one of {allowed}."
    )
  if b.dtype not in family:
    raise TypeError(
      f"hopper.matmul: b has dtype {b.dtype}, but with a of dtype {a.dtype} it "
      f"must be one of {[t.name for t in family]}."
    )
  if bias is None:
    return
  if bias.shape != b.shape[1:]:
    raise ValueError(
      f"hopper.matmul: bias has shape {bias.shape}, but b has shape {b.shape}, "
      f"so it must be {b.shape[1:]}."
    )
  if not jnp.isdtype(bias.dtype, ("integral", "real floating")):
    raise TypeError(
      f"hopper.matmul: bias has dtype {bias.dtype}, not an integer or a float."
    )


def _out_dtype(
  a: jax.Array, bias: jax.Array | None, activation: Any, requested: Any
) -> np.dtype:
  exact = (
    a.dtype in reference.INT8
    and activation is None
    and (bias is None or jnp.issubdtype(bias.dtype, jnp.integer))
  )
  if requested is None:
    if a.dtype in reference.INT8:
      return np.dtype(jnp.int32 if exact else jnp.float32)
    return np.dtype(jnp.bfloat16) if a.dtype in reference.FP8 else a.dtype
  dtype = jax.dtypes.canonicalize_dtype(requested)
  if not (
    jnp.issubdtype(dtype, jnp.floating) or (exact and dtype == jnp.int32)
  ):
    raise TypeError(
      f"hopper.matmul: out_dtype={dtype} must be a float type, or int32 for "
      "integer a, b and bias with no activation."
    )
  return dtype


def matmul(
  a: jax.typing.ArrayLike,
  b: jax.typing.ArrayLike,
  *,
  bias: jax.typing.ArrayLike | None = None,
  activation: str | activations.Activation | None = None,
  out_dtype: jax.typing.DTypeLike | None = None,
  implementation: str | None = None,
) -> jax.Array:
  """Returns `activation(a @ b + bias)`; on a Hopper GPU, from one kernel.

  Products are summed in float32, or int32 for integers, and the result is
  rounded once, at the end.

  >>> y = hopper.matmul(x, weights, bias=bias, activation="gelu")

  Args:
    a: `[M, K]`, of bfloat16, float16, float8_e4m3fn, float8_e5m2, int8 or
      uint8. float32 and float64 are accepted, and always run on XLA.
    b: `[K, N]`, of the same type. The two fp8 types mix, as do the integers.
    bias: `[N]`.
    activation: An elementwise function, or one of "gelu", "relu", "sigmoid",
      "silu" and "tanh", which are `jax.nn`'s.
    out_dtype: A float type, or int32 for an integer result. By default it is
      `a`'s; bfloat16 for fp8; and for integers int32, or float32 if there is an
      activation or a float bias.
    implementation: "gpu" or "xla" to insist on that back end.

  Returns:
    `[M, N]`.
  """
  a, b = jnp.asarray(a), jnp.asarray(b)
  bias = None if bias is None else jnp.asarray(bias)
  _check_operands(a, b, bias)
  function = activations.resolve(activation)
  return _matmul(
    a,
    b,
    bias,
    activation=function,
    out_dtype=_out_dtype(a, bias, function, out_dtype),
    implementation=implementation,
  )
