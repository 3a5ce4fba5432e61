"""Decides which static arguments are safe to use as cache keys."""

import dataclasses
import enum
import functools
import inspect
import types
from typing import Any

import numpy as np

_VALUES = (
  *(bool, int, float, complex, str, bytes, range, type(None), type(...)),
  *(enum.Enum, type, np.dtype, np.generic, types.ModuleType),
  # What a function closes over is as fixed as it is under `jax.jit`.
  *(types.FunctionType, types.BuiltinFunctionType, np.ufunc),
)
_MAX_DEPTH = 8


def kind(leaf: Any) -> Any:
  """Tells apart static values that compare equal: 1 and True, 0.0 and -0.0."""
  return repr(leaf) if isinstance(leaf, float) else type(leaf)


def _parts(value: Any) -> list[Any] | None:
  """Returns what a value is made of, or None if it can change unseen."""
  if isinstance(value, tuple | frozenset):
    return list(value)
  if inspect.ismethod(value):
    return [value.__self__]
  if isinstance(value, functools.partial):
    return [value.func, *value.args, *value.keywords.values()]
  own = type(value)
  if callable(value) and hasattr(value, "__name__"):  # A wrapped function.
    return []
  if own.__eq__ is object.__eq__ or own.__hash__ is None:
    return None
  if dataclasses.is_dataclass(value):
    names = [field.name for field in dataclasses.fields(value)]
  else:
    names = [x for base in own.__mro__ for x in vars(base).get("__slots__", ())]
  fields = [getattr(value, name, None) for name in names]
  return [*fields, *getattr(value, "__dict__", {}).values()]


def is_constant(value: Any, depth: int = 0) -> bool:
  """Whether a value holds no arrays, and equals only what behaves the same."""
  if isinstance(value, _VALUES):
    return True
  parts = _parts(value) if depth < _MAX_DEPTH else None
  return parts is not None and all(is_constant(x, depth + 1) for x in parts)


def is_initializing(value: Any) -> bool:
  """Whether it is a Linen module that is making its variables.

  Linen refuses to do that inside another trace.
  """
  module = getattr(value, "__self__", value)
  is_bound = getattr(module, "scope", None) is not None
  return is_bound and getattr(module, "is_initializing", bool)()
