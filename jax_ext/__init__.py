"""The fused kernels that JAX lacks."""

import importlib
import importlib.util
from typing import Any

from ._src import native as _native
from ._src.explain import explain

__version__ = "0.1.0"
__all__ = ["explain"]

_native.preload()


def __getattr__(name: str) -> Any:
  if name == "FusionError":
    return __getattr__("fused").FusionError
  # Submodules load on first use, so that nobody pays for the ones with heavy
  # or optional imports, and a Bazel target can depend on just one.
  if name.isidentifier() and importlib.util.find_spec(f".{name}", __name__):
    return importlib.import_module(f".{name}", __name__)
  raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
