"""Small rules and helpers about dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import compat


def input_dtype(x: Any, *_: Any, out_dtype: Any = None, **__: Any) -> np.dtype:
  """A dtype rule: the `out_dtype` parameter, or else the first operand's."""
  if out_dtype is None:
    return x.dtype
  return jax.dtypes.canonicalize_dtype(out_dtype)


def argnum_weak_type(*argnums: int) -> Callable[..., bool]:
  """Returns a weak type rule: weak if all the operands at `argnums` are."""

  def rule(*avals: Any, **_: Any) -> bool:
    return all(avals[i].weak_type for i in argnums)

  return rule


def dtype_to_string(dtype: Any) -> str:
  """Returns the name of a dtype, including JAX's own such as `key<fry>`."""
  try:
    return np.dtype(dtype).name
  except TypeError:
    return str(getattr(dtype, "name", dtype))


def int_dtype_for_dim(d: Any, *, signed: bool) -> np.dtype:
  """Returns an integer dtype that can index a dimension of size `d`.

  Args:
    d: The size. A symbolic one gives JAX's default integer width.
    signed: Whether the dtype is signed.
  """
  narrow, wide = (np.int32, np.int64) if signed else (np.uint32, np.uint64)
  if not compat.is_constant_dim(d):
    return jax.dtypes.canonicalize_dtype(wide)
  return np.dtype(narrow if d <= np.iinfo(narrow).max else wide)


def int_dtype_for_shape(shape: Sequence[Any], *, signed: bool) -> np.dtype:
  """Returns an integer dtype that can index every dimension of `shape`."""
  dtypes = [int_dtype_for_dim(d, signed=signed) for d in (0, *shape)]
  return max(dtypes, key=lambda dtype: dtype.itemsize)
