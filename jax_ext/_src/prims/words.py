"""Unsigned integers of several words, which XLA lacks without `jax_enable_x64`.

A number is a sequence of unsigned arrays of one dtype, the low word first.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

Words = Sequence[Any]


def width(word: Any) -> int:
  return 8 * word.dtype.itemsize


def multiply_wide(a: Any, b: Any) -> Words:
  """Returns the low and the high word of the product of two words."""
  half = width(a) // 2
  mask = a.dtype.type((1 << half) - 1)
  a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
  # Neither sum overflows: (2^h - 1)^2 + 2^h - 1 is below 2^(2h).
  first = a_high * b_low + ((a_low * b_low) >> half)
  second = a_low * b_high + (first & mask)
  return a * b, a_high * b_high + (first >> half) + (second >> half)


def add(a: Words, b: Words) -> Words:
  """Returns the sum of two numbers of two words each, wrapping around."""
  low = a[0] + b[0]
  return low, a[1] + b[1] + (low < a[0]).astype(low.dtype)


def multiply_add(a: Any, b: Any, *addends: Any) -> Words:
  """Returns `a * b` plus up to two more words, which always fits two words."""
  total = multiply_wide(a, b)
  for addend in addends:
    total = add(total, (addend, jnp.zeros_like(addend)))
  return total
