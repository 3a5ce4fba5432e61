"""The primitive of a loop: its types, its eager run and its back ends."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax.interpreters import mlir

from .. import compat
from .. import diagnostics
from .. import explain
from ..codegen.frontend import loop as loop_lib
from ..codegen.frontend.loop import Loop
from ..codegen.primitives import back_ends
from ..codegen.primitives import devices
from ..codegen.primitives import eager
from ..lax_utils import ffi
from ..lax_utils import kernels
from ..lax_utils import partitioning
from . import debugging
from . import declines
from . import hoisting
from . import late
from . import log
from . import programs
from . import reference

UNKNOWN_LENGTH = "as many steps as it takes"
# On a CPU, one step's matmul stays in cache, and that of all steps would not.
_NO_HOISTING = ("cpu",)


def bind(
  loop: Loop, options: loop_lib.LoopOptions, operands: Sequence[Any]
) -> list[Any]:
  if not loop.results:
    return []
  return loop_lib.scan_p.bind(*operands, **loop_lib.params_of(loop, options))


@loop_lib.scan_p.def_abstract_eval
def _result_types(*_: Any, **params: Any) -> list[Any]:
  loop, _ = loop_lib.loop_of(params)  # type: ignore[assignment]
  return loop.stacked(loop.results, loop.step.out_avals)


_run_jitted = eager.runner("scan", bind, debugging.origin, programs.CACHE_SIZE)


@loop_lib.scan_p.def_impl
def _run_eagerly(*operands: Any, **params: Any) -> list[Any]:
  loop, options = loop_lib.loop_of(params)
  flat, consts = programs.flatten(loop, limit=float("inf"))
  what = f"the loop over {options.name}"
  shown = [not port.saved for port in loop.results]
  return _run_jitted(flat, options, [*consts, *operands], what, shown)


def _platform(kernel: kernels.Kernel) -> str:
  """Returns the platform whose branch `lax.platform_dependent` takes."""
  return "cuda" if kernel.name == "gpu" else "cpu"


def _run_kernel(
  ctx: mlir.LoweringRuleContext,
  kernel: kernels.Kernel,
  loop: Loop,
  options: loop_lib.LoopOptions,
  *operands: jax.Array,
) -> list[jax.Array]:
  _, consts = programs.flatten(loop)
  args = (*map(jax.numpy.asarray, consts), *operands)
  program = programs.to_run(loop, options, _platform(kernel))
  name = ffi.kernel_name(options.op, options.name)
  runner = functools.partial(kernel.forward, name=name, is_region=False)
  return devices.run(ctx, runner, program, ctx.avals_out, *args)


def choose(
  loop: Loop, options: loop_lib.LoopOptions, target: kernels.Target
) -> kernels.Choice:
  def objection(kernel: kernels.Kernel) -> str | None:
    reason = back_ends.unavailable(kernel)
    reason = reason or programs.obstacle(loop, platform=_platform(kernel))
    # A loop that would be slow on a CPU was left to XLA when it was traced.
    if reason or kernel.name != "gpu":
      return reason
    return declines.on_gpu(loop, options)

  return back_ends.choose(options, target, objection)


def _length(loop: Loop) -> str:
  inner = [x.params for x in loop.step.eqns if x.primitive is loop_lib.scan_p]
  if loop.runs_once:
    # Around blocks that leave some steps over, or else around a `while` loop.
    parts = dict.fromkeys(_length(loop_lib.loop_of(x)[0]) for x in inner)
    return " and ".join(parts) or UNKNOWN_LENGTH
  for params in inner:
    if params["options"].is_block:
      return f"{loop.length} blocks of {params['length']} steps"
  return f"{loop.length} steps"


def summary(
  loop: Loop, options: loop_lib.LoopOptions, choice: kernels.Choice, line: str
) -> explain.OpReport:
  """Returns a loop's report, without what only compiling it would tell."""
  details = [f"{options.name}: {_length(loop)}"]
  details += (f"XLA runs each step that reaches {x}" for x in options.pauses)
  report = explain.OpReport.of(options.op, choice, details)
  return dataclasses.replace(report, line=line)


def hoists(loop: Loop, target: kernels.Target) -> bool:
  """Whether to hoist large matmuls out of a loop that XLA runs."""
  if target.for_export or any(x in _NO_HOISTING for x in target.platforms):
    return False
  return (
    bool(loop.length) and not loop.runs_once and not programs.obstacle(loop)
  )


def _hoisted(loop: Loop, unroll: int, *operands: Any) -> list[Any]:
  run = lambda rest, args: reference.run(rest, unroll, *args)
  return hoisting.Split(loop).run(run, *operands)


def _around_kernel(
  loop: Loop, options: loop_lib.LoopOptions, *operands: Any
) -> list[Any]:
  inner = dataclasses.replace(options, is_hoisted=True)
  run = lambda rest, args: bind(rest, inner, args)
  return hoisting.Split(loop, for_kernel=True).run(run, *operands)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
  loop, options = loop_lib.loop_of(params)
  target = kernels.Target.of(ctx)
  choice = choose(loop, options, target)
  kernel = choice.kernel
  if log.is_recording() and not options.is_hoisted:
    log.record(summary(loop, options, choice, compat.user_line(None)))
  function: Callable[..., Any] = functools.partial(
    _hoisted if not kernel and hoists(loop, target) else reference.run,
    loop,
    options.unroll,
  )
  if kernel and kernel.name == "gpu" and declines.gpu_hoists(loop, options):
    function = functools.partial(_around_kernel, loop, options)
  elif kernel and loop.length:
    function = functools.partial(_run_kernel, ctx, kernel, loop, options)
    function = partitioning.without_explicit_axes(function, ctx.avals_out)
  elif target.platforms not in (("cpu",), ("cuda",)) and not target.for_export:
    platforms = " and ".join(target.platforms)
    diagnostics.warn_once(
      f"{options.op}: XLA runs loops on {platforms}, for lack of a back end."
    )
  with late.settled():
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _through_xla(*operands: Any, **params: Any) -> list[Any]:
  loop, options = loop_lib.loop_of(params)
  return reference.run(loop, options.unroll, *operands)


back_ends.register(loop_lib.scan_p, _lower, _through_xla)
