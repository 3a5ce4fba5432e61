"""Decomposes convolutions, and matrix products that name an algorithm.

A convolution is first brought to one layout, with G groups:

  x[N, *space, G, C] and w[*window, G, C, O] give y[N, *positions, G, O]
"""

import functools
import math
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from . import windows as windows_lib
from .windows import MAX_UNROLLED
from .windows import Windows

_Array = jax.Array

# Left unsaid, it would be the user's default, which may name an algorithm.
_PRECISION = lax.Precision.HIGHEST
_einsum = functools.partial(jnp.einsum, precision=_PRECISION)

# With this many channels, a product for each element of the window is deep
# enough, and saves copying the windows.
_MANY_CHANNELS = 32
# Past this many elements, windows are copied one example at a time.
_MAX_COPIED = 1 << 20


def _add_up(terms: Any) -> _Array:
  return functools.reduce(jnp.add, terms)


def _by_element(x: _Array, w: _Array, windows: Windows) -> _Array:
  """Adds up a term for each element of the window."""
  pairs = zip(windows.elements(x), w.reshape(-1, *w.shape[-3:]))
  if x.shape[-1] == 1:
    return _add_up(a * b[:, 0] for a, b in pairs)
  return _add_up(_einsum("...gc,gco->...go", a, b) for a, b in pairs)


def _by_position(x: _Array, w: _Array, windows: Windows) -> _Array:
  """Sums each window by itself, as suits a depthwise filter's gradient."""
  rank = x.ndim - 3
  inner = Windows(*(field[1:-2] for field in windows)).exchanged()
  # The channels are a batch here, so they lead, as they did in the operands.
  x, w = jnp.moveaxis(x[0], -1, 0), jnp.moveaxis(w[..., 0], -1, 0)
  sums = []
  for start in inner.starts():
    spans = map(slice, start, inner.ends(start), inner.strides)
    sums.append((x[(slice(None), *spans)] * w).sum(range(rank + 1)))
  return jnp.stack(sums).reshape(1, *inner.sizes, -1, 1)


def _by_product(
  x: _Array, w: _Array, windows: Windows, batch_is_minor: bool
) -> _Array:
  """Copies the windows into a matrix, along the axis that is contiguous."""
  rank, (groups, _, outputs) = x.ndim - 3, w.shape[-3:]
  positions, window = range(1, rank + 1), range(rank + 3, 2 * rank + 3)
  counts, sizes = windows.counts[:-2], windows.sizes[1:-2]
  view = windows.view(x).reshape(*counts, *x.shape[-2:], *sizes)
  if batch_is_minor:
    view = view.transpose(rank + 1, rank + 2, *window, *positions, 0)
    w = jnp.moveaxis(w, (-3, -2), (0, 1)).reshape(groups, -1, outputs)
    y = _einsum("gkp,gko->pgo", view.reshape(*w.shape[:2], -1), w)
    return jnp.moveaxis(y.reshape(*counts[1:], len(x), groups, outputs), -3, 0)
  view = view.transpose(0, *positions, rank + 1, *window, rank + 2)
  w = jnp.moveaxis(w, -3, 0).reshape(groups, -1, outputs)
  y = _einsum("npgk,gko->npgo", view.reshape(len(x), -1, *w.shape[:2]), w)
  return y.reshape(*counts, groups, outputs)


