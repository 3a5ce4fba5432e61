"""Decomposes max-pooling with offsets, and its gradient.

The results are those of `prims/pool_reference.py`, whose masks and scatter
would keep a region from being one pass of plain vectors.
"""

from collections.abc import Callable, Sequence
import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from ....lax_utils import phases
from ....prims import pool_reference
from ....prims.window import Axis
from ....prims.window import extent
from ....prims.window import Window
from ... import ir
from . import windows

_Array = jax.Array
# The best value so far, and its offset.
_Choice = tuple[_Array, _Array]

# A region has a copy of a window's code for each edge. Past this many positions
# that takes a CPU's compiler seconds, and the passes of loops are as fast.
MAX_FAST_IN_A_REGION = 27
# A loop along a large window takes this many taps at each step.
_TAPS_PER_STEP = 8
# This many float32 channels fill a sector of a GPU's memory.
_SECTOR = 8


def _pad(x: _Array, value: Any, dim: int, config: tuple[int, int, int]) -> Any:
  configs = [config if d == dim else (0, 0, 0) for d in range(x.ndim)]
  return lax.pad(x, np.array(value, x.dtype), configs) if any(config) else x


def _better(earlier: _Choice, later: _Choice) -> _Choice:
  """Returns the last NaN, or else the first maximum."""
  wins = (later[0] > earlier[0]) | (later[0] != later[0])
  return (
    lax.select(wins, later[0], earlier[0]),
    lax.select(wins, later[1], earlier[1]),
  )


def _strided(x: _Array, first: Any, count: int, stride: int, dim: int) -> Any:
  """Slices one axis. If `first` is traced, `stride` must divide its length."""
  if isinstance(first, int):
    end = first + (count - 1) * stride + 1
    return lax.slice_in_dim(x, first, end, stride, dim)
  # A dynamic slice has no stride, so it takes a column of rows of that length.
  rows = x.reshape(*x.shape[:dim], -1, stride, *x.shape[dim + 1 :])
  number = first.dtype.type
  starts, sizes = [number(0)] * rows.ndim, list(rows.shape)
  starts[dim : dim + 2] = (f(first, number(stride)) for f in (lax.div, lax.rem))
  sizes[dim : dim + 2] = count, 1
  column = lax.dynamic_slice(rows, starts, sizes, allow_negative_indices=False)
  return lax.squeeze(column, [dim + 1])


def _pool_axis(
  inputs: _Choice, axis: Axis, dim: int, step: int, is_unrolled: bool
) -> _Choice:
  """Pools one axis, along which a tap adds `step` to the offset."""
  steps = 0 if is_unrolled else (axis.taps - 1) // _TAPS_PER_STEP
  unrolled = axis.taps - steps * _TAPS_PER_STEP
  stride = axis.stride if axis.outputs > 1 else 1
  length = axis.reach + (-axis.reach % stride if steps else 0)
  padding = axis.before, length - axis.before - axis.inputs, 0
  lowest = windows.limit(inputs[0].dtype, is_lowest=True)
  padded = [
    _pad(x, value, dim, padding) for x, value in zip(inputs, (lowest, 0))
  ]

  def tap(k: Any) -> _Choice:
    value, offset = (
      _strided(x, k * axis.dilation, axis.outputs, stride, dim) for x in padded
    )
    return value, offset + jnp.asarray(k * step, offset.dtype)

  best = functools.reduce(_better, map(tap, range(unrolled)))

  def advance(n: _Array, best: _Choice) -> _Choice:
    first = unrolled + n * _TAPS_PER_STEP
    later = (tap(first + k) for k in range(_TAPS_PER_STEP))
    return functools.reduce(_better, later, best)

  return lax.fori_loop(0, steps, advance, best) if steps else best


