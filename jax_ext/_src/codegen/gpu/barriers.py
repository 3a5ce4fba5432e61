"""Puts a barrier between the accesses to a team's arrays that must not overlap.

A read waits for the writes before it, and a write for the reads before it,
those of the last step too:

    for t                                  for t
      v0_team[t, j] = copy v0[t, j]          barrier
      v1[t, j] = neg v0_team[t, -j+63] ->    v0_team[t, j] = copy v0[t, j]
                                             barrier
                                             v1[t, j] = neg v0_team[t, -j+63]

All threads of a team take the same branches, so each reaches every barrier.
"""

from collections.abc import Iterable

from .. import ir

# For each of the team's arrays, the operations that have used it since the last
# barrier, and whether each wrote it.
_Pending = dict[ir.Array, set[tuple[ir.Op, bool]]]


def _uses(op: ir.Op) -> Iterable[tuple[ir.Array, bool]]:
  uses = [(x, False) for x in op.reads] + [(x, True) for x in op.writes]
  return (x for x in uses if x[0].space is ir.Space.TEAM)


def _overwrites(op: ir.Op, earlier: ir.Op) -> bool:
  """Whether two writers of an array may give one element different values."""
  if op is earlier:  # Each thread writes the same elements as before.
    return False
  pairs = zip(op.result.indices, earlier.result.indices)
  bounds = ((a.bounds(), b.bounds()) for a, b in pairs)
  return all(a[0] <= b[1] and b[0] <= a[1] for a, b in bounds)


def _must_wait(op: ir.Op, pending: _Pending) -> bool:
  return any(
    _overwrites(op, earlier) if writes and wrote else writes or wrote
    for array, writes in _uses(op)
    for earlier, wrote in pending.get(array, ())
  )


def _merged(a: _Pending, b: _Pending) -> _Pending:
  return {x: a.get(x, set()) | b.get(x, set()) for x in a | b}


def _visit(body: ir.Body, pending: _Pending) -> tuple[ir.Body, _Pending]:
  """Returns a body with barriers, and what is pending after it."""
  items, pending = list[ir.Op | ir.Scope](), _merged(pending, {})
  for item in body:
    is_barrier = isinstance(item, ir.Barrier)
    if is_barrier or any(_must_wait(op, pending) for op in ir.leaves((item,))):
      items.append(ir.Barrier(()))
      pending = {}
    if isinstance(item, ir.Op):
      for array, writes in _uses(item):
        pending.setdefault(array, set()).add((item, writes))
    elif not is_barrier:
      inner, left = _visit(item.body, {})
      if isinstance(item, ir.For) and item.is_ordered:
        inner, left = _visit(inner, left)  # It may run again.
      item, pending = item.replace(body=inner), _merged(pending, left)
    items += [item] * (not is_barrier)
  return tuple(items), pending


def barriers(program: ir.Program) -> ir.Program:
  if all(x.space is not ir.Space.TEAM for x in program.arrays):
    return program
  return program.replace(body=_visit(program.body, {})[0])
