"""Loads jaxlib_ext's modules on demand, keeping the reason if one fails."""

import functools
import importlib
import types

import jax

from . import diagnostics

# XLA's name for each platform that has a module.
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}


@functools.cache
def _load(platform: str) -> types.ModuleType | str:
  name = f"jaxlib_ext.{platform}._{platform}"
  try:
    loaded = importlib.import_module(name)
  except ImportError as error:
    config = "" if platform == "cpu" else f" --config={platform}"
    return (
      f"the native library {name} did not load ({error}); install the wheel "
      f"that `tools/bazel build{config} //jaxlib_ext:wheel` makes on Linux "
      "x86-64"
    )
  for target, handler in loaded.handlers().items():
    jax.ffi.register_ffi_target(target, handler, _XLA_PLATFORMS[platform])
  return loaded


def preload() -> None:
  """Registers the CPU's FFI targets if it can, with no warning or back end.

  A deserialized executable calls them with nothing having been traced.
  """
  _load("cpu")


def unavailable(platform: str) -> str | None:
  """Returns why the platform's library cannot be used, warning once, or None.

  When this returns None, the library's FFI targets are registered.

  Args:
    platform: "cpu", "cuda" or "rocm".
  """
  loaded = _load(platform)
  if not isinstance(loaded, str):
    return None
  diagnostics.warn_once(f"jax_ext computes through XLA, more slowly: {loaded}.")
  return loaded


def module(platform: str) -> types.ModuleType:
  """Returns the platform's extension module, or raises ImportError."""
  loaded = _load(platform)
  if isinstance(loaded, str):
    raise ImportError(f"jax_ext: {loaded}.")
  return loaded
