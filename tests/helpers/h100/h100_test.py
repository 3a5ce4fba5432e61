"""Tests of compiling for an H100 without one."""

import jax
import jax.numpy as jnp

from tests.helpers import test_util
from tests.helpers.h100 import h100


def _scale(x, by):
  from jax.experimental.pallas import mosaic_gpu as plgpu

  def body(x_ref, out_ref):
    out_ref[...] = x_ref[...] * by

  return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


class H100Test(h100.TestCase):
  def test_returns_each_stage(self):
    compiled = h100.compile(lambda x: _scale(x, 3.0), jnp.ones(128))
    (kernel,) = compiled.kernels
    self.assertIn("mosaic_gpu", compiled.hlo)
    self.assertIn(".target sm_90a", kernel.ptx)
    self.assertIn("FMUL", kernel.sass)
    self.assertBetween(kernel.registers, 1, 32)
    self.assertEqual(kernel.spilled_bytes, 0)
    self.assertEqual(compiled.temporary_bytes, 0)

  def test_never_drops_a_kernel_silently(self):
    fn = lambda x: _scale(_scale(x, 5.0), 7.0)
    self.assertLen(h100.compile(fn, jnp.ones(128)).kernels, 2)
    with self.assertRaisesRegex(AssertionError, "once per process"):
      h100.compile(fn, jnp.ones(128))

  def test_assembles_without_disassembling(self):
    kernel = h100.assemble(lambda x: _scale(x, 9.0), jnp.ones(128))
    self.assertRegex(kernel.ptx, r"mul(\.rn)?\.f32")
    self.assertBetween(kernel.registers, 1, 32)

  def test_plain_xla_has_no_mosaic_kernel(self):
    compiled = h100.compile(jnp.tanh, jnp.ones(128))
    self.assertIn("tanh", compiled.hlo)
    self.assertEmpty(compiled.kernels)

  def test_devices_report_their_capability(self):
    self.assertEqual(h100.device().compute_capability, "9.0")
    self.assertEqual(h100.device("A100").compute_capability, "8.0")


if __name__ == "__main__":
  test_util.main()
