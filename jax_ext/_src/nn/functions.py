"""Softmax, its relatives and dropout, each one region."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from ..fused import api
from ..fused import primitive
from ..prims import arguments
from ..prims import random

Axis = int | Sequence[int] | None


@functools.cache
def _region(function: Callable[..., Any], implementation: Any) -> Any:
  name = function.__name__.removeprefix("_")
  options = primitive.Options(name, name, implementation)
  return api.make_region(function, options, strict=False)


def _inexact(x: jax.Array) -> jax.Array:
  return x if jnp.issubdtype(x.dtype, jnp.inexact) else x * 1.0


def _widened(x: jax.Array) -> jax.Array:
  return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def _axes(op: str, axis: Axis, shape: Sequence[int]) -> list[int]:
  if axis is None:
    return list(range(len(shape)))
  given = axis if isinstance(axis, Sequence) else [axis]
  axes = [arguments.as_int(op, "axis", a) for a in given]
  valid = {a % len(shape) for a in axes if -len(shape) <= a < len(shape)}
  if len(valid) != len(axes):
    raise ValueError(
      f"{op}: axis={axis} must name distinct axes of x, whose shape is {shape}."
    )
  return sorted(valid)


def _check_where(op: str, where: Any, shape: Sequence[int]) -> Any:
  if where is None:
    return None
  where = arguments.as_array(op, "where", where)
  fits = where.ndim <= len(shape) and all(
    n in (1, size) for n, size in zip(where.shape[::-1], shape[::-1])
  )
  if where.dtype != bool or not fits:
    raise ValueError(
      f"{op}: where is {where.dtype}{list(where.shape)}, but must be bool and "
      f"broadcast to x's shape {shape}."
    )
  return where


def _along(
  function: Callable[..., Any],
  x: jax.Array,
  where: Any,
  axes: Sequence[int],
  implementation: str | None,
) -> jax.Array:
  """Applies a function that reduces `axes`, and keeps them."""
  last = range(x.ndim - len(axes), x.ndim)
  trailing = all(
    n == 1 or i in axes for i, n in enumerate(x.shape) if axes and i > axes[0]
  )
  if trailing or implementation in (None, "xla"):
    # Transposing for a kernel would cost more than the kernel saves.
    chosen = implementation if trailing else "xla"
    return _region(function, chosen)(x, where, tuple(axes))
  if where is not None:
    where = jnp.moveaxis(jax.lax.broadcast_to_rank(where, x.ndim), axes, last)
  region = _region(function, implementation)
  moved = region(jnp.moveaxis(x, axes, last), where, tuple(last))
  return jnp.moveaxis(moved, last, axes)


def _masked(x: jax.Array, where: Any) -> jax.Array:
  return x if where is None else jnp.where(where, x, -np.inf)


def _powers(x: jax.Array, axes: Any) -> tuple[jax.Array, ...]:
  """Returns a shift that keeps exp in range, those powers, and their sum."""
  real = jnp.real(jax.lax.stop_gradient(x))
  # A finite shift gives a row of -inf powers of 0, and so a gradient of 0.
  shift = jnp.max(real, axes, keepdims=True, initial=jnp.finfo(real.dtype).min)
  powers = jnp.exp(x - shift)
  return shift, powers, jnp.sum(powers, axes, keepdims=True)


def _softmax(x: jax.Array, where: Any, axes: tuple[int, ...]) -> jax.Array:
  x = _inexact(x)
  _, powers, total = _powers(_masked(_widened(x), where), axes)
  y = jnp.where(total == 0, np.nan, powers / jnp.where(total == 0, 1, total))
  return (y if where is None else jnp.where(where, y, 0)).astype(x.dtype)


def _log_sum(x: jax.Array, axes: Any) -> tuple[jax.Array, jax.Array]:
  """Returns two terms that add up to the logsumexp, the larger one first."""
  shift, _, total = _powers(x, axes)
  rest = jnp.log(jnp.where((total == 0) | (shift == np.inf), 1, total))
  return shift, jnp.where(total == 0, -np.inf, rest)


def _logsumexp(x: jax.Array, where: Any, axes: tuple[int, ...]) -> jax.Array:
  x = _inexact(x)
  shift, rest = _log_sum(_masked(_widened(x), where), axes)
  return (shift + rest).astype(x.dtype)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
  wide, classes = _widened(logits), logits.shape[-1]
  shift, rest = _log_sum(wide, -1)
  labels = jnp.where(labels < 0, labels + classes, labels)[..., None]
  positions = jax.lax.broadcast_to_rank(
    jnp.arange(classes, dtype=labels.dtype), logits.ndim
  )
  chosen = jnp.sum(jnp.where(positions == labels, wide, 0), -1, keepdims=True)
  chosen = jnp.where((labels >= 0) & (labels < classes), chosen, np.nan)
  return jnp.squeeze((shift - chosen) + rest, -1).astype(logits.dtype)


def _dropout(seed: jax.Array, x: jax.Array, rate: Any) -> jax.Array:
  x, sharding = _inexact(x), jax.typeof(x).sharding
  draws = random.random(
    seed,
    x.shape,
    out_sharding=sharding if sharding.mesh.explicit_axes else None,
  )
  # At rate 1 nothing is kept, but dividing by 0 would spoil the gradient.
  kept = jnp.where(rate < 1, 1 - rate, 1).astype(x.dtype)
  return jnp.where(draws >= jnp.asarray(rate, np.float32), x / kept, 0)


def softmax(
  x: ArrayLike,
  axis: Axis = -1,
  where: ArrayLike | None = None,
  *,
  implementation: str | None = None,
) -> jax.Array:
  """Returns `exp(x) / sum(exp(x))` along `axis`, like `jax.nn.softmax`.

  Args:
    x: An array. Half types are computed in float32, and rounded once.
    axis: An axis, several, or None for all.
    where: Which elements take part. The others are 0 in the result.
    implementation: "cpu", "gpu", "xla", or None for the fastest.
  """
  op = "nn.softmax"
  x = arguments.as_array(op, "x", x)
  where, axes = _check_where(op, where, x.shape), _axes(op, axis, x.shape)
  return _along(_softmax, x, where, axes, implementation)


def logsumexp(
  x: ArrayLike,
  axis: Axis = None,
  *,
  keepdims: bool = False,
  where: ArrayLike | None = None,
  implementation: str | None = None,
) -> jax.Array:
  """Returns `log(sum(exp(x)))` along `axis`, like `jax.nn.logsumexp`.

  Args:
    x: An array. Half types are computed in float32, and rounded once.
    axis: An axis, several, or None for all.
    keepdims: Whether the reduced axes stay, with size 1.
    where: Which elements take part. With none the result is -inf.
    implementation: "cpu", "gpu", "xla", or None for the fastest.
  """
  op = "nn.logsumexp"
  x = arguments.as_array(op, "x", x)
  where, axes = _check_where(op, where, x.shape), _axes(op, axis, x.shape)
  result = _along(_logsumexp, x, where, axes, implementation)
  return result if keepdims else jnp.squeeze(result, axes)


def cross_entropy(
  logits: ArrayLike, labels: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
  """Returns each example's `-log(softmax(logits)[label])`.

  It replaces `optax.softmax_cross_entropy_with_integer_labels`. Its backward
  pass reads the logits again, and so keeps no second array of their size.

  Args:
    logits: Floats, `[..., classes]`.
    labels: Integers, `[...]`. A negative one counts from the end, and one that
      is out of range gives NaN.
    implementation: "cpu", "gpu", "xla", or None for the fastest.
  """
  op = "nn.cross_entropy"
  logits = arguments.as_array(op, "logits", logits)
  labels = arguments.as_array(op, "labels", labels)
  if not jnp.issubdtype(logits.dtype, jnp.floating):
    raise TypeError(f"{op}: logits are {logits.dtype}, but must be floats.")
  if not jnp.issubdtype(labels.dtype, jnp.integer):
    raise TypeError(f"{op}: labels are {labels.dtype}, but must be integers.")
  if labels.ndim != logits.ndim - 1 or not all(
    m == n or 1 in (m, n) for m, n in zip(labels.shape, logits.shape)
  ):
    raise ValueError(
      f"{op}: labels have shape {labels.shape}, but logits of shape "
      f"{logits.shape} need one label for each row of classes."
    )
  if labels.dtype.itemsize < 4:
    labels = labels.astype(np.int32)
  return _region(_cross_entropy, implementation)(logits, labels)


def dropout(
  key: jax.Array,
  x: ArrayLike,
  rate: ArrayLike,
  *,
  implementation: str | None = None,
) -> jax.Array:
  """Zeroes each element with probability `rate`, and scales up the others.

  An element stays where `prims.random(prims.seed(key), x.shape) >= rate`. The
  backward pass draws that mask again, and so stores none.

  Args:
    key: A JAX random key.
    x: An array.
    rate: A number from 0 to 1, which may be traced.
    implementation: "cpu", "gpu", "xla", or None for the fastest.
  """
  op = "nn.dropout"
  x = arguments.as_array(op, "x", x)
  shape = arguments.as_array(op, "rate", rate).shape
  traced = isinstance(rate, jax.core.Tracer)
  if shape or not (traced or 0 <= np.asarray(rate) <= 1):
    raise ValueError(f"{op}: rate={rate} must be one number from 0 to 1.")
  return _region(_dropout, implementation)(random.seed(key), x, rate)
