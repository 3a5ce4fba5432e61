"""Finds the results that can take the place of operands."""

from collections.abc import Mapping, Sequence

from ..program import Array
from ..program import Program
from ..program import upstream
from .graph import Node
from .row_loops import RowLoop
from .tiling import Tiling


def _reads_first(row_loop: RowLoop, operand: Array, result: Array) -> bool:
  """Whether an element is only read before it is written, and by its writer."""
  written = {}
  for sweep, write, to in row_loop.outputs():
    if to.array is result:
      if write.combine or not sweep.box:  # Then a whole team has read it.
        return not row_loop.rows and not sweep.box and not write.combine
      written[sweep.box, to.position] = row_loop.sweeps.index(sweep)
  for sweep, address in row_loop.loads():
    if address.array is operand:
      read = row_loop.sweeps.index(sweep)
      then = written.get((sweep.box, address.position), -1)
      # The threads of a team wait for each other only at a fold.
      folds = any(isinstance(write.to, Node) for write in sweep.writes)
      if then < read or (then > read and not folds):
        return False
  return True


def _is_safe(
  waves: Sequence[Sequence[Tiling]], operand: Array, result: Array
) -> bool:
  def reads(row_loop: RowLoop) -> bool:
    return any(address.array is operand for _, address in row_loop.loads())

  for n, wave in enumerate(waves):
    row_loops = [tiling.row_loop for tiling in wave]
    writers = [
      row_loop
      for row_loop in row_loops
      if any(to.array is result for *_, to in row_loop.outputs())
    ]
    if writers:
      readers = [
        x.row_loop for later in waves[n:] for x in later if reads(x.row_loop)
      ]
      return readers == writers == writers[:1] and _reads_first(
        writers[0], operand, result
      )
  return False


def in_place(
  program: Program, waves: Sequence[Sequence[Tiling]]
) -> Mapping[Array, Array]:
  """Returns the donated operand that each result overwrites, if it does."""
  given = (b for b in program.operands if b.donated_to is not None)
  donated = [b.array for b in sorted(given, key=lambda b: b.donated_to or 0)]
  sources = {}
  for buffer in program.results:
    ops = upstream(program.ops, [buffer.array])
    read = {operand.array for op in ops for operand in op.operands}
    sources[buffer] = [array for array in donated if array in read]
  types = {b.array: (b.shape, b.dtype) for b in program.operands}
  chosen: dict[Array, Array] = {}
  # A new moment is made of the old one, and new weights of those and the old.
  for buffer in sorted(sources, key=lambda buffer: len(sources[buffer])):
    for operand in sources[buffer]:
      if (
        types[operand] == (buffer.shape, buffer.dtype)
        and operand not in chosen.values()
        and _is_safe(waves, operand, buffer.array)
      ):
        chosen[buffer.array] = operand
        break
  return chosen