def _first_real_offset(window: Window, shape: Sequence[int]) -> _Array:
  """Returns each window's first offset that is no padding, or else -1."""
  offset, is_real = jnp.zeros(shape, np.int32), jnp.ones(shape, bool)
  for dim, axis in enumerate(window.axes, len(window.split(shape)[0])):
    outputs = lax.broadcasted_iota(window.index_dtype, shape, dim)
    start = outputs * axis.stride - axis.before
    tap = jnp.maximum(-start, 0)
    if axis.dilation > 1:
      tap = -(-tap // axis.dilation)
    is_real &= (tap < axis.taps) & (start + tap * axis.dilation < axis.inputs)
    offset = offset * axis.taps + tap.astype(np.int32)
  return jnp.where(is_real, offset, -1)


def max_pool(x: _Array, *, window: Window, with_offsets: bool) -> list[_Array]:
  """Pools the last axis first, which keeps the order of a window's taps."""
  shape = window.output_shape(x.shape)
  if not x.size or 0 in shape:
    return pool_reference.max_pool(x, window=window, with_offsets=with_offsets)
  best, step = (x, jnp.zeros(x.shape, np.int32)), 1
  first = len(window.split(shape)[0])
  for dim, axis in reversed(list(enumerate(window.axes, first))):
    is_small = window.positions <= windows.MAX_UNROLLED
    is_short = axis.taps <= 2 * _TAPS_PER_STEP
    best = _pool_axis(best, axis, dim, step, is_small or is_short)
    step *= axis.taps
  values, offsets = best
  if any(a.before or a.reach > a.inputs for a in window.axes):
    # Padding wins only where nothing in the window is higher.
    lowest = np.array(windows.limit(x.dtype, is_lowest=True), x.dtype)
    offsets = jnp.where(
      values == lowest, _first_real_offset(window, shape), offsets
    )
  return [values, offsets.astype(window.offset_dtype)][: 1 + with_offsets]


def backward(offsets: _Array, dy: _Array, *, window: Window) -> _Array:
  """Has each input add up what the small windows that chose it pass back."""
  shape = window.input_shape(dy.shape)
  if window.positions > windows.MAX_UNROLLED or not dy.size or 0 in shape:
    return pool_reference.backward(offsets, dy, window=window)
  axes = list(enumerate(window.axes, len(window.split(shape)[0])))
  # Each window moves to where it starts, in an array with a margin for the
  # starts that lie before the input. Adding -0.0 changes nothing.
  spread = [offsets, windows.widened(dy)]
  for dim, axis in axes:
    low = extent(axis.taps, axis.dilation) - 1 - axis.before
    high = axis.inputs + axis.before - (axis.outputs - 1) * axis.stride - 1
    config = low, high, axis.stride - 1
    spread = [_pad(x, v, dim, config) for x, v in zip(spread, (-1, -0.0))]
  total = jnp.zeros(shape, spread[1].dtype)
  every = list(np.ndindex(*(axis.taps for axis in window.axes)))
  for offset, taps in reversed(list(enumerate(every))):
    own = spread
    for (dim, axis), tap in zip(axes, taps):
      start = (axis.taps - 1 - tap) * axis.dilation
      own = [
        lax.slice_in_dim(x, start, start + axis.inputs, 1, dim) for x in own
      ]
    total += jnp.where(own[0] == offset, own[1], -0.0)
  return total.astype(dy.dtype)


def backward_by_gathers(offsets: _Array, dy: _Array, *, window: Window) -> Any:
  """As `backward`, with the same code for all inputs, whatever their phase.

  A GPU's neighbouring threads then store neighbouring inputs, even if the last
  axis has a stride.
  """
  shape = window.input_shape(dy.shape)
  last = window.axes[-1]
  is_strided = last.stride > 1 and math.prod(window.split(shape)[1]) < _SECTOR
  if not is_strided or not dy.size or any(x.dilation > 1 for x in window.axes):
    return backward(offsets, dy, window=window)
  axes = list(enumerate(window.axes, len(window.split(shape)[0])))
  total, wide = jnp.zeros(shape, windows.widened(dy).dtype), windows.widened(dy)
  # Along an axis, an input is in the last window that starts at or before it,
  # and in a few before that one. The earliest go first, as in `backward`.
  counts = (ir.ceil_div(axis.taps, axis.stride) for axis in window.axes)
  for distances in reversed(list(np.ndindex(*counts))):
    own = [offsets, wide]
    offset: Any = 0
    is_inside: Any = True
    for (dim, axis), distance in zip(axes, distances):
      number = np.dtype(window.index_dtype).type
      place = lax.iota(number, axis.inputs) + number(axis.before)
      output = lax.div(place, number(axis.stride)) - number(distance)
      tap = place - output * number(axis.stride)
      along = lambda x, dim=dim: lax.broadcast_in_dim(x, shape, [dim])
      is_inside &= along(
        (tap < axis.taps) & (output >= 0) & (output < axis.outputs)
      )
      offset = offset * axis.taps + along(tap)
      own = [jnp.take(x, output, dim, mode="clip") for x in own]
    total += jnp.where(
      is_inside & (own[0].astype(number) == offset), own[1], -0.0
    )
  return total.astype(dy.dtype)


def objection(window: Window) -> str | None:
  """Returns why no region can hold a window's taps, or None."""
  if window.positions <= windows.MAX_UNROLLED:
    return None
  return (
    f"has windows of {window.positions} positions, and the limit is "
    f"{windows.MAX_UNROLLED}"
  )


def window_of(phase: Any) -> Window | None:
  """Returns the window, if this is the phase of an op that is decomposed."""
  if isinstance(phase, phases.Forward):
    if phase.call.op.reference in DECOMPOSITIONS:
      return phase.call.params["window"]
  return None


# What takes the place of each reference.
DECOMPOSITIONS: dict[Callable[..., Any], Callable[..., Any]] = {
  pool_reference.max_pool: max_pool,
  pool_reference.backward: backward,
}
