"""What the GPU threads that share a task can do together.

The code calls functions that it does not define. `gpu/call.py` defines them for
a GPU, and the tests define them for the host.
"""

from typing import Any

from ..ir import expression
from ..ir.expression import BOOL
from ..ir.expression import U32
from ..ir.expression import U64
from .llvm_ir import Function
from .memory import Pointer

WARP = 32
# A block's shared memory starts with a 64-bit word for each of its warps, for
# reductions. The team's arrays follow.
REDUCTION_BYTES = 8 * WARP


def thread_index(f: Function) -> Any:
  return f.vector(U32, 1, "call i32 @thread_index()")


def block_index(f: Function) -> Any:
  return f.vector(U32, 1, "call i32 @block_index()")


def shared_memory(f: Function) -> str:
  return f.compute("call ptr @shared_memory()")


def barrier(f: Function) -> None:
  f.emit("call void @barrier()")


def _exchanged(x: Any, distance: int, members: Any) -> Any:
  """Returns the `x` of the thread whose index differs by `distance`'s bits."""
  if x.dtype.itemsize == 8:
    bits = x.bitcast(U64)
    low, high = (
      _exchanged(half.convert(U32), distance, members).convert(U64)
      for half in (bits, bits >> 32)
    )
    return (low | (high << 32)).bitcast(x.dtype)
  word = x.bitcast(U32) if x.dtype.itemsize == 4 else x.convert(U32)
  text = f"call i32 @exchange({members}, {word}, i32 {distance})"
  other = x.builder.vector(U32, 1, text)
  if x.dtype.itemsize == 4:
    return other.bitcast(x.dtype)
  return other.ne(0) if x.dtype == BOOL else other.convert(x.dtype)


def across_warp(x: Any, combine: str, bits: int, members: Any) -> Any:
  """Reduces a scalar over the threads whose indices differ only in `bits`.

  Neighbours combine first. Every thread gets the same result.

  Args:
    x: This thread's term.
    combine: A commutative function.
    bits: A mask below `WARP`.
    members: A bit for each thread of the warp that makes this call too.
  """
  for distance in (1 << n for n in range(bits.bit_length()) if bits >> n & 1):
    x = expression.apply(combine, x, _exchanged(x, distance, members))
  return x


class Team:
  """The threads of a task: part of a warp, a warp, or a whole block."""

  def __init__(self, f: Function, size: int) -> None:
    self._f, self.size, self.thread = f, size, thread_index(f)

  def reduce(self, x: Any, combine: str, bits: int) -> Any:
    """As `across_warp`. If `bits` go past a warp, they are all the team's."""
    f, thread, warps = self._f, self.thread, self.size // WARP
    members: Any = f.full((1 << min(self.size, WARP)) - 1, U32, 1)
    if self.size < WARP:
      members <<= thread & (WARP - self.size)
    x = across_warp(x, combine, bits % WARP, members)
    if bits < WARP:
      return x
    shared = Pointer(f, x.dtype, shared_memory(f))
    barrier(f)  # Other threads may still be reading the last reduction's words.
    with f.when((thread & (WARP - 1)).eq(0).name):
      (shared + (thread >> 5).convert(U64).name).store(x, 1)
    barrier(f)
    x = (shared + (thread & (warps - 1)).convert(U64).name).load(1, 0)
    return across_warp(x, combine, warps - 1, members)
