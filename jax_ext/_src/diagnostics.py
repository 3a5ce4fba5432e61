"""The error that refuses a fusion, and warnings that are given once."""

import functools
import warnings


class FusionError(ValueError):
  """A `fused` function or a `scan` cannot run as one kernel."""

  __module__ = "jax_ext.fused"


@functools.cache
def warn_once(message: str) -> None:
  """Warns the first time that it is called with `message`."""
  warnings.warn(message, stacklevel=2)
