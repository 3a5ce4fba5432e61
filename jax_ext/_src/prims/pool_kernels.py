"""The generated kernels of max-pooling and of its derivatives."""

from collections.abc import Callable
import functools
from typing import Any

import jax

from ..codegen.frontend.decompositions import pooling
from ..codegen.primitives.functions import Function
from ..lax_utils.kernels import Kernel
from . import generated
from . import pool_reference
from .window import Window


def _run(
  op: str,
  in_region: Callable[..., Any],
  in_loops: Callable[..., Any],
  back_end: Kernel,
  *operands: jax.Array,
  window: Window,
  **params: Any,
) -> Any:
  """Runs the first function as a region if that suits, and else the second."""

  def traced(function: Callable[..., Any]) -> Function:
    own = functools.partial(function, window=window, **params)
    return Function(own, *operands)

  on_gpu = back_end.name == "gpu"
  if on_gpu or window.positions <= pooling.MAX_FAST_IN_A_REGION:
    region = traced(in_region)
    if on_gpu or region.is_affine():
      return region.run(back_end, op, is_region=True)
  return traced(in_loops).run(back_end, op, is_region=False)


def _declines_gpu(*_: Any, window: Window, **__: Any) -> str | None:
  reason = pooling.objection(window)
  return reason and f"the call {reason}"


def _tangent(back_end: Kernel, *operands: jax.Array, window: Window) -> Any:
  gather = functools.partial(pool_reference.tangent, window=window)
  kernel = Function(gather, *operands)
  return kernel.run(back_end, "max_pool_tangent", is_region=True)


def _backward(back_end: Kernel, *args: Any, **params: Any) -> Any:
  on_gpu = back_end.name == "gpu"
  in_region = pooling.backward_by_gathers if on_gpu else pooling.backward
  name, in_loops = "max_pool_backward", pool_reference.backward
  return _run(name, in_region, in_loops, back_end, *args, **params)


FORWARD = generated.kernels(
  forward=functools.partial(
    _run, "max_pool", pooling.max_pool, pooling.max_pool
  ),
  declines_gpu=_declines_gpu,
)
TANGENT = generated.kernels(forward=_tangent)
BACKWARD = generated.kernels(forward=_backward, declines_gpu=_declines_gpu)
