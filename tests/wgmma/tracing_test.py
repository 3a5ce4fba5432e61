"""Tests of what wgmma accepts and refuses while a kernel is traced."""

from absl.testing import parameterized
import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
import jax.numpy as jnp

from jax_ext import wgmma
from tests.helpers import test_util
from tests.wgmma import cases

_TOO_OLD = jax.__version_info__ < (0, 11, 2)
_ACCUMULATOR = wgmma.WGMMAAccumulator
_I8 = lambda: ir.IntegerType.get_signless(8)
_I32 = lambda: ir.IntegerType.get_signless(32)
_T = (1, 0, 3, 2)


def _trace(body, **buffers):
  """Traces `body(**refs)`, given the (shape, dtype) of shared buffers."""
  scratch = {name: jax.ShapeDtypeStruct(*x) for name, x in buffers.items()}
  out = jax.ShapeDtypeStruct((1, 1, 8, 64), jnp.bfloat16)
  with cases.mlir_context():
    mgpu.as_gpu_kernel(
      lambda _, out, smem: body(out=out, **smem),
      (1, 1, 1),
      (128, 1, 1),
      (),
      out,
      scratch,
    )


def _splat(shape, element, layout=None, signed=None):
  return mgpu.FragmentedArray.splat(
    mgpu.c(0, element), shape, layout or mgpu.WGMMA_LAYOUT, is_signed=signed
  )


def _bytes(signed=True, k=128):
  return _splat((64, k), _I8(), mgpu.WGMMA_LAYOUT_8BIT, signed)


def _multiply(change):
  """Traces a legal bf16 product, with the arguments that `change` replaces."""

  def body(**refs):
    arguments = {
      "acc": _ACCUMULATOR.zero(64, 64),
      "a": refs["h"],
      "b": refs["h"],
    }
    arguments |= change(refs)
    (wgmma.wgmma_m64 if "row" in arguments else wgmma.wgmma)(**arguments)

  _trace(
    body,
    h=((8, 1, 8, 64), jnp.bfloat16),
    f16=((8, 1, 8, 64), jnp.float16),
    i8=((8, 1, 8, 128), jnp.int8),
    i8_narrow=((8, 1, 8, 32), jnp.int8),
    i16=((8, 1, 8, 64), jnp.int16),
    f32=((8, 2, 8, 32), jnp.float32),
    flat=((64, 64), jnp.bfloat16),
    tall=((2, 2, 32, 64), jnp.bfloat16),
  )


def _integers(refs, **changes):
  b = mgpu.memref_transpose(refs["i8"], _T)
  acc = _ACCUMULATOR.zero(64, 64, _I32())
  return {"acc": acc, "a": refs["i8"], "b": b} | changes


def _rows(ref, start, size):
  return mgpu.memref_slice(
    ref, (slice(0, 1), slice(0, 1), mgpu.ds(start, size))
  )


