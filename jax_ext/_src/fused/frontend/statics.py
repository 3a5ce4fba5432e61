"""Decides which static arguments are safe to use as cache keys."""

from collections.abc import Iterable, Sequence
import dataclasses
import enum
import functools
import inspect
import numbers
import types
from typing import Any

import jax
import numpy as np

ARRAYS = (jax.Array, np.ndarray, np.generic)
_VALUES = (
  *(bool, int, str, bytes, range, type(None), type(...)),
  *(enum.Enum, np.dtype, types.ModuleType),
  # What a function closes over is as fixed as it is under `jax.jit`.
  *(types.FunctionType, types.BuiltinFunctionType, np.ufunc),
)
_MAX_DEPTH = 8


class MutableError(Exception):
  """A value holds an array, or can change unseen."""


def _parts(value: Any) -> Iterable[Any]:
  """Returns what a value is made of."""
  if isinstance(value, tuple | frozenset):
    return value
  if inspect.ismethod(value):
    return value.__self__, value.__func__
  if isinstance(value, functools.partial):
    return value.func, value.args, *value.keywords.items()
  own = type(value)
  if own.__eq__ is object.__eq__ or own.__hash__ is None:
    raise MutableError
  if dataclasses.is_dataclass(value):
    names = [field.name for field in dataclasses.fields(value)]
  else:
    names = [x for base in own.__mro__ for x in vars(base).get("__slots__", ())]
  fields = [getattr(value, name, None) for name in names]
  return *fields, *getattr(value, "__dict__", {}).values()


def key(value: Any, depth: int = 0) -> Any:
  """Returns what is equal only for values that behave the same.

  So it tells apart 1 and True, and 0.0 and -0.0, inside other values too.

  Raises:
    MutableError: There is no such key.
  """
  own = type(value)
  if isinstance(value, float | complex | np.generic):
    return own, repr(value)
  if isinstance(value, _VALUES):
    return own, value
  if depth == _MAX_DEPTH or isinstance(value, ARRAYS):
    raise MutableError
  if isinstance(value, type):  # It may serve as a namespace.
    data = (*ARRAYS, numbers.Number)
    held = [x for x in vars(value).values() if isinstance(x, data)]
    return value, *(key(x, depth + 1) for x in held)
  if callable(value) and own.__module__.partition(".")[0] in ("jax", "jaxlib"):
    if hasattr(value, "__name__"):  # As `jit` and `custom_jvp` return.
      return value
  return own, *(key(x, depth + 1) for x in _parts(value))


def node_data(tree: Any) -> list[Any]:
  """Returns what the nodes of a call's `(args, kwargs)` hold, beside leaves."""
  found: list[Any] = []
  if tree.num_nodes > tree.num_leaves + 3:
    tree.walk(lambda _, data: found.append(data), id, range(tree.num_leaves))
  # A dict has a list of its keys.
  return [tuple(data) if isinstance(data, list) else data for data in found]


def linen_modules(values: Sequence[Any]) -> list[Any]:
  """Returns the bound Linen modules among `values`, or that own one of them."""
  owners = (getattr(value, "__self__", value) for value in values)
  return [
    x
    for x in owners
    if getattr(x, "scope", None) is not None and hasattr(x, "is_initializing")
  ]
