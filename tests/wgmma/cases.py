"""The configurations of wgmma under test, and a kernel that runs one."""

import contextlib
import dataclasses
import itertools

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.interpreters import mlir
import jax.numpy as jnp
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import memref
from jaxlib.mlir.dialects import nvvm
import numpy as np

from jax_ext import wgmma

DTYPES = {
  "f16": jnp.float16,
  "bf16": jnp.bfloat16,
  "tf32": jnp.float32,
  "e4m3": jnp.float8_e4m3fn,
  "e5m2": jnp.float8_e5m2,
  "s8": jnp.int8,
  "u8": jnp.uint8,
  "f32": jnp.float32,
  "s32": jnp.int32,
}


@contextlib.contextmanager
def mlir_context():
  """What `as_gpu_kernel` needs around it."""
  with mlir.make_ir_context(), ir.Location.unknown():
    yield


def _signed(name):
  return {"s": True, "u": False}.get(name[0])


def _load(ref, name):
  narrow = np.dtype(DTYPES[name]).itemsize == 1
  return mgpu.FragmentedArray.load_untiled(
    ref,
    layout=mgpu.WGMMA_LAYOUT_8BIT if narrow else mgpu.WGMMA_LAYOUT,
    is_signed=_signed(name),
    optimized=False,
  )


