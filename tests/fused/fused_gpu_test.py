"""The GPU back end without a GPU: its numbers, and its compilation."""

import dataclasses
import functools
import re
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import fused
from jax_ext import nn
from jax_ext import prims
from jax_ext._src import diagnostics
from jax_ext._src.fused import gpu
from jax_ext._src.fused import launch
from jax_ext._src.fused import plan
from jax_ext._src.fused import primitive
from tests import test_util
from tests.fused import cases
from tests.fused import gpu_model
from tests.fused import random_regions
from tests.h100 import h100


class ModelTest(cases.Cases, test_util.TestCase):
  def setUp(self):
    super().setUp()
    on_cpu = dataclasses.replace(
      gpu.KERNEL, platform="cpu", declines=lambda _: None
    )
    self.enter_context(mock.patch.object(primitive, "KERNELS", (on_cpu,)))
    self.launches = self.enter_context(
      mock.patch(
        "jax.experimental.mosaic.gpu.as_gpu_kernel",
        side_effect=gpu_model.as_gpu_kernel,
      )
    )

  def evaluate(self, function, *args):
    results = jax.block_until_ready(
      fused(function, implementation="gpu")(*args)
    )
    self.launches.assert_called()
    return results

  @parameterized.parameters(range(7))
  def test_random_regions_and_their_gradients(self, seed):
    function, args = random_regions.make(seed)
    plain = functools.partial(function, jnp)
    expected = function(np, *args)
    with jax.enable_x64():
      self.assert_close(self.evaluate(plain, *args), expected, atol=1e-11)
      actual, wanted = (
        jax.jit(lambda *a, f=f: jax.vjp(f, *a)[1](expected))(*args)
        for f in (fused(plain, implementation="gpu"), plain)
      )
    self.assert_close(actual, wanted, rtol=1e-9, atol=1e-9)

  def test_a_share_knows_its_origin(self):
    def function(seed):
      return prims.random(seed, (6, 50)) + jnp.arange(6)[:, None]

    kernel = plan.make_plan(jax.make_jaxpr(function)(cases.SEED)).steps[-1]
    share = dataclasses.replace(kernel.stages[0], sizes=(3, 25))
    arrays = {share.inputs[0].source: jnp.asarray(cases.SEED)}
    (y,) = gpu.KERNEL.forward(
      launch.Launch(plan.Kernel([[share]]), arrays, jnp.int32([3, 25]))
    )
    self.assert_close(y, function(cases.SEED)[3:, 25:])

  def test_positions_of_64_bits(self):
    x = self.normal(40, 300)
    with mock.patch.object(gpu, "_MAX_NARROW_SIZE", 0):
      results = self.evaluate(lambda x: (x.max(-1), x.sum(0)), x)
    self.assert_close(results, (x.max(-1), x.sum(0)), atol=1e-5)


def _types(*shapes, dtype=np.float32):
  return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


class CompileTest(h100.TestCase):
  def compile(self, function, *args, kernels=1):
    """Checks that the compiled function launches our kernels and no others."""
    compiled = h100.compile(fused(function), *args)
    self.assertLen(compiled.kernels, kernels)
    self.assertLen(re.findall(r" custom-call\(", compiled.hlo), kernels)
    self.assertNotRegex(compiled.hlo, r" (fusion|copy)\(")
    return compiled

  @parameterized.parameters(1, 33, 4096, 50_257)
  def test_masked_softmax_with_dropout_at_any_width(self, width):
    def function(x, mask, seed):
      y = jax.nn.softmax(jnp.where(mask, x.astype("float32"), -np.inf))
      return jnp.where(prims.random(seed, x.shape) < 0.1, 0, y).astype(x.dtype)

    (x,) = _types((512, width), dtype=jnp.bfloat16)
    compiled = self.compile(function, x, x.update(dtype=bool), cases.SEED)
    self.assertEqual(compiled.temporary_bytes, 0)
    self.assertEqual(compiled.kernels[0].spilled_bytes, 0)

  def test_weight_gradients_add_one_small_kernel(self):
    x, w = _types((40_960, 1024), (1024,))
    compiled = self.compile(cases.layer_norm_vjp, x, w, w, x, kernels=2)
    self.assertLess(compiled.temporary_bytes, x.size * 4 // 32)

  def test_products_are_not_contracted(self):
    x = _types((8, 100))
    ptx = self.compile(lambda x: x * 1e14 - (x * 1e14).max(), *x).kernels[0].ptx
    self.assertNotIn("fma.", ptx)
    # Without an explicit rounding mode, ptxas could contract them still.
    self.assertEqual(set(re.findall(r"mul[.\w]*f32", ptx)), {"mul.rn.f32"})

  def test_every_operation_and_dtype(self):
    def function(arrays, seed):
      results = [cases.exact_operations(x, x + 1) for x in arrays]
      results += [f[0](x) for f in cases.FUNCTIONS for x in arrays[:2]]
      results += [(x.max(-1), x.prod(-1), x.argmin(-1)) for x in arrays]
      results += [prims.fma(x, x, x) for x in arrays[:4]]
      normal = prims.random(seed, (9, 200), "randn", "float64")
      return results, normal, prims.randint(seed, (9, 200), 0, 7, "int64")

    with jax.enable_x64():
      dtypes = "float32 float64 bfloat16 float16 int32 uint32 int64".split()
      arrays = [_types((9, 200), dtype=jnp.dtype(t))[0] for t in dtypes]
      compiled = h100.compile(fused(function), arrays, cases.SEED)
    self.assertLen(compiled.kernels, 1)

  def test_a_region_opts_in_but_nn_waits_to_be_asked(self):
    diagnostics.warn_once.cache_clear()
    (x,) = h100.place(_types((8, 100)))
    self.assert_runs_on("gpu", fused(jax.nn.softmax), x)
    self.assert_runs_on("gpu", lambda x: nn.softmax(x, implementation="gpu"), x)
    with self.assertWarnsRegex(UserWarning, "pass implementation='gpu'"):
      self.assert_runs_on("xla", nn.softmax, x)

  def test_older_gpus_warn_and_use_xla(self):
    diagnostics.warn_once.cache_clear()
    (x,) = h100.place(_types((8, 100)), model="A100")
    (op,) = jax_ext.explain(fused(jnp.exp), x).ops
    self.assertIn("compute capability 9.0", op.declined["gpu"])
    with self.assertWarnsRegex(UserWarning, "XLA runs regions on cuda"):
      jax.jit(fused(jnp.exp)).lower(x)


if __name__ == "__main__":
  test_util.main()
