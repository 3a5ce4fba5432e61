"""Emits a matrix product as a sequence of wgmma instructions."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm
import numpy as np

from .. import compat
from . import descriptors
from . import isa
from . import registers
from .accumulator import WGMMAAccumulator

Operand = mgpu.FragmentedArray | ir.Value
Flag = bool | ir.Value | mgpu.FragmentedArray

_SHARED = "#gpu.address_space<workgroup>"


@dataclasses.dataclass(frozen=True)
class _Source:
  """An operand: `arguments(rows or columns, k)` goes in an instruction."""

  mn: int
  k: int
  transposed: bool
  arguments: Callable[[range, int], Sequence[ir.Value]]


def _element_type(name: str, operand: Any) -> ir.Type:
  if name == "a" and isinstance(operand, mgpu.FragmentedArray):
    return operand.mlir_dtype
  kind = getattr(operand, "type", type(operand))
  if not isinstance(kind, ir.MemRefType) or str(kind.memory_space) != _SHARED:
    other = " or a FragmentedArray" if name == "a" else ""
    raise ValueError(
      f"wgmma: {name} is a {kind}, but it must be a memref in shared "
      f"memory{other}."
    )
  return kind.element_type


def _types(
  acc: mgpu.FragmentedArray,
  a: Operand,
  b: ir.Value,
  a_signed: bool | None,
  b_signed: bool | None,
) -> isa.Types:
  if isinstance(a, mgpu.FragmentedArray):
    if a_signed not in (None, a.is_signed):
      raise ValueError(
        f"wgmma: a_signed={a_signed}, but a has is_signed={a.is_signed}."
      )
    a_signed = a.is_signed
  names = []
  for name, operand, signed in (("a", a, a_signed), ("b", b, b_signed)):
    element = _element_type(name, operand)
    if signed is not None and not isinstance(element, ir.IntegerType):
      raise ValueError(
        f"wgmma: {name}_signed={signed}, but it must be None for {element}."
      )
    ptx_name = registers.type_name(element, signed)
    names.append("tf32" if ptx_name == "f32" else ptx_name)
  types = isa.Types(registers.type_name(acc.mlir_dtype, acc.is_signed), *names)
  if {a_signed, b_signed} == {False, None}:
    raise ValueError(
      "wgmma: one operand is unsigned, and a memref does not record whether "
      f"the other is. Pass {'a' if a_signed is None else 'b'}_signed=True or "
      "False."
    )
  return types


def _shared_source(
  name: str, ref: ir.Value, types: isa.Types, swizzle: int
) -> _Source:
  kind = ir.MemRefType(ref.type)
  strides, offset = kind.get_strides_and_offset()
  matrix = descriptors.SharedMatrix.from_memref(
    name,
    kind.shape,
    strides,
    None if offset == ir.ShapedType.get_dynamic_stride_or_offset() else offset,
    itemsize=types.itemsize,
    swizzle=swizzle,
  )
  i32, i64 = registers.i32(), ir.IntegerType.get_signless(64)
  address = llvm.ptrtoint(i32, compat.memref_pointer(ref))
  address = arith.andi(address, mgpu.c(descriptors.ADDRESS_MASK, i32))
  address = arith.shrui(address, mgpu.c(descriptors.UNIT_BITS, i32))
  base = arith.extui(i64, address)

  def arguments(mn: range, k: int) -> list[ir.Value]:
    # Shared memory is smaller than the address field, so the sum stays in it.
    bits = np.uint64(matrix.descriptor(mn, k)).view(np.int64)
    return [arith.addi(base, mgpu.c(int(bits), i64))]

  return _Source(matrix.mn.size, matrix.k.size, matrix.transposed, arguments)


def _register_source(
  a: mgpu.FragmentedArray, types: isa.Types, swizzle: int
) -> _Source:
  if len(a.shape) != 2 or a.shape[1] % types.k:
    raise ValueError(
      f"wgmma: a has shape {a.shape}, but it must be (M, K) with K a multiple "
      f"of {types.k}."
    )
  if types.integer and swizzle == 32:
    raise ValueError(
      "wgmma: with integer a in registers, swizzle must be 64 or 128: ptxas "
      "12.8 drops instructions with swizzle=32."
    )
  words = registers.operand_words(a, types.itemsize)
  arguments = lambda rows, k: list(words[rows.start // isa.M, k // types.k])
  return _Source(a.shape[0], a.shape[1], False, arguments)


def _flag_word(accumulate: Any) -> ir.Value:
  if isinstance(accumulate, bool):
    return mgpu.c(int(accumulate), registers.i32())
  flag = accumulate
  if isinstance(flag, mgpu.FragmentedArray) and not flag.shape:
    flag = flag.registers.item()
  if not isinstance(flag, ir.Value) or str(flag.type) != "i1":
    raise ValueError(
      f"wgmma: accumulate={accumulate} is not a bool, an i1 value or a scalar "
      "FragmentedArray of i1."
    )
  return arith.extui(registers.i32(), flag)


def _issue(
  instruction: isa.Instruction,
  block: np.ndarray,
  steps: Sequence[Sequence[ir.Value]],
) -> np.ndarray:
  """Runs one instruction per step along K on a block of the accumulator."""
  is_f32 = instruction.types.accumulator == "f32"
  word = ir.F32Type.get() if is_f32 else registers.i32()
  words = [registers.to_word(register, word) for register in block.flat]
  result = llvm.StructType.get_literal([word] * len(words))
  text, constraints = instruction.inline_asm()
  for arguments in steps:
    sums = compat.convergent_asm(
      result, [*words, *arguments], text, constraints
    )
    words = [llvm.extractvalue(word, sums, [i]) for i in range(len(words))]
  updated = [registers.from_word(w, block.flat[0].type) for w in words]
  return np.array(updated, dtype=object).reshape(block.shape)


def _multiply(
  acc: WGMMAAccumulator,
  a: Operand,
  b: ir.Value,
  row: int | None,
  *,
  swizzle: int = 128,
  accumulate: Flag = True,
  negate_a: bool = False,
  negate_b: bool = False,
  a_signed: bool | None = None,
  b_signed: bool | None = None,
) -> WGMMAAccumulator:
  """Updates the 64 rows from `row`, or all of them if that is None."""
  if not isinstance(acc, WGMMAAccumulator):
    raise TypeError(
      f"wgmma: acc is a {type(acc)}, not a jax_ext.wgmma.WGMMAAccumulator."
    )
  m, n = acc.fragments.shape
  if row is not None and row not in range(0, m, isa.M):
    raise ValueError(
      f"wgmma: row={row!r} is not one of {list(range(0, m, isa.M))}."
    )
  descriptors.check_swizzle(swizzle)
  types = _types(acc.fragments, a, b, a_signed, b_signed)
  first_flag = _flag_word(accumulate)
  rhs = _shared_source("b", b, types, swizzle)
  if isinstance(a, mgpu.FragmentedArray):
    lhs = _register_source(a, types, swizzle)
  else:
    lhs = _shared_source("a", a, types, swizzle)
  rows = m if row is None else isa.M
  if (lhs.mn, lhs.k, rhs.mn) != (rows, rhs.k, n) or lhs.k % types.k:
    raise ValueError(
      f"wgmma: a is {lhs.mn}x{lhs.k} and b is {rhs.k}x{rhs.mn}, but they must "
      f"be {rows}xK and Kx{n} for this accumulator, with K a multiple of "
      f"{types.k}."
    )

  tiles = registers.tiles(acc.fragments)
  for top in range(0, rows, isa.M):
    for columns in types.split_n(n):
      instruction = isa.Instruction(
        types=types,
        n=len(columns),
        a_in_registers=isinstance(a, mgpu.FragmentedArray),
        transpose_a=lhs.transposed,
        transpose_b=rhs.transposed,
        negate_a=negate_a,
        negate_b=negate_b,
      )
      steps = [
        [
          *lhs.arguments(range(top, top + isa.M), k),
          *rhs.arguments(columns, k),
          _flag_word(True) if k else first_flag,
        ]
        for k in range(0, lhs.k, types.k)
      ]
      strip = (top + (row or 0)) // isa.M
      block = np.s_[strip, columns.start // 8 : columns.stop // 8]
      tiles[block] = _issue(instruction, tiles[block], steps)
  fragments = registers.rebuild(acc.fragments, tiles)
  return dataclasses.replace(acc, fragments=fragments)


def wgmma(
  acc: WGMMAAccumulator,
  a: Operand,
  b: ir.Value,
  *,
  swizzle: int = 128,
  accumulate: Flag = True,
  negate_a: bool = False,
  negate_b: bool = False,
  a_signed: bool | None = None,
  b_signed: bool | None = None,
) -> WGMMAAccumulator:
  """Starts `acc + a @ b` on the tensor cores, from one whole warpgroup.

  The product is asynchronous. Commit it and wait for it before reading the
  result, or writing to the operands.

  >>> acc = wgmma(WGMMAAccumulator.zero(64, 128), a_smem, b_smem)
  >>> wgmma_commit()
  >>> wgmma_wait(acc).value.store_untiled(out, optimized=False)

  Args:
    acc: The M by N accumulator.
    a: M by K: a FragmentedArray, or a memref like `b`.
    b: K by N: a memref in shared memory, of shape (row tiles, column tiles,
      tile rows, tile columns). In memory a tile is a multiple of 8 rows, each
      `swizzle` bytes long. Those run along K, or for 16-bit types either axis.
    swizzle: The swizzle that the memrefs were stored with: 32, 64 or 128.
    accumulate: False overwrites `acc` instead. It may be a run-time i1, the
      same in all threads.
    negate_a: Whether to use -a. Not for integers.
    negate_b: Whether to use -b. Not for integers.
    a_signed: False if an 8-bit integer memref `a` is unsigned. A memref does
      not record that, and counts as signed by default.
    b_signed: The same for `b`. Once one operand is unsigned, the other's sign
      must be given too.

  Returns:
    The new accumulator.

  Raises:
    ValueError: The hardware has no such combination of shapes, types and
      layouts.
  """
  return _multiply(
    acc,
    a,
    b,
    None,
    swizzle=swizzle,
    accumulate=accumulate,
    negate_a=negate_a,
    negate_b=negate_b,
    a_signed=a_signed,
    b_signed=b_signed,
  )


def wgmma_m64(
  acc: WGMMAAccumulator,
  a: Operand,
  b: ir.Value,
  *,
  row: int = 0,
  **options: Any,
) -> WGMMAAccumulator:
  """Starts `acc[row : row + 64] + a @ b`, and leaves the other rows alone.

  So each strip of an accumulator can have its own operands, or its own commit
  group.

  Args:
    acc: The M by N accumulator.
    a: 64 by K, in either of `wgmma`'s forms.
    b: K by N, as for `wgmma`.
    row: A multiple of 64 below M.
    **options: The keyword arguments of `wgmma`.
  """
  return _multiply(acc, a, b, row, **options)
