"""Brings jax_ext.wgmma into the Pallas matmul kernel."""

import dataclasses
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
import jax.numpy as jnp

from .. import compat
from ..wgmma import accumulator
from ..wgmma import product
from .plan import BOX_BYTES
from .plan import BOX_ROWS
from .plan import TilePlan

SWIZZLED = (plgpu.SwizzleTransform(BOX_BYTES),)  # type: ignore[abstract]


def _as_tiles(boxes: Any, along_k: bool) -> Any:
  """Views a stack of boxes as the tiles of an (M or N, K) matrix."""
  tiles = mgpu.memref_unsqueeze(boxes, 1)
  return tiles if along_k else mgpu.memref_transpose(tiles, (0, 1, 3, 2))


@dataclasses.dataclass(frozen=True)
class TensorCores:
  """One consumer's products, on a state that the caller carries.

  Pallas's interpreter cannot run inline code, so the kernel keeps all of that
  here, where a test can replace it.

  Attributes:
    plan: The launch.
    a_boxes: The consumer's part of the ring: [slot, 1, box].
    b_boxes: The ring of B: [slot, tile_n / 64, box].
  """

  plan: TilePlan
  a_boxes: Any
  b_boxes: Any

  def _inline(self, *arg_types: Any) -> Any:
    shape = (BOX_ROWS, self.plan.tile_n)
    layout = compat.pallas_scalar_accumulator_layout()
    return plgpu.inline_mgpu(
      arg_types=arg_types,
      return_type=plgpu.ShapeDtypeStruct(shape, self.plan.sum_dtype, layout),
    )

  def zeros(self) -> jax.Array:
    """Returns the state before any product."""
    zeros = jnp.zeros((BOX_ROWS, self.plan.tile_n), self.plan.sum_dtype)
    layout = compat.pallas_scalar_accumulator_layout()
    return plgpu.layout_cast(zeros, layout)

  def issue(
    self, state: jax.Array, slot: jax.Array, *, accumulate: bool = True
  ) -> jax.Array:
    """Starts the product of the operands in `slot`."""
    plan, ref = self.plan, plgpu.RefType(SWIZZLED)
    signs = {
      f"{name}_signed": dtype == jnp.int8
      for name, dtype in (("a", plan.a_dtype), ("b", plan.b_dtype))
      if plan.sum_dtype == jnp.int32
    }

    @self._inline(compat.pallas_scalar_accumulator_layout(), ref, ref)
    def multiply(_: Any, sums: Any, a: Any, b: Any) -> Any:
      acc = product.wgmma(
        accumulator.WGMMAAccumulator.from_registers(sums),
        _as_tiles(a, plan.a_along_k),
        mgpu.memref_transpose(_as_tiles(b, plan.b_along_k), (1, 0, 3, 2)),
        swizzle=BOX_BYTES,
        accumulate=accumulate,
        **signs,
      )
      accumulator.wgmma_commit()
      return acc.value

    return multiply(state, self.a_boxes.at[slot], self.b_boxes.at[slot])

  def wait(self, state: jax.Array, pending: int) -> jax.Array:
    """Waits until at most `pending` products are running."""

    @self._inline(compat.pallas_scalar_accumulator_layout())
    def wait(_: Any, sums: Any) -> Any:
      acc = accumulator.WGMMAAccumulator.from_registers(sums, sync=False)
      return accumulator.wgmma_wait(acc, pending).value

    return wait(state)

  def sums(self, state: jax.Array) -> jax.Array:
    """Returns the result, once no product is running."""
    return plgpu.layout_cast(state, plgpu.Layout.WGMMA)
