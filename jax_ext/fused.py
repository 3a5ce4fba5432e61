"""Regions that run as one kernel, or say why they cannot.

This module is also the decorator, so that `@jax_ext.fused` works whether or not
it was imported by name.
"""

import sys
import types

from ._src.diagnostics import FusionError
from ._src.fused.frontend.api import fused

__all__ = ["FusionError", "fused"]


class _CallableModule(types.ModuleType):
  __call__ = staticmethod(fused)


sys.modules[__name__].__class__ = _CallableModule
