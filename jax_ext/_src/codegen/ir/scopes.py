"""The scopes, which are the inner nodes of a program, and walks over them."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator
import dataclasses
import enum
import heapq
from typing import Any, Self

from .arrays import Access
from .arrays import Array
from .arrays import Axis
from .arrays import DynamicAxis
from .arrays import LoopAxis
from .ops import Carry
from .ops import Op


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scope:
  """Operations and scopes that run in order, any number of times."""

  body: "Body"

  @property
  def reads(self) -> tuple[Array, ...]:
    """The arrays that decide how often the body runs."""
    return ()

  def replace(self, **changes: Any) -> Self:
    return dataclasses.replace(self, **changes)

  def mapped(self, change: Callable[[Access], Access]) -> Self:
    """Returns the scope with `change` applied to its own accesses."""
    return self


Body = tuple[Op | Scope, ...]
# The scopes around an operation, outermost first.
Path = tuple[Scope, ...]


class LoopKind(enum.Enum):
  """How a `For` covers its axis, `width` positions at a time."""

  SERIAL = ""
  VECTOR = "vectors"
  # A block at a time. Inside these four, the axis stands for that block alone.
  CHUNKS = "chunks"
  TASKS = "tasks"
  GROUPS = "groups"
  SHARES = "shares"
  THREADS = "threads"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class For(Scope):
  """A counted loop.

  Attributes:
    unroll: How many copies of the body the code has.
    counter: For tasks, an axis whose position is the number of the block.
  """

  axis: Axis
  kind: LoopKind = LoopKind.SERIAL
  width: int = 1
  unroll: int = 1
  counter: Axis | None = None

  @property
  def has_blocks(self) -> bool:
    """Whether it narrows its axis, and leaves the positions to inner loops."""
    return self.kind not in (LoopKind.SERIAL, LoopKind.VECTOR, LoopKind.THREADS)

  @property
  def is_ordered(self) -> bool:
    """Whether it takes a user's loop in order, by steps or by chunks."""
    kinds = LoopKind.SERIAL, LoopKind.CHUNKS
    return isinstance(self.axis, LoopAxis) and self.kind in kinds

  @property
  def reverse(self) -> bool:
    return self.is_ordered and self.axis.reverse  # type: ignore[attr-defined]

  @property
  def step(self) -> int:
    """How many positions one thread takes in one trip."""
    return self.width

  def __repr__(self) -> str:
    words = [f"for {self.axis}<{self.axis.size}"]
    words += [f"in {self.kind.value} of {self.width}"] * bool(self.kind.value)
    words += ["reversed"] * self.reverse + ["unrolled"] * (self.unroll > 1)
    return " ".join(words)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ThreadFor(For):
  """A loop whose positions are dealt out to GPU threads, `width` to a run.

  A thread past the end is inactive. It repeats the last run and stores nothing,
  so that it needs no branch and can take part in its warp's shuffles.

  Attributes:
    threads: How many share the loop: a power of 2.
    first_bit: The lowest bit of the thread's index that tells them apart.
    runs: How many runs make one thread's vector.
    quotients: Axes whose position is this loop's, divided by a number.
  """

  kind: LoopKind = LoopKind.THREADS
  threads: int = 1
  first_bit: int = 0
  runs: int = 1
  quotients: tuple[tuple[Axis, int], ...] = ()

  @property
  def step(self) -> int:
    return self.width * self.runs

  @property
  def bits(self) -> int:
    """The mask of the bits of the thread's index that this loop uses."""
    return (self.threads - 1) << self.first_bit

  def __repr__(self) -> str:
    runs = f", {self.runs} x {self.width} each" * (self.step > 1)
    return f"for {self.axis}<{self.axis.size} on {self.threads} threads{runs}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Conditional(For):
  """A body that runs if a scalar is true, or again while it is.

  A branch is a loop of at most one trip, so its results are carries too. In a
  program of values, a `while` loop's condition is one of its own carries.
  """

  axis: DynamicAxis
  condition: Access = dataclasses.field(kw_only=True)

  @property
  def reads(self) -> tuple[Array, ...]:
    return (self.condition.array,)

  def mapped(self, change: Callable[[Access], Access]) -> Self:
    return self.replace(condition=change(self.condition))

  def __repr__(self) -> str:
    word = "while" if self.axis.repeats else "if"
    return f"{word} {self.condition} as {self.axis}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AtSteps(Scope):
  """A body that runs only at some steps of a loop around it, in a nest.

  Attributes:
    steps: How many steps the loop has taken before each of them. They are
      multiples of its `unroll`, so only one copy of its body has the code.
  """

  axis: Axis
  steps: range

  def __repr__(self) -> str:
    first, last, gap = self.steps[0], self.steps[-1], self.steps.step
    return f"at steps {first} to {last} of {self.axis}, every {gap}"


