"""Compiles hopper.matmul for an H100, and reads what the compiler made."""

import dataclasses
import functools
import math
import re

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import hopper
from jax_ext._src.hopper import activations
from jax_ext._src.hopper import plan as plan_lib
from tests.helpers import test_util
from tests.helpers.h100 import h100
from tests.hopper import problems
from tests.hopper.problems import BF16
from tests.hopper.problems import E4M3
from tests.hopper.problems import E5M2
from tests.hopper.problems import F16
from tests.hopper.problems import F32
from tests.wgmma import ptx_model

_LARGE = (4096, 4096, 4096)


def _types(m, n, k, a, b, bias=None):
  typed = jax.ShapeDtypeStruct
  return typed((m, k), a), typed((k, n), b), bias and typed((n,), bias)


def _matmul(a, b, bias, **options):
  return hopper.matmul(a, b, bias=bias, **options)


def _every_fusable_operation(x):
  y = (
    jax.nn.gelu(x, approximate=False) + jax.nn.leaky_relu(x) - jnp.exp(-abs(x))
  )
  y = jnp.clip(y, -1, 1) ** 3 + jnp.square(jax.nn.silu(y)) / 2
  for test in (x < 1, x <= 2, x > 3, x == 4, x != 5):
    y = jnp.where(test, y, 0.5) + test.astype(F32)
  return jnp.tanh(y)


def _exact_gelu(x):
  return x * np.vectorize(math.erfc)(-x * 0.5**0.5) / 2