@dataclasses.dataclass(frozen=True)
class Case:
  """One kernel that computes `c + a @ b`.

  Attributes:
    a: The types, as PTX names them. So are `b` and `acc`.
    m: The rows; `n` is the columns.
    k_tiles: K, in units of `swizzle` bytes.
    a_form: "k" or "mn", the axis that is contiguous in shared memory, or
      "registers". `b_form` is one of the first two.
    tile_rows: The rows of a tile in shared memory.
    negate: The operands to negate: "", "a", "b" or "ab".
    accumulate: A bool, or "dynamic" to read it from the last argument.
    strips: Whether to call `wgmma_m64` for each 64 rows, last first.
  """

  a: str = "bf16"
  b: str = "bf16"
  acc: str = "f32"
  m: int = 64
  n: int = 24
  k_tiles: int = 2
  swizzle: int = 128
  a_form: str = "k"
  b_form: str = "k"
  tile_rows: int = 8
  negate: str = ""
  accumulate: bool | str = True
  strips: bool = False

  def __str__(self):
    extras = [
      f"{field.name}_{getattr(self, field.name)}"
      for field in dataclasses.fields(self)[3:]
      if getattr(self, field.name) != field.default
    ]
    return "_".join([self.a, self.b, self.acc, *extras])

  @property
  def width(self):
    """The elements in a row of a tile."""
    return self.swizzle // np.dtype(DTYPES[self.a]).itemsize

  @property
  def k(self):
    return self.k_tiles * self.width

  @property
  def fits(self):
    """Whether the accumulator fits in a thread's 255 registers."""
    return self.m * self.n * np.dtype(DTYPES[self.acc]).itemsize < 128 * 4 * 255

  def _stored(self, matrix, form):
    """Lays out an (M or N, K) matrix, padded to the 64 rows that loads take."""
    matrix = matrix.T if form == "mn" else matrix
    return np.pad(matrix, [(0, -len(matrix) % 64), (0, 0)], constant_values=1)

  def example(self, seed=0, flag=True):
    """Returns the kernel's arguments, and its exact result."""
    rng = np.random.default_rng(seed)

    def draw(name, *shape):
      # Integers use all their bits. Floats stay where every sum is exact.
      low, high = {"s8": (-128, 127), "u8": (0, 255)}.get(name, (-3, 3))
      return rng.integers(low, high, shape, endpoint=True)

    a, b = draw(self.a, self.m, self.k), draw(self.b, self.k, self.n)
    c = draw(self.acc, self.m, self.n)
    keep = flag if self.accumulate == "dynamic" else self.accumulate
    arguments = (
      self._stored(a, self.a_form).astype(DTYPES[self.a]),
      self._stored(b.T, self.b_form).astype(DTYPES[self.b]),
      c.astype(DTYPES[self.acc]),
      np.array([flag], np.int32),
    )
    return arguments, keep * c + (-1) ** len(self.negate) * (a @ b)

  def _stage(self, source, smem, name, form, size):
    """Copies an operand to shared memory; returns its (M or N, K) view."""
    _load(source, name).store_tiled(smem, self.swizzle, optimized=False)
    rows = self.k if form == "mn" else size
    tiles = mgpu.memref_slice(smem, slice(0, rows // self.tile_rows))
    return mgpu.memref_transpose(tiles, (1, 0, 3, 2)) if form == "mn" else tiles

  def _options(self, flag_ref):
    options = {f"negate_{name}": True for name in self.negate}
    if "u8" in (self.a, self.b):
      options |= {"a_signed": _signed(self.a), "b_signed": _signed(self.b)}
    if self.accumulate == "dynamic":
      flag = memref.load(flag_ref, [mgpu.c(0, ir.IndexType.get())])
      options["accumulate"] = arith.cmpi(
        arith.CmpIPredicate.ne, flag, mgpu.c(0, flag.type)
      )
    elif not self.accumulate:
      options["accumulate"] = False
    return options | {"swizzle": self.swizzle}

  def kernel(self, library=wgmma):
    """Returns the kernel, written with `jax_ext.wgmma` or with JAX's own."""

    def body(_, a_ref, b_ref, c_ref, flag_ref, out_ref, smem):
      if self.a_form == "registers":
        a = _load(a_ref, self.a)
      else:
        a = self._stage(a_ref, smem[0], self.a, self.a_form, self.m)
      b = self._stage(b_ref, smem[1], self.b, self.b_form, self.n)
      b = mgpu.memref_transpose(b, (1, 0, 3, 2))
      mgpu.commit_shared()
      # The compiled kernel's parameters are those used, in order of first use.
      c, options = _load(c_ref, self.acc), self._options(flag_ref)
      acc = library.WGMMAAccumulator.from_registers(c)
      if self.strips:
        for row in reversed(range(0, self.m, 64)):
          tiles = mgpu.ds(row // self.tile_rows, 64 // self.tile_rows)
          strip = mgpu.memref_slice(a, tiles)
          acc = library.wgmma_m64(acc, strip, b, row=row, **options)
      else:
        acc = library.wgmma(acc, a, b, **options)
      nvvm.wgmma_commit_group_sync_aligned()
      nvvm.wgmma_wait_group_sync_aligned(0)
      acc.value.store_untiled(out_ref, optimized=False)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.example()[0]]
    tile = (self.tile_rows, self.width)
    smem = [t.update(shape=mgpu.tile_shape(t.shape, tile)) for t in types[:2]]
    with mlir_context():
      return mgpu.as_gpu_kernel(
        body, (1, 1, 1), (128, 1, 1), tuple(types), types[2], smem
      )


_SWIZZLES = (32, 64, 128)
_FP8 = list(itertools.product(("e4m3", "e5m2"), repeat=2))
_SHARED_TYPES = [
  ("f16", "f16", "f32"),
  ("f16", "f16", "f16"),
  ("bf16", "bf16", "f32"),
  ("tf32", "tf32", "f32"),
  *[(a, b, acc) for a, b in _FP8 for acc in ("f32", "f16")],
  ("s8", "s8", "s32"),
]
_UNSIGNED_TYPES = [
  ("u8", "u8", "s32"),
  ("u8", "s8", "s32"),
  ("s8", "u8", "s32"),
]


def _legal(case):
  in_registers = case.a_form == "registers"
  return not (in_registers and case.acc == "s32" and case.swizzle == 32)


def in_jax(case):
  """Returns whether JAX's wgmma has this configuration."""
  return not (
    "u8" in (case.a, case.b)
    or (case.a == "tf32" and case.a_form == "registers")
    or case.n > 256
    or (case.acc == "s32" and case.n > 32 and case.n % 16)
    or case.negate
    or case.accumulate is not True
    or case.strips
  )


def every_form():
  """Returns each combination of types, swizzle and operand forms."""
  found = []
  for types, swizzle, a_form, b_form in itertools.product(
    _SHARED_TYPES + _UNSIGNED_TYPES,
    _SWIZZLES,
    ("k", "mn", "registers"),
    ("k", "mn"),
  ):
    if "mn" in (a_form, b_form) and types[0] not in ("f16", "bf16"):
      continue
    found.append(
      Case(
        *types,
        m=128,
        n=swizzle if b_form == "mn" else 24,  # Two tiles along N, or three.
        swizzle=swizzle,
        a_form=a_form,
        b_form=b_form,
      )
    )
  return list(filter(_legal, found))


def every_shape(exhaustive=True):
  """Returns a grid of sizes: for each type and swizzle, or for one in turn."""
  types = [("bf16", "bf16", "f32"), ("s8", "s8", "s32")]
  kinds = list(itertools.product(_SWIZZLES, types))
  sizes = itertools.product((64, 128, 256), (8, 24, 40, 192, 264))
  return [
    Case(*names, m=m, n=n, k_tiles=1, swizzle=swizzle)
    for i, (m, n) in enumerate(sizes)
    for swizzle, names in (kinds if exhaustive else [kinds[-i % len(kinds)]])
  ]


SPECIAL = [
  Case(m=128, n=64, tile_rows=64),
  Case(m=128, n=128, tile_rows=64, a_form="mn", b_form="mn"),
  Case(n=128, k_tiles=1, tile_rows=64),
  Case(n=320, k_tiles=1, b_form="mn"),
  Case("f16", "f16", "f16", n=512, k_tiles=1, swizzle=32),
  Case("s8", "s8", "s32", n=248, k_tiles=1, swizzle=32),
  Case(negate="a"),
  Case(negate="b", a_form="registers"),
  Case("e4m3", "e5m2", negate="ab"),
  Case("tf32", "tf32", negate="a", a_form="registers"),
  Case(accumulate=False),
  Case(m=128, accumulate="dynamic"),
  Case("u8", "s8", "s32", n=40, accumulate="dynamic"),
  Case(m=192, strips=True),
]
