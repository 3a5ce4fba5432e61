"""Removes the copies of whole arrays that could cost more than a step does.

The builder copies each scatter's base, and each carry's initial and next value.
If a carry is updated by scatters, its versions are tied directly instead:

    v1, v2 = carry v0, v5
    v3 = copy v1                        v1, v2 = carry v0, v4
    v4[k] = scatter into v3: x    ->    v4[k] = scatter into v1: x
    v5 = copy v4

An inner loop's stacked outputs also go straight to the result that copies them,
and so do the pieces of a large array, and the parts of an updated carry of
complex numbers or keys.
"""

from .. import ir
from .ties import Ties

# A smaller array is copied within L1, at little cost.
_MIN_FORWARDED = 1024


def _copies_whole(op: ir.Op) -> bool:
  """Whether it copies a private array to one with the same axes."""
  if not isinstance(op, ir.Copy) or not op.reads[0].is_private:
    return False
  same_axes = set(op.writes[0].axes) == set(op.reads[0].axes)
  return same_axes and all(x.is_whole for x in op.accesses)


def _copies_of_versions(program: ir.Program) -> list[ir.Op]:
  """Returns the copies that pass a version of an array on to its next tie."""
  versions, found = set[ir.Array](), []
  tied = {x for op in program.carries for x in op.reads}
  tied.update(op.reads[-1] for op in program.ops if isinstance(op, ir.Scatter))
  for op in program.ops:
    if isinstance(op, ir.Carry | ir.Scatter):
      versions.update(op.writes)
    elif _copies_whole(op) and op.reads[0] in versions and op.writes[0] in tied:
      if op.reads[0].axes == op.writes[0].axes:
        versions.update(op.writes)
        found.append(op)
  return found


def _copies_stacked_output(program: ir.Program, op: ir.Op) -> bool:
  if not _copies_whole(op) or op.writes[0].is_private:
    return False
  (to,), (stacked,) = op.writes, op.reads
  first, *others = program.writers[stacked]
  if (
    others or program.readers[stacked] != [op] or not isinstance(first, ir.Copy)
  ):
    return False
  in_inner_loop = ir.loop_axes(first.axes) != ir.loop_axes(op.axes)
  # Stores from there could not run as vectors along an outer loop.
  return in_inner_loop and not isinstance(to.axes[-1], ir.LoopAxis)


def _copies_parts(
  program: ir.Program, op: ir.Op, updated: set[ir.Array]
) -> bool:
  if not _copies_whole(op) or op.writes[0].is_private or program.paths[op]:
    return False
  parts = program.writers[op.reads[0]]
  return program.readers[op.reads[0]] == [op] and all(
    isinstance(x, ir.Copy) and x.reads[0] in updated and not program.paths[x]
    for x in parts
  )


def _points(op: ir.Op, array: ir.Array) -> int:
  """Returns how many elements a copy moves in a step of an array's loops."""
  return ir.volume(x for x in op.axes if x not in ir.loop_axes(array.axes))


def _into_result(
  program: ir.Program, op: ir.Op, min_size: int
) -> list[ir.Op] | None:
  """Returns the copies that fill what `op` copies, as copies to its result."""
  (to,), (source,) = op.results, op.operands
  array, writers = source.array, program.writers[source.array]
  size = ir.volume(ir.inner_axes(array.axes))
  if not array.is_private or size < min_size:
    return None
  is_along_loop = isinstance(to.array.axes[-1], ir.LoopAxis)
  if program.readers[array] != [op] or is_along_loop:
    return None
  keys = [x.plain for x in source.indices]
  is_permutation = {*keys} == {*op.axes} and len(keys) == len(op.axes)
  if not is_permutation or _points(op, array) != size:
    return None
  # Pieces that cover each other, as a pad's do, would be written twice.
  if sum(_points(x, array) for x in writers) != size:
    return None
  found: list[ir.Op] = []
  for writer in writers:
    own = to.substituted(dict(zip(keys, writer.result.indices)))
    if not isinstance(writer, ir.Copy) or 1 not in map(own.stride, writer.axes):
      return None
    found.append(writer.replace(results=(own,)))
  return found


def with_pieces_in_results(program: ir.Program, min_size: int) -> ir.Program:
  """Writes the pieces of an array to the result that is its only reader."""
  replaced: dict[ir.Op, list[ir.Op]] = {}
  for op in program.ops:
    is_to_result = isinstance(op, ir.Copy) and not op.writes[0].is_private
    if is_to_result and (copies := _into_result(program, op, min_size)):
      replaced[op] = []
      replaced.update(zip(program.writers[op.reads[0]], ([x] for x in copies)))
  if not replaced:
    return program
  body = ir.substituted(program.body, lambda op: replaced.get(op, [op]))
  # A piece may itself be made of pieces.
  return with_pieces_in_results(program.replace(body=body), min_size)


def forward_copies(program: ir.Program) -> ir.Program:
  copies = _copies_of_versions(program)
  updated = Ties(program, copies).updated
  arrays, removed = dict[ir.Array, ir.Array](), set()
  for op in copies:
    source, (writer, *_) = op.reads[0], program.writers[op.reads[0]]
    if source in updated or isinstance(writer, ir.Scatter):
      arrays[op.writes[0]] = arrays.get(source, source)
      removed.add(op)
  for op in program.ops:
    if _copies_stacked_output(program, op) or _copies_parts(
      program, op, updated
    ):
      arrays[op.reads[0]] = op.writes[0]
      removed.add(op)
  if removed:
    program = program.sliced(set(program.ops) - removed).redirected(arrays)
  return with_pieces_in_results(program, _MIN_FORWARDED)
