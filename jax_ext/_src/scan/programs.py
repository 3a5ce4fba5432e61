"""Translates loops to programs, and caches those by the loops' structure."""

import functools
from typing import Any

from .. import compat
from ..codegen import pipeline
from ..codegen.errors import Unsupported
from ..codegen.frontend import inlining
from ..codegen.frontend import jaxprs
from ..codegen.frontend.loop import Loop
from ..codegen.frontend.loop import LoopOptions
from ..codegen.ir import Program
from . import time_chunks

# The most equations in a user's step, once its calls are inlined. Each takes
# about a millisecond to compile.
MAX_EQUATIONS = 50_000
# Derivatives are longer, and complex and narrow types take several operations.
MAX_DERIVED_EQUATIONS = 8 * MAX_EQUATIONS
_MAX_OPERATIONS = 2 * MAX_DERIVED_EQUATIONS

# The number of loops whose programs and executables are kept.
CACHE_SIZE = 128


@compat.cache_while_alive
def _flattened(step: Any, limit: float) -> tuple[Any, Any, list[Any]]:
  flat, consts = inlining.flattened(step, limit)
  return flat, jaxprs.structure(flat), consts


def flatten(
  loop: Loop, limit: float = MAX_DERIVED_EQUATIONS
) -> tuple[jaxprs.Flat[Loop], list[Any]]:
  """Returns the flat loop, and the constants that it now takes first."""
  step, structure, consts = _flattened(loop.step, limit)
  flat = loop.with_step(step)
  ports = flat.operands, flat.results, flat.length, flat.reverse
  return jaxprs.Flat(flat, (structure, *ports)), consts


def flat_step(step: Any, limit: float) -> tuple[Any, list[Any]]:
  flat, _, consts = _flattened(step, limit)
  return flat, consts


def without_calls(loop: Loop) -> tuple[Loop, list[Any]]:
  """Inlines calls but decomposes no primitive, so that XLA can run parts."""
  step, consts = inlining.without_calls(loop.step)
  return loop.with_step(step), consts


@functools.partial(compat.cache, size=CACHE_SIZE)
def program(flat: jaxprs.Flat[Loop], platform: str) -> Program:
  """Returns the loop's program, or raises `Unsupported`."""
  return pipeline.loop_program(flat.body, platform, _MAX_OPERATIONS)


@functools.partial(compat.cache, size=CACHE_SIZE)
def _in_chunks(flat: jaxprs.Flat[Loop], is_serial: bool) -> jaxprs.Flat[Loop]:
  loop = time_chunks.in_chunks(flat.body, is_serial)
  if loop is flat.body:
    return flat
  chunked, consts = flatten(loop, float("inf"))
  assert not consts
  return chunked


def to_run(loop: Loop, options: LoopOptions, platform: str) -> Program:
  """Returns the program of a loop's kernel. It takes `flatten`'s constants."""
  flat, _ = flatten(loop)
  if platform == "cpu":
    flat = _in_chunks(flat, options.is_serial)
  return program(flat, platform)


def chunks(loop: Loop, options: LoopOptions) -> tuple[int, int] | None:
  """Returns how many chunks of how many steps a CPU runs a loop in, if any."""
  if options.is_serial or not time_chunks.is_long_and_narrow(loop):
    return None
  return None if obstacle(loop) else time_chunks.geometry(flatten(loop)[0].body)


def check_size(loop: Loop, limit: float = MAX_EQUATIONS) -> None:
  """Raises `Unsupported` if a loop is too large, or has no fixed size."""
  step = flatten(loop, limit)[0].body.step
  if jaxprs.is_symbolic(step) or not compat.is_constant_dim(loop.length):
    raise Unsupported(jaxprs.SYMBOLIC)


def obstacle(loop: Loop, platform: str = "cpu") -> str | None:
  """Returns why a loop cannot be compiled, or None."""
  try:
    check_size(loop, MAX_DERIVED_EQUATIONS)
    program(flatten(loop.replace(length=loop.length or 1))[0], platform)
  except Unsupported as error:
    return str(error)
  return None
