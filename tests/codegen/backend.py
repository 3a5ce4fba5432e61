"""The back end of the generator that this process tests.

On a CUDA target it is "gpu". So it is on a `_gpu_on_host` target, where the
GPU's kernels run on the CPU.
"""

import os
import unittest
import zlib

import jax

from tests.codegen import gpu_on_host
from tests.codegen import guard_pages
from tests.helpers import test_util

ON_HOST = os.environ.get("JAX_EXT_GPU_ON_HOST") == "1"
NAME = "gpu" if ON_HOST or test_util.platform() == "cuda" else "cpu"

cpu_only = unittest.skipIf(NAME != "cpu", "It is about the CPU's back end.")
# The meshes of the tests are of CPU devices.
not_on_a_gpu = unittest.skipIf(test_util.platform() != "cpu", "It needs CPUs.")


def launches(hlo):
  """Returns how many generated kernels compiled HLO calls."""
  on_cpu = test_util.native_calls(hlo).count("jax_ext_generated")
  return on_cpu + hlo.count('custom_call_target="__gpu$xla.gpu.ptx"')


class TestCase(test_util.TestCase):
  """Makes `NAME` the back end that `implementation=None` picks."""

  def setUp(self):
    super().setUp()
    if ON_HOST:
      if "AVX2" not in test_util.instruction_sets():
        self.skipTest("The GPU's code needs FMA.")
      number = zlib.crc32(self.id().partition(".")[2].encode())
      order = list(gpu_on_host.ORDERS)[number % len(gpu_on_host.ORDERS)]
      guard = guard_pages.MODES[number // 3 % 2]
      self.enter_context(gpu_on_host.gpu_on_host(order, guard))
    elif NAME == "gpu":
      self.enter_context(jax.default_matmul_precision("highest"))
