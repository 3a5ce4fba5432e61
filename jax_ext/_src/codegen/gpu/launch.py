"""Emits a GPU kernel around some nests, each of which has its own blocks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .. import ir
from ..errors import Unsupported
from ..ir.expression import U32
from ..ir.expression import U64
from ..llvm import emit
from ..llvm import llvm_ir
from ..llvm import loops
from ..llvm import team
from ..llvm.math.expansions import EXPANSIONS
from ..llvm.memory import Pointer
from ..passes.allocate import Allocation
from ..target import GPU
from . import denormals

MAX_BLOCKS = 2**31 - 1
# A kernel may have 32,764 bytes of parameters, and each array takes a pointer.
MAX_ARRAYS = 32_764 // 8
# XLA aligns every buffer to this many bytes at least.
ALIGNMENT = 16
# A thread's scratch is local memory, of which it may have this much.
MAX_LOCAL_BYTES = 16 << 10
# A kernel may declare this much shared memory on every GPU.
MAX_SHARED_BYTES = 48 << 10
# The size of a block whose teams are warps or less.
BLOCK_THREADS = 128
# Up to this many warps, each is a block, so that they spread over the device.
_FEW_WARPS = 1024
# Positions below this, and those a block beyond them, fit 31 bits.
_MAX_NARROW_SIZE = 2**30


class Launch(NamedTuple):
  """One kernel.

  Attributes:
    text: LLVM IR with the function `void @thread`, which takes a pointer to
      each operand and then to each result.
    threads: The number in a block.
    aliases: For an operand, the result that is the same memory.
    local_bytes: The size of a thread's own arrays that are not in registers.
    shared_bytes: The size of a block's shared memory.
  """

  text: str
  blocks: int
  threads: int
  operands: Sequence[ir.Array]
  results: Sequence[ir.Array]
  aliases: Mapping[int, int]
  local_bytes: int
  shared_bytes: int

  @property
  def num_arrays(self) -> int:
    return len(self.operands) + len(self.results)

  def __str__(self) -> str:
    return self.text


def _block_size(nests: Sequence[ir.Program], team_bytes: int) -> int:
  if (largest := max(nest.team for nest in nests)) > team.WARP or team_bytes:
    return largest  # A barrier holds a whole block.
  threads = sum(nest.tasks * nest.team for nest in nests)
  return BLOCK_THREADS if threads > _FEW_WARPS * team.WARP else team.WARP


def _check(needed: int, most: int, what: str) -> None:
  if needed > most:
    raise Unsupported(what.format(needed, most))


def launch(
  allocations: Sequence[Allocation], overwritten: Mapping[ir.Array, ir.Array]
) -> Launch:
  """Returns the kernel, or raises `Unsupported`.

  Args:
    allocations: Nests that may run in any order.
    overwritten: For a result, the operand whose memory it takes.
  """
  nests = [x.nest for x in allocations]
  arrays = {x: 0 for nest in nests for x in nest.arrays if not x.is_private}
  written = {x for nest in nests for op in nest.ops for x in op.writes}
  operands = [x for x in arrays if x not in written]
  results = [x for x in arrays if x in written]
  team_bytes = max(x.team_bytes for x in allocations)
  shared = team.REDUCTION_BYTES + team_bytes
  size = _block_size(nests, team_bytes)
  counts = [ir.ceil_div(nest.tasks, size // nest.team) for nest in nests]
  local_bytes = max(x.scratch_bytes for x in allocations)
  _check(
    len(arrays), MAX_ARRAYS, "a kernel needs {} arrays, and a GPU takes {}"
  )
  _check(sum(counts), MAX_BLOCKS, "it needs {} blocks, and a GPU takes {}")
  _check(
    local_bytes, MAX_LOCAL_BYTES, "a thread needs {} bytes, and may have {}"
  )
  _check(shared, MAX_SHARED_BYTES, "a block needs {} bytes, and may have {}")

  pairs = {overwritten[x]: x for x in results if x in overwritten}
  assert not pairs or not any(nest.repeats_stores for nest in nests)
  overlap = {*pairs, *pairs.values()}
  names = {x: f"%array{n}" for n, x in enumerate([*operands, *results])}
  parameters = ", ".join(
    f"ptr{' noalias' * (array not in overlap)} align {ALIGNMENT} {name}"
    for array, name in names.items()
  )
  module = llvm_ir.Module(GPU, denormals.flushing(EXPANSIONS))
  header = f"internal void @thread({parameters})"
  f = module.function(header, "alwaysinline convergent")
  f.emit(f"%scratch = alloca [{local_bytes} x i8], align 64")
  bases = {x: Pointer(f, x.dtype, name, ALIGNMENT) for x, name in names.items()}
  sizes = [ir.volume(x.axes) for x in arrays] + [sum(counts) * size]
  sizes += [loop.axis.size for nest in nests for loop in nest.loops]
  dtype = U32 if max(sizes) <= _MAX_NARROW_SIZE else U64
  thread, block = team.thread_index(f).convert(dtype), team.block_index(f)
  for allocation, nest, count in zip(allocations, nests, counts):
    task = block.convert(dtype) * (size // nest.team)
    task += loops.quotient(thread, nest.team)
    with f.when(((block < count) & (task < nest.tasks)).name):
      emit.emit(f, allocation, bases, task)
    block -= count  # Before the next nest's first block, this wraps around.
  f.emit("ret void")
  aliases = {operands.index(x): results.index(y) for x, y in pairs.items()}
  return Launch(
    str(module),
    sum(counts),
    size,
    operands,
    results,
    aliases,
    local_bytes,
    shared,
  )
