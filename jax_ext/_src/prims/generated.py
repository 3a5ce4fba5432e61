"""Makes an op's "cpu" and "gpu" back ends from the code generator."""

from collections.abc import Callable
import dataclasses
from typing import Any

from ..codegen.primitives import back_ends
from ..lax_utils.kernels import Kernel


def _given_back_end(function: Callable[..., Any], kernel: Kernel) -> Any:
  def call(*args: Any, **params: Any) -> Any:
    # Tests put the GPU's back end in the CPU's place.
    own = (x for x in back_ends.KERNELS if x.platform == kernel.platform)
    return function(next(own, kernel), *args, **params)

  return call


def kernels(
  *,
  declines_gpu: Callable[..., str | None] = lambda *_, **__: None,
  residual_sharding: Callable[..., str] | None = None,
  **functions: Callable[..., Any],
) -> list[Kernel]:
  """Returns a kernel for each of the generator's back ends.

  Args:
    declines_gpu: As `Kernel.declines`, for the GPU alone.
    residual_sharding: As in `Kernel`.
    **functions: `forward`, and perhaps `save` and `backward`, as in `Kernel`.
      Each first takes the generator's back end, for `Function.run`.
  """

  def declines(back_end: Kernel, *args: Any, **params: Any) -> str | None:
    own = declines_gpu(*args, **params) if back_end.name == "gpu" else None
    return own or back_ends.unavailable(back_end)

  return [
    dataclasses.replace(
      x,
      declines=_given_back_end(declines, x),
      residual_sharding=residual_sharding,
      **{k: _given_back_end(f, x) for k, f in functions.items()},
    )
    for x in back_ends.KERNELS
  ]
