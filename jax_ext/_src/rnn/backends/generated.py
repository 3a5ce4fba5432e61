"""The "gpu" back end, and the "cpu" one where jaxlib_ext is absent.

Each is the "xla" back end with a generated kernel for each loop. The products
that cover all steps at once stay with XLA.
"""

from collections.abc import Callable
import dataclasses
import functools
import importlib
from typing import Any

from ... import native
from ...lax_utils.kernels import Kernel
from .. import layout
from ..spec import Inputs
from ..spec import Spec
from . import xla

# Over fewer steps, packing the weights costs more than the kernel gains.
_MIN_STEPS = 4
# On a GPU, a block keeps a layer's recurrent weights for one row of the batch.
_MAX_HIDDEN = 128
# Past this many multiply-adds in a step, one product for all rows is faster.
_MAX_GPU_PRODUCT = 1 << 25


def _generator(module: str) -> Any:
  """Imports part of the generator, which is slow and which few calls need."""
  return importlib.import_module(f"...{module}", __package__)


def with_kernels(function: Callable[[], Any], back_end: str | None) -> Any:
  """Returns `function()`, with a generated kernel for each of its loops."""
  rewrite = _generator("scan.rewrite")
  return rewrite.call(function, rewrite.Request("rnn", back_end))


def _on(back_end: str, function: Any, *args: Any, **params: Any) -> Any:
  return with_kernels(functools.partial(function, *args, **params), back_end)


def _cpu_declines(inputs: Inputs, *, spec: Spec) -> str | None:
  del inputs, spec
  if native.is_loaded("cpu"):
    return "the native kernels are faster"
  return _generator("codegen.cpu.host").unavailable()


def _cpu_declines_default(inputs: Inputs, *, spec: Spec, mapped: bool) -> Any:
  del mapped
  if spec.batch_and_steps(inputs.x)[1] < _MIN_STEPS:
    return f"without jaxlib_ext, XLA is as fast below {_MIN_STEPS} steps"
  return None


def _gpu_declines(inputs: Inputs, *, spec: Spec) -> str | None:
  del spec
  if layout.is_packed(inputs):
    return "the weights are packed for a CPU"
  size = max(x.shape[-1] for x in (inputs.h, inputs.c) if x is not None)
  # A projection is one more matrix, and float64 takes two registers.
  is_heavy = (
    inputs.weights[0].weight_hr is not None or inputs.h.dtype.itemsize > 4
  )
  if size > (most := _MAX_HIDDEN // (1 + is_heavy)):
    return f"a multiprocessor holds the weights of {most} units, not of {size}"
  return _generator("codegen.llvm.machine").unavailable()


def _gpu_declines_default(inputs: Inputs, *, spec: Spec, mapped: bool) -> Any:
  del mapped
  batch, steps = spec.batch_and_steps(inputs.x)
  if steps < _MIN_STEPS:
    return f"below {_MIN_STEPS} steps, loading the weights takes too long"
  if batch * inputs.weights[0].weight_hh.size > _MAX_GPU_PRODUCT:
    return f"at a batch of {batch}, tensor cores are faster"
  return None


def _kernel(name: str, **fields: Any) -> Kernel:
  return dataclasses.replace(
    xla.KERNEL,
    name=name,
    forward=functools.partial(_on, name, xla.KERNEL.forward),
    save=functools.partial(_on, name, xla.KERNEL.save),
    backward=functools.partial(_on, name, xla.KERNEL.backward),
    vectorised=True,
    **fields,
  )


CPU = _kernel(
  "cpu",
  platform="cpu",
  declines=_cpu_declines,
  declines_default=_cpu_declines_default,
)
GPU = _kernel(
  "gpu",
  platform="cuda",
  declines=_gpu_declines,
  declines_default=_gpu_declines_default,
  declines_device=lambda x: _generator("codegen.gpu.call").declines_device(x),
)
