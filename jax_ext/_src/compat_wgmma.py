"""What the Hopper code needs of Mosaic GPU that is private or versioned."""

import inspect
from typing import Any

import jax

# Why Mosaic GPU kernels cannot be built with this JAX, or None.
TOO_OLD = (
  f"it needs JAX 0.11.2 or later, but this is JAX {jax.__version__}"
  if jax.__version_info__ < (0, 11, 2)
  else None
)

# The imports below are local because they take a second, and hopper.matmul
# runs without them off Hopper.


def memref_pointer(ref: Any) -> Any:
  """Returns the LLVM pointer to a memref's first element."""
  from jax.experimental.mosaic.gpu import utils

  return utils.memref_ptr(ref)


def scalar_accumulator_layout() -> Any:
  """Returns WGMMA_LAYOUT with one element, not two, in each register."""
  from jax.experimental.mosaic.gpu import fragmented_array

  return fragmented_array.WGMMA_LAYOUT_ACC_32BIT


def pallas_scalar_accumulator_layout() -> Any:
  """Returns the same layout as Pallas names it."""
  from jax.experimental.pallas import mosaic_gpu

  return mosaic_gpu.Layout._WGMMA_ACC_32BIT


def convergent_asm(
  result: Any, operands: list[Any], text: str, constraints: str
) -> Any:
  """Emits inline PTX that every thread of a warp must reach together."""
  from jaxlib.mlir.dialects import llvm

  known = "convergent" in inspect.signature(llvm.inline_asm).parameters
  flags: dict[str, Any] = {"convergent": True} if known else {}
  return llvm.inline_asm(
    result, operands, text, constraints, has_side_effects=True, **flags
  )
