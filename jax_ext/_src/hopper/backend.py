"""The "gpu" back end of hopper.matmul: fits calls to the kernel."""

from collections.abc import Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat
from ..lax_utils import kernels
from ..lax_utils.kernels import KernelContext
from . import activations
from . import plan as plan_lib
from . import reference
from .activations import Activation

_HALVES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
_KERNEL_OUTPUTS = (*_HALVES, np.dtype(jnp.float32), np.dtype(jnp.int32))
# The copy engine needs rows to start at multiples of this many bytes.
_ROW_ALIGNMENT = 16
# Its coordinates are int32, and a tile may reach past the edge.
_MAX_SIZE = 2**30
_H100_MULTIPROCESSORS = 132


def _declines_device(device: jax.Device | None) -> str | None:
  if device is None:
    return "the device is abstract, so it may not be a Hopper GPU"
  capability = getattr(device, "compute_capability", None)
  if capability != "9.0":
    return f"it needs a Hopper GPU (compute capability 9.0), not {capability}"
  return None


def _declines(
  a: Any, b: Any, bias: Any, *, activation: Activation | None, out_dtype: Any
) -> str | None:
  del bias, out_dtype
  if compat.MOSAIC_GPU_TOO_OLD:
    return compat.MOSAIC_GPU_TOO_OLD
  if a.dtype.itemsize > 2:
    return f"it takes 16-bit and 8-bit operands, not {a.dtype}"
  if (size := max(*a.shape, *b.shape)) > _MAX_SIZE:
    return f"it takes axes of up to {_MAX_SIZE} elements, not {size}"
  return activations.declines(activation) if activation else None


def _multiprocessors(context: KernelContext) -> int:
  """Returns how many blocks run at once. Only speed depends on it."""
  return getattr(context.device, "core_count", _H100_MULTIPROCESSORS)


def _declines_default(
  a: Any, b: Any, *_: Any, context: KernelContext, **__: Any
) -> str | None:
  (m, k), n = a.shape, b.shape[1]
  if plan_lib.has_few_tiles(m, n, k, _multiprocessors(context)):
    return "the result has too few tiles to fill the GPU, and XLA can split K"
  return None


