"""Every pass of every pipeline, in order. docs/codegen.md explains them.

`JAX_EXT_PRINT_PASSES=1` prints each pass's result. `JAX_EXT_VERIFY_PASSES=1`
checks it against the rules of its form.
"""

from collections.abc import Callable, Sequence
import functools
import os
import sys
from typing import Any, ParamSpec, TypeVar

from . import ir
from . import options as options_lib
from .cpu import tiling as cpu_tiling
from .cpu.entries import CpuKernel
from .cpu.entries import entries
from .frontend.loop import Loop
from .frontend.translate import translate
from .gpu import plans
from .gpu import tiling as gpu_tiling
from .gpu.barriers import barriers
from .gpu.grid import grid
from .gpu.launch import Launch
from .gpu.launch import launch
from .gpu.lookahead import lookahead
from .ir import verify
from .loops.chunk import chunk
from .loops.group_lanes import group_lanes
from .loops.partition import partition
from .loops.prefetch import prefetch
from .loops.schedule import schedule
from .loops.share import share
from .loops.vectorise import vectorise
from .passes.allocate import allocate
from .passes.allocate import Allocation
from .passes.bufferize import bufferize
from .passes.forward_copies import forward_copies
from .passes.matmuls import matmuls
from .passes.merge_reductions import merge_reductions
from .passes.outline import outline
from .passes.predicate import predicate
from .passes.share_exponentials import share_exponentials
from .passes.sink_sums import sink_sums
from .passes.unify_axes import unify_axes
from .passes.use_results import Stages
from .passes.use_results import use_results
from .regions import verify as verify_regions
from .regions.aliasing import alias
from .regions.inline import inline
from .regions.inline import Statement
from .regions.lower import lower
from .regions.tiling import tile
from .regions.tiling import Tiling
from .target import GPU
from .target import Processor

_P = ParamSpec("_P")
_T = TypeVar("_T")


def loop_program(loop: Loop, platform: str, max_ops: int) -> ir.Program:
  program = _run(translate, loop, platform, max_ops)
  program = _run(sink_sums, program)
  program = _run(unify_axes, program)
  program = _run(share_exponentials, program)
  program = _run(predicate, program)
  return _run(forward_copies, program)


def loop_stages(program: ir.Program, target: Processor) -> list[ir.Program]:
  """Returns a loop's stages for a CPU, vectorised and still as values."""
  options = options_lib.current(target)
  program = _run(matmuls, program, options)
  return [
    _run(vectorise, x, options) for x in _run(partition, program, options)
  ]


def loop_on_cpu(program: ir.Program, target: Processor) -> CpuKernel:
  options, allocations = options_lib.current(target), []
  stages = [
    _run(bufferize, _run(group_lanes, stage, options))
    for stage in loop_stages(program, target)
  ]
  stages, overwritten = _run(use_results, stages, options)
  for stage in stages:
    stage = _run(chunk, stage, options)
    nest = _run(schedule, stage, options)
    nest = _run(share, nest, options)
    nest = _run(prefetch, nest)
    allocations.append(_allocated(nest, target))
  return _run(entries, program, allocations, overwritten, target)


def _nests_on_gpu(program: ir.Program, *, in_teams: bool) -> list[ir.Program]:
  nests = []
  for stage in _run(grid, program, in_teams=in_teams):
    stage = _run(barriers, _run(bufferize, stage))
    nest = _run(schedule, stage, options_lib.current(GPU))
    nests.append(_run(lookahead, nest))
  return nests


@functools.lru_cache(maxsize=8)
def loop_nests_on_gpu(program: ir.Program) -> list[ir.Program]:
  return plans.faster(program, functools.partial(_nests_on_gpu, program))


@functools.lru_cache(maxsize=8)
def loop_on_gpu(program: ir.Program) -> list[Launch]:
  nests = loop_nests_on_gpu(program)
  return [_run(launch, [_allocated(nest, GPU)], {}) for nest in nests]


def region_program(jaxpr: Any, max_ops: int) -> ir.Program:
  # A region has no `cond`, and so nothing that depends on the platform.
  program = _run(translate, jaxpr, "", max_ops)
  program = _run(unify_axes, program)
  return _run(merge_reductions, program)


@functools.lru_cache(maxsize=32)
def region_statements(
  program: ir.Program, on_gpu: bool
) -> list[list[Statement]]:
  return _run(inline, program, (gpu_tiling if on_gpu else cpu_tiling).is_long)


def region_tilings(
  program: ir.Program, target: Processor
) -> list[list[Tiling]]:
  tiler = gpu_tiling.tiler if target is GPU else cpu_tiling.tiler(target)
  return _run(tile, region_statements(program, target is GPU), tiler)


def _region(program: ir.Program, target: Processor) -> tuple[Any, Any]:
  """Returns the allocated nests by level, and which operands are reused."""
  levels = region_tilings(program, target)
  overwritten = _run(alias, program, levels)
  nests = ([_run(lower, tiling) for tiling in level] for level in levels)
  return [
    [_allocated(x, target) for x in level] for level in nests
  ], overwritten


def region_on_cpu(program: ir.Program, target: Processor) -> CpuKernel:
  levels, overwritten = _region(program, target)
  allocations = [x for level in levels for x in level]
  return _run(entries, program, allocations, overwritten, target)


@functools.lru_cache(maxsize=32)
def region_on_gpu(program: ir.Program) -> list[Launch]:
  levels, overwritten = _region(program, GPU)
  return [_run(launch, level, overwritten) for level in levels]


def _allocated(nest: ir.Program, target: Processor) -> Allocation:
  return _run(
    allocate, _run(outline, nest, options_lib.current(target)), target
  )


def _is_set(variable: str) -> bool:
  return os.environ.get(variable, "0") not in ("", "0")


def _text(result: Any) -> str:
  if isinstance(result, Stages):
    return _text(result.stages)
  if not isinstance(result, list):
    return str(result)
  is_level = all(isinstance(x, Statement | Tiling) for x in result)
  return ("\n" if is_level else "\n---\n").join(map(_text, result))


def _verify(result: Any) -> None:
  result = result.stages if isinstance(result, Stages) else result
  items: Sequence[Any] = result if isinstance(result, list) else [result]
  for item in items:
    if isinstance(item, ir.Program):
      verify.verify(item)
  if items and isinstance(items[0], list):
    verify_regions.verify(items)


def _run(step: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
  """Runs a pass."""
  result = step(*args, **kwargs)
  if _is_set("JAX_EXT_PRINT_PASSES"):
    print(f"=== After {step.__name__}\n{_text(result)}\n", file=sys.stderr)
  if _is_set("JAX_EXT_VERIFY_PASSES"):
    _verify(result)
  return result
