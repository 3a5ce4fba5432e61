"""Recurrent layers for Flax NNX, Flax Linen and Equinox. See docs/layers.md."""

import importlib
import types
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from . import equinox as equinox
  from . import linen as linen
  from . import nnx as nnx


def __getattr__(name: str) -> types.ModuleType:
  # Each imports its library, which is optional.
  if name in ("equinox", "linen", "nnx"):
    return importlib.import_module(f".{name}", __name__)
  raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
