"""Max-pooling in plain JAX. A window that is all padding has offset -1."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .window import Window

# Up to here the taps are unrolled, and XLA fuses them into one pass.
_MAX_UNROLLED = 32


def _coordinates(window: Window, shape: Any, offsets: Any, dtype: Any) -> Any:
  """Returns, per pooled axis, the input that each output reads at `offsets`."""
  first = len(window.split(shape)[0])
  return [
    jax.lax.broadcasted_iota(dtype, shape, first + i) * axis.stride
    + (tap * axis.dilation - axis.before)
    for i, (axis, tap) in enumerate(zip(window.axes, _taps(window, offsets)))
  ]


def _taps(window: Window, offsets: Any) -> list[Any]:
  taps = []
  for axis in window.axes[:0:-1]:
    offsets, tap = divmod(offsets, axis.taps)
    taps.append(tap)
  return [offsets, *reversed(taps)]


def max_pool(x: jax.Array, *, window: Window, with_offsets: bool) -> list[Any]:
  """Returns the last NaN or first maximum of each window, and its offset."""
  shape = window.output_shape(x.shape)
  inexact = jnp.issubdtype(x.dtype, np.floating)
  lowest = np.array(-np.inf if inexact else jnp.iinfo(x.dtype).min, x.dtype)
  best = jnp.full_like(x, lowest, shape=shape)
  start = best, jnp.full_like(best, -1, window.offset_dtype)
  if not all(axis.outputs for axis in window.axes):
    return list(start[: 1 + with_offsets])
  batch, channels = ([(0, 0, 0)] * len(s) for s in window.split(shape))
  padding = [(a.before, a.reach - a.before - a.inputs, 0) for a in window.axes]
  padded = jax.lax.pad(x, lowest, batch + padding + channels)

  def visit(offset: Any, state: Any) -> Any:
    best, offsets = state
    value = padded
    for i, (axis, tap) in enumerate(zip(window.axes, _taps(window, offset))):
      at, length = len(batch) + i, (axis.outputs - 1) * axis.stride + 1
      value = jax.lax.dynamic_slice_in_dim(
        value, tap * axis.dilation, length, at
      )
      value = jax.lax.slice_in_dim(value, 0, length, axis.stride, at)
    coordinates = _coordinates(window, shape, offset, window.index_dtype)
    real = [(c >= 0) & (c < a.inputs) for c, a in zip(coordinates, window.axes)]
    better = (value > best) | (value != value)
    chosen = better | functools.reduce(jnp.logical_and, real, offsets < 0)
    return (
      jnp.where(better, value, best),
      jnp.where(chosen, jnp.asarray(offset).astype(offsets.dtype), offsets),
    )

  unroll = window.positions <= _MAX_UNROLLED
  results = jax.lax.fori_loop(0, window.positions, visit, start, unroll=unroll)
  return list(results[: 1 + with_offsets])


def offsets_to_indices(offsets: jax.Array, *, window: Window) -> jax.Array:
  """Returns the row-major index in its plane of the input at each offset."""
  dtype = window.index_dtype
  coordinates = _coordinates(
    window, offsets.shape, offsets.astype(dtype), dtype
  )
  index = coordinates[0]
  for coordinate, axis in zip(coordinates[1:], window.axes[1:]):
    index = index * axis.inputs + coordinate
  return index


def tangent(offsets: jax.Array, dx: jax.Array, *, window: Window) -> jax.Array:
  """Returns the elements of `dx` that `offsets` name."""
  batch, channels = window.split(dx.shape)
  inputs = math.prod(axis.inputs for axis in window.axes)
  outputs = math.prod(axis.outputs for axis in window.axes)
  if not inputs or not outputs:
    return jnp.zeros_like(dx, shape=offsets.shape)
  indices = offsets_to_indices(offsets, window=window)
  picked = jnp.take_along_axis(
    dx.reshape(*batch, inputs, *channels),
    jnp.where(offsets < 0, inputs, indices).reshape(*batch, outputs, *channels),
    len(batch),
    mode="fill",
    fill_value=0,
  )
  return picked.reshape(offsets.shape)


def backward(offsets: jax.Array, dy: jax.Array, *, window: Window) -> jax.Array:
  """The transpose of `tangent`, which sums half types in float32."""
  wide = dy.astype(jnp.promote_types(dy.dtype, np.float32))
  like = jnp.zeros_like(wide, shape=window.input_shape(dy.shape))
  pick = functools.partial(tangent, offsets, window=window)
  return jax.vjp(pick, like)[1](wide)[0].astype(dy.dtype)
