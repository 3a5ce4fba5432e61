"""Warnings that are given once per process."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
  """Warns the first time that it is called with `message`."""
  warnings.warn(message, stacklevel=2)
