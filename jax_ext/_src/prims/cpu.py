"""The "cpu" back end: calls the kernels in jaxlib_ext/cpu/prims."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import native
from ..lax_utils import ffi
from ..lax_utils.kernels import Kernel
from .window import Window


def _kernel(
  forward: Callable[..., Any],
  declines: Callable[..., str | None] = lambda *_, **__: None,
  **fields: Any,
) -> Kernel:
  return Kernel(
    "cpu",
    platform="cpu",
    forward=forward,
    declines=lambda *a, **k: declines(*a, **k) or native.unavailable("cpu"),
    **fields,
  )


def _generate(
  target: str,
  seeds: jax.Array,
  positions: Sequence[jax.Array],
  *operands: jax.Array,
  shape: tuple[int, ...],
  dtype: Any,
  **attributes: Any,
) -> jax.Array:
  """Makes the part of an array of `shape` that `positions` span."""
  part = jax.ShapeDtypeStruct((len(seeds), *map(len, positions)), dtype)
  if not part.size:
    return jnp.zeros(part.shape, dtype)
  # Reading only the first of each iota lets XLA drop the rest.
  origin = jnp.array([p[0] for p in positions], np.uint32)
  attributes["shape"] = np.array(shape, np.int64)
  return ffi.call(target, part, [seeds, origin, *operands], attributes)


def _random(seeds: jax.Array, *positions: Any, mode: str, **params: Any) -> Any:
  return _generate(
    "jax_ext_random", seeds, positions, normal=mode == "randn", **params
  )


def _randint(
  seeds: jax.Array, low: Any, span: Any, *positions: Any, **params: Any
) -> jax.Array:
  return _generate("jax_ext_randint", seeds, positions, low, span, **params)


def _randint_declines(seeds: Any, low: Any, *_: Any, **__: Any) -> str | None:
  return "low or high is not a scalar" if low.ndim else None


RANDOM = _kernel(_random)
RANDINT = _kernel(_randint, _randint_declines)


def softmax_axes(rank: int, axis: int) -> str:
  """Returns the sharding term of an array that is reduced along `axis`."""
  return " ".join("_" if i == axis else f"a{i}" for i in range(rank))


def _softmax_save(x: jax.Array, *, axis: int) -> tuple[Any, Any]:
  """Also returns the maximum and the sum before rounding to x's dtype."""
  statistic = jax.ShapeDtypeStruct(
    (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
    jnp.promote_types(x.dtype, np.float32),
  )
  wide = ffi.call(
    "jax_ext_online_softmax", [statistic] * 2, [x], {"axis": np.int64(axis)}
  )
  return tuple(s.astype(x.dtype) for s in wide), tuple(wide)


def _softmax_backward(
  statistics: Any, operands: Any, cotangents: Any, _: Any, *, axis: int
) -> tuple[jax.Array]:
  (x,), (maximum, total) = operands, statistics
  d_maximum, d_total = (c.astype(total.dtype) for c in cotangents)
  dx = ffi.call(
    "jax_ext_online_softmax_backward",
    jax.ShapeDtypeStruct(x.shape, x.dtype),
    [x, maximum, d_maximum - total * d_total, d_total],
    {"axis": np.int64(axis)},
  )
  return (dx,)


SOFTMAX = _kernel(
  lambda x, axis: _softmax_save(x, axis=axis)[0],
  save=_softmax_save,
  backward=_softmax_backward,
  residual_sharding=lambda x, axis: ", ".join([softmax_axes(x.ndim, axis)] * 2),
)


def _pool_call(target: str, results: Any, window: Window, *arrays: Any) -> Any:
  axes = np.array(list(map(dataclasses.astuple, window.axes)), np.int64)
  attributes = {"window": axes.ravel(), "channels_last": window.channels_last}
  return ffi.call(target, results, arrays, attributes)


def _pool(x: jax.Array, *, window: Window, with_offsets: bool) -> Any:
  dtypes = (x.dtype, window.offset_dtype)[: 1 + with_offsets]
  shape = window.output_shape(x.shape)
  results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
  return _pool_call("jax_ext_max_pool", results, window, x)


def _pool_tangent(offsets: Any, dx: Any, *, window: Window) -> jax.Array:
  result = jax.ShapeDtypeStruct(offsets.shape, dx.dtype)
  return _pool_call("jax_ext_max_pool_tangent", result, window, offsets, dx)


def _pool_backward(offsets: Any, dy: Any, *, window: Window) -> jax.Array:
  result = jax.ShapeDtypeStruct(window.input_shape(dy.shape), dy.dtype)
  return _pool_call("jax_ext_max_pool_backward", result, window, offsets, dy)


def _pool_declines(*operands: Any, window: Window, **_: Any) -> str | None:
  if not jnp.issubdtype(dtype := operands[-1].dtype, np.floating) or (
    dtype.itemsize == 1
  ):
    return f"it has no kernel for {dtype}"
  if len(window.axes) > 3:
    return "the window has more than 3 axes"
  if window.positions > 2**24:
    return "the window has more than 2**24 positions"
  if any(max(a.inputs, a.reach, a.before) > 2**27 for a in window.axes):
    return "a pooled axis is longer than 2**27, with its padding"
  return None


MAX_POOL = _kernel(_pool, _pool_declines)
MAX_POOL_TANGENT = _kernel(_pool_tangent, _pool_declines)
MAX_POOL_BACKWARD = _kernel(_pool_backward, _pool_declines)
