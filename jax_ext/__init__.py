"""The fused kernels that JAX lacks."""

import importlib
import importlib.util
from typing import Any, TYPE_CHECKING

from ._src import native as _native
from ._src.explain import explain

if TYPE_CHECKING:
  from . import hopper as hopper
  from . import lax_utils as lax_utils
  from . import layers as layers
  from . import nn as nn
  from . import prims as prims
  from . import rnn as rnn
  from . import wgmma as wgmma
  from ._src.diagnostics import FusionError as FusionError
  from ._src.fused.frontend.api import fused as fused
  from ._src.scan.api import fuse_loops as fuse_loops
  from ._src.scan.api import scan as scan

__version__ = "0.1.0"
__all__ = ["explain"]

_native.preload()

# The modules that define the names above, which load on first use.
_HOMES = {
  "FusionError": "._src.diagnostics",
  "fuse_loops": "._src.scan.api",
  "scan": "._src.scan.api",
}


def __getattr__(name: str) -> Any:
  if name in _HOMES:
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
  # Submodules load on first use, so that nobody pays for the ones with heavy
  # or optional imports, and a Bazel target can depend on just one.
  if name.isidentifier() and importlib.util.find_spec(f".{name}", __name__):
    return importlib.import_module(f".{name}", __name__)
  raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
