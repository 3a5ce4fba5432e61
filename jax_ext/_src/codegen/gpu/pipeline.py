"""The passes from a program to launches on a GPU, in order."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax

from ..pipeline import after
from ..program import Program
from ..regions import aliasing
from ..regions import inline
from ..regions import tiling
from ..regions.tiling import Tiling
from . import call
from . import grid as grid_lib
from . import rows
from . import steps
from .threads import Launch


@functools.lru_cache(maxsize=8)
def generate(program: Program) -> list[Launch]:
  """Returns a loop's launches, or raises `Unsuited`."""
  launches = []
  for grid in grid_lib.grids(after("translate", program)):
    nest = after("schedule", steps.nest_of(after("grid", grid)))
    allocation = after("allocate", steps.allocation_of(nest))
    launches.append(steps.launch(grid, nest, allocation))
  return launches


def region_tilings(program: Program) -> list[list[Tiling]]:
  pieces = inline.inline(after("translate", program), rows.is_long)
  waves = list(tiling.tilings(pieces, rows.tiler))
  for wave in waves:
    after("tile", "\n".join(map(str, wave)))
  return waves


def generate_region(program: Program) -> list[Launch]:
  """Returns a region's launches."""
  waves = region_tilings(program)
  overwritten = aliasing.in_place(program, waves)
  return [rows.launch(wave, overwritten) for wave in waves]


def run(
  passes: Callable[[Program], Sequence[Launch]],
  program: Program,
  operands: Sequence[Any],
  *,
  name: str,
) -> list[jax.Array]:
  """Returns the program's results, on one GPU."""
  launches = [launch._replace(name=name) for launch in passes(program)]
  for launch in launches:
    after("emit", launch.text)
  return call.run(launches, program, operands)
