"""Writes a nest as an LLVM function that runs one task."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import math
from typing import Any

from . import expression
from . import library
from . import llvm_ir
from . import memory
from . import vectorise
from .allocate import Allocation
from .allocate import CACHE_LINE
from .allocate import Storage
from .llvm_ir import Vector
from .memory import Pointer
from .nest import Chunks
from .nest import For
from .nest import Nest
from .nest import Node
from .program import Access
from .program import Array
from .program import Axis
from .program import Clock
from .program import clocks
from .program import Home
from .program import Offset
from .program import Op
from .program import Order

# An i64: a constant, or the name of a value.
Integer = int | str

# A task walks a short run of each step's slice and then jumps, which the CPU's
# prefetcher cannot follow unless the slices are smaller than this.
_PREFETCHED_STRIDE = 512
# How far ahead to ask for memory.
_PREFETCH_BYTES = 2048
_MAX_PREFETCH_STEPS = 8

_FOLDED = {
  "add": lambda a, b: a + b,
  "sub": lambda a, b: a - b,
  "mul": lambda a, b: a * b,
  "udiv": lambda a, b: a // b,
  "urem": lambda a, b: a % b,
}


class _Task:
  """Emits the body of one task."""

  def __init__(
    self,
    function: llvm_ir.Function,
    nest: Nest,
    allocation: Allocation,
    outside: Mapping[Array, str],
  ) -> None:
    self._f, self._nest, self._places = function, nest, allocation.places
    self._bases = dict(outside)
    for array, place in self._places.items():
      if place.storage is Storage.STACK:
        self._bases[array] = function.slot(f"[{place.nbytes} x i8]")
      elif place.storage is Storage.SCRATCH:
        self._bases[array] = function.compute(
          f"getelementptr inbounds i8, ptr %scratch, i64 {place.offset}"
        )
    self._registers: dict[Array, Vector] = {}
    # Where the task's share of an axis begins, and how long it is.
    self._origins: dict[Axis, Integer] = {}
    self._counts: dict[Axis, Integer] = {}
    # How far each enclosing loop is into that share, and the vector loops.
    self._positions: dict[Axis, Integer] = {}
    self._widths: dict[Axis, int] = {}
    # The width of each enclosing loop's whole vectors.
    self._steps: dict[Axis, int] = {}
    self._find_blocks()

  def _integer(self, name: str, a: Integer, b: Integer) -> Integer:
    if isinstance(a, int) and isinstance(b, int):
      return _FOLDED[name](a, b)
    if name == "add" and 0 in (a, b):
      return b if a == 0 else a
    if name in ("mul", "udiv") and b == 1:
      return a
    flags = " nsw" * (name in ("add", "sub", "mul"))
    return self._f.compute(f"{name}{flags} i64 {a}, {b}")

  def _share(self, total: Integer, start: Integer, size: int) -> Integer:
    """Returns the length of the piece that begins at `start`."""
    if isinstance(total, int) and (total % size == 0 or total < size):
      return min(total, size)
    left = self._integer("sub", total, start)
    short = self._f.compute(f"icmp slt i64 {left}, {size}")
    return self._f.compute(f"select i1 {short}, i64 {left}, i64 {size}")

  def _find_blocks(self) -> None:
    stage, task = self._nest.stage, "%task"
    # Neighbouring tasks take neighbouring memory.
    order = [stage.program.time, *stage.lanes]
    for axis in sorted(stage.blocks, key=order.index, reverse=True):
      numbers, size = stage.numbers[axis], stage.blocks[axis]
      self._origins[numbers] = self._integer("urem", task, numbers.size)
      task = str(self._integer("udiv", task, numbers.size))
      self._origins[axis] = self._integer("mul", self._origins[numbers], size)
      self._counts[axis] = self._share(axis.size, self._origins[axis], size)

  # Control flow.

  @contextlib.contextmanager
  def _when(self, condition: str) -> Iterator[None]:
    f = self._f
    then, done = f.fresh("then"), f.fresh("done")
    f.emit(f"br i1 {condition}, label %{then}, label %{done}")
    f.start(then)
    yield
    f.emit(f"br label %{done}")
    f.start(done)

  @contextlib.contextmanager
  def _repeat(self, trips: Integer, reverse: bool) -> Iterator[Integer]:
    if trips == 1:
      yield 0
      return
    f = self._f
    counter, head = f.slot("i64"), f.fresh("loop")
    f.emit(f"store i64 0, ptr {counter}")
    f.emit(f"br label %{head}")
    f.start(head)
    trip = f.compute(f"load i64, ptr {counter}")
    body, done = f.fresh("body"), f.fresh("done")
    more = f.compute(f"icmp slt i64 {trip}, {trips}")
    f.emit(f"br i1 {more}, label %{body}, label %{done}")
    f.start(body)
    last = self._integer("sub", trips, 1)
    yield self._integer("sub", last, trip) if reverse else trip
    f.emit(f"store i64 {self._integer('add', trip, 1)}, ptr {counter}")
    f.emit(f"br label %{head}")
    f.start(done)

  def run(self, body: Sequence[Node]) -> None:
    for node in body:
      if isinstance(node, For):
        self._for(node)
      elif isinstance(node, Chunks):
        self._chunks(node)
      elif node.name in ("product", "pack"):
        self._call_library(node)
      elif node.name == "scatter":
        self._scatter(node)
      elif len(self._widths) == 2:
        self._transpose(node)
      else:
        self._store(node, self._compute(node))

  def _chunks(self, node: Chunks) -> None:
    program, size = self._nest.stage.program, self._nest.chunk
    time = program.time
    origin, count = (
      self._origins.get(time, 0),
      self._counts.get(time, time.size),
    )
    trips = self._integer("udiv", self._integer("add", count, size - 1), size)
    with self._repeat(trips, program.time.reverse) as number:
      start = self._integer("mul", number, size)
      self._origins[time] = self._integer("add", origin, start)
      self._counts[time] = self._share(count, start, size)
      self.run(node.body)

  def _at(self, node: For, position: Integer, width: int) -> None:
    self._positions[node.axis], self._steps[node.axis] = position, node.width
    if node.width > 1:
      self._widths[node.axis] = width
    self.run(node.body)
    del self._positions[node.axis]
    self._widths.pop(node.axis, None)

  def _for(self, node: For) -> None:
    count = self._counts.get(node.axis, node.axis.size)
    trips = self._integer("udiv", count, node.width)
    if node.unrolled:
      assert isinstance(trips, int)
      for n in range(trips)[:: -1 if node.reverse else 1]:
        self._at(node, n * node.width, node.width)
    else:
      with self._repeat(trips, node.reverse) as trip:
        self._at(node, self._integer("mul", trip, node.width), node.width)
    # Only the last block or chunk has a rest, so its width is known.
    if rest := node.axis.size % node.width:
      end = self._integer("mul", trips, node.width)
      with self._when(self._f.compute(f"icmp ne i64 {end}, {count}")):
        self._at(node, end, rest)

  # Memory.

  def _locate(self, access: Access) -> tuple[Pointer, dict[Axis, int]]:
    """Returns the first element, and the stride along each of the op's axes."""
    array = access.array
    place = self._places.get(array)
    if place:
      strides = place.strides
    else:
      sizes = [axis.size for axis in array.axes]
      strides = tuple(math.prod(sizes[n + 1 :]) for n in range(len(sizes)))
    steps: dict[Axis, int] = {}
    constant, terms = 0, []
    for own, index, stride in zip(array.axes, access.indices, strides):
      constant += index.offset * stride
      for axis, factor in index.terms:
        steps[axis] = steps.get(axis, 0) + factor * stride
        if place and own in place.folded:
          continue
        position = self._positions.get(axis, 0)
        if own in self._nest.slots:
          whole = self._steps.get(axis) == own.size
          position = 0 if whole else self._integer("urem", position, own.size)
        origin = 0 if place else self._origins.get(axis, 0)
        terms += [(origin, factor * stride), (position, factor * stride)]
    pointer = Pointer(self._f, array.dtype, self._bases[array])
    for value, stride in terms:
      if isinstance(value, int):
        constant += value * stride
      else:
        pointer += self._integer("mul", value, stride)
    return pointer + constant, steps

  def _prefetch(
    self, array: Array, at: Pointer, steps: Mapping[Axis, int]
  ) -> None:
    """Asks for the vectors that a later step will touch in place of these."""
    # Of the loops that the array is sliced by, the innermost moves on soonest.
    clock = next((c for c in reversed(clocks(steps)) if c in steps), None)
    size = array.dtype.itemsize
    if array.home is Home.TASK or clock is None or clock in self._widths:
      return
    if not self._widths or steps[clock] * size < _PREFETCHED_STRIDE:
      return
    axes = (a for a in steps if not isinstance(a, Clock))
    share = size * math.prod(map(self._nest.extent, axes))
    ahead = min(-(-_PREFETCH_BYTES // share), _MAX_PREFETCH_STEPS)
    start = steps[clock] * (-ahead if clock.reverse else ahead)
    offsets = [0]
    for axis, width in self._widths.items():
      offsets = [
        x + i * steps.get(axis, 0) for x in offsets for i in range(width)
      ]
    per_line = CACHE_LINE // size
    for line in sorted({offset // per_line for offset in offsets}):
      at.prefetch(start + line * per_line, to_read=array.home is Home.OPERAND)

  def _vector(self) -> tuple[Axis | None, int]:
    return next(iter(self._widths.items()), (None, 1))

  def _load(self, access: Access) -> Vector:
    axis, width = self._vector()
    if access.array not in self._bases:
      return memory.splat(self._registers[access.array], width)
    pointer, steps = self._locate(access)
    self._prefetch(access.array, pointer, steps)
    return pointer.load(width, steps.get(axis, 0))  # type: ignore[arg-type]

  @contextlib.contextmanager
  def _if_owner(self, op: Op) -> Iterator[None]:
    """Leaves a store that several tasks would make to the first of them."""
    number: Integer = 0
    if op.result.array.home is not Home.TASK:
      keys = set(op.result.keys())
      for axis, numbers in self._nest.stage.numbers.items():
        if axis not in keys and numbers not in keys:
          number = self._integer("add", number, self._origins[numbers])
    if number == 0:
      yield
    else:
      with self._when(self._f.compute(f"icmp eq i64 {number}, 0")):
        yield

  def _store(self, op: Op, x: Any) -> None:
    if op.result.array not in self._bases:
      self._registers[op.result.array] = x
      return
    pointer, steps = self._locate(op.result)
    with self._if_owner(op):
      self._prefetch(op.result.array, pointer, steps)
      pointer.store(x, steps.get(self._vector()[0], 0))  # type: ignore[arg-type]

  def _transpose(self, op: Op) -> None:
    to, to_steps = self._locate(op.result)
    source, steps = self._locate(op.operands[0])
    # With a stride of 1 along both, one of them is a single element.
    columns, rows = sorted(
      self._widths, key=lambda a: (steps[a] != 1, to_steps[a] == 1)
    )
    sizes = self._widths[rows], self._widths[columns]
    with self._if_owner(op):
      self._prefetch(op.operands[0].array, source, steps)
      self._prefetch(op.result.array, to, to_steps)
      memory.transpose(to, to_steps[columns], source, steps[rows], *sizes)

  def _indexed(self, op: Op, access: Access) -> list[tuple[Pointer, int, int]]:
    """Returns the pointer, width and stride of each run that offsets name."""
    axis, width = self._vector()
    first, steps = self._locate(access)
    stride = steps.get(axis, 0)  # type: ignore[arg-type]
    offsets = {
      self._load(op.operands[key.operand]).convert(expression.I64): step
      for key, step in steps.items()
      if isinstance(key, Offset)
    }
    apart = vectorise.one_at_a_time(op, axis)
    runs = []
    for i in range(width if apart else 1):
      pointer = first + i * stride
      for offset, step in offsets.items():
        pointer += self._integer("mul", self._f.shuffle([i], offset).name, step)  # type: ignore[arg-type]
      runs.append((pointer, 1 if apart else width, stride))
    return runs

  def _gather(self, op: Op) -> Vector:
    runs = self._indexed(op, op.operands[0])
    return memory.packed([at.load(width, stride) for at, width, stride in runs])

  def _scatter(self, op: Op) -> None:
    new, valid = map(self._load, op.operands[:2])
    update: Any = new.convert(op.result.array.dtype)
    for i, (at, width, stride) in enumerate(self._indexed(op, op.result)):
      x, mask = (
        v if v.width == width else self._f.shuffle([i], v)
        for v in (update, valid)
      )
      old = at.load(width, stride)
      if op.detail.combine != "set":
        x = expression.apply(op.detail.combine, old, x)  # type: ignore[assignment]
      at.store(expression.select(mask, x, old), stride)  # type: ignore[arg-type]

  def _call_library(self, op: Op) -> None:
    located = list(map(self._locate, op.accesses))
    counts = {
      axis: 1 if axis in self._positions else self._counts.get(axis, axis.size)
      for axis in op.detail.axes
    }
    library.call(self._f, op, located, counts)

  # Arithmetic.

  def _compute(self, op: Op) -> Any:
    dtype, width = op.result.array.dtype, self._vector()[1]
    if op.name == "constant":
      return self._f.full(op.detail, dtype, width)
    if op.name == "iota":
      return self._iota(op.axes[0], width).convert(dtype)
    if op.name == "fold":
      return self._fold(op).convert(dtype)
    if op.name == "gather":
      return self._gather(op)
    args = list(map(self._load, op.operands))
    if op.name == "copy":
      return args[0]
    if op.name == "accumulate":
      total = self._load(op.result)
      args = [x.convert(dtype) for x in args]  # type: ignore[misc]
      name = "muladd" if len(args) == 2 else op.detail.combine
      return expression.apply(name, *args, total)
    if op.name == "convert":
      return args[0].convert(dtype)
    return self._f.record(op.name, args, op.detail)

  def _iota(self, axis: Axis, width: int) -> Any:
    first = self._integer(
      "add", self._origins.get(axis, 0), self._positions[axis]
    )
    x = memory.splat(Vector(self._f, expression.I64, 1, str(first)), width)
    if width == 1:
      return x
    steps = ", ".join(f"i64 {i}" for i in range(width))
    return x + Vector(self._f, expression.I64, width, f"<{steps}>")

  def _fold(self, op: Op) -> Any:
    """Combines an accumulator's slots by halves, however they lie."""
    (access,), (combine, order) = op.operands, op.detail
    array = access.array
    if not array.axes or array.axes[-1] not in self._nest.slots:
      return self._load(access)
    pointer, steps = self._locate(access)
    count, stride = array.axes[-1].size, self._places[array].strides[-1]
    axis, width = self._vector()
    total: Any
    if axis is None:
      total = pointer.load(count, stride)
      while half := total.width // 2:
        halves = range(half), range(half, 2 * half)
        total = expression.apply(
          combine, *(self._f.shuffle(h, total) for h in halves)
        )
    else:
      terms: list[Any] = [
        (pointer + i * stride).load(width, steps[axis]) for i in range(count)
      ]
      while half := len(terms) // 2:
        terms = [
          expression.apply(combine, *pair) for pair in zip(terms, terms[half:])
        ]
      (total,) = terms
    return total + 0.0 if (combine, order) == ("add", Order.TREE) else total


def emit(
  module: llvm_ir.Module,
  name: str,
  nest: Nest,
  allocation: Allocation,
  shared: Mapping[Array, int],
) -> None:
  """Adds the entry point `name`, as `cpu_call` describes it.

  Args:
    module: The kernel.
    name: The function's name.
    nest: The task.
    allocation: Where its own arrays are.
    shared: The offset of each array that stages share.
  """
  program = nest.stage.program
  entry = module.function(
    f"void @{name}(ptr %buffers, i64 %task, ptr %shared, ptr %scratch, ptr %library)"
  )
  buffers = [buffer.array for buffer in (*program.operands, *program.results)]
  pointers = {}
  for array in dict.fromkeys(
    x.array for op in program.ops for x in op.accesses
  ):
    if array.home is Home.SHARED:
      text = f"getelementptr i8, ptr %shared, i64 {shared[array]}"
      pointers[array] = entry.compute(text)
    elif array.home is not Home.TASK:
      text = f"getelementptr ptr, ptr %buffers, i64 {buffers.index(array)}"
      pointers[array] = entry.compute(f"load ptr, ptr {entry.compute(text)}")

  # Only parameters can be declared not to overlap, hence a second function.
  names = {array: f"%array{n}" for n, array in enumerate(pointers)}
  passed = "".join(f", ptr {pointer}" for pointer in pointers.values())
  taken = "".join(f", ptr noalias {name}" for name in names.values())
  entry.emit(
    f"call void @{name}_task(i64 %task, ptr %library, ptr %scratch{passed})"
  )
  entry.emit("ret void")
  parameters = f"i64 %task, ptr %library, ptr noalias align 64 %scratch{taken}"
  task = module.function(
    f"internal void @{name}_task({parameters})", "noinline"
  )
  _Task(task, nest, allocation, names).run(nest.body)
  task.emit("ret void")
