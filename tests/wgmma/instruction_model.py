"""What one `wgmma.mma_async` computes, in NumPy, following the PTX ISA.

It shares no code with jax_ext. A register is an array with one 32-bit word for
each of the warpgroup's 128 threads.
"""

import dataclasses
import re

import jax.numpy as jnp
import numpy as np

THREADS = np.arange(128)

_DTYPES = {
  name: np.dtype(dtype)
  for name, dtype in dict(
    f16=jnp.float16,
    bf16=jnp.bfloat16,
    tf32=jnp.float32,
    e4m3=jnp.float8_e4m3fn,
    e5m2=jnp.float8_e5m2,
    s8=jnp.int8,
    u8=jnp.uint8,
    f32=jnp.float32,
    s32=jnp.int32,
  ).items()
}


def read_shared(memory, descriptor, size, dtype, transposed):
  """Returns the matrix that a descriptor points to, as (M or N, K)."""
  field = lambda position: (descriptor >> position & 0x3FFF) * 16
  start, leading, stride = field(0), field(16), field(32)
  row_bytes = {1: 128, 2: 64, 3: 32}[descriptor >> 62]
  unknown = descriptor & ~(3 << 62 | 0x3FFF_3FFF_3FFF)
  assert not unknown, f"Unmodelled bits in descriptor {descriptor:#x}"

  index, k = np.indices((size, 32 // dtype.itemsize))
  if transposed:
    row = k
    atom, byte = np.divmod(index * dtype.itemsize, row_bytes)
  else:
    row, atom, byte = index, 0, k * dtype.itemsize
  address = start + atom * leading + row // 8 * stride
  address += row % 8 * row_bytes + byte
  # The swizzle permutes 16-byte chunks by the address's bits from 7 up.
  address ^= address // 128 % (row_bytes // 16) * 16
  return memory[address[..., None] + np.arange(dtype.itemsize)].view(dtype)[
    ..., 0
  ]


def _fragment(columns, run):
  """Returns the (row, column) of each [thread, element] of a 64-row matrix.

  A warp has 16 rows. Four threads share a row, with `run` adjacent columns
  each; a thread then has the same columns 8 rows down, and then moves right.
  """
  thread, element = np.indices((128, columns // 2))
  warp, lane = np.divmod(thread, 32)
  step, within = np.divmod(element, run)
  row = 16 * warp + lane // 4 + 8 * (step % 2)
  return row, (step // 2 * 4 + lane % 4) * run + within


def _from_registers(registers, dtype, columns, run):
  elements = np.stack(registers, axis=1).astype(np.uint32).view(dtype)
  matrix = np.empty((64, columns), dtype)
  matrix[_fragment(columns, run)] = elements
  return matrix


@dataclasses.dataclass(frozen=True)
class Instruction:
  """One issued instruction, but for the contents of its register vectors.

  Attributes:
    opcode: Such as "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16".
    a: A's descriptor, or None if it is in registers.
    b: B's descriptor.
    accumulate: The `scale-d` predicate.
    immediates: The scales of A and B, then the transposes, as far as present.
  """

  opcode: str
  a: int | None
  b: int
  accumulate: bool
  immediates: tuple[int, ...]

  def execute(self, memory, d_registers, a_registers):
    """Returns the accumulator's new registers."""
    n, k, *names = re.fullmatch(
      r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.(\w+)\.(\w+)\.(\w+)",
      self.opcode,
    ).groups()
    n, k = int(n), int(k)
    d_type, a_type, b_type = (_DTYPES[name] for name in names)
    assert k * a_type.itemsize == 32, self.opcode
    scales, transposes = self.immediates[:2], self.immediates[2:]
    *_, transpose_a, transpose_b = (0, 0, *transposes)

    if self.a is None:
      a = _from_registers(a_registers, a_type, k, run=4 // a_type.itemsize)
    else:
      a = read_shared(memory, self.a, 64, a_type, transpose_a)
    b = read_shared(memory, self.b, n, b_type, transpose_b)
    # A bad descriptor reads poison: let it show in the result.
    with np.errstate(invalid="ignore", over="ignore"):
      d = np.prod(scales) * a.astype(np.float64) @ b.astype(np.float64).T
      if self.accumulate:
        d += _from_registers(d_registers, d_type, n, run=2)
      elements = np.ascontiguousarray(d.astype(d_type)[_fragment(n, run=2)])
    return list(elements.view(np.uint32).T)
