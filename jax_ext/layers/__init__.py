"""Recurrent layers for Flax NNX, Flax Linen and Equinox. See docs/layers.md."""

import importlib
import types


def __getattr__(name: str) -> types.ModuleType:
  # Each imports its library, which is optional.
  if name in ("equinox", "linen", "nnx"):
    return importlib.import_module(f".{name}", __name__)
  raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