class CompiledMatmulTest(h100.TestCase):
  def assert_clean(self, kernel, instruction):
    found = re.findall(r"\wGMMA\.[\w.]+", kernel.sass)
    self.assertEqual(set(found), {instruction})
    self.assertLen(found, kernel.ptx.count("wgmma.mma_async"))
    self.assertEqual(kernel.spilled_bytes, 0)
    self.assertEmpty(kernel.messages, kernel.ptxas_log)
    self.assertEqual(kernel.sass.count("USETMAXREG"), 2)
    # Trading registers hangs unless the block starts with all that it needs.
    self.assertGreaterEqual(3 * kernel.registers, 2 * 232 + 40)
    # Ragged edges rely on the bounds checks of two-dimensional copies.
    copies = set(
      re.findall(r"cp\.async\.bulk\.(?!commit|wait)\w+\.\w+", kernel.ptx)
    )
    self.assertEqual(copies, {"cp.async.bulk.tensor.2d"})

  @parameterized.named_parameters(
    (
      "f16",
      (*_LARGE, F16, F16, F32),
      {"out_dtype": F32, "activation": "silu"},
      "HGMMA.64x256x16.F32",
    ),
    (
      "fp8",
      (*_LARGE, E4M3, E5M2, F32),
      {"activation": "relu"},
      "QGMMA.64x128x32.F32.E4M3.E5M2",
    ),
    (
      "int8",
      (*_LARGE, jnp.int8, jnp.int8, jnp.int32),
      {},
      "IGMMA.64x256x32.S8.S8",
    ),
    (
      "uint8",
      (300, 5000, 50, jnp.uint8, jnp.int8),
      {"out_dtype": BF16},
      "IGMMA.64x128x32.U8.S8",
    ),
    ("ragged", (63, 1, 15, BF16, BF16), {}, "HGMMA.64x64x16.F32.BF16"),
    (
      "activation",
      (1, 64, 64, F16, F16),
      {"activation": _every_fusable_operation},
      "HGMMA.64x64x16.F32",
    ),
  )
  def test_compiles_cleanly(self, problem, options, instruction):
    fn = functools.partial(_matmul, **options)
    (kernel,) = h100.compile(fn, *_types(*problem)).kernels
    self.assert_clean(kernel, instruction)

  def test_bias_and_gelu_are_one_overlapped_kernel(self):
    fn = functools.partial(_matmul, activation="gelu")
    compiled = h100.compile(fn, *_types(*_LARGE, BF16, BF16, BF16))
    (kernel,) = compiled.kernels
    self.assert_clean(kernel, "HGMMA.64x256x16.F32.BF16")
    self.assertEqual(compiled.temporary_bytes, 0)
    self.assertNotIn(" fusion(", compiled.hlo)
    self.assertIn("UTMALDG.2D.MULTICAST", kernel.sass)
    self.assertNotIn("LDS", kernel.sass)
    # The main loop leaves one product running; only the epilogue drains it.
    waits = re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", kernel.sass)
    self.assertEqual(waits, ["1", "0"])

  def test_gradient_is_three_kernels_and_no_transpose(self):
    loss = lambda *x: _matmul(*x, activation="gelu").astype(F32).sum()
    compiled = h100.compile(
      jax.value_and_grad(loss, (0, 1, 2)), *_types(*_LARGE, BF16, BF16, F32)
    )
    self.assertLen(compiled.kernels, 3)
    self.assertNotIn(" transpose(", compiled.hlo)
    for kernel in compiled.kernels:
      self.assert_clean(kernel, "HGMMA.64x256x16.F32.BF16")

  def test_compiles_with_64_bit_types_enabled(self):
    fn = functools.partial(_matmul, activation=jax.nn.leaky_relu)
    with jax.enable_x64():
      compiled = h100.compile(fn, *_types(200, 64, 200, F16, F16, np.float64))
    self.assert_clean(compiled.kernels[0], "HGMMA.64x64x16.F32")

  def test_vmap_over_rows_is_one_launch(self):
    a, b, _ = _types(100, 64, 64, BF16, BF16)
    fn = jax.vmap(hopper.matmul, (0, None))
    compiled = h100.compile(fn, a.update(shape=(3, 100, 64)), b)
    self.assertLen(compiled.kernels, 1)
    self.assertNotIn(" while(", compiled.hlo)

  @parameterized.parameters(
    ("H100", 8, BF16, None, None),
    ("A100", 8, BF16, None, "needs a Hopper GPU .* not 8.0"),
    ("H100", 8, F32, None, "not float32"),
    ("H100", 2**30 + 1, BF16, None, "axes of up to 1073741824"),
    ("H100", 8, BF16, jax.nn.elu, "expm1, which it cannot fuse"),
    ("H100", 8, BF16, lambda x: x.astype(F16), "computes in float16"),
  )
  def test_explain(self, model, m, dtype, activation, reason):
    fn = functools.partial(_matmul, activation=activation)
    placed = h100.place(_types(m, 8, 8, dtype, dtype), model)
    (op,) = jax_ext.explain(fn, *placed).ops
    self.assertEqual(op.implementation, "xla" if reason else "gpu")
    if reason:
      self.assertRegex(op.declined["gpu"], reason)

  def test_long_products_of_few_tiles_are_left_to_xla(self):
    (op,) = jax_ext.explain(
      _matmul, *h100.place(_types(256, 256, 65_536, BF16, BF16))
    ).ops
    self.assertIn("too few tiles", op.declined["gpu"])
    # Here only the weights' gradient is such a product.
    loss = lambda *x: _matmul(*x).astype(F32).var()
    types = h100.place(_types(65_536, 256, 256, BF16, BF16))
    text = jax.jit(jax.grad(loss, (0, 1))).lower(*types).as_text()
    self.assertEqual(text.count("custom_call @mosaic_gpu"), 2)
    self.assertEqual(text.count("dot_general"), 1)

  @parameterized.parameters(
    (jax.nn.gelu, problems.ACTIVATIONS["gelu"]),
    (functools.partial(jax.nn.gelu, approximate=False), _exact_gelu),
    (lambda x: x * (jax.lax.erf(x * 0.5**0.5) + 1) / 2, _exact_gelu),
    (lambda x: x * (1 - jax.lax.erf(-x * 0.5**0.5)) / 2, _exact_gelu),
  )
  def test_gelu_keeps_its_relative_accuracy_below_zero(self, gelu, exact):
    x = np.linspace(-6, 6, 1001, dtype=np.float32)
    in_kernel = functools.partial(activations.apply_in_kernel, gelu)
    self.assert_close(in_kernel(x), exact(np.float64(x)), rtol=1e-5)

  def test_rewritten_activation_keeps_its_values(self):
    x = jnp.linspace(-100, 100, 2001)
    self.assert_close(
      activations.apply_in_kernel(_every_fusable_operation, x),
      _every_fusable_operation(x),
      atol=1e-6,
    )

  @parameterized.parameters(
    (BF16, BF16, True, False),
    (BF16, BF16, True, True),
    (F16, F16, False, False),
    (E4M3, E5M2, True, True),
    (jnp.uint8, jnp.int8, True, True),
  )
  def test_tensor_cores_on_the_model(self, a_dtype, b_dtype, *along_k):
    """The part that Pallas's interpreter cannot run, on the PTX model."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jax_ext._src.hopper import tensor_cores

    plan = plan_lib.choose(
      m=64,
      n=128,
      k=1,
      a_dtype=np.dtype(a_dtype),
      b_dtype=np.dtype(b_dtype),
      a_along_k=along_k[0],
      b_along_k=along_k[1],
      multiprocessors=1,
    )
    plan = dataclasses.replace(plan, tile_n=128)
    a = problems.integers(self.rng, (64, plan.tile_k), a_dtype)
    b = problems.integers(self.rng, (128, plan.tile_k), b_dtype)
    boxes = [x.reshape(-1, 64, plan.tile_k) for x in (a, b)]
    boxes = [x if k else x.swapaxes(1, 2) for x, k in zip(boxes, along_k)]
    layout = plgpu.Layout.WGMMA_8BIT if a.itemsize == 1 else plgpu.Layout.WGMMA

    def body(a_ref, b_ref, out_ref, a_ring, b_ring):
      a_ring = a_ring.at[:, pl.ds(1, 1)]
      for source, ring in ((a_ref, a_ring), (b_ref, b_ring)):
        for i in range(source.shape[0]):
          ring[1, i] = plgpu.load(source.at[i], layout=layout, optimized=False)
      plgpu.commit_smem()
      cores = tensor_cores.TensorCores(plan, a_ring, b_ring)
      state = cores.issue(cores.zeros(), 1)
      state = cores.issue(state, 1, accumulate=not plan.promotes)
      out_ref[...] = cores.sums(cores.wait(state, pending=0))

    ring = lambda x: plgpu.SMEM(
      (2, 2, *x.shape[1:]), x.dtype, transforms=tensor_cores.SWIZZLED
    )
    like = np.empty((64, 128), plan.sum_dtype)
    kernel = plgpu.kernel(
      body,
      out_type=jax.ShapeDtypeStruct(like.shape, like.dtype),
      scratch_types=list(map(ring, boxes)),
      compiler_params=plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane
      ),
    )
    actual, _ = ptx_model.run(h100.assemble(kernel, *boxes).ptx, boxes, like)
    repeats = 1 if plan.promotes else 2
    self.assert_close(actual, repeats * problems.result(a, b.T))


if __name__ == "__main__":
  test_util.main()
