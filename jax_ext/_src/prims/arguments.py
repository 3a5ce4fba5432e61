"""Argument checks that several primitives share."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = tuple(
  map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))
)


def as_array(op: str, name: str, value: Any, dtype: Any = None) -> jax.Array:
  if dtype is None and isinstance(value, jax.Array):
    return value
  try:
    return jnp.asarray(value, dtype)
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


def check_broadcasts(op: str, name: str, shape: Any, target: Any) -> None:
  if len(shape) > len(target) or any(
    n not in (1, size) for n, size in zip(shape[::-1], target[::-1])
  ):
    raise ValueError(
      f"{op}: {name} has shape {shape}, which does not broadcast to {target}."
    )


def axis_names(count: int) -> list[str]:
  """Returns distinct names for the axes in a `make_prim` sharding rule."""
  return [f"a{i}" for i in range(count)]


def per_axis(
  op: str, name: str, value: Any, rank: int, least: int
) -> tuple[int, ...]:
  """Returns `rank` integers of at least `least`, given one or all of them."""
  values = as_ints(op, name, value if np.iterable(value) else [value] * rank)
  if len(values) != rank:
    raise ValueError(
      f"{op}: {name}={value} has {len(values)} entries, but the window has "
      f"{rank} axes."
    )
  if any(v < least for v in values):
    raise ValueError(f"{op}: {name}={value} must be at least {least}.")
  return values
