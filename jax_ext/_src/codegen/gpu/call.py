"""Turns launches into PTX, and has XLA run that."""

from collections.abc import Sequence
import concurrent.futures
import functools
import re
from typing import Any
import zlib

import jax
import numpy as np

from ... import compat
from .. import machine
from ..program import Program
from ..target import GPU
from .threads import Launch
from .threads import SHARED_BYTES

OLDEST_CAPABILITY = 7.5

_BLOCK_FUNCTIONS = f"""
@shared = internal addrspace(3) global [{SHARED_BYTES} x i8] undef, align 8
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare void @llvm.nvvm.barrier0()
declare i32 @llvm.nvvm.shfl.sync.bfly.i32(i32, i32, i32, i32)

define internal i32 @thread_index() alwaysinline {{
  %index = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %index
}}
define internal i32 @block_index() alwaysinline {{
  %index = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %index
}}
define internal ptr @shared_memory() alwaysinline {{
  ret ptr addrspacecast (ptr addrspace(3) @shared to ptr)
}}
define internal void @barrier() alwaysinline convergent {{
  call void @llvm.nvvm.barrier0()
  ret void
}}
define internal i32 @exchange(i32 %members, i32 %x, i32 %distance)
    alwaysinline convergent {{
  %other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(
      i32 %members, i32 %x, i32 %distance, i32 31)
  ret i32 %other
}}
"""


@functools.cache
def _lacks_ptx_call(device: jax.Device) -> str | None:
  """Has XLA compile an empty kernel, and returns its objection, if any."""
  like = jax.ShapeDtypeStruct(
    (1,), np.uint8, sharding=jax.sharding.make_single_device_sharding(device)
  )
  text = "define internal void @thread(ptr %a, ptr %b) { ret void }"
  call = compat.ptx_call(
    *_ptx("jax_ext_probe", text, 2, 1), 1, 1, 1, [like], {}
  )
  try:
    # On another thread, none of the caller's traces or meshes is in force.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
      pool.submit(lambda: jax.jit(call).lower(like).compile()).result()
  except jax.errors.JaxRuntimeError as error:
    return (
      f"it launches kernels through XLA's {compat.PTX_CALL}, which JAX "
      f"{jax.__version__} refuses: {str(error).splitlines()[0]}"
    )
  return None


def declines_device(device: jax.Device | None) -> str | None:
  capability = getattr(device, "compute_capability", None)
  if capability is not None and float(capability) < OLDEST_CAPABILITY:
    return (
      f"it needs compute capability {OLDEST_CAPABILITY} or later, not "
      f"{capability}"
    )
  if device is None or device.process_index != jax.process_index():
    return None
  return _lacks_ptx_call(device)


@functools.lru_cache(maxsize=32)
def _ptx(
  name: str, text: str, num_arrays: int, threads: int
) -> tuple[str, str]:
  """Returns a kernel's name and its PTX."""
  name += f"_{zlib.crc32(text.encode()):08x}"
  arrays = ", ".join(f"ptr %array{n}" for n in range(num_arrays))
  entry = (
    f"define ptx_kernel void @{name}({arrays}) convergent {{\n"
    f"  call void @thread({arrays})\n  ret void\n}}\n"
  )
  ptx = machine.assembly(text + _BLOCK_FUNCTIONS + entry, GPU)
  # Without this, the driver may give a thread more registers than a block has.
  header = rf"(\.entry {name}\([^)]*\))"
  ptx, found = re.subn(header, rf"\1\n.maxntid {threads}, 1, 1", ptx)
  assert found == 1
  return name, ptx


def launch_on_device(
  launch: Launch, operands: Sequence[jax.Array], result_types: Sequence[Any]
) -> Sequence[jax.Array]:
  count = len(operands) + len(result_types)
  name, ptx = _ptx(launch.name, launch.text, count, launch.threads)
  call = compat.ptx_call(
    name,
    ptx,
    launch.blocks,
    launch.threads,
    len(operands),
    result_types,
    launch.aliases,
  )
  return call(*operands)


def run(
  launches: Sequence[Launch], program: Program, operands: Sequence[Any]
) -> list[jax.Array]:
  """Returns the results of a program, which `launches` compute in order."""
  values = {b.array: x for b, x in zip(program.operands, operands, strict=True)}
  types = {
    b.array: jax.ShapeDtypeStruct(b.shape, b.dtype) for b in program.results
  }
  for launch in launches:
    # What passes between launches may be 64 bits wide, whatever JAX allows.
    result_types = [
      types.get(array, jax.ShapeDtypeStruct((array.nbytes,), np.uint8))
      for array in launch.results
    ]
    args = compat.match_varying_axes(*(values[x] for x in launch.operands))
    values.update(
      zip(launch.results, launch_on_device(launch, args, result_types))
    )
  return [values[array] for array in types]
