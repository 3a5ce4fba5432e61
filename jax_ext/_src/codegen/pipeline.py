"""The passes from a program to a call of machine code, in order."""

from collections.abc import Sequence
import functools
import os
import sys
from typing import Any, NamedTuple, TypeVar

import jax

from . import allocate
from . import cpu_call
from . import divide
from . import emit
from . import llvm_ir
from . import machine
from . import products
from . import schedule
from . import vectorise
from .elementwise.recipes import RECIPES
from .program import Array
from .program import Home
from .program import Program
from .target import Target

_T = TypeVar("_T")


class Kernel(NamedTuple):
  """LLVM IR, and what a call of it needs."""

  text: str
  launches: list[cpu_call.Launch]
  shared_bytes: int
  scratch_bytes: int


def _after(name: str, result: _T) -> _T:
  if os.environ.get("JAX_EXT_PRINT_PASSES", "0") not in ("", "0"):
    print(f"=== After {name}\n{result}\n", file=sys.stderr)
  return result


def available_cores() -> int:
  return len(os.sched_getaffinity(0))


def stages(program: Program, target: Target) -> list[divide.Stage]:
  program = _after("products", products.with_products(program))
  return divide.divide(program, target, available_cores())


def generate(program: Program, target: Target) -> Kernel:
  """Runs the passes that follow `translate`."""
  module = llvm_ir.Module(target, RECIPES)
  shared: dict[Array, int] = {}
  launches: list[cpu_call.Launch] = []
  shared_bytes = scratch_bytes = 0
  for stage in stages(_after("translate", program), target):
    _after("divide", stage)
    vectors = _after(
      "vectorise", vectorise.vectorise(stage.program, stage.blocks, target)
    )
    nest = _after("schedule", schedule.schedule(stage, vectors, target))
    allocation = _after("allocate", allocate.allocate(nest))
    for op in stage.program.ops:
      if (array := op.result.array).home is Home.SHARED and array not in shared:
        shared[array] = shared_bytes
        shared_bytes += allocate.round_up(array.nbytes, allocate.CACHE_LINE)
    scratch_bytes = max(scratch_bytes, allocation.scratch_bytes)
    launches.append(cpu_call.Launch(f"stage{len(launches)}", stage.tasks))
    emit.emit(module, launches[-1].name, nest, allocation, shared)
  return Kernel(
    _after("emit", str(module)), launches, shared_bytes, scratch_bytes
  )


# LLVM takes most of the time, and many functions may hold the same loop.
_compile = functools.lru_cache(maxsize=32)(machine.compile)


def run(program: Program, operands: Sequence[Any]) -> list[jax.Array]:
  """Returns the program's results, on one device."""
  target = machine.current_target()
  kernel = generate(program, target)
  return cpu_call.call(
    _compile(kernel.text, target, tuple(x.name for x in kernel.launches)),
    kernel.launches,
    operands,
    [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.results],
    shared_bytes=kernel.shared_bytes,
    scratch_bytes=kernel.scratch_bytes,
  )
