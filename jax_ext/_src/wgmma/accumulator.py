"""The accumulator, and the instructions that order accesses to it."""

import dataclasses
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir

from .. import compat
from . import isa
from . import registers as registers_lib


def _require_recent_jax() -> None:
  if compat.MOSAIC_GPU_TOO_OLD:
    raise RuntimeError(f"wgmma cannot be used: {compat.MOSAIC_GPU_TOO_OLD}.")


def wgmma_fence(array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
  """Orders earlier writes to `array` before later wgmma instructions.

  Use the result in place of `array`: that is what stops the compiler from
  computing it after the fence.
  """
  _require_recent_jax()
  array = mgpu.optimization_barrier(array)
  registers_lib.emit("wgmma.fence.sync.aligned;")
  return array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WGMMAAccumulator:
  """Registers that wgmma may add to with no further fence.

  Make one with `zero` or `from_registers`. It is a pytree, so loops can carry
  it.
  """

  fragments: mgpu.FragmentedArray
  value_layout: Any = dataclasses.field(metadata={"static": True})

  @classmethod
  def zero(
    cls,
    m: int,
    n: int,
    dtype: ir.Type | None = None,
    *,
    is_signed: bool | None = None,
  ) -> "WGMMAAccumulator":
    """Returns `m` by `n` zeros of MLIR type f32 (the default), f16 or i32."""
    _require_recent_jax()
    dtype = ir.F32Type.get() if dtype is None else dtype
    if not isinstance(dtype, ir.Type):
      raise TypeError(
        f"wgmma: dtype={dtype!r} is not an MLIR type, such as ir.F32Type.get()."
      )
    isa.check_accumulator((m, n), registers_lib.type_name(dtype, is_signed))
    zeros = mgpu.FragmentedArray.splat(
      mgpu.c(0, dtype),
      (m, n),
      mgpu.WGMMA_LAYOUT,
      is_signed=isinstance(dtype, ir.IntegerType) or None,
    )
    return cls.from_registers(zeros)

  @classmethod
  def from_registers(
    cls, registers: mgpu.FragmentedArray, sync: bool = True
  ) -> "WGMMAAccumulator":
    """Returns an accumulator that starts from `registers`.

    Args:
      registers: An f32, f16 or s32 array in WGMMA_LAYOUT.
      sync: False skips the fence, for registers that have already had one.
    """
    _require_recent_jax()
    name = registers_lib.type_name(registers.mlir_dtype, registers.is_signed)
    isa.check_accumulator(registers.shape, name)
    # LLVM would keep pairs of f32 in 64-bit registers. Unpacking those between
    # instructions makes ptxas wait for each one.
    layout = compat.scalar_accumulator_layout()
    if name == "f16":
      layout = mgpu.WGMMA_LAYOUT
    if registers.layout not in (mgpu.WGMMA_LAYOUT, layout):
      raise ValueError(
        f"wgmma: the accumulator has layout {registers.layout}, but it must "
        "have WGMMA_LAYOUT."
      )
    fragments = registers.to_layout(layout)
    return cls(wgmma_fence(fragments) if sync else fragments, registers.layout)

  @property
  def value(self) -> mgpu.FragmentedArray:
    """The sum, in the layout it came in. Wait for it before using it."""
    return self.fragments.to_layout(self.value_layout)


def wgmma_commit() -> None:
  """Closes a group of all the products issued since the last commit."""
  registers_lib.emit("wgmma.commit_group.sync.aligned;")


def wgmma_wait(acc: WGMMAAccumulator, pending: int = 0) -> WGMMAAccumulator:
  """Waits until at most the latest `pending` groups are still running.

  Use the result in place of `acc`: that is what stops the compiler from reading
  it before the wait.
  """
  if type(pending) is not int or pending < 0:
    raise ValueError(f"wgmma: pending={pending!r} is not an int of 0 or more.")
  registers_lib.emit(f"wgmma.wait_group.sync.aligned {pending};")
  fragments = mgpu.optimization_barrier(acc.fragments)
  return dataclasses.replace(acc, fragments=fragments)
