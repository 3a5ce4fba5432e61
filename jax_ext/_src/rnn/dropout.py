"""The mask of the dropout between layers. Its stream never changes.

`jax.random.bernoulli` would add a sixth to a training step on CPU. So the key
gives two words per layer and batch row, and a hash that XLA vectorises spreads
them over that row's steps and units.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _mix(x: jax.Array) -> jax.Array:
  """MurmurHash3's finaliser: each input bit flips half of the output bits."""
  x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
  x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
  return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def keep_mask(
  key: jax.Array, rate: float, shape: tuple[Any, ...], time_major: bool
) -> jax.Array:
  """Returns which values dropout keeps.

  Args:
    key: A JAX random key.
    rate: The probability of dropping a value.
    shape: `(layers - 1, B, T, width)`.
    time_major: Whether to return the same mask with T before B.
  """
  seeds = jax.random.bits(key, (2, *shape[:2], 1, 1), jnp.uint32)
  step = jax.lax.broadcasted_iota(jnp.uint32, shape, 2)
  unit = jax.lax.broadcasted_iota(jnp.uint32, shape, 3)
  bits = _mix(_mix(seeds[0] + step) ^ _mix(seeds[1] + unit))
  keep = (bits >> 1) >= np.uint32(round(rate * 2**31))
  return jnp.swapaxes(keep, 1, 2) if time_major else keep
