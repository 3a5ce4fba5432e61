"""Splits row loops into tasks, and ends the reductions that tasks share.

Blocks follow from sizes alone, so no result depends on the number of threads.
A sum across tasks leaves its parts in an array, which a later level reduces:

    for [i0<4096]                      4 tasks; blocks {i0<4096: 1024}
      for [i1<64]                ->      out0_parts[64*part+i1] add= n0
        out0[i1] add= n0               1 tasks
                                         out0[i1] add= out0_parts[64*i0+i1]
"""

from collections.abc import Callable, Sequence
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from .. import ir
from ..ir import Index
from ..passes import split_reductions
from ..passes import widening
from . import graph as graph_lib
from . import row_loops as row_loops_lib
from .graph import Address
from .graph import Counter
from .inline import Statement
from .inline import Write
from .row_loops import Range
from .row_loops import Ranges
from .row_loops import RowLoop
from .row_loops import Sweep

# In an address, which of the parts of a reduction a task has.
PART = Counter(-1, 0)
# A part has at least this many terms, which keeps the array of parts small.
_MIN_TERMS = 16
_MAX_SERIAL_PARTS = 32


class ThreadMapping(NamedTuple):
  """How the threads of a task go along a sweep.

  Attributes:
    outer: Plain loops.
    inner: The loops that make one flat range, which is taken as vectors.
    run: How many consecutive elements a thread takes at once.
    runs: How many such runs make its vector.
  """

  sweep: Sweep
  outer: Ranges
  inner: Ranges
  run: int = 1
  runs: int = 1

  @property
  def width(self) -> int:
    return self.run * self.runs

  @property
  def flat(self) -> Range:
    return Range(self.inner[-1].counter, ir.volume(self.inner))


class Sum(NamedTuple):
  """A write that reduces across rows or tasks."""

  mapping: ThreadMapping
  write: Write

  @property
  def to(self) -> Address:
    assert isinstance(self.write.to, Address)
    return self.write.to

  def keeps(self, loop: Range) -> bool:
    return bool(self.to.position.factor(loop.counter))


@dataclasses.dataclass(frozen=True)
class Limits:
  """What suits a machine.

  Attributes:
    tasks: How many tasks are worth making.
    parts: Into how many parts they may split a reduction.
    totals: How many running totals of one reduction a thread may hold.
    whole_terms: A reduction of no more terms than this stays in one task.
  """

  tasks: int
  parts: int
  totals: int
  whole_terms: int


@dataclasses.dataclass
class Tiling:
  """A row loop as tasks, each of which `team` threads run together.

  Attributes:
    blocks: A task's block of each loop that is split.
    dtypes: What each sum gathers its terms in.
    parts: Where a task leaves a sum that a later row loop finishes.
  """

  row_loop: RowLoop
  rows: Ranges
  mappings: Sequence[ThreadMapping]
  team: int
  on_gpu: bool
  blocks: dict[Range, int] = dataclasses.field(default_factory=dict)
  dtypes: dict[Write, np.dtype] = dataclasses.field(default_factory=dict)
  parts: dict[Write, Address] = dataclasses.field(default_factory=dict)

  @property
  def tasks(self) -> int:
    return math.prod(map(self.count, self.blocks))

  def count(self, loop: Range) -> int:
    return ir.ceil_div(loop.size, self.extent(loop))

  def extent(self, loop: Range) -> int:
    return self.blocks.get(loop, loop.size)

  def trips(self, mapping: ThreadMapping) -> int:
    """Returns the most vectors that a thread takes of a flat range."""
    if not mapping.inner:
      return 1
    return ir.ceil_div(self.extent(mapping.flat), self.team * mapping.width)

  def sums(self) -> list[Sum]:
    return [
      Sum(mapping, write)
      for mapping in self.mappings
      for write in mapping.sweep.writes
      if write.is_sum
    ]

  def num_parts(self, total: Sum) -> int:
    return math.prod(self.count(x) for x in self.blocks if not total.keeps(x))

  def steps(self, total: Sum, *, kept: bool) -> int:
    """Returns how often a thread goes round the kept loops, or the others."""
    mapping = total.mapping
    loops = [x for x in (*self.rows, *mapping.outer) if total.keeps(x) == kept]
    vectors = mapping.inner and total.keeps(mapping.flat) == kept
    return math.prod(map(self.extent, loops)) * (
      self.trips(mapping) if vectors else 1
    )

  def slots(self, total: Sum) -> int:
    """Returns a thread's totals for each result, of a sum along its vectors."""
    # A GPU keeps the totals of several results in local memory, which is slow.
    if self.on_gpu and self.steps(total, kept=True) > 1:
      return 1
    return ir.next_power_of_two(total.mapping.width)

  def __str__(self) -> str:
    vectors = [f"{mapping.runs} x {mapping.run}" for mapping in self.mappings]
    parts = (f"\n{x.to} is left in {to}" for x, to in self.parts.items())
    return (
      f"{self.tasks} tasks of {self.team} threads; blocks {self.blocks}; "
      f"vectors of {', '.join(vectors)}\n{self.row_loop}{''.join(parts)}"
    )


