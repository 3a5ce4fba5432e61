"""Branches, loops and calls, arranged so that no element affects another."""

from collections.abc import Callable, Sequence

from ... import ir
from ...ir.expression import select
from ...ir.expression import U64
from ...ir.expression import Value
from .. import llvm_ir
from ..memory import Pointer
from .intrinsics import as_vector

_TRIPS = 12  # A guess at how often a series' loop runs.

_Formula = Callable[..., Value]


def _any(condition: Value) -> str:
  x = as_vector(condition)
  return x.builder.any(x).name


def _mapped(
  formula: _Formula, like: Sequence[Value], width: int
) -> llvm_ir.Function:
  """Returns the module's one function that maps `formula` over arrays.

  Its arguments are the result's address, each operand's, and the number of
  vectors of `width` elements. So one copy serves callers of every width.
  """
  module, dtype = as_vector(like[0]).builder.module, like[0].dtype
  name = f"@{formula.__name__.strip('_')}.{dtype}.{width}"
  if name not in module.shared_functions:
    arrays = ["%out", *(f"%in{n}" for n in range(len(like)))]
    header = f"internal void {name}(ptr {', ptr '.join(arrays)}, i64 %count)"
    f = module.shared_functions[name] = module.function(header, "noinline")
    with f.repeat(llvm_ir.Vector(f, U64, 1, "%count")) as trip:
      to, *sources = (
        Pointer(f, dtype, x) + (trip * width).name for x in arrays
      )
      to.store(as_vector(formula(*(x.load(width, 1) for x in sources))), 1)
    f.emit("ret void")
  return module.shared_functions[name]


def outlined(formula: _Formula, *args: Value, scalar: bool = False) -> Value:
  """Returns `formula(*args)`, whose code the module holds only once.

  Args:
    formula: A function whose name no other formula has.
    *args: Floats of the result's dtype.
    scalar: Whether to work on one element at a time. That compiles fastest.
  """
  x = as_vector(args[0])
  f = x.builder
  width = max(f.module.target.vector_bytes // x.dtype.itemsize, 1)
  if scalar or x.width == 1:
    width = 1
  count = ir.ceil_div(x.width, width)
  # Repeating the last element fills a vector without making a loop longer.
  picks = [min(i, x.width - 1) for i in range(count * width)]
  padded = [f.shuffle(picks, as_vector(arg)) for arg in args]
  slots = [f.slot(padded[0].type) for _ in range(len(args) + 1)]
  for arg, slot in zip(padded, slots[1:]):
    f.emit(f"store {arg}, ptr {slot}, align 64")
  pointers = "".join(f"ptr {slot}, " for slot in slots)
  callee = _mapped(formula, args, width)
  f.emit(f"call {callee.name}({pointers}i64 {count})")
  f.cost += f.frequency * callee.cost
  return f.vector(x.dtype, x.width, f"load {x.type}, ptr {slots[0]}, align 64")


def rarely(
  condition: Value,
  formula: _Formula,
  args: Sequence[Value],
  otherwise: Value,
  scalar: bool = True,
) -> Value:
  """Returns `select(condition, formula(*args), otherwise)`, lazily.

  `formula` is `outlined`. It also sees elements for which `condition` is false.
  """
  usual = as_vector(otherwise)
  f = usual.builder
  rare, join = f.fresh("rare"), f.fresh("join")
  f.module.declare("declare i1 @llvm.expect.i1(i1, i1)")
  taken = f.compute(f"call i1 @llvm.expect.i1(i1 {_any(condition)}, i1 false)")
  f.emit(f"br i1 {taken}, label %{rare}, label %{join}")
  before = f.block
  f.start(rare, frequency=0)
  special = outlined(formula, *args, scalar=scalar)
  mended = as_vector(select(condition, special, usual))
  f.emit(f"br label %{join}")
  f.start(join)
  sources = f"[{usual.name}, %{before}], [{mended.name}, %{rare}]"
  return f.vector(usual.dtype, usual.width, f"phi {usual.type} {sources}")


def while_loop(
  condition: Callable[..., Value],
  step: Callable[..., Sequence[Value]],
  *initial: Value,
) -> Sequence[Value]:
  """Applies `step` to each element of a state while `condition` holds of it."""
  vectors = [as_vector(x) for x in initial]
  f = vectors[0].builder
  slots = [f.slot(x.type) for x in vectors]
  test, body, done = map(f.fresh, ("test", "repeat", "done"))
  for x, slot in zip(vectors, slots):
    f.emit(f"store {x}, ptr {slot}, align 64")
  f.emit(f"br label %{test}")
  f.start(test, _TRIPS)
  state = [
    f.vector(x.dtype, x.width, f"load {x.type}, ptr {slot}, align 64")
    for x, slot in zip(vectors, slots)
  ]
  active = condition(*state)
  f.emit(f"br i1 {_any(active)}, label %{body}, label %{done}")
  f.start(body, _TRIPS)
  for new, old, slot in zip(step(*state), state, slots, strict=True):
    f.emit(f"store {select(active, new, old)}, ptr {slot}, align 64")
  f.emit(f"br label %{test}")
  f.start(done)
  return state
