"""Divides a region between XLA and as few kernels as possible."""

import collections
from collections.abc import Iterable, Sequence
import functools
import math
from typing import Any, NamedTuple

from jax.extend import core

from .. import compat
from ..codegen import pipeline
from ..codegen.errors import Unsupported
from ..codegen.frontend import inlining
from ..codegen.frontend import jaxprs
from ..codegen.frontend.loop import call_of
from ..codegen.ir import Program
from . import obstacles

# The most operations in one kernel.
MAX_OPERATIONS = 64_000
# The number of regions whose plans and executables are kept.
CACHE_SIZE = 512


@compat.cache_while_alive
def flatten(closed: Any) -> tuple[jaxprs.Flat[Any], list[Any]]:
  """Returns the flat region, and the constants that it now takes first."""
  jaxpr, consts = inlining.without_calls(closed)
  return jaxprs.Flat(jaxpr, jaxprs.structure(jaxpr)), consts


class FusedGroup(NamedTuple):
  """Equations that run as one kernel.

  Attributes:
    jaxpr: The group's equations, with jax_ext's ops decomposed.
    consts: The jaxpr's first arguments. `operands` are the others.
    is_region: Whether the program is for the passes of regions, or of loops.
  """

  jaxpr: Any
  consts: Sequence[Any]
  operands: Sequence[core.Var]
  results: Sequence[core.Var]
  program: Program
  is_region: bool


class RegionPlan(NamedTuple):
  """How a region runs.

  Attributes:
    jaxpr: The flat region, whose variables the steps read and define.
    steps: Kernels, and the equations that XLA runs, in order.
    obstacles: Each reason why the region is not one kernel.
  """

  jaxpr: Any
  steps: Sequence[FusedGroup | core.JaxprEqn]
  obstacles: Sequence[str]

  @property
  def kernels(self) -> list[FusedGroup]:
    return [step for step in self.steps if isinstance(step, FusedGroup)]


