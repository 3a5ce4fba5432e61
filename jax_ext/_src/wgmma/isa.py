"""The shapes, types and syntax of PTX's `wgmma.mma_async`. Plain Python."""

import dataclasses

# Every instruction multiplies 64 rows of A, along 32 bytes of K.
M = 64
K_BYTES = 32
_MAX_N = 256
_THREADS = 128


@dataclasses.dataclass(frozen=True)
class _Family:
  """Operand types that may be multiplied with each other."""

  types: tuple[str, ...]
  itemsize: int
  accumulators: tuple[str, ...]


_FAMILIES = (
  _Family(("f16",), 2, ("f32", "f16")),
  _Family(("bf16",), 2, ("f32",)),
  _Family(("tf32",), 4, ("f32",)),
  _Family(("e4m3", "e5m2"), 1, ("f32", "f16")),
  _Family(("s8", "u8"), 1, ("s32",)),
)


def _family(name: str, element: str) -> _Family:
  for family in _FAMILIES:
    if element in family.types:
      return family
  allowed = [t for family in _FAMILIES for t in family.types]
  raise ValueError(f"wgmma: {name} has type {element}, not one of {allowed}.")


def check_accumulator(shape: tuple[int, ...], element: str) -> None:
  """Raises unless some product can accumulate in such an array."""
  if len(shape) != 2 or min(shape) < 1 or shape[0] % M or shape[1] % 8:
    raise ValueError(
      f"wgmma: the accumulator has shape {shape}, but it must be (M, N) with M "
      f"a positive multiple of {M} and N of 8."
    )
  allowed = sorted({t for family in _FAMILIES for t in family.accumulators})
  if element not in allowed:
    raise ValueError(
      f"wgmma: the accumulator has type {element}, not one of {allowed}."
    )


@dataclasses.dataclass(frozen=True)
class Types:
  """A legal combination of element types, by their names in PTX."""

  accumulator: str
  a: str
  b: str

  def __post_init__(self) -> None:
    family = _family("a", self.a)
    if _family("b", self.b) != family:
      raise ValueError(
        f"wgmma: b has type {self.b}, but with a of type {self.a} it must be "
        f"one of {list(family.types)}."
      )
    if self.accumulator not in family.accumulators:
      raise ValueError(
        f"wgmma: the accumulator has type {self.accumulator}, but with "
        f"{self.a} operands it must be one of {list(family.accumulators)}."
      )

  @property
  def itemsize(self) -> int:
    return _family("a", self.a).itemsize

  @property
  def k(self) -> int:
    """The extent of one instruction along K."""
    return K_BYTES // self.itemsize

  @property
  def integer(self) -> bool:
    return self.accumulator == "s32"

  @property
  def transposable(self) -> bool:
    return self.itemsize == 2

  def split_n(self, n: int) -> list[range]:
    """Covers `n` columns, a multiple of 8, with instructions' widths."""
    spans, start = [], 0
    while start < n:
      width = min(n - start, _MAX_N)
      if self.integer and width > 32:
        width -= width % 16  # Past 32, integer shapes go in steps of 16.
      spans.append(range(start, start + width))
      start += width
    return spans


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instruction:
  """Everything about one instruction that is known at compile time.

  Attributes:
    types: The element types.
    n: The number of columns, one that `Types.split_n` gives.
    a_in_registers: Whether A is four registers, not a descriptor.
    transpose_a: Whether A is contiguous along M in shared memory.
    transpose_b: Whether B is contiguous along N.
    negate_a: Whether to multiply by -A.
    negate_b: Whether to multiply by -B.
  """

  types: Types
  n: int
  a_in_registers: bool
  transpose_a: bool
  transpose_b: bool
  negate_a: bool
  negate_b: bool

  def __post_init__(self) -> None:
    for name, transposed in (("a", self.transpose_a), ("b", self.transpose_b)):
      if transposed and not self.types.transposable:
        raise ValueError(
          f"wgmma: {name} has type {getattr(self.types, name)}, so it must be "
          "contiguous along K. Only f16 and bf16 may be along M or N."
        )
    if self.types.integer and (self.negate_a or self.negate_b):
      raise ValueError(
        "wgmma: negate_a and negate_b must be False for integer operands."
      )

  @property
  def accumulator_registers(self) -> int:
    """How many 32-bit registers of the accumulator each thread passes."""
    elements = M * self.n // _THREADS
    return elements // 2 if self.types.accumulator == "f16" else elements

  def inline_asm(self) -> tuple[str, str]:
    """Returns the text and the constraints for LLVM.

    The results are the accumulator's registers. The operands are those again,
    A's registers or descriptor, B's descriptor, and an i32 that is zero to
    overwrite the accumulator.
    """
    types, count = self.types, self.accumulator_registers
    a_constraints = ["r"] * 4 if self.a_in_registers else ["l"]
    constraints = ["=f" if types.accumulator == "f32" else "=r"] * count
    constraints += [*map(str, range(count)), *a_constraints, "l", "r"]
    names = [f"${i}" for i in range(len(constraints))]
    *a, b, flag = names[2 * count :]

    vector = lambda registers: "{" + ",".join(registers) + "}"
    operands = [vector(names[:count])]
    operands += [vector(a) if self.a_in_registers else a[0], b, "keep"]
    if not types.integer:
      operands += ["-1" if x else "1" for x in (self.negate_a, self.negate_b)]
    if types.transposable:
      if not self.a_in_registers:
        operands.append(str(int(self.transpose_a)))
      operands.append(str(int(self.transpose_b)))
    opcode = (
      f"wgmma.mma_async.sync.aligned.m{M}n{self.n}k{types.k}"
      f".{types.accumulator}.{types.a}.{types.b}"
    )
    text = (
      f"{{ .reg .pred keep; setp.ne.b32 keep, {flag}, 0; "
      f"{opcode} {', '.join(operands)}; }}"
    )
    return text, ",".join(constraints)
