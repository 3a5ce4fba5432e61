"""Launches a kernel on NVIDIA GPUs, through Mosaic GPU.

Pallas's layouts tile an array among threads, and fit only some widths. So the
emitter writes each thread's code itself, and Mosaic GPU compiles that.
"""

from collections.abc import Mapping, Sequence
import math
from typing import Any

import jax
from jax.interpreters import mlir

from .. import compat
from ..lax_utils import kernels
from . import graph
from .launch import Launch
from .stage import Input
from .stage import Instruction
from .stage import Output
from .stage import Stage

# Positions below this, and those a block beyond them, fit an int32.
_MAX_NARROW_SIZE = 2**30
_ORIGIN = "origin"


def _finisher(stage: Stage, out: Output) -> Stage:
  """Returns the stage that adds up the parts of a sum, just by loading it."""
  axes = tuple(range(len(out.axes)))
  load = Instruction("load", out.root.dtype, (), 0, bool(axes))
  return Stage(
    stage.shape(out.axes),
    0,
    0,
    [Input(out.root, axes)],
    [load],
    [Output(out.root, 0, axes, bool(axes), False)],
  )


def _launch_wave(
  wave: Sequence[Stage], arrays: Mapping[Any, tuple[jax.Array, int]]
) -> dict[Any, tuple[jax.Array, int]]:
  """Runs independent stages as one kernel. Arrays are flat, with parts."""
  # Importing these takes a second, which only a GPU's user should pay.
  from jax.experimental.mosaic import gpu as mosaic_gpu
  from jax.extend.mlir import ir
  from jaxlib.mlir.dialects import arith
  from jaxlib.mlir.dialects import gpu

  from . import gpu_emitter
  from . import gpu_scalars

  geometries = list(map(gpu_emitter.Geometry.of, wave))
  sources = [x.source for stage in wave for x in stage.inputs] + [_ORIGIN]
  operands = {source: arrays[source] for source in sources if source in arrays}
  results = {}
  for stage, geometry in zip(wave, geometries):
    for out in stage.outputs:
      parts = geometry.parts if out.summed else 1
      size = parts * math.prod(stage.shape(out.axes))
      results[out.root] = jax.ShapeDtypeStruct((size,), out.root.dtype), parts
  blocks = sum(geometry.blocks for geometry in geometries)
  sizes = [stage.size for stage in wave] + [blocks * gpu_emitter.THREADS]
  sizes += [x.size for x, _ in operands.values()]
  index_dtype = graph.I32 if max(sizes) <= _MAX_NARROW_SIZE else graph.I64

  def fused(_: Any, *refs: Any) -> None:
    unused = iter(refs)
    inputs, outputs = (
      {
        key: gpu_emitter.Buffer(next(unused), x.dtype, parts)
        for key, (x, parts) in side.items()
      }
      for side in (operands, results)
    )
    shared = gpu_emitter.Buffer(next(unused), graph.U32)
    block, thread = (
      gpu_scalars.Scalar(
        arith.index_cast(gpu_scalars.ir_type(index_dtype), f(gpu.Dimension.x)),
        index_dtype,
      )
      for f in (gpu.block_id, gpu.thread_id)
    )
    start = 0
    for stage, geometry in zip(wave, geometries):
      own = block - start
      emitter = gpu_emitter.Emitter(
        stage, inputs, outputs, inputs.get(_ORIGIN), shared, own, thread
      )
      started = (own < 0) ^ True
      gpu_scalars.when(started & (own < geometry.blocks), emitter.emit)
      start += geometry.blocks

  # There is no context yet when XLA's partitioner asks for a device's share.
  with mlir.make_ir_context(), ir.Location.unknown():
    kernel = mosaic_gpu.as_gpu_kernel(
      fused,
      (blocks, 1, 1),
      (gpu_emitter.THREADS, 1, 1),
      [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in operands.values()],
      [x for x, _ in results.values()],
      jax.ShapeDtypeStruct((gpu_emitter.SHARED_WORDS,), graph.U32),
    )
    flat = kernel(*(x for x, _ in operands.values()))
  return {key: (x, results[key][1]) for key, x in zip(results, flat)}


def _run(launch: Launch) -> Sequence[jax.Array]:
  arrays: dict[Any, tuple[jax.Array, int]] = {
    source: (x.reshape(-1), 1) for source, x in launch.arrays.items()
  }
  if launch.origin is not None:
    arrays[_ORIGIN] = launch.origin, 1
  finishers: list[Stage] = []
  for wave in [*launch.kernel.waves, []]:
    if stages := [*wave, *finishers]:
      arrays.update(_launch_wave(stages, arrays))
    finishers = [
      _finisher(stage, out)
      for stage in wave
      for out in stage.outputs
      if arrays[out.root][1] > 1
    ]
  types = launch.result_types()
  return [arrays[root][0].reshape(t.shape) for root, t in types.items()]


def _declines_device(device: jax.Device | None) -> str | None:
  capability = getattr(device, "compute_capability", None)
  if capability is not None and float(capability) < 9:
    return f"it needs compute capability 9.0 or later, not {capability}"
  return None


KERNEL = kernels.Kernel(
  "gpu",
  "cuda",
  _run,
  declines=lambda plan: compat.MOSAIC_GPU_TOO_OLD,
  declines_device=_declines_device,
  automatic=False,
)
