"""The generated kernels of `prepare_softmax_online`, and its arithmetic."""

from collections.abc import Sequence
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..codegen.frontend.decompositions import windows
from ..codegen.primitives.functions import Function
from ..lax_utils.kernels import Kernel
from . import generated

# A maximum, and the sum of the exponentials below it.
_Statistics = tuple[jax.Array, jax.Array]

# A segment of a row is read twice, the second time from L2.
_SEGMENT = 1 << 16
# Columns go in blocks of as many rows as L1 has ways, since the rows may all
# map to one set.
_BLOCK_ROWS = 8
_GPU_SEGMENTS = 4
# Blocks need enough columns to keep the threads busy, more rows than one block
# in each segment, and more elements than the cache holds for a second pass.
_MIN_IN_BLOCKS = {
  "cpu": (256, _BLOCK_ROWS, 1 << 20),
  "gpu": (1 << 14, _BLOCK_ROWS * _GPU_SEGMENTS, 1 << 23),
}


def axes_around(rank: int, axis: int) -> str:
  """Returns the sharding term of an array that is reduced along `axis`."""
  return " ".join("_" if i == axis else f"a{i}" for i in range(rank))


def _weight(x: jax.Array, maximum: jax.Array) -> jax.Array:
  """Returns `exp(x - maximum)`, but 1 for inf - inf and 0 for -inf + inf."""
  shift = jnp.where(maximum == -np.inf, 0, maximum)
  return jnp.exp(jnp.where(x == shift, 0, x - shift))


def _statistics(x: jax.Array, axis: int) -> _Statistics:
  maximum = jnp.max(x, axis, keepdims=True, initial=-np.inf)
  return maximum, jnp.sum(_weight(x, maximum), axis, keepdims=True)


def _merged(parts: Sequence[_Statistics]) -> _Statistics:
  """Combines statistics along their last axes, and with each other."""
  maxima = (maximum.max(-1, keepdims=True) for maximum, _ in parts)
  top = functools.reduce(jnp.maximum, maxima)
  totals = (jnp.sum(y * _weight(x, top), -1, keepdims=True) for x, y in parts)
  return top, functools.reduce(jnp.add, totals)


def _of_long_rows(x: jax.Array) -> _Statistics:
  """Returns the statistics along the last axis, segment by segment."""
  end = x.shape[-1] - x.shape[-1] % _SEGMENT
  segments = x[..., :end].reshape(*x.shape[:-1], -1, _SEGMENT)
  maxima, totals = _statistics(segments, -1)
  parts = [(maxima[..., 0], totals[..., 0])]
  if end < x.shape[-1]:
    parts.append(_statistics(x[..., end:], -1))
  return _merged(parts)


def _of_columns(x: jax.Array) -> _Statistics:
  """Returns the statistics along the first axis, block by block."""

  def step(so_far: _Statistics, block: jax.Array) -> tuple[_Statistics, None]:
    before, total = so_far
    rows = jnp.unstack(block)
    maximum = functools.reduce(jnp.maximum, rows, before)
    own = functools.reduce(jnp.add, (_weight(row, maximum) for row in rows))
    # In float32, the errors of many small rises of the maximum would add up.
    scale = _weight(before.astype(np.float64), maximum.astype(np.float64))
    return (maximum, total * scale + own.astype(np.float64)), None

  first = (len(x) - 1) % _BLOCK_ROWS + 1
  blocks = x[first:].reshape(-1, _BLOCK_ROWS, *x.shape[1:])
  with jax.enable_x64():
    start = jnp.full_like(x[0], -np.inf), jnp.zeros_like(x[0], np.float64)
    maximum, total = jax.lax.scan(step, step(start, x[:first])[0], blocks)[0]
    return maximum[None], total.astype(x.dtype)[None]


def _save(back_end: Kernel, x: jax.Array, *, axis: int) -> tuple[Any, Any]:
  """Also returns the maximum and the sum before rounding to x's dtype."""
  outer, length = math.prod(x.shape[:axis]), x.shape[axis]
  columns, on_cpu = math.prod(x.shape[axis + 1 :]), back_end.name == "cpu"
  least_columns, least_rows, least_size = _MIN_IN_BLOCKS[back_end.name]
  in_blocks = (
    columns >= least_columns and length > least_rows and x.size >= least_size
  )

  # On a GPU, segments of the columns make more threads.
  segments = math.gcd(length, _GPU_SEGMENTS) if in_blocks and not on_cpu else 1
  outer, length = outer * segments, length // segments

  def function(x: jax.Array) -> list[jax.Array]:
    x = windows.widened(x)
    if in_blocks:
      found = _of_columns(x.swapaxes(0, 1))
    elif on_cpu and columns == 1 and length > 2 * _SEGMENT:
      found = _of_long_rows(x[..., 0])
    else:
      found = _statistics(x, 1)
    return [y.reshape(outer, columns) for y in found]

  flat = Function(function, x.reshape(outer, length, columns)).run(
    back_end, "prepare_softmax_online", is_region=not in_blocks
  )
  if segments > 1:
    maxima, totals = (y.reshape(-1, segments, columns).mT for y in flat)
    flat = _merged([(maxima, totals)])
  wide = [y.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]) for y in flat]
  return tuple(y.astype(x.dtype) for y in wide), tuple(wide)


def _backward(
  back_end: Kernel,
  statistics: _Statistics,
  operands: tuple[jax.Array],
  cotangents: _Statistics,
  wanted: Any,
  *,
  axis: int,
) -> tuple[jax.Array]:
  del wanted  # There is one operand.

  def function(x: Any, maximum: Any, total: Any, *cotangents: Any) -> Any:
    wide, d_maximum, d_total = map(windows.widened, (x, *cotangents))
    is_top = wide == maximum
    ties = jnp.sum(is_top.astype(wide.dtype), axis, keepdims=True)
    shares = jnp.where(is_top, (d_maximum - total * d_total) / ties, 0)
    return (_weight(wide, maximum) * d_total + shares).astype(x.dtype)

  kernel = Function(function, *operands, *statistics, *cotangents)
  name = "prepare_softmax_online_backward"
  return (kernel.run(back_end, name, is_region=True),)


KERNELS = generated.kernels(
  forward=lambda back_end, x, axis: _save(back_end, x, axis=axis)[0],
  save=_save,
  backward=_backward,
  residual_sharding=lambda x, axis: ", ".join([axes_around(x.ndim, axis)] * 2),
)