class _Planner:
  """Makes one attempt at a plan. It refers to equations by their numbers."""

  def __init__(
    self, closed: Any, refused: dict[int, str], slow: set[int]
  ) -> None:
    """Takes the equations that no kernel can hold, and the slow ones."""
    self._closed, self._eqns, self._refused = closed, closed.eqns, refused
    self._definitions = jaxprs.Definitions(self._eqns)
    self._numbers = {eqn: n for n, eqn in enumerate(self._eqns)}
    self._makers = self._definitions.numbers
    # XLA computes the seeds, which are tiny and may come from any kind of key.
    draws = (e for e in self._eqns if e.primitive.name in ("random", "randint"))
    upstream = self._definitions.upstream(eqn.invars[0] for eqn in draws)
    self._seeds = seeds = {self._numbers[eqn] for eqn in upstream}
    self._reasons = {n: why for n, why in refused.items() if n not in seeds}
    self._for_xla = slow.union(self._reasons) - seeds
    # The equations whose results XLA has without a kernel: those that it runs
    # itself, constants, and views of these or of the operands.
    self._free = self._for_xla | seeds
    for n, eqn in enumerate(self._eqns):
      makers = self._makers_of(eqn.invars)
      if eqn.primitive.name in obstacles.VIEWS or not eqn.invars:
        if len(makers) <= 1 and self._free.issuperset(makers):
          self._free.add(n)
    # How many kernels must end before each equation's results can be used.
    self._waits: list[int] = []
    self._stored = obstacles.windows_to_store(self._eqns, self._for_xla | seeds)
    # What ends a kernel: stored windows, and reductions that all rows need.
    self._late = set(self._stored)
    self._find_waits()

  def _makers_of(self, atoms: Iterable[Any]) -> list[int]:
    return [
      self._makers[x] for x in jaxprs.variables(atoms) if x in self._makers
    ]

  def _find_waits(self) -> None:
    """Fills `_waits` and `_late`."""
    full = obstacles.largest(self._eqns)
    # For each equation, the reductions across rows that it follows in its own
    # kernel, and the size of the largest reduction within rows that it follows.
    pending: list[dict[int, str]] = []
    reduced: list[int] = []
    while (n := len(self._waits)) < len(self._eqns):
      eqn = self._eqns[n]
      makers = self._makers_of(eqn.invars)
      waits = [self._waits[m] for m in makers]
      if n in self._for_xla:
        waits = [
          w + (m not in self._free and m not in self._late)
          for w, m in zip(waits, makers)
        ]
      wait = max(waits, default=0)
      apart = self._for_xla | self._late
      inside = [m for m in makers if self._waits[m] == wait and m not in apart]
      # A stored window ends its kernel, but can itself wait for all rows.
      if n in apart and n not in self._stored:
        inside = []
      across = {k: why for m in inside for k, why in pending[m].items()}
      size = obstacles.largest([eqn])
      if across and size >= full:
        self._late.update(across)
        self._reasons |= {
          k: str(Unsupported(why, self._eqns[k])) for k, why in across.items()
        }
        # Only the equations from those reductions on have to be done again.
        first = min(across)
        del self._waits[first:], pending[first:], reduced[first:]
        continue
      work = max((reduced[m] for m in inside), default=0)
      if why := obstacles.across_rows(eqn, follows_reduction=work > size):
        across[n] = why
      pending.append(across)
      reduced.append(max(work, size * obstacles.reduces_rows(eqn)))
      self._waits.append(wait + (n in self._late))

  def _kernel(
    self, results: Sequence[core.Var], given: set[core.Var]
  ) -> FusedGroup | None:
    """Returns a kernel, or adds its equations to `refused`."""
    eqns = self._definitions.upstream(results, given)
    operands = jaxprs.free_variables(eqns)
    closed = compat.rebuilt(self._closed.jaxpr, operands, eqns, results)
    jaxpr, consts = inlining.flattened(closed, math.inf)
    is_region = not obstacles.needs_loops(eqns)
    try:
      if is_region:
        program = pipeline.region_program(jaxpr, MAX_OPERATIONS)
        pipeline.region_statements(program, False)
      else:
        program = pipeline.loop_program(call_of(jaxpr), "", MAX_OPERATIONS)
    except Unsupported as error:
      reason = str(error.at(eqns[-1]))
      self._refused.update((self._numbers[eqn], reason) for eqn in eqns)
      return None
    return FusedGroup(jaxpr, consts, operands, results, program, is_region)

  def plan(self) -> RegionPlan | None:
    """Returns the plan, or None if more equations had to be refused."""
    eqns = self._eqns
    # Find the values that kernels must store, and the views that XLA takes.
    by_xla = self._for_xla | self._seeds
    wanted = dict.fromkeys(jaxprs.results_of(eqns[n] for n in self._late))
    pending = [(x, True) for x in self._closed.jaxpr.outvars]
    pending += [(x, False) for n in self._for_xla for x in eqns[n].invars]
    views = set()
    for atom, is_result in pending:
      for n in self._makers_of([atom]):
        grows = obstacles.largest([eqns[n]]) > min(
          (math.prod(x.aval.shape) for x in eqns[n].invars), default=0
        )
        if n in by_xla or n in views:
          continue
        if n in self._free and not (is_result and grows):
          views.add(n)
          pending += [(x, False) for x in eqns[n].invars]
        else:
          wanted[atom] = None

    # Group XLA's equations and the kernels' results by what they wait for.
    between = collections.defaultdict(list)
    results = collections.defaultdict(list)
    for n in sorted((self._for_xla | views) - self._seeds):
      between[self._waits[n]].append(eqns[n])
    for var in wanted:
      n = self._makers[var]
      results[self._waits[n] - (n in self._late)].append(var)
    steps: list[Any] = [eqns[n] for n in sorted(self._seeds)]
    given = {var for n in by_xla for var in eqns[n].outvars}
    for wait in sorted({*between, *results}):
      steps += between[wait]
      if results[wait]:
        if not (kernel := self._kernel(results[wait], given)):
          return None
        steps.append(kernel)
        given.update(results[wait])
    reasons = (self._reasons[n] for n in sorted(self._reasons))
    return RegionPlan(self._closed.jaxpr, steps, list(dict.fromkeys(reasons)))


def make_plan(region: jaxprs.Flat[Any], is_named: bool) -> RegionPlan:
  """Returns the plan of a region whose operands and results have elements.

  Args:
    region: The flat region.
    is_named: Whether a back end is named, which then runs all that it can.
  """
  eqns = () if is_named else enumerate(region.body.eqns)
  slow = tuple(n for n, eqn in eqns if obstacles.is_slow(eqn))
  plan = _plan(region, slow, ())
  if not plan.obstacles:
    return plan
  # Equal regions share a plan, but an obstacle names a line of its own region.
  return _plan(region, slow, tuple(map(compat.user_line, region.body.eqns)))


@functools.partial(compat.cache, size=CACHE_SIZE)
def _plan(
  region: jaxprs.Flat[Any], slow: tuple[int, ...], lines: tuple[str, ...]
) -> RegionPlan:
  del lines  # They only tell the cache's entries apart.
  refused = {
    n: str(Unsupported(why, eqn))
    for n, eqn in enumerate(region.body.eqns)
    if (why := obstacles.refusal(eqn))
  }
  while True:
    if plan := _Planner(region.body, refused, set(slow)).plan():
      return plan
