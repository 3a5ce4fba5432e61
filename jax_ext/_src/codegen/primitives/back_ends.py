"""The back ends that run loops and regions, and the choice among them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from ... import compat
from ...lax_utils import kernels
from .. import ir
from .. import pipeline
from ..cpu import call as cpu_call
from ..cpu import host
from ..errors import Unsupported
from ..gpu import call as gpu_call
from ..llvm import machine
from .options import Options


def _run_on_cpu(
  program: ir.Program, operands: Sequence[Any], *, name: str, is_region: bool
) -> list[jax.Array]:
  if not is_region:
    program, operands = cpu_call.with_ballast(program, operands)
  passes = pipeline.region_on_cpu if is_region else pipeline.loop_on_cpu
  kernel = passes(program, host.current_target())
  return cpu_call.run(kernel, program, operands, name)


def _run_on_gpu(
  program: ir.Program, operands: Sequence[Any], *, name: str, is_region: bool
) -> list[jax.Array]:
  passes = pipeline.region_on_gpu if is_region else pipeline.loop_on_gpu
  return gpu_call.run(passes(program), program, operands, name)


def gpu_declines(
  program: ir.Program, options: Options, *, is_region: bool
) -> str | None:
  """Returns why a GPU cannot or should not run a program's kernels, or None."""
  passes = pipeline.region_on_gpu if is_region else pipeline.loop_on_gpu
  try:
    launches = passes(program)
  except Unsupported as why:
    return str(why)
  is_named = options.implementation is not None
  return gpu_call.declines_launches(launches, is_named=is_named)


# Given its keyword arguments, each `forward` is a `devices.Runner`.
KERNELS = (
  kernels.Kernel("cpu", "cpu", _run_on_cpu),
  kernels.Kernel(
    "gpu", "cuda", _run_on_gpu, declines_device=gpu_call.declines_device
  ),
)


def unavailable(kernel: kernels.Kernel) -> str | None:
  """Returns why this installation cannot generate a back end's code."""
  is_gpu = kernel.name == "gpu"
  return machine.unavailable() if is_gpu else host.unavailable()


def choose(
  options: Options,
  target: kernels.Target,
  declines: Callable[[kernels.Kernel], str | None],
) -> kernels.Choice:
  """Picks the first back end for which `declines` gives no reason."""
  return kernels.choose(
    options.op, KERNELS, options.implementation, target, declines
  )


def register(
  primitive: core.Primitive,
  lower: Callable[..., Any],
  reference: Callable[..., Any],
  *,
  cacheable: bool = True,
) -> None:
  """Registers a lowering rule, and the plain JAX that `checkify` inspects."""
  mlir.register_lowering(primitive, lower, cacheable=cacheable)
  compat.check_through(primitive, reference)
  compat.require_devices_during_lowering(primitive)
  compat.keep_high_level_inside(primitive)
