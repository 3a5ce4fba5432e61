"""Groups a region's work into as few kernels as it allows."""

from collections.abc import Iterator, Mapping, Sequence
import dataclasses
import math
from typing import Any

from .. import compat
from . import graph
from . import placement
from . import translate
from .graph import Call
from .graph import Node
from .graph import Value
from .placement import Placement
from .stage import Root
from .stage import Stage


@dataclasses.dataclass(frozen=True)
class Kernel:
  """Waves of stages. The stages of a wave are independent of each other.

  The first wave does the work. Any others finish its reductions, and are small.
  """

  waves: Sequence[Sequence[Stage]]

  @property
  def stages(self) -> list[Stage]:
    return [stage for wave in self.waves for stage in wave]

  def __str__(self) -> str:
    def describe(stage: Stage) -> str:
      sweeps = sum(phase.wide for phase in stage.phases())
      sums = sum(output.summed for output in stage.outputs)
      return (
        f"{stage.size // stage.width} x {stage.width} in {sweeps} "
        f"sweep{'s' * (sweeps != 1)}"
        + f" with {sums} sum{'s' * (sums != 1)} over rows"
        * bool(sums)
      )

    return ", then ".join(" and ".join(map(describe, w)) for w in self.waves)


@dataclasses.dataclass(frozen=True)
class Plan:
  """How a region runs.

  Attributes:
    steps: Kernels, and the calls that XLA runs, in order.
    roots: Where kernels leave the values that XLA needs or the region returns.
    obstacles: Each reason why it is not one kernel.
  """

  arguments: Sequence[Value]
  results: Sequence[Value]
  steps: Sequence[Kernel | Call]
  roots: Mapping[Value, Root]
  obstacles: Sequence[str]


def _blame(call: Call, reason: str) -> str:
  line = compat.user_line(call.site)
  return f"{call.eqn.primitive.name} at {line} {reason}"


def _is_free(node: Node) -> bool:
  """Whether XLA has the node at hand, with nothing to compute."""
  while node.op == "view":
    (node,) = node.args
  return not node.args and node.op != "random"


class _Planner:
  """Works back from the results to find every root and call that they need."""

  def __init__(self, g: graph.Graph) -> None:
    self.graph = g
    self.placements: dict[Root, Placement] = {}
    self.roots: dict[Value, Root] = {}
    # What each root and call reads.
    self.reads: dict[Root | Call, list[Root | Call]] = {}
    # The calls that only prepare seeds, which are too small to matter.
    self.preparations: set[Call] = set()

  def provider(
    self, value: Value, is_result: bool = False
  ) -> list[Root | Call]:
    """Decides who computes a value that has to be in memory."""
    node, dtype = value.node, value.aval.dtype
    if value in self.roots:
      return [self.roots[value]]
    if value.call is None:
      return []
    if node is None or value.call.refusal:
      return [value.call]
    passed_on = node.op == "input" and node.detail.aval.dtype == dtype
    if passed_on or (_is_free(node) and not is_result):
      return [value.call]
    if node.op == f"round_{graph.TYPE_NAMES[dtype]}":
      # Storing rounds too. A sum is first needed in its own dtype, though.
      node = node if node.args[0].op == "reduce_sum" else node.args[0]
    self.roots[value] = Root(node, dtype)
    return [self.roots[value]]

  def _reads(self, step: Root | Call) -> Iterator[Root | Call]:
    if isinstance(step, Call):
      for operand in step.operands:
        yield from self.provider(operand)
      return
    in_use = {p.loop for p in self.placements.values()}
    chosen = self.placements[step] = placement.place(self.graph, step, in_use)
    yield from (Root(cut, cut.dtype) for cut in chosen.cuts)
    for node, _ in chosen.nodes:
      if node.op == "input":
        yield from self.provider(node.detail)
      elif node.op == "random":
        self._prepare(node.detail.seeds)

  def _prepare(self, value: Value) -> None:
    pending = [value]
    while pending:
      call = pending.pop().call
      if call and call not in self.preparations:
        self.preparations.add(call)
        pending += call.operands

  def explore(self, results: Sequence[Value]) -> None:
    # The largest results choose their loops first, and the others follow.
    ordered = sorted(results, key=lambda value: -math.prod(value.aval.shape))
    pending = [step for v in ordered for step in self.provider(v, True)]
    for step in pending:
      if step not in self.reads:
        self.reads[step] = list(self._reads(step))
        pending += self.reads[step]

  def waves(self) -> dict[Root | Call, int]:
    """Numbers roots by their wave, and calls by the last wave they wait for."""
    waves: dict[Root | Call, int] = {}
    pending = list(self.reads)
    while pending:
      step = pending[-1]
      if missing := [x for x in self.reads[step] if x not in waves]:
        pending += missing
        continue
      latest = max((waves[x] for x in self.reads[pending.pop()]), default=0)
      waves[step] = latest + isinstance(step, Root)
    return waves


def _stages(placements: Sequence[Placement]) -> list[Stage]:
  """Merges the placements of one wave that can share a loop."""
  groups: list[list[Placement]] = []
  for p in placements:
    for group in groups:
      sums = {other.summed for other in [p, *group] if other.summed}
      if group[0].loop == p.loop and len(sums) <= 1:
        group.append(p)
        break
    else:
      groups.append([p])
  return list(map(placement.make_stage, groups))


def _late_reduction(cut: Node) -> str:
  assert cut.call
  if cut.detail[0] < len(cut.shape):
    return _blame(
      cut.call,
      "sums over leading axes, and the sum is then used at full size; return "
      "it, and pass it to a second region",
    )
  width = cut.args[0].shape[len(cut.shape) :]
  return _blame(
    cut.call,
    f"reduces rows of shape {width}, and the result is then used at full size "
    "along other axes; return it, and pass it to a second region",
  )


@compat.cache
def make_plan(jaxpr: Any) -> Plan:
  """Returns the plan of a closed jaxpr whose arrays all have elements."""
  translator = translate.Translator()
  arguments = [translator.source(aval) for aval in jaxpr.in_avals]
  results = translator.inline(jaxpr, arguments)
  planner = _Planner(translator.graph)
  planner.explore(results)
  waves = planner.waves()

  calls = sorted(
    (step for step in waves if isinstance(step, Call)), key=lambda c: c.serial
  )
  obstacles = [_blame(call, call.refusal) for call in calls if call.refusal]
  steps: list[Kernel | Call] = [
    *sorted(planner.preparations, key=lambda call: call.serial)
  ]
  # The waves of the latest kernel, while more may join it.
  current: list[list[Stage]] = []
  for number in range(max(waves.values(), default=0) + 1):
    chosen = [p for r, p in planner.placements.items() if waves[r] == number]
    if wave := _stages(chosen):
      limit = max(stage.size for stage in current[0]) if current else 0
      if all(stage.size < limit for stage in wave):
        current.append(wave)
      else:
        large = [p for p in chosen if math.prod(p.loop.sizes) >= limit]
        obstacles += [_late_reduction(cut) for p in large for cut in p.cuts]
        current = [wave]
        steps.append(Kernel(current))
    if ready := [call for call in calls if waves[call] == number]:
      steps += ready
      current = []
  return Plan(
    arguments, results, steps, planner.roots, list(dict.fromkeys(obstacles))
  )
