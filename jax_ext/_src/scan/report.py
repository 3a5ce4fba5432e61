"""What `explain` says about a loop."""

import collections
from collections.abc import Iterator, Sequence
import dataclasses
from typing import Any

from jax.extend import core

from .. import compat
from .. import explain
from ..codegen import cores
from ..codegen import ir
from ..codegen import pipeline
from ..codegen.cpu import host
from ..codegen.frontend import jaxprs
from ..codegen.frontend.loop import Loop
from ..codegen.frontend.loop import loop_of
from ..codegen.frontend.loop import LoopOptions
from ..codegen.frontend.loop import scan_p
from ..codegen.gpu import plans
from ..codegen.passes import lanes as lanes_lib
from ..codegen.primitives import back_ends
from ..explain import counted
from ..lax_utils import kernels
from ..lax_utils.phases import pick
from . import declines
from . import hoisting
from . import log
from . import marks
from . import primitive
from . import programs
from .residuals import nbytes

# A list of saved arrays names this many types, the largest first.
_MAX_TYPES = 3


def left_to_xla(eqn: core.JaxprEqn, platform: str) -> explain.OpReport | None:
  """Returns the report on one of JAX's loops, if we have left it to XLA."""
  if not (mark := marks.why_left(eqn)):
    return None
  op, length = mark.options.op, f"{eqn.params.get('length')} steps"
  length = length if op != "while_loop" else primitive.UNKNOWN_LENGTH
  return explain.OpReport(
    op,
    kernels.XLA,
    {kernel.name: mark.reason for kernel in back_ends.KERNELS},
    (f"{mark.options.name}: {length}", *mark.obstacles),
    tuple(
      x.name
      for x in back_ends.KERNELS
      if mark.obstacles or x.platform != platform
    ),
    compat.user_line(eqn),
  )


def record_loops_left(jaxpr: core.Jaxpr, platform: str) -> None:
  for eqn in jaxpr.eqns:
    if report := left_to_xla(eqn, platform):
      log.record(report)
    if eqn.primitive is not scan_p and not marks.is_around_a_kernel(eqn):
      for inner in core.jaxprs_in_params(eqn.params):
        record_loops_left(inner, platform)


def _bytes(size: int) -> str:
  return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size} bytes"


def _on_gpu(loop: Loop, options: LoopOptions) -> Iterator[str]:
  if declines.gpu_hoists(loop, options):
    split = hoisting.Split(loop, for_kernel=True)
    loop = split.rest
    yield from _hoisted(split)
  program = programs.to_run(loop, options, "cuda")
  if program.ops:
    nest, *later = pipeline.loop_nests_on_gpu(program)
    threaded = (x.axis for x in nest.loops if isinstance(x, ir.ThreadFor))
    lanes = " x ".join(str(axis.size) for axis in threaded)
    line = f"lanes: {lanes or 'none'}, in {counted(nest.tasks, 'warp')}"
    if plans.has_teams(nest):
      line = f"lanes: {nest.tasks}, each on {nest.team} threads"
    yield line + "; sums across them end in a later kernel" * bool(later)


def _hoisted(split: hoisting.Split) -> Iterator[str]:
  before, after = split.products()
  if before or after:
    yield f"large products hoisted: {before} before the loop, {after} after it"


def _positions(stage: ir.Program) -> Iterator[tuple[str, ir.Op]]:
  """Yields each operation of a stage, with when it runs."""
  in_loop = has_stepped = False
  for op, path in stage.paths.items():
    loops = [x for x in path if isinstance(x, ir.For) and x.is_ordered]
    in_loop |= bool(loops)
    if not loops:
      yield "after the loop" if in_loop else "before the loop", op
    elif loops[-1].kind is ir.LoopKind.SERIAL:
      has_stepped = True
      yield "in a step", op
    else:
      is_early = not has_stepped and stage.carries
      yield f"{'before' if is_early else 'after'} each chunk of steps", op


def _on_cpu(loop: Loop, options: LoopOptions) -> Iterator[str]:
  if sizes := programs.chunks(loop, options):
    yield "parallel in time: {} chunks of {} steps at once".format(*sizes)
  program = programs.to_run(loop, options, "cpu")
  if not program.ops:
    return
  stage, *later = pipeline.loop_stages(program, host.current_target())
  if not stage.loops and later:
    stage, *later = later  # The first only packs the weights.
  lanes = " x ".join(str(axis.size) for axis in stage.lanes) or "none"
  line = f"lanes: {lanes}, in {counted(stage.tasks, 'task')}"
  if stage.tasks == 1 and (tie := lanes_lib.tie(program)):
    line = f"lanes: in 1 task, since {tie}"
  yield line + "; sums across them end in a later stage" * bool(later)
  if scopes := stage.conditionals:
    loops = sum(x.axis.repeats for x in scopes)
    branches = counted(len(scopes) - loops, "branch", "es")
    yield f"control flow: {counted(loops, 'while loop')}, {branches}"
  work, products = collections.Counter[str](), list[str]()
  for when, op in _positions(stage):
    is_move = isinstance(op, ir.Constant | ir.Copy)
    is_move |= isinstance(op, ir.Elementwise) and op.function == "convert"
    work[when] += not is_move and when not in ("in a step", "after the loop")
    products += [when] * isinstance(op, ir.Matmul)
  if hoisted := [
    f"{counted(n, 'operation')} {x}" for x, n in work.items() if n
  ]:
    yield f"hoisted: {', '.join(hoisted)}"
  if products:
    inside = products.count("in a step")
    outside = len(products) - inside
    yield f"large products: {inside} in a step, {outside} hoisted"
  kernel = pipeline.loop_on_cpu(program, host.current_target())
  threads = min(cores.available(), max(x.tasks for x in kernel.stages))
  size = kernel.shared_bytes + threads * kernel.scratch_bytes
  yield f"scratch: {_bytes(size)}"


def _saved(avals: Sequence[Any]) -> str:
  largest = sorted(avals, key=nbytes, reverse=True)
  counts = collections.Counter(f"{x.dtype}{list(x.shape)}" for x in largest)
  types = [f"{n} x " * (n > 1) + name for name, n in counts.items()]
  shown = ", ".join(types[:_MAX_TYPES]) + " and more" * (
    len(types) > _MAX_TYPES
  )
  return f"saved for the gradient: {_bytes(sum(map(nbytes, avals)))} in {shown}"


def _describe(eqn: core.JaxprEqn, target: kernels.Target) -> explain.OpReport:
  loop, options = loop_of(eqn.params)
  choice = primitive.choose(loop, options, target)
  report = primitive.summary(loop, options, choice, "")
  details = list(report.details)
  if choice.kernel and loop.length:
    is_gpu = choice.kernel.name == "gpu"
    details += _on_gpu(loop, options) if is_gpu else _on_cpu(loop, options)
  elif primitive.hoists(loop, target):
    details += _hoisted(hoisting.Split(loop))
  if saved := pick(jaxprs.types(eqn.outvars), [x.saved for x in loop.results]):
    details.append(_saved(saved))
  return dataclasses.replace(report, details=tuple(details))


explain.DESCRIBERS[scan_p] = _describe
