"""Indexed assignment without bounds checks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from ..lax_utils.make_prim import make_prim
from . import arguments

_OP = "prims.unsafe_index_put"


def _selection(axes: Sequence[Any], indices: Any, indexed: Any) -> list[Any]:
  """Returns the axes of `x[indices]`, given x's and the index arrays'."""
  at = [i for i, index in enumerate(indices) if index is not None]
  whole = [axis for i, axis in enumerate(axes) if i not in at]
  # As in NumPy, the arrays' axes go first unless the arrays are neighbours.
  first = at[0] if at and at[-1] - at[0] == len(at) - 1 else 0
  return [*whole[:first], *indexed, *whole[first:]]


def _reference(
  x: jax.Array, indices: Any, values: jax.Array, *, accumulate: bool
) -> jax.Array:
  where = x.at[tuple(slice(None) if i is None else i for i in indices)]
  put = where.add if accumulate else where.set
  return put(values, mode="promise_in_bounds")


def _sharding(x: Any, indices: Any, values: Any, *, accumulate: bool) -> str:
  """The axes that no array indexes are independent."""
  del values, accumulate
  axes, ranks = arguments.axis_names(x.ndim), []
  for i, index in enumerate(indices):
    if index is not None:
      axes[i] = "_"
      ranks.append(index.ndim)
  selected = _selection(axes, indices, "_" * max(ranks, default=0))
  operands = [axes, *("_" * rank for rank in ranks), selected]
  return f"{', '.join(map(' '.join, operands))} -> {' '.join(axes)}"


_put = make_prim("unsafe_index_put", _reference, sharding=_sharding)


def _index(position: int, index: Any) -> jax.Array | None:
  if index is None:
    return None
  index = arguments.as_array(_OP, f"indices[{position}]", index)
  arguments.check_integer(_OP, f"indices[{position}]", index.dtype)
  # A negative index has the axis's length added, which may not fit its dtype.
  return index.astype(np.int32) if index.dtype.itemsize < 4 else index


def unsafe_index_put(
  x: ArrayLike,
  indices: Sequence[ArrayLike | None],
  values: ArrayLike,
  accumulate: bool = False,
) -> jax.Array:
  """Returns `x` with `x[indices]` set to `values`, or increased by them.

  Under `jax.jit`, a donated `x` is updated in place.

  >>> prims.unsafe_index_put(cache, (None, positions), new_rows)

  Args:
    x: The array to update.
    indices: For each leading axis of `x`, an integer array or None for the
      whole axis. The arrays broadcast together, as in NumPy. Negative indices
      count from the end. Out of bounds, the result is unspecified.
    values: Broadcasts to the shape of `x[indices]`, and is cast to x's dtype.
    accumulate: Whether to add. If so, duplicate indices all count. If not, one
      of them wins, and it alone gets the gradient.
  """
  x = arguments.as_array(_OP, "x", x)
  if not isinstance(indices, tuple | list):
    raise TypeError(
      f"{_OP}: indices is a {type(indices).__name__}, but must be a tuple "
      "with an array or None per axis, such as `(rows,)`."
    )
  if len(indices) > x.ndim:
    raise ValueError(
      f"{_OP}: indices has {len(indices)} entries, but x has shape {x.shape}."
    )
  indices = tuple(_index(*item) for item in enumerate(indices))
  shapes = [jnp.shape(index) for index in indices if index is not None]
  try:
    shape = tuple(_selection(x.shape, indices, jnp.broadcast_shapes(*shapes)))
  except ValueError:
    raise ValueError(
      f"{_OP}: indices have shapes {shapes}, which do not broadcast."
    ) from None
  values = arguments.as_array(_OP, "values", values, x.dtype)
  arguments.check_broadcasts(_OP, "values", values.shape, shape)
  values = jnp.broadcast_to(values, shape)
  y = _put(x, indices, values, accumulate=bool(accumulate))
  sharding = jax.typeof(x).sharding
  # An indexed axis comes back whole, but a loop's carry must keep its type.
  return jax.sharding.reshard(y, sharding) if sharding.mesh.explicit_axes else y
