"""Checks that a program obeys the rules of its form."""

from typing import Any

from .. import ir


class Malformed(AssertionError):
  """A pass has made a program that breaks a rule."""


def require(holds: Any, subject: Any, rule: str) -> None:
  if not holds:
    raise Malformed(f"{subject} breaks the rule that {rule}.")


def _bound_axes(op: ir.Op, path: ir.Path, form: ir.Form) -> set[Any]:
  """Returns what has a position where an operation stands."""
  loops = [scope for scope in path if isinstance(scope, ir.For)]
  found: set[Any] = {loop.counter for loop in loops}
  found.update(map(ir.Offset, range(len(op.operands))))
  if form is not ir.Form.NEST:
    return found.union(op.axes)
  found.update(loop.axis for loop in loops if not loop.has_blocks)
  found.update(x for loop in loops for x, _ in getattr(loop, "quotients", ()))
  found.update(x for x in op.vector if isinstance(x, ir.SlotAxis))
  return found.union(op.covered if isinstance(op, ir.Call) else ())


def _check_accesses(op: ir.Op, path: ir.Path, form: ir.Form) -> None:
  bound = _bound_axes(op, path, form)
  for x in op.accesses:
    require(len(x.indices) == len(x.array.axes), op, "each axis has an index")
    require(bound.issuperset(x.keys()), op, "an index has only bound axes")
    # A nest's indices wrap around slots, and run on through a region's rows.
    for axis, index in (
      zip(x.array.axes, x.indices) if form is not ir.Form.NEST else ()
    ):
      static = (term for term in index.terms if isinstance(term[0], ir.Axis))
      low, high = ir.Index(tuple(static), index.offset).bounds()
      require(0 <= low <= high < axis.size, op, "an index is in bounds")
  require(
    all(x.space is not ir.Space.OPERAND for x in op.writes),
    op,
    "no operand of the program is written",
  )
  if isinstance(op, ir.Copy):
    require(
      op.reads[0].dtype == op.writes[0].dtype, op, "a copy keeps its dtype"
    )


def _check_axes(op: ir.Op, path: ir.Path, form: ir.Form) -> None:
  """Checks an operation's domain against its loops and its result."""
  require(len(set(op.axes)) == len(op.axes), op, "its axes differ")
  require(set(op.axes).issuperset(op.reduced), op, "it reduces its own axes")
  loops = {x.axis for x in path if isinstance(x, ir.For) and x.is_ordered}
  threaded = {x.axis for x in path if isinstance(x, ir.ThreadFor)}
  taken = 0
  for x in (
    x for x in path if isinstance(x, ir.ThreadFor) and x.axis in op.axes
  ):
    require(not taken & x.bits, op, "its axes have different threads")
    taken |= x.bits
  own = set(ir.loop_axes(op.axes)) - threaded
  # Work on buffers may run once for each chunk.
  needed = loops if form is ir.Form.VALUES else set(ir.serial_axes(path))
  require(needed <= own <= loops, op, "it is in the loops whose axes it has")
  require(not ir.is_dynamic(op.vector), op, "no vector spans unknown trips")
  for array in (x for x in op.writes if ir.is_dynamic(x.axes)):
    require(array.is_private, op, "unknown trips are not stored")
  kept = set(op.result.keys())
  # A buffer may be written again at each step.
  for axis in op.axes if form is ir.Form.VALUES else ir.inner_axes(op.axes):
    if op.role(axis) is not ir.Role.SERIAL:
      is_parallel = op.role(axis) is ir.Role.PARALLEL
      require(
        (axis in kept) == is_parallel, op, "its result has its parallel axes"
      )


def _check_ties(op: ir.Op, path: ir.Path, program: ir.Program) -> None:
  tied: tuple[ir.Array, ...] = ()
  if isinstance(op, ir.Carry):
    tied = *op.writes, *op.reads
    require(
      op.serial == (*ir.serial_axes(path[-1:]),), op, "a carry is in its loop"
    )
  elif isinstance(op, ir.Scatter) and op.base:
    tied = op.writes[0], op.base
  is_values = program.form is ir.Form.VALUES
  require(is_values or not tied, op, "only values are tied")
  types = {(x.dtype, ir.inner_axes(x.axes)) for x in tied}
  require(len(types) <= 1, op, "tied arrays have one type")
  for array in tied:
    is_whole = array.is_private and len(program.writers[array]) == 1
    require(is_whole, op, "a tied array is private, and written all at once")


def _check_order(program: ir.Program) -> None:
  """Checks that what is read has been written, and that values never change."""
  is_values = program.form is ir.Form.VALUES
  written: dict[ir.Array, tuple[ir.Op, ir.Path]] = {}
  read: set[ir.Array] = set()
  carried = {op.result.array for op in program.carries}
  for path, op in ir.walk(program.body):
    reads = op.reads[:1] if isinstance(op, ir.Carry) else op.reads
    reads += op.writes if isinstance(op, ir.Accumulate) else ()
    conditions = (x for scope in path for x in scope.reads if x not in carried)
    for array in (*reads, *conditions):
      if array.is_private or (is_values and program.writers[array]):
        require(array in written, op, f"{array} is written before it is read")
        where = written[array][1]
        ended = where[len(ir.hoisted(where, array.axes)) :]
        is_early = is_values and not set(ended).isdisjoint(path)
        require(not is_early, op, f"{array} is read after its loop")
      read.add(array)
    for array in op.writes:
      if is_values and array in written:
        pieces = all(isinstance(x, ir.Copy) for x in (op, written[array][0]))
        require(pieces and array not in read, op, "a value never changes")
      written[array] = op, path


def verify(program: ir.Program) -> None:
  """Raises `Malformed` if the program breaks a rule."""
  for path, op in ir.walk(program.body):
    _check_accesses(op, path, program.form)
    _check_ties(op, path, program)
    if program.form is not ir.Form.NEST:
      _check_axes(op, path, program.form)
    else:
      is_lowered = not isinstance(op, ir.Reduce | ir.Cumulate | ir.LoopSum)
      require(is_lowered, op, "a nest's reductions have accumulators")
  _check_order(program)
