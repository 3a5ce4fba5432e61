"""Chooses whether a GPU gives each lane of a loop a thread, or a team."""

from collections.abc import Callable
import math

from .. import ir
from .. import options as options_lib
from ..llvm.team import REDUCTION_BYTES
from ..llvm.team import WARP
from ..passes import cost
from ..passes import lanes
from ..passes.allocate import allocate
from ..target import GPU
from . import launch
from . import resident_weights

# As on an H100. Each multiprocessor issues for this many warps at once.
_MULTIPROCESSORS, _SCHEDULERS = 132, 4
# The cycles of an instruction for a warp that has a scheduler to itself, and so
# waits for its own results, and for each of many warps.
_LONE_CYCLES, _BUSY_CYCLES = 2, 1.3
# The schedulers share the L1 cache, so a spilled word costs several turns.
_RELOAD = 4
# A loop that is not unrolled waits about this long for each trip's loads.
_WAIT_CYCLES = 100
# A team's barriers would take as long as a shorter step does on one thread.
_MIN_TEAM_CYCLES = 400
# The estimates are rough, and a team's code is larger.
_MIN_TEAM_GAIN = 1.5


def _waits(nest: ir.Program) -> int:
  """Returns how often in a step a thread waits for memory in an inner loop."""
  found: dict[ir.Path, int] = {}
  for op, path in nest.paths.items():
    inner = [x for x in path if type(x) is ir.For and not x.has_blocks]
    rolled = [x.axis for x in inner if x.unroll == 1 and not x.is_ordered]
    for x in (x for x in op.operands if not x.array.is_private):
      # What all steps read stays in the cache.
      if ir.loop_axes(x.keys()) and not {*rolled}.isdisjoint(x.keys()):
        found[path] = math.prod(map(nest.extent, rolled))
  return sum(found.values())


def cycles(nest: ir.Program) -> float:
  """Estimates the time that a device takes for one step of all lanes."""
  warps = ir.ceil_div(nest.tasks, _MULTIPROCESSORS) * nest.team / WARP
  turns = max(_LONE_CYCLES, _BUSY_CYCLES * warps / _SCHEDULERS)
  reloads = _RELOAD * resident_weights.spilled_words(nest)
  work = turns * (cost.of_one_step(nest, nest.body) + reloads)
  return max(work, _WAIT_CYCLES * _waits(nest))


def has_teams(nest: ir.Program) -> bool:
  """Whether the threads of a task share the work of a lane."""
  return nest.team > WARP or any(x.space is ir.Space.TEAM for x in nest.arrays)


def faster(
  program: ir.Program, nests: Callable[..., list[ir.Program]]
) -> list[ir.Program]:
  """Returns `nests(in_teams=...)` for the better choice."""
  if not program.carries:
    return nests(in_teams=False)
  if resident_weights.products(program, lanes.find(program)):
    return nests(in_teams=True)
  alone = nests(in_teams=False)
  is_forced = options_lib.current(GPU).always_spread
  if cycles(alone[0]) < _MIN_TEAM_CYCLES and not is_forced:
    return alone
  teams = nests(in_teams=True)
  needs = allocate(teams[0], GPU)
  if REDUCTION_BYTES + needs.team_bytes > launch.MAX_SHARED_BYTES:
    return alone
  is_faster = _MIN_TEAM_GAIN * cycles(teams[0]) < cycles(alone[0])
  return teams if is_faster or is_forced else alone