_ILLEGAL = [
  (lambda r: {"swizzle": 16}, r"swizzle=16 is not one of \[32, 64, 128\]"),
  (lambda r: {"swizzle": 64}, "b has tiles of shape .* rows of 32 elements"),
  (lambda r: {"b": r["f16"]}, r"b has type f16.*one of \['bf16'\]"),
  (lambda r: {"a": r["i16"]}, "a has type s16, not one of .*'e4m3'"),
  (lambda r: {"b": r["out"]}, "b is a memref.* in shared memory"),
  (lambda r: {"a": 3}, "a is a <class 'int'>.* or a FragmentedArray"),
  (lambda r: {"b": r["flat"]}, r"b has shape \(64, 64\), but it must be tiled"),
  (
    lambda r: {"b": _rows(r["tall"], 4, 16)},
    "starts 512 bytes.*multiple of 1024",
  ),
  (lambda r: {"b": _rows(r["tall"], 0, 12)}, "a multiple of 8 of them"),
  (
    lambda r: {"a": mgpu.memref_slice(r["tall"], (slice(None), slice(0, 1)))},
    "not adjacent",
  ),
  (lambda r: {"acc": _ACCUMULATOR.zero(128, 64)}, "must be 128xK and Kx64"),
  (lambda r: {"acc": _ACCUMULATOR.zero(64, 72)}, "must be 64xK and Kx72"),
  (lambda r: {"b": _rows(r["tall"], 0, 32)}, "a is 64x64 and b is 32x64"),
  (
    lambda r: {"acc": _ACCUMULATOR.zero(64, 64, ir.F16Type.get())},
    r"with bf16 operands it must be one of \['f32'\]",
  ),
  (lambda r: {"acc": mgpu.WGMMAAccumulator.zero(64, 64)}, "not a jax_ext"),
  (lambda r: {"a": r["f32"], "b": r["f32"]}, "b has type tf32.*along K"),
  (lambda r: {"a": _splat((64, 8), ir.BF16Type.get())}, "K a multiple of 16"),
  (
    lambda r: {
      "a": _splat((64, 64), ir.BF16Type.get(), mgpu.WGMMA_LAYOUT_8BIT)
    },
    "16-bit elements in registers must have WGMMA_LAYOUT",
  ),
  (lambda r: {"a_signed": True}, "a_signed=True, but it must be None for bf16"),
  (lambda r: {"accumulate": mgpu.c(1, _I32())}, "is not a bool, an i1"),
  (lambda r: {"row": 32}, r"row=32 is not one of \[0\]"),
  (lambda r: _integers(r, negate_b=True), "False for integer operands"),
  (lambda r: _integers(r, b_signed=False), "Pass a_signed=True or False"),
  (lambda r: _integers(r, a=_bytes(False)), "Pass b_signed=True or False"),
  (lambda r: _integers(r, a=_bytes(), a_signed=False), "has is_signed=True"),
  (
    lambda r: _integers(
      r, a=_bytes(k=32), b=mgpu.memref_transpose(r["i8_narrow"], _T), swizzle=32
    ),
    "swizzle must be 64 or 128",
  ),
]


class TracingTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    if _TOO_OLD:
      self.skipTest("wgmma needs JAX 0.11.2.")

  @parameterized.parameters(_ILLEGAL)
  def test_refuses(self, change, message):
    with self.assertRaisesRegex(
      (TypeError, ValueError), f"^wgmma: .*{message}"
    ):
      _multiply(change)

  @parameterized.parameters(
    (lambda: _ACCUMULATOR.zero(32, 8), "multiple of 64 and N of 8"),
    (lambda: _ACCUMULATOR.zero(64, 12), r"shape \(64, 12\)"),
    (lambda: _ACCUMULATOR.zero(64, 0), r"shape \(64, 0\)"),
    (lambda: _ACCUMULATOR.zero(64, 8, jnp.float32), "not an MLIR type"),
    (lambda: _ACCUMULATOR.zero(64, 8, ir.BF16Type.get()), "type bf16, not one"),
    (lambda: _ACCUMULATOR.zero(64, 8, _I32(), is_signed=False), "type u32"),
    (
      lambda: _ACCUMULATOR.from_registers(
        _splat((64, 16), ir.F32Type.get(), mgpu.WGMMA_LAYOUT_8BIT)
      ),
      "must have WGMMA_LAYOUT",
    ),
    (lambda: wgmma.wgmma_wait(_ACCUMULATOR.zero(64, 8), -1), "pending=-1"),
  )
  def test_refuses_accumulator(self, make, message):
    with self.assertRaisesRegex((TypeError, ValueError), message):
      _trace(lambda out: make())

  def test_accumulator_is_a_loop_carry(self):
    seen = []

    def body(out, h):
      @mgpu.fori(mgpu.c(4, _I32()), _ACCUMULATOR.zero(64, 64))
      def loop(step, acc):
        later = mgpu.FragmentedArray.splat(step, (), is_signed=True) > 0
        return wgmma.wgmma(acc, h, h, accumulate=later)

      value = loop.results[0].value
      seen.append((value.shape, value.layout, str(loop.op).count("mma_async")))

    _trace(body, h=((8, 1, 8, 64), jnp.bfloat16))
    self.assertEqual(seen, [((64, 64), mgpu.WGMMA_LAYOUT, 4)])


class OldJaxTest(test_util.TestCase):
  def test_says_what_it_needs(self):
    if not _TOO_OLD:
      self.skipTest("This JAX is recent enough.")
    with self.assertRaisesRegex(RuntimeError, "needs JAX 0.11.2"):
      _ACCUMULATOR.zero(64, 8)


if __name__ == "__main__":
  test_util.main()
