"""Turns a tiled row loop into a nest, with an operation for each node.

What is the same all along a loop is computed before it, as a scalar:

    for [i0<8]                          for i0<8
      for [i1<64]                         n1[] = copy in1[i0]
        n0 = in0[64*i0+i1]                for i1<64 in vectors of 64
        n1 = in1[i0]              ->        n0[i1] = copy in0[0, 64*i0+i1]
        n2 = mul n0, n1                     n2[i1] = mul n0[i1], n1[]
        out0[64*i0+i1] = n2                 out0[0, 64*i0+i1] = copy n2[i1]
"""

from collections.abc import Iterable, Mapping, Sequence
import functools
from typing import Any

from .. import ir
from ..passes.accumulators import Accumulator
from . import graph as graph_lib
from .graph import Address
from .graph import Node
from .reductions import fast_combiner
from .reductions import finish
from .reductions import RowReduction
from .row_loops import Range
from .tiling import PART
from .tiling import Sum
from .tiling import ThreadMapping
from .tiling import Tiling

# Up to this stride, a span of memory is moved whole and then shuffled.
_MAX_SHUFFLED_STRIDE = 16
# A CPU's own prefetcher runs further ahead than this many bytes.
_PREFETCHED_ROW = 1024
# Longer rows wait in L2.
_L1_ROW = 4096
# Strided loads of an array larger than L2 ask for this many bytes ahead.
_L2_BYTES, _STRIDED_DISTANCE = 1 << 20, 4096

_Items = list[ir.Op | ir.Scope]
_Values = dict[Node, ir.Access]


