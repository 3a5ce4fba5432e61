"""The random streams in plain JAX, one element at a time.

These functions define what docs/prims.md promises, and must never change. Each
takes the key and the element's index as two uint32 words, the low one first.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import words
from .words import Words

# The constants of Philox4x32-10 (Salmon et al., SC 2011).
MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
ROUNDS = 10


def philox(key: Words, counter: Words) -> Words:
  """Returns the four words of the block with this four-word counter."""
  c0, c1, c2, c3 = counter
  k0, k1 = map(jnp.asarray, key)
  for _ in range(ROUNDS):
    low0, high0 = words.multiply_wide(c0, MULTIPLIERS[0])
    low1, high1 = words.multiply_wide(c2, MULTIPLIERS[1])
    c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
    k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
  return c0, c1, c2, c3


def _halved(index: Words) -> Words:
  low, high = index
  return (low >> 1) | (high << 31), high >> 1


def _draw(key: Words, index: Words, count: int) -> Words:
  """Returns the words of item `index`, where each item takes 1, 2 or 4."""
  if count == 4:
    zero = jnp.zeros_like(index[0])
    return philox(key, (*index, zero, zero))
  pair = _draw(key, _halved(index), 2 * count)
  odd = index[0] & 1 == 1
  return [jnp.where(odd, b, a) for a, b in zip(pair[:count], pair[count:])]


def _joined(low: jax.Array, high: jax.Array) -> jax.Array:
  return low.astype(np.uint64) | (high.astype(np.uint64) << 32)


def _words_per_float(dtype: Any) -> int:
  return 2 if dtype == np.float64 else 1


def to_uniform(drawn: Words, dtype: Any) -> jax.Array:
  """Returns the top bits of `drawn` as a fraction, which `dtype` holds."""
  bits = _joined(*drawn) if len(drawn) == 2 else drawn[0]
  precision = jnp.finfo(dtype).nmant + 1
  top = bits >> (words.width(bits) - precision)
  wide = jnp.promote_types(dtype, np.float32)
  return (top.astype(wide) * 2.0**-precision).astype(dtype)


def to_normal(drawn: Words, odd: Any, dtype: Any) -> jax.Array:
  """Returns one of the two normals that Box-Muller makes of two uniforms."""
  wide = jnp.promote_types(dtype, np.float32)
  count = _words_per_float(dtype)
  u, v = to_uniform(drawn[:count], wide), to_uniform(drawn[count:], wide)
  radius = jnp.sqrt(jnp.abs(2 * jnp.log(1 - u)))
  angle = 2 * math.pi * (v - jnp.round(v))
  return (radius * jnp.where(odd, jnp.sin(angle), jnp.cos(angle))).astype(dtype)


def uniform(key: Words, index: Words, dtype: Any) -> jax.Array:
  return to_uniform(_draw(key, index, _words_per_float(dtype)), dtype)


def normal(key: Words, index: Words, dtype: Any) -> jax.Array:
  drawn = _draw(key, _halved(index), 2 * _words_per_float(dtype))
  return to_normal(drawn, index[0] & 1 == 1, dtype)


def integers(
  key: Words, index: Words, low: jax.Array, span: jax.Array
) -> jax.Array:
  """Returns integers from `low` to `low + span`, inclusive.

  Args:
    key: The seed.
    index: The element.
    low: The least value, in the result's dtype.
    span: uint64 for 64-bit results, else uint32. It is one less than the range,
      so that a whole dtype's range fits.
  """
  drawn = _draw(key, index, span.dtype.itemsize // 2)
  if len(drawn) == 4:
    drawn = _joined(*drawn[:2]), _joined(*drawn[2:])
  _, carry = words.multiply_add(drawn[0], span, drawn[0])
  _, offset = words.multiply_add(drawn[1], span, drawn[1], carry)
  return low + offset.astype(low.dtype)