def _pad_rows(x: jax.Array, multiple: int) -> jax.Array:
  extra = -x.shape[-1] % multiple
  return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def _product(
  context: KernelContext,
  a: jax.Array,
  b: jax.Array,
  out_dtype: np.dtype,
  *,
  bias: jax.Array | None = None,
  outputs: Sequence[Activation | None] = (None,),
  a_along_k: bool = True,
  b_along_k: bool = False,
) -> list[jax.Array]:
  """Returns `activation(a @ b + bias)` for each activation in `outputs`.

  `a` is stored as (M, K) if `a_along_k`, and `b` as (N, K) if `b_along_k`.
  Otherwise they are the other way round.
  """
  m, k = a.shape if a_along_k else a.shape[::-1]
  n = b.shape[0 if b_along_k else 1]
  if 0 in (m, n, k):
    a, b = jnp.zeros((m, k), a.dtype), jnp.zeros((k, n), b.dtype)
    run = functools.partial(reference.matmul, a, b, bias, out_dtype=out_dtype)
    return [run(activation=activation) for activation in outputs]

  from . import kernel  # Pallas is slow to import, and only Hopper needs it.

  if b.dtype.itemsize == 1 and not b_along_k:
    b, b_along_k = b.T, True  # wgmma transposes only 16-bit types.
  dtype = reference.epilogue_dtype(a.dtype, out_dtype)
  stored = out_dtype if out_dtype in _KERNEL_OUTPUTS else np.dtype(dtype)
  plan = plan_lib.choose(
    m=m,
    n=n + -n % (_ROW_ALIGNMENT // stored.itemsize),
    k=k,
    a_dtype=a.dtype,
    b_dtype=b.dtype,
    a_along_k=a_along_k,
    b_along_k=b_along_k,
    multiprocessors=_multiprocessors(context),
  )
  a, b = (_pad_rows(x, _ROW_ALIGNMENT // x.dtype.itemsize) for x in (a, b))
  if bias is not None:
    bias = bias if bias.dtype in _HALVES else bias.astype(dtype)
    bias = _pad_rows(bias, plan.tile_n)

  def epilogue(activation: Activation | None, x: Any, bias: Any) -> jax.Array:
    x = (
      x.astype(dtype) if bias is None else x.astype(dtype) + bias.astype(dtype)
    )
    return activations.apply_in_kernel(activation, x) if activation else x

  epilogues = [functools.partial(epilogue, function) for function in outputs]
  results = kernel.launch(plan, a, b, bias, epilogues, stored)
  return [result[:, :n].astype(out_dtype) for result in results]


def _forward(
  a: jax.Array,
  b: jax.Array,
  bias: jax.Array | None,
  *,
  activation: Activation | None,
  out_dtype: np.dtype,
  context: KernelContext,
) -> jax.Array:
  return _product(context, a, b, out_dtype, bias=bias, outputs=[activation])[0]


def _save(
  a: jax.Array,
  b: jax.Array,
  bias: jax.Array | None,
  *,
  activation: Activation | None,
  out_dtype: np.dtype,
  context: KernelContext,
) -> tuple[jax.Array, Sequence[jax.Array]]:
  """Also returns what goes into the activation, if there is one."""
  if activation is None:
    return _product(context, a, b, out_dtype, bias=bias)[0], []
  dtype = out_dtype if out_dtype in _HALVES else np.dtype(jnp.float32)
  result, *saved = _product(
    context, a, b, dtype, bias=bias, outputs=[activation, None]
  )
  return result.astype(out_dtype), saved


def _gradient(
  context: KernelContext,
  a: jax.Array,
  b: jax.Array,
  dtype: np.dtype,
  *,
  a_along_k: bool,
) -> jax.Array:
  """Returns `a @ b.T` if `a_along_k`, and otherwise `a.T @ b`."""
  left, right = (a, b.T) if a_along_k else (a.T, b)
  if _declines_default(left, right, context=context):
    return reference.matmul(left, right, None, activation=None, out_dtype=dtype)
  return _product(
    context, a, b, dtype, a_along_k=a_along_k, b_along_k=a_along_k
  )[0]


def _backward(
  saved: Sequence[jax.Array],
  operands: Any,
  cotangent: jax.Array,
  wanted: Any,
  *,
  activation: Activation | None,
  out_dtype: np.dtype,
  context: KernelContext,
) -> list[jax.Array | None]:
  del out_dtype
  a, b, bias = operands
  delta = cotangent.astype(jnp.float32)
  if activation is not None:
    (delta,) = jax.vjp(activation, saved[0].astype(jnp.float32))[1](delta)
  # fp8 is too coarse for a cotangent, and converts to bfloat16 exactly.
  half = a.dtype if a.dtype in _HALVES else jnp.bfloat16
  rounded = delta.astype(half)
  gradients: list[jax.Array | None] = [None, None, None]
  if wanted[0]:
    gradients[0] = _gradient(
      context, rounded, b.astype(half), a.dtype, a_along_k=True
    )
  if wanted[1]:
    gradients[1] = _gradient(
      context, a.astype(half), rounded, b.dtype, a_along_k=False
    )
  if wanted[2]:
    gradients[2] = delta.sum(0).astype(bias.dtype)
  return gradients


KERNEL = kernels.Kernel(
  "gpu",
  platform="cuda",
  forward=_forward,
  save=_save,
  backward=_backward,
  residual_sharding=lambda *_, activation, **__: "m n" if activation else "",
  declines=_declines,
  declines_device=_declines_device,
  declines_default=_declines_default,
  takes_context=True,
)