class Barrier(Scope):
  """Where a team's threads wait for each other. Its body is empty.

  As a scope, it keeps the scheduler from moving operations across it.
  """

  def __repr__(self) -> str:
    return "barrier"


class Outlined(Scope):
  """A body that runs once, as an LLVM function of its own."""

  def __repr__(self) -> str:
    return "outlined"


def walk(body: Body, path: Path = ()) -> Iterator[tuple[Path, Op]]:
  """Yields each operation in order, with the scopes around it."""
  for item in body:
    if isinstance(item, Op):
      yield path, item
    else:
      yield from walk(item.body, (*path, item))


def leaves(body: Body) -> Iterator[Op]:
  return (op for _, op in walk(body))


def scopes_in(body: Body) -> Iterator[Scope]:
  """Yields each scope, before those inside it."""
  for item in body:
    if isinstance(item, Scope):
      yield item
      yield from scopes_in(item.body)


def serial_axes(path: Path) -> list[Axis]:
  """Returns the axes along which the scopes take one position at a time."""
  loops = (x for x in path if isinstance(x, For))
  return [x.axis for x in loops if x.kind is LoopKind.SERIAL]


def group_size(path: Path, axis: Axis) -> int | None:
  """Returns the size of the groups in which the scopes take an axis, if any."""
  groups = (x for x in path if isinstance(x, For) and x.kind is LoopKind.GROUPS)
  return next((x.width for x in groups if x.axis is axis), None)


def hoisted(path: Path, axes: Container[Axis]) -> Path:
  """Returns `path` without the innermost loops whose axes are not in `axes`."""
  while path and isinstance(loop := path[-1], For):
    if not loop.is_ordered or loop.axis in axes:
      break
    path = path[:-1]
  return path


def substituted(
  body: Body,
  replace: Callable[[Any], Iterable[Op | Scope]],
  change: Callable[[Access], Access] = lambda access: access,
) -> Body:
  """Replaces each operation where it stands, and changes the scopes' reads."""
  items: list[Op | Scope] = []
  for item in body:
    if isinstance(item, Op):
      items += replace(item)
    else:
      inner = substituted(item.body, replace, change)
      items.append(item.mapped(change).replace(body=inner))
  return tuple(items)


def nested(
  placed: Iterable[tuple[Path, Op]], late: Container[Op] = (), depth: int = 0
) -> Body:
  """Builds a body from operations on values, which this sorts by dependence.

  Args:
    placed: Each operation, with the scopes that it belongs in. Their own bodies
      are ignored. The order is kept as far as dependences allow.
    late: Operations to put after everything that does not need them.
    depth: How many scopes of each path are outside the body.
  """
  groups: dict[Op | Scope, list[tuple[Path, Op]]] = {}
  for path, op in placed:
    # A scope stands where its last operation does.
    item = path[depth] if len(path) > depth else op
    groups[item] = groups.pop(item, [])
    groups[item].append((path, op))
  items = list(groups)
  last_writer: dict[Array, int] = {}
  needs: list[set[int]] = [set() for _ in items]
  for n, members in enumerate(groups.values()):
    for array in (x for _, op in members for x in op.writes):
      needs[n].add(last_writer.get(array, n))
      last_writer[array] = n
  followers = collections.defaultdict(list)
  for n, (item, members) in enumerate(groups.items()):
    reads = [x for path, op in members for x in op.reads]
    reads += [x for path, _ in members for s in path[depth:] for x in s.reads]
    if not isinstance(item, Carry):  # It reads the values of earlier steps.
      needs[n].update(last_writer.get(array, n) for array in reads)
    needs[n].discard(n)
    for earlier in needs[n]:
      followers[earlier].append(n)

  def priority(n: int) -> tuple[bool, int]:
    return any(op in late for _, op in groups[items[n]]), n

  ready = sorted(priority(n) for n in range(len(items)) if not needs[n])
  body: list[Op | Scope] = []
  while ready:
    _, n = heapq.heappop(ready)
    if isinstance(item := items[n], Scope):
      item = item.replace(body=nested(groups[item], late, depth + 1))
    body.append(item)
    for follower in followers[n]:
      needs[follower].remove(n)
      if not needs[follower]:
        heapq.heappush(ready, priority(follower))
  assert len(body) == len(items), "The operations depend on each other."
  return tuple(body)