def tiling_of(
  row_loop: RowLoop,
  mappings: Sequence[ThreadMapping],
  most: Limits,
  team: int | None = None,
) -> Tiling:
  """Returns a row loop's tasks. On a GPU, `team` threads share each."""
  tiling = Tiling(
    row_loop, row_loop.rows, mappings, team or 1, team is not None
  )
  if row_loop.is_flat:
    (mapping,) = mappings
    tiling.rows, tiling.mappings = mapping.outer, [mapping._replace(outer=())]
  grains = dict.fromkeys(tiling.rows, 1)
  if row_loop.is_flat and mapping.inner:
    grains[mapping.flat] = tiling.team * mapping.width
  sums = tiling.sums()

  def split(loop: Range, count: int) -> None:
    tiling.blocks[loop] = ir.round_up(
      ir.ceil_div(loop.size, count), grains[loop]
    )

  def parts_left(total: Sum) -> int:
    loops = (*tiling.rows, *total.mapping.outer, *total.mapping.inner)
    terms = ir.volume(x for x in loops if not total.keeps(x))
    if terms <= most.whole_terms:
      return 1
    return min(most.parts, ir.ceil_div(terms, _MIN_TERMS)) // tiling.num_parts(
      total
    )

  for loop in grains:
    budgets = (parts_left(total) for total in sums if not total.keeps(loop))
    split(loop, min([max(most.tasks // tiling.tasks, 1), *budgets]))
  for total in sums:
    for loop in filter(total.keeps, grains):
      while (
        tiling.steps(total, kept=True) * total.mapping.width > most.totals
        and tiling.extent(loop) > grains[loop]
      ):
        split(loop, 2 * tiling.count(loop))
  tiling.blocks = {x: n for x, n in tiling.blocks.items() if n < x.size}
  for total in sums:
    write, terms = total.write, tiling.steps(total, kept=False)
    if total.mapping.inner and not total.keeps(total.mapping.flat):
      terms *= ir.ceil_div(total.mapping.width, tiling.slots(total))
    limit = widening.Limit.GPU if tiling.on_gpu else widening.Limit.FREE
    tiling.dtypes[write] = widening.accumulator_dtype(
      write.value.dtype, write.combine, terms, limit
    )
  return tiling


def _finisher(tiling: Tiling, total: Sum) -> Statement:
  """Gives a sum an array for its parts, and returns what combines them."""
  (mapping, write), to = total, total.to
  kept = list(
    filter(total.keeps, (*tiling.rows, *mapping.outer, *mapping.inner))
  )
  count, size = tiling.num_parts(total), ir.volume(kept)
  axes = [ir.Axis(count * size)]
  parts = split_reductions.parts_of(to.array, tiling.dtypes[write], axes)
  indices = [Index.of(x.counter) for x in kept]
  within = graph_lib.row_major(indices, kept)
  position = graph_lib.weighted([(Index.of(PART), size), (within, 1)])
  tiling.parts[write] = Address(parts, position)

  # With many parts, a team takes each result, since one thread would wait long.
  sizes, at = [x.size for x in kept], len(kept) * (count > _MAX_SERIAL_PARTS)
  box = graph_lib.box_of(sizes[:at] + [count] * (count > 1) + sizes[at:])
  part, results = box[at : at + (count > 1)], box[:at] + box[at + (count > 1) :]
  renamed: dict[Counter, Index] = {
    counter: Index() for counter, _ in to.position.terms
  }
  renamed |= {x.counter: Index.of(new) for x, new in zip(kept, results)}
  to = to._replace(position=graph_lib.at(to.position, renamed))
  load = write.value.builder.load(graph_lib.whole(parts, part + results))
  return Statement(box, to, load, write.combine)


# Takes the row loops of one level, and whether they only finish reductions.
Tiler = Callable[[Sequence[RowLoop], bool], list[Tiling]]


def tile(
  levels: Sequence[Sequence[Statement]], tiler: Tiler
) -> list[list[Tiling]]:
  """Returns the tilings by level. All that write one array share a level."""
  found = []
  for statements in levels:
    finishing = False
    while statements:
      level = tiler(row_loops_lib.row_loops(statements), finishing)
      sums = [(x, total) for x in level for total in x.sums()]
      unfinished = {
        total.to.array for x, total in sums if x.num_parts(total) > 1
      }
      statements = [
        _finisher(x, total) for x, total in sums if total.to.array in unfinished
      ]
      finishing = True
      found.append(level)
  return found
