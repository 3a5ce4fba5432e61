"""Argument checks that several primitives share."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = tuple(
  map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))
)


def as_array(op: str, name: str, value: Any) -> jax.Array:
  try:
    return jnp.asarray(value)
  except (TypeError, ValueError):
    raise TypeError(f"{op}: {name}={value!r} is not an array.") from None


def as_int(op: str, name: str, value: Any) -> int:
  try:
    return operator.index(value)
  except TypeError:
    raise TypeError(
      f"{op}: {name}={value!r} is not a static integer."
    ) from None


def as_ints(op: str, name: str, values: Any) -> tuple[int, ...]:
  try:
    return tuple(map(operator.index, values))
  except TypeError:
    raise TypeError(
      f"{op}: {name}={values!r} is not a sequence of static integers."
    ) from None


def check_float(op: str, name: str, dtype: Any) -> None:
  if dtype not in FLOATS:
    raise TypeError(
      f"{op}: {name} is {dtype}, but must be float16, bfloat16, float32 or "
      "float64."
    )


def check_integer(op: str, name: str, dtype: Any) -> None:
  if not jnp.issubdtype(dtype, np.integer):
    raise TypeError(f"{op}: {name} is {dtype}, but must be an integer type.")


def axis_names(count: int, prefix: str = "a") -> list[str]:
  """Returns distinct names for the axes in a `make_prim` sharding rule."""
  return [f"{prefix}{i}" for i in range(count)]
