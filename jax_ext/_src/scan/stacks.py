"""Arrays with a slot for each step, which a `while` loop reads and fills."""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.interpreters import ad

from .. import compat
from ..codegen.frontend import dtypes


def undefined(aval: Any) -> Any:
  """Returns an array that costs nothing until it is written."""
  if dtypes.is_key(aval.dtype):
    keys = lax.full(aval.shape, 0, aval.dtype)
    return lax.pcast(keys, tuple(aval.mat.varying), to="varying")
  if aval.sharding.mesh.empty:
    return compat.empty(aval)
  return ad.zeros_like_aval(aval)


def empty(count: int, aval: Any) -> Any:
  """Returns room for `count` arrays."""
  return undefined(compat.stacked_aval(count, 0, aval))


def get(stacks: Sequence[Any], at: Any, avals: Sequence[Any]) -> list[Any]:
  options: Any = dict(keepdims=False, allow_negative_indices=False)
  found = (lax.dynamic_index_in_dim(x, at, **options) for x in stacks)
  return [compat.with_weak_type(x, y.weak_type) for x, y in zip(found, avals)]


def put(stacks: Sequence[Any], at: Any, values: Sequence[Any]) -> list[Any]:
  return [
    lax.dynamic_update_index_in_dim(x, y, at, 0, allow_negative_indices=False)
    for x, y in zip(stacks, values, strict=True)
  ]
