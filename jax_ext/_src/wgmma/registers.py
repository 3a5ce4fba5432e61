"""Moves between FragmentedArrays and the 32-bit registers of inline PTX."""

from collections.abc import Sequence

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm
from jaxlib.mlir.dialects import vector
import numpy as np

from .. import compat

_PTX_NAMES = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}


def i32() -> ir.Type:
  return ir.IntegerType.get_signless(32)


def type_name(element: ir.Type, signed: bool | None) -> str:
  """Returns PTX's name for an element type."""
  if isinstance(element, ir.IntegerType):
    return f"{'u' if signed is False else 's'}{element.width}"
  return _PTX_NAMES.get(str(element), str(element))


def tiles(array: mgpu.FragmentedArray) -> np.ndarray:
  """Returns a copy of the registers, as [row tile, column tile, register].

  In all of wgmma's layouts a tile has 64 rows, and a row of tiles flattens to
  the order in which the instruction lists its registers.
  """
  return array.registers.reshape(*array.registers.shape[:2], -1).copy()


def rebuild(
  like: mgpu.FragmentedArray, values: np.ndarray
) -> mgpu.FragmentedArray:
  """Undoes `tiles`."""
  return jax.tree.unflatten(jax.tree.structure(like), list(values.flat))


def to_word(register: ir.Value, word: ir.Type) -> ir.Value:
  """Returns a vector of 32 bits as a scalar of type `word`."""
  single = vector.bitcast(ir.VectorType.get((1,), word), register)
  return llvm.extractelement(single, mgpu.c(0, i32()))


def from_word(word: ir.Value, register: ir.Type) -> ir.Value:
  """Undoes `to_word`."""
  single = vector.broadcast(ir.VectorType.get((1,), word.type), word)
  return vector.bitcast(register, single)


def emit(text: str) -> None:
  """Emits a warpgroup-wide instruction that has no operands."""
  compat.convergent_asm(None, [], text, "")


def fence(words: Sequence[ir.Value]) -> list[ir.Value]:
  """Like `wgmma_fence`, for several i32 values."""
  count = len(words)
  pinned = compat.convergent_asm(
    llvm.StructType.get_literal([i32()] * count),
    list(words),
    "",
    ",".join(["=r"] * count + [str(i) for i in range(count)]),
  )
  emit("wgmma.fence.sync.aligned;")
  return [llvm.extractvalue(i32(), pinned, [i]) for i in range(count)]


def _spread_tf32(words: np.ndarray) -> np.ndarray:
  """Turns tiles of WGMMA_LAYOUT into the instruction's layout for tf32.

  Four threads share 8 columns of a row. Thread q has columns 2q and 2q + 1, and
  needs q and q + 4. Two shuffles do it, if threads 2 and 3 send in the opposite
  order to 0 and 1.
  """
  const = lambda x: mgpu.c(x, i32())
  thread = mgpu.thread_idx()
  bit = lambda mask: arith.andi(thread, const(mask))
  is_set = lambda mask: arith.cmpi(arith.CmpIPredicate.ne, bit(mask), const(0))
  odd, upper = is_set(1), is_set(2)
  # The lane that has column q, or q + 4 for an odd q.
  source = arith.ori(
    arith.ori(bit(0b11100), arith.shrui(bit(2), const(1))),
    arith.shli(bit(1), const(1)),
  )
  sources = (source, arith.xori(source, const(2)))

  def swap_if(flag: ir.Value, x: ir.Value, y: ir.Value) -> list[ir.Value]:
    return [arith.select(flag, y, x), arith.select(flag, x, y)]

  def shuffle(word: ir.Value, lane: ir.Value) -> ir.Value:
    text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return compat.convergent_asm(i32(), [word, lane], text, "=r,r,r")

  spread = np.empty_like(words)
  for i, j, half in np.ndindex(*words.shape[:2], 2):
    sent = swap_if(upper, *words[i, j, 2 * half : 2 * half + 2])
    low, high = swap_if(odd, *map(shuffle, sent, sources))
    spread[i, j, half], spread[i, j, 2 + half] = low, high
  return spread


def operand_words(a: mgpu.FragmentedArray, itemsize: int) -> np.ndarray:
  """Returns A's fenced registers, as [row tile, instruction along K, 4]."""
  scalar_layout = compat.scalar_accumulator_layout()
  if itemsize == 4 and a.layout == mgpu.WGMMA_LAYOUT:
    a = a.to_layout(scalar_layout)
  name, layout = {
    1: ("WGMMA_LAYOUT_8BIT", mgpu.WGMMA_LAYOUT_8BIT),
    2: ("WGMMA_LAYOUT", mgpu.WGMMA_LAYOUT),
    4: ("WGMMA_LAYOUT", scalar_layout),
  }[itemsize]
  if a.layout != layout:
    raise ValueError(
      f"wgmma: a has layout {a.layout}, but {8 * itemsize}-bit elements in "
      f"registers must have {name}."
    )
  words = np.frompyfunc(lambda r: to_word(r, i32()), 1, 1)(tiles(a))
  if itemsize == 4:
    words = _spread_tf32(words)
  fenced = np.array(fence(list(words.flat)), dtype=object)
  return fenced.reshape(len(words), -1, 4)
