"""Turns launches into PTX, and has XLA run that."""

from collections.abc import Sequence
import concurrent.futures
import functools
import re
from typing import Any
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from ... import compat
from .. import ir
from ..llvm import machine
from ..llvm.team import REDUCTION_BYTES
from ..llvm.team import WARP
from ..target import GPU
from .launch import ALIGNMENT
from .launch import Launch

OLDEST_CAPABILITY = 7.5
# Before this version of PTX, a kernel may have 4,352 bytes of parameters. Only
# larger kernels ask for it, since drivers before CUDA 12.1 do not know it.
_WIDE_VERSION = 8, 1
_MAX_NARROW_ARRAYS = 4352 // 8
# The driver sets local memory aside for every thread that the device can hold,
# outside XLA's pool. This much for each is 1.1 GB on an H100.
_MAX_UNASKED_LOCAL_BYTES = 4 << 10

_DEVICE_FUNCTIONS = """
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare void @llvm.nvvm.barrier0()
declare i32 @llvm.nvvm.shfl.sync.bfly.i32(i32, i32, i32, i32)
declare float @llvm.nvvm.rcp.approx.ftz.f(float)

define internal i32 @thread_index() alwaysinline {
  %index = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %index
}
define internal i32 @block_index() alwaysinline {
  %index = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %index
}
define internal ptr @shared_memory() alwaysinline {
  ret ptr addrspacecast (ptr addrspace(3) @shared to ptr)
}
define internal void @barrier() alwaysinline convergent {
  call void @llvm.nvvm.barrier0()
  ret void
}
define internal i32 @exchange(i32 %members, i32 %x, i32 %distance)
    alwaysinline convergent {
  %other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(
      i32 %members, i32 %x, i32 %distance, i32 31)
  ret i32 %other
}
define internal float @reciprocal(float %x) alwaysinline {
  %inverse = call float @llvm.nvvm.rcp.approx.ftz.f(float %x)
  ret float %inverse
}
"""


def _run_probe(device: jax.Device, is_wide: bool) -> None:
  like = jax.ShapeDtypeStruct((1,), np.uint8)
  text = "define internal void @thread(ptr %a, ptr %b) { ret void }"
  name, ptx = _ptx("jax_ext_probe", text, 2, 1)
  ptx = _with_wide_version(ptx) if is_wide else ptx
  call = compat.ptx_call(name, ptx, 1, 1, 1, [like], {})
  probe = jax.jit(
    lambda: call(jnp.zeros(like.shape, like.dtype)),
    out_shardings=jax.sharding.make_single_device_sharding(device),
  )
  compiled = probe.lower().compile()
  # XLA passes PTX on unread, and the driver first sees it at a launch. A device
  # that is only a description to compile for is not among the local ones.
  if device in device.client.local_devices():
    jax.block_until_ready(compiled())


@functools.cache
def _probe_error(device: jax.Device, *, is_wide: bool) -> str | None:
  """Tries an empty kernel, and returns XLA's or the driver's objection."""
  try:
    # On another thread, none of the caller's traces or meshes is in force.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
      pool.submit(_run_probe, device, is_wide).result()
  except jax.errors.JaxRuntimeError as error:
    return str(error).splitlines()[0]
  return None


def declines_device(device: jax.Device | None) -> str | None:
  capability = getattr(device, "compute_capability", None)
  if capability is not None and float(capability) < OLDEST_CAPABILITY:
    return (
      f"it needs compute capability {OLDEST_CAPABILITY} or later, not "
      f"{capability}"
    )
  if device is None:
    return None
  if device.process_index != jax.process_index():
    # Every process must choose alike, so each asks a device of its own.
    device = next(iter(device.client.local_devices()), device)
  if error := _probe_error(device, is_wide=False):
    return (
      f"it launches kernels through XLA's {compat.PTX_CALL}, which JAX "
      f"{jax.__version__} or the driver refuses: {error}"
    )
  return None


def _local_gpu() -> jax.Device | None:
  try:
    return jax.local_devices(backend="cuda")[0]
  except RuntimeError:  # This process can only compile for one.
    return None


def declines_launches(
  launches: Sequence[Launch], *, is_named: bool
) -> str | None:
  """Returns why not to run these, given whether the user named the back end."""
  size = max((launch.local_bytes for launch in launches), default=0)
  if size > _MAX_UNASKED_LOCAL_BYTES and not is_named:
    return (
      f"a thread needs {size} bytes, which the driver would reserve for every "
      f"thread of the device; above {_MAX_UNASKED_LOCAL_BYTES}, that takes "
      "implementation='gpu'"
    )
  count = max((launch.num_arrays for launch in launches), default=0)
  if count <= _MAX_NARROW_ARRAYS or (device := _local_gpu()) is None:
    return None
  if error := _probe_error(device, is_wide=True):
    return (
      f"a kernel of {count} arrays needs a driver for CUDA 12.1 or later, and "
      f"this one refuses it: {error}"
    )
  return None


def _with_wide_version(ptx: str) -> str:
  """Returns PTX whose version allows more than `_MAX_NARROW_ARRAYS`."""

  def raised(found: re.Match[str]) -> str:
    major, minor = max((int(found[1]), int(found[2])), _WIDE_VERSION)
    return f".version {major}.{minor}"

  return re.sub(r"\.version (\d+)\.(\d+)", raised, ptx, count=1)


@functools.lru_cache(maxsize=32)
def _ptx(
  name: str, text: str, num_arrays: int, threads: int, shared_bytes: int = 0
) -> tuple[str, str]:
  """Returns a kernel's name and its PTX."""
  name += f"_{zlib.crc32(text.encode()):08x}"
  arrays = ", ".join(f"ptr %array{n}" for n in range(num_arrays))
  entry = (
    f"@shared = internal addrspace(3) global [{shared_bytes} x i8] undef, "
    f"align {ALIGNMENT}\n"
    f"define ptx_kernel void @{name}({arrays}) convergent {{\n"
    f"  call void @thread({arrays})\n  ret void\n}}\n"
  )
  ptx = machine.assembly(text + _DEVICE_FUNCTIONS + entry, GPU)
  # Without this, the driver may give a thread more registers than a block has.
  header = rf"(\.entry {name}\([^)]*\))"
  limits = f".maxntid {threads}, 1, 1"
  if threads == WARP or shared_bytes > REDUCTION_BYTES:
    # Such blocks are few, so spilling registers to fit more would gain nothing.
    limits += "\n.minnctapersm 1"
  ptx, found = re.subn(header, rf"\1\n{limits}", ptx)
  assert found == 1
  if num_arrays > _MAX_NARROW_ARRAYS:
    ptx = _with_wide_version(ptx)
  return name, ptx


def launch_on_device(
  launch: Launch,
  operands: Sequence[jax.Array],
  result_types: Sequence[Any],
  name: str,
) -> Sequence[jax.Array]:
  count = len(operands) + len(result_types)
  name, ptx = _ptx(
    name, launch.text, count, launch.threads, launch.shared_bytes
  )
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
  launches: Sequence[Launch],
  program: ir.Program,
  operands: Sequence[Any],
  name: str,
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
      zip(launch.results, launch_on_device(launch, args, result_types, name))
    )
  return [values[array] for array in types]
