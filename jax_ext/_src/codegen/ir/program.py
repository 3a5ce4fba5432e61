"""A program: a tree of scopes with operations as its leaves."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
import dataclasses
import enum
import functools
from typing import Any, NamedTuple

from . import scopes
from .arrays import Access
from .arrays import Array
from .arrays import Axis
from .arrays import ceil_div
from .arrays import Index
from .arrays import inner_axes
from .arrays import volume
from .ops import Carry
from .ops import Elementwise
from .ops import Op
from .ops import Role
from .scopes import Body
from .scopes import For
from .scopes import LoopKind
from .scopes import Path

_LETTERS = "ijklmnpqrsuwxyz"


class Form(enum.Enum):
  """The rules that a program obeys. `verify.py` checks them."""

  # No array changes once it has been read, so only dependences fix the order.
  VALUES = enum.auto()
  # Arrays are overwritten, so the order of the operations matters.
  BUFFERS = enum.auto()
  # Buffers, and a loop for every axis. Each operation does one vector's work.
  NEST = enum.auto()


class Parameter(NamedTuple):
  """An operand or a result of a program, as XLA sees it.

  Attributes:
    array: Its elements. A complex number's parts make a last axis, and narrow
      floats are their bits.
    dims: The axis of each of XLA's dimensions, or None for one of size 1.
    donated_to: If the caller gives an operand up, the number of the caller's
      own result that should take its memory.
  """

  array: Array
  dims: tuple[Axis | None, ...]
  dtype: Any
  donated_to: int | None = None

  @property
  def shape(self) -> tuple[int, ...]:
    return tuple(axis.size if axis else 1 for axis in self.dims)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
  """A whole loop or region, or one stage of it. Stages run one after another.

  Attributes:
    lanes: The axes along which no element depends on another, outermost first.
    minor: The axis along which a private array is contiguous, if one is chosen.
    team: How many GPU threads run one task together.
    repeats_stores: Whether all threads that compute an element may store it.
      That spares a branch, but is wrong if a result overwrites an operand.
  """

  body: Body
  operands: tuple[Parameter, ...] = ()
  results: tuple[Parameter, ...] = ()
  form: Form = Form.VALUES
  lanes: tuple[Axis, ...] = ()
  minor: Mapping[Array, Axis] = dataclasses.field(default_factory=dict)
  team: int = 1
  repeats_stores: bool = False

  def replace(self, **changes: Any) -> "Program":
    return dataclasses.replace(self, **changes)

  @functools.cached_property
  def paths(self) -> dict[Op, Path]:
    """The operations in order, each with the scopes around it."""
    return {op: path for path, op in scopes.walk(self.body)}

  @functools.cached_property
  def ops(self) -> list[Op]:
    return list(self.paths)

  @functools.cached_property
  def loops(self) -> list[For]:
    return [x for x in scopes.scopes_in(self.body) if isinstance(x, For)]

  @functools.cached_property
  def conditionals(self) -> list[scopes.Conditional]:
    return [x for x in self.loops if isinstance(x, scopes.Conditional)]

  @functools.cached_property
  def carries(self) -> list[Carry]:
    return [op for op in self.ops if isinstance(op, Carry)]

  @functools.cached_property
  def arrays(self) -> list[Array]:
    return list({x: 0 for op in self.ops for x in (*op.writes, *op.reads)})

  @functools.cached_property
  def writers(self) -> Mapping[Array, list[Op]]:
    found = collections.defaultdict(list)
    for op in self.ops:
      for array in op.writes:
        found[array].append(op)
    return found

  @functools.cached_property
  def readers(self) -> Mapping[Array, list[Op]]:
    found = collections.defaultdict(list)
    for op in self.ops:
      for array in self._needs(op):
        found[array].append(op)
    return found

  def _needs(self, op: Op) -> list[Array]:
    return [*op.reads, *(x for scope in self.paths[op] for x in scope.reads)]

  def upstream(
    self,
    arrays: Iterable[Array],
    given: Iterable[Array] = (),
    within: Container[Op] | None = None,
  ) -> set[Op]:
    """Returns the operations that `arrays` need, if `given` are at hand."""
    found, seen, pending = set(), set(given), list(arrays)
    while pending:
      if (array := pending.pop()) not in seen:
        seen.add(array)
        for op in self.writers[array]:
          if within is None or op in within:
            found.add(op)
            pending += self._needs(op)
    return found

  def downstream(
    self, arrays: Iterable[Array], within: Container[Op] | None = None
  ) -> set[Op]:
    """Returns the operations that depend on `arrays`, in any step."""
    found: set[Op] = set()
    pending = list(arrays)
    while pending:
      for op in self.readers[pending.pop()]:
        if op not in found and (within is None or op in within):
          found.update(self.writers[op.result.array])
          pending += op.writes
    return found

  def arguments(self, x: Access, function: str) -> list[Access]:
    """Returns what `x` is that elementwise function of, if anything."""
    op = next(iter(self.writers[x.array]), None)
    if type(op) is not Elementwise or op.function != function:
      return []
    places = dict(zip(x.array.axes, x.indices))
    return [y.substituted(places) for y in op.operands] * op.result.is_whole

  def rewritten(self, rewrite: Callable[[Op], Iterable[Op]]) -> "Program":
    """Returns a program of values with each operation replaced by any number.

    A new operation leaves the loops whose axes it lacks, and stands after the
    operations that it reads from.
    """
    placed = (
      (scopes.hoisted(path, new.axes), new)
      for op, path in self.paths.items()
      for new in rewrite(op)
    )
    return self.replace(body=scopes.nested(placed))

  def sorted(self) -> "Program":
    """Returns the program with each operation where its axes and reads say."""
    return self.rewritten(lambda op: [op])

  def sliced(self, kept: Container[Op]) -> "Program":
    return self.rewritten(lambda op: [op] * (op in kept))

  def pruned(self) -> "Program":
    """Returns the program without what no array that others see depends on."""
    return self.sliced(
      self.upstream(x for x in self.arrays if not x.is_private)
    )

  def redirected(self, arrays: Mapping[Array, Array]) -> "Program":
    """Returns the program with arrays replaced by others with no new axes."""
    change = lambda access: access.redirected(arrays)
    body = scopes.substituted(self.body, lambda op: [op.mapped(change)], change)
    return self.replace(body=body)

  def renamed(self, axes: Mapping[Axis, Axis]) -> "Program":
    """Returns the program with some axes, other than loop axes, replaced."""
    values = {old: Index.of(new) for old, new in axes.items()}

    def each(old: Iterable[Any]) -> tuple[Any, ...]:
      return tuple(axes.get(axis, axis) for axis in old)

    array = functools.cache(lambda old: old.replace(axes=each(old.axes)))

    def access(old: Access) -> Access:
      return Access(array(old.array), old.substituted(values).indices)

    def op(old: Op) -> list[Op]:
      return [
        old.mapped(access, axes=each(old.axes), reduced=each(old.reduced))
      ]

    operands, results = (
      tuple(x._replace(array=array(x.array), dims=each(x.dims)) for x in group)
      for group in (self.operands, self.results)
    )
    return Program(scopes.substituted(self.body, op, access), operands, results)

  def named(self) -> "Program":
    """Gives the arrays and axes short names in order, and returns itself."""
    arrays = [x.array for x in (*self.operands, *self.results)]
    arrays += [x for op in self.ops for x in op.writes]
    counts = collections.Counter[str]()
    for array in dict.fromkeys(arrays):
      array.name = f"{array.space.value}{counts[array.space.value]}"
      counts[array.space.value] += 1
    axes = [axis for array in arrays for axis in array.axes]
    axes += [axis for op in self.ops for axis in op.axes]
    for n, axis in enumerate(inner_axes(dict.fromkeys(axes))):
      number, letter = divmod(n, len(_LETTERS))
      axis.name = f"{_LETTERS[letter]}{number or ''}"
    return self

  def in_tasks(
    self, blocks: Mapping[Axis, int], counters: Mapping[Axis, Axis]
  ) -> "Program":
    """Returns the program inside a loop of tasks for each axis of `blocks`."""
    body = self.body
    for axis, size in reversed(list(blocks.items())):
      body = (For(body, axis, LoopKind.TASKS, size, counter=counters[axis]),)
    return self.replace(body=body)

  @property
  def tasks(self) -> int:
    return volume(loop.counter for loop in self.loops if loop.counter)

  @functools.cached_property
  def _shares(self) -> dict[Axis, tuple[int, bool]]:
    shares: dict[Axis, tuple[int, bool]] = {}
    for loop in {(x.axis, x.kind): x for x in self.loops}.values():
      size, fixed = shares.get(loop.axis, (loop.axis.size, True))
      if loop.kind in (LoopKind.GROUPS, LoopKind.SHARES):
        continue
      if loop.has_blocks and loop.width < size:
        shares[loop.axis] = loop.width, fixed and size % loop.width == 0
      elif isinstance(loop, scopes.ThreadFor):
        trips = ceil_div(size, loop.threads * loop.step)
        shares[loop.axis] = trips * loop.step, fixed or trips == 1
    return shares

  def extent(self, axis: Axis, path: Path = ()) -> int:
    """Returns how many positions of an axis a thread takes in one chunk.

    If `path` has a loop over groups of the axis, that is one group's.
    """
    share = self._shares[axis][0] if axis in self._shares else axis.size
    return scopes.group_size(path, axis) or share

  def is_fixed(self, axis: Axis, path: Path = ()) -> bool:
    """Whether the code knows the length of each loop over `axis` in `path`."""
    is_whole = axis not in self._shares or self._shares[axis][1]
    return is_whole or bool(scopes.group_size(path, axis))

  def is_straight(self, loop: For, path: Path) -> bool:
    """Whether a loop becomes straight-line code, with constant positions."""
    trips = self.extent(loop.axis, path) // loop.step
    return self.is_fixed(loop.axis, path) and trips <= loop.unroll

  def _lines(self, body: Body, indent: str) -> Iterator[str]:
    for item in body:
      if not isinstance(item, Op):
        yield f"{indent}{item}"
        yield from self._lines(item.body, indent + "  ")
        continue
      notes = [
        f"{axis}<{axis.size}" + f" {role.value}" * (role is not Role.PARALLEL)
        for axis in inner_axes(item.axes)
        if self.form is not Form.NEST and (role := item.role(axis))
      ]
      if item.vector and self.form is not Form.NEST:
        notes.append(f"along {' and '.join(map(str, item.vector))}")
      yield f"{indent}{item}" + f"  # {', '.join(notes)}" * bool(notes)

  def __str__(self) -> str:
    return "\n".join(self._lines(self.body, ""))