class _Sweep:
  """The axes of one pass along a row, and the operations inside its loops."""

  def __init__(self, lowering: "_Lowering", mapping: ThreadMapping) -> None:
    self.mapping = mapping
    loops = *lowering.tiling.rows, *mapping.outer
    self._positions = {x.counter: ir.Index.of(lowering.axis(x)) for x in loops}
    self.vector: tuple[ir.Axis, ...] = ()
    self._loop = None
    if not mapping.inner:
      return
    flat = lowering.axis(mapping.flat, mapping.inner, mapping.run, mapping.runs)
    self.vector = (flat,)
    # The position along each inner loop follows from quotients of the flat one.
    quotients, outer = [], ir.Index()
    for n, loop in enumerate(mapping.inner):
      axis = flat
      if (divisor := ir.volume(mapping.inner[n + 1 :])) > 1:
        axis = ir.Axis(flat.size // divisor, f"{loop.counter}")
        quotients.append((axis, divisor))
      terms = ((axis, 1), *((key, -loop.size) for key, _ in outer.terms))
      self._positions[loop.counter], outer = ir.Index(terms), ir.Index.of(axis)
    self._loop = ir.For((), flat, ir.LoopKind.VECTOR, mapping.run)
    if lowering.tiling.on_gpu:
      self._loop = ir.ThreadFor(
        (),
        flat,
        width=mapping.run,
        threads=lowering.tiling.team,
        runs=mapping.runs,
        quotients=tuple(quotients),
      )

  def inner_loop(self, body: _Items) -> _Items:
    return [self._loop.replace(body=tuple(body))] if self._loop else body

  def index(self, index: ir.Index, others: Mapping[Any, ir.Index]) -> ir.Index:
    """Turns an index of counters into one of axes. Joined counters are 0."""
    zeros = {key: ir.Index() for key, _ in index.terms}
    return index.substituted(zeros | self._positions | dict(others))

  def access(self, address: Address, others: Any = ()) -> ir.Access:
    """Returns an access whose last index runs on through the whole array."""
    array, position = address
    indices = [ir.Index()] * len(array.axes)
    indices[-1:] = [self.index(position, others)][: len(indices)]
    return ir.Access(array, tuple(indices))

  def _step(self, address: Address) -> int:
    return self.access(address).stride(self.vector[0]) if self.vector else 0

  def _interleaved(self, items: Mapping[Any, Address]) -> list[list[Any]]:
    """Groups the keys of addresses that interleave, in the order of memory."""
    groups: dict[Any, list[Any]] = {}
    for key, (array, index) in items.items():
      step = self._step(items[key])
      shares = 1 < step <= _MAX_SHUFFLED_STRIDE and self.mapping.run > 1
      span = (array, index.terms, index.offset // step) if shares else key
      groups.setdefault(span, []).append(key)
    return [
      sorted(x, key=lambda k: items[k].position.offset) for x in groups.values()
    ]

  def _compute(self, node: Node, values: _Values, vector: Any) -> ir.Op:
    result = values[node] = ir.Array(node.dtype, vector, name=str(node)).whole()
    args = [values[x] for x in node.args]
    first = isinstance(node, graph_lib.Load)  # A gather's table comes first.
    offsets = {
      x: ir.Index.of(ir.Offset(n)) for n, x in enumerate(node.args, first)
    }
    make = lambda kind, *operands, **fields: kind.of(
      (), result, *operands, vector=vector, **fields
    )
    match node:
      case graph_lib.Constant():
        return make(ir.Constant, value=node.value)
      case graph_lib.Position():
        return make(ir.Iota, *args, index=self.index(node.index, offsets))
      case graph_lib.Load():
        source = self.access(node.address, offsets)
        return make(ir.Gather if args else ir.Copy, source, *args)
    assert isinstance(node, graph_lib.Apply)
    return make(
      ir.Elementwise, *args, function=node.function, attribute=node.attribute
    )

  def scalars(self, loops: Iterable[Range], values: _Values) -> _Items:
    """Returns what adds to `values` the nodes that `loops` do not change."""
    varying = {loop.counter for loop in loops}
    fixed = (
      x for x in self.mapping.sweep.nodes if varying.isdisjoint(x.counters)
    )
    missing = graph_lib.needed(fixed, values.__contains__)
    return [self._compute(node, values, ()) for node in missing]

  def vectors(self, values: _Values) -> _Items:
    """Returns what adds the other nodes to `values`."""
    wanted = (write.value for write in self.mapping.sweep.writes)
    missing = graph_lib.needed(wanted, values.__contains__)
    # Loads that wait for nothing go first, so that a GPU overlaps them.
    loads = {
      x: x.address
      for x in missing
      if isinstance(x, graph_lib.Load) and not x.args
    }
    ops = []
    for group in self._interleaved(loads):
      own = [self._compute(node, values, self.vector) for node in group]
      first = loads[group[0]]
      if 1 < self._step(first) <= _MAX_SHUFFLED_STRIDE and self.mapping.run > 1:
        starts = (
          loads[x].position.offset - first.position.offset for x in group
        )
        results = tuple(op.result for op in own)
        own = [
          ir.Deinterleave(
            (), results, own[0].operands, tuple(starts), vector=self.vector
          )
        ]
      ops += own
    return [
      *ops,
      *(
        self._compute(x, values, self.vector) for x in missing if x not in loads
      ),
    ]

  def strided_prefetches(self) -> _Items:
    """Fetches ahead of strided loads, which a CPU loses at each new row."""
    spans = {}
    for address in graph_lib.loads(self.mapping.sweep.varying):
      (array, index), step = address, self._step(address)
      if (
        graph_lib.is_affine(index)
        and 1 < step <= _MAX_SHUFFLED_STRIDE
        and array.nbytes > _L2_BYTES
      ):
        spans[array, index.terms, index.offset // step // self.mapping.run] = (
          self.access(address),
          _STRIDED_DISTANCE // array.dtype.itemsize,
        )
    return [
      ir.Prefetch((), (), (access,), distance, 1, vector=self.vector)
      for access, distance in spans.values()
    ]

  def stores(self, stores: Mapping[Address, ir.Access]) -> _Items:
    ops: _Items = []
    for group in self._interleaved({address: address for address in stores}):
      sources = [stores[address] for address in group]
      if len(group) == self._step(group[0]) > 1:
        ops.append(
          ir.Interleave.of(
            (), self.access(group[0]), *sources, vector=self.vector
          )
        )
      else:
        pairs = zip(map(self.access, group), sources)
        ops += [ir.copy(*pair, (), vector=self.vector) for pair in pairs]
    return ops


class _Lowering:
  """Builds the nest of one tiling."""

  def __init__(self, tiling: Tiling) -> None:
    self.tiling = tiling
    self.axis = functools.cache(
      lambda loop, *_: ir.Axis(loop.size, str(loop.counter))
    )
    self._sweeps = {x: _Sweep(self, x) for x in tiling.mappings}
    self._counters = {
      x: ir.Axis(tiling.count(x), f"{x.counter}_block") for x in tiling.blocks
    }
    self._sums = {x.write: self._accumulator(x) for x in tiling.sums()}

  def _loops(self, loops: Sequence[Range], body: _Items) -> _Items:
    for loop in reversed(loops):
      body = [ir.For(tuple(body), self.axis(loop))]
    return body

  def _kept(self, total: Sum) -> list[Range]:
    return list(filter(total.keeps, (*self.tiling.rows, *total.mapping.outer)))

  def _accumulator(self, total: Sum) -> Accumulator:
    (mapping, write), vector = total, self._sweeps[total.mapping].vector
    kept, slots = list(map(self.axis, self._kept(total))), None
    if vector and total.keeps(mapping.flat):
      kept += vector
    elif vector:
      slots = self.tiling.slots(total)
    name, dtype = f"{total.to.array}_sum", self.tiling.dtypes[write]
    return Accumulator(name, dtype, kept, slots, combine=fast_combiner(write))

  def _at_each_total(self, total: Sum, body: _Items) -> _Items:
    if not self._sums[total.write].slots:
      body = self._sweeps[total.mapping].inner_loop(body)
    return self._loops(self._kept(total), body)

  def _start(self, total: Sum) -> _Items:
    totals = self._sums[total.write]
    vector = totals.slots or self._sweeps[total.mapping].vector
    return self._at_each_total(total, [totals.clear(vector)])

  def _finish(self, total: Sum) -> _Items:
    sweep, totals = self._sweeps[total.mapping], self._sums[total.write]
    counters = [y for x, y in self._counters.items() if not total.keeps(x)]
    part = ir.Index(
      tuple((x, ir.volume(counters[n + 1 :])) for n, x in enumerate(counters))
    )
    to = sweep.access(
      self.tiling.parts.get(total.write, total.to), {PART: part}
    )
    if totals.slots:
      return self._at_each_total(
        total, finish(totals, to, total.write, self.tiling)
      )
    return self._at_each_total(total, [totals.finish((), to, sweep.vector)])

  def _prefetches(self, sweep: _Sweep) -> _Items:
    """Fetches the next row while the most expensive sweep works in cache."""
    row_loop, own = self.tiling.row_loop, sweep.mapping.sweep
    if self.tiling.on_gpu or not self.tiling.rows or not sweep.vector:
      return []
    if not row_loop.has_reductions:
      return sweep.strided_prefetches()
    if own is not max(row_loop.sweeps, key=lambda x: x.cost):
      return []
    ops: _Items = []
    for address in {x: 0 for s, x in row_loop.loads() if s.box == own.box}:
      step = address.position.factor(row_loop.rows[-1].counter)
      nbytes, access = (
        step * address.array.dtype.itemsize,
        sweep.access(address),
      )
      if (
        graph_lib.is_affine(address.position)
        and access.stride(*sweep.vector) == 1
        and nbytes >= _PREFETCHED_ROW
      ):
        level = 1 if nbytes <= _L1_ROW else 2
        ops.append(
          ir.Prefetch((), (), (access,), step, level, vector=sweep.vector)
        )
    return ops

  def _row(self) -> _Items:
    items: _Items = []
    known: _Values = {}
    held: dict[Any, _Values] = {}
    # The results of each row reduction over those of its boxes that are done.
    parts: dict[Any, dict[graph_lib.Box, ir.Access]] = {}
    for mapping, sweep in self._sweeps.items():
      writes, vector = mapping.sweep.writes, sweep.vector
      reductions = {
        write: RowReduction(write, mapping, vector, self.tiling)
        for write in writes
        if isinstance(write.to, Node)
      }
      items += [op for x in reductions.values() for op in x.start()]
      items += sweep.scalars(mapping.sweep.ranges, known)
      values = dict(known)
      before = sweep.scalars(mapping.inner, values)
      # A row that is one vector stays in registers for later sweeps.
      if not mapping.outer and self.tiling.trips(mapping) == 1:
        values = held[mapping.sweep.box, vector] = (
          held.get((mapping.sweep.box, vector), {}) | values
        )
      body = sweep.vectors(values) + self._prefetches(sweep)
      stores = {}
      for write in writes:
        x = values[write.value]
        if write in reductions:
          body += reductions[write].add(x)
        elif totals := self._sums.get(write):
          across = vector if totals.slots else ()
          body.append(
            totals.add(
              (), next(iter(across), None), x, vector=vector, reduced=across
            )
          )
        else:
          stores[write.to] = x
      body = sweep.inner_loop(body + sweep.stores(stores))  # type: ignore[arg-type]
      body += [op for x in reductions.values() for op in x.end_inner_loop()]
      items += self._loops(mapping.outer, before + body)
      for write, reduction in reductions.items():
        node: Any = write.to
        own = parts.setdefault(node, {})
        own[mapping.sweep.box] = ir.Array(
          node.dtype, (), name=str(node)
        ).whole()
        items += reduction.finish(own[mapping.sweep.box])
        if len(own) == len(node.terms):
          known[node], *others = (own[box] for box, _ in node.terms)
          for x in others:
            total = x.array.replace().whole()
            items.append(
              ir.Elementwise.of(
                (), total, known[node], x, function=node.combine
              )
            )
            known[node] = total
    return items

  def nest(self) -> ir.Program:
    tiling, sums = self.tiling, self.tiling.sums()
    body = [item for total in sums for item in self._start(total)]
    body += self._loops(tiling.rows, self._row())
    body += [item for total in sums for item in self._finish(total)]
    # Only a row loop of one sweep splits its flat range between tasks.
    flat = {x.flat: y.vector[0] for x, y in self._sweeps.items() if x.inner}
    axes = {x: flat[x] if x in flat else self.axis(x) for x in tiling.blocks}
    nest = ir.Program(tuple(body), form=ir.Form.NEST, team=tiling.team)
    return nest.in_tasks(
      {axes[x]: size for x, size in tiling.blocks.items()},
      {axes[x]: counter for x, counter in self._counters.items()},
    )


def lower(tiling: Tiling) -> ir.Program:
  return _Lowering(tiling).nest()