def _convolve(
  x: _Array, w: _Array, strides: Any, dilations: Any, batch_is_minor: bool
) -> _Array:
  framed = ((1, *own, 1, 1) for own in (w.shape[:-3], strides, dilations))
  windows = Windows.over(x.shape, *framed)
  channels, outputs = w.shape[-2:]
  if windows.size <= MAX_UNROLLED and (
    channels == 1 or (channels >= _MANY_CHANNELS and not batch_is_minor)
  ):
    return _by_element(x, w, windows)
  if len(x) == outputs == 1 and math.prod(windows.counts[:-2]) <= MAX_UNROLLED:
    return _by_position(x, w, windows)
  again = functools.partial(
    _convolve,
    strides=strides,
    dilations=dilations,
    batch_is_minor=batch_is_minor,
  )
  if math.prod(windows.counts) * windows.size > _MAX_COPIED:
    if not batch_is_minor and len(x) > 1:
      return lax.map(lambda row: again(row[None], w)[0], x)
    if batch_is_minor and channels > 1:
      pairs = tuple(jnp.moveaxis(*pair) for pair in ((x, -1, 0), (w, -2, 0)))
      term = lambda a, b: again(a[..., None], b[..., None, :])
      step = lambda total, pair: (total + term(*pair), None)
      zeros = jnp.zeros((*windows.counts[:-1], outputs), x.dtype)
      return lax.scan(step, zeros, pairs)[0]
  return _by_product(x, w, windows, batch_is_minor)


def _compute_types(
  algorithm: Any, left: Any, right: Any, result: Any
) -> tuple[Any, Any, Any]:
  """Returns what an algorithm rounds its operands to, and what it sums in."""
  if isinstance(algorithm, lax.DotAlgorithm):
    types = algorithm.lhs_precision_type, algorithm.rhs_precision_type
    # Several products of narrow parts stand for one of float32.
    if algorithm.num_primitive_operations > 1:
      types = np.float32, np.float32
    return (*types, algorithm.accumulation_type)
  pick = lambda x, types: x if not types or x in types else types[0]
  return (
    pick(left, algorithm.supported_lhs_types),
    pick(right, algorithm.supported_rhs_types),
    algorithm.accumulation_type or jnp.result_type(left, right, result or left),
  )


def names_algorithm(precision: Any) -> bool:
  return isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


def dot_with_algorithm(
  a: _Array, b: _Array, *, precision: Any, dimension_numbers: Any, **params: Any
) -> list[_Array]:
  result = params["preferred_element_type"]
  *rounded, total = _compute_types(precision, a.dtype, b.dtype, result)
  dtype = windows_lib.widened(jnp.zeros((), total)).dtype
  a, b = (x.astype(own).astype(dtype) for x, own in zip((a, b), rounded))
  return [lax.dot_general(a, b, dimension_numbers, _PRECISION).astype(total)]


def convolution(
  lhs: _Array,
  rhs: _Array,
  *,
  window_strides: Any,
  padding: Any,
  lhs_dilation: Any,
  rhs_dilation: Any,
  dimension_numbers: Any,
  feature_group_count: int,
  batch_group_count: int,
  preferred_element_type: Any,
  **_: Any,
) -> list[_Array]:
  (batch, feature, *space), (out, into, *window), result = dimension_numbers
  dtype = jnp.result_type(lhs.dtype, preferred_element_type or lhs.dtype)
  x, w = (windows_lib.widened(y.astype(dtype)) for y in (lhs, rhs))
  # Padding comes first, so that its copy keeps the operand's layout.
  pads, gaps = dict(zip(space, padding)), dict(zip(space, lhs_dilation))
  x = windows_lib.padded(
    x,
    0,
    [pads.get(dim, (0, 0)) for dim in range(x.ndim)],
    [gaps.get(dim, 1) for dim in range(x.ndim)],
  ).transpose(batch, *space, feature)
  groups = feature_group_count * batch_group_count
  if batch_group_count > 1:
    x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
  else:
    x = x.reshape(*x.shape[:-1], groups, -1)
  w = w.transpose(*window, into, out)
  w = w.reshape(*w.shape[:-1], groups, -1).swapaxes(-2, -3)
  y = _convolve(x, w, window_strides, rhs_dilation, batch > feature)
  y = y.reshape(*y.shape[:-2], -1)
  return [jnp.moveaxis(y, range(y.ndim), (result[0], *result[2:], result[1]))]
