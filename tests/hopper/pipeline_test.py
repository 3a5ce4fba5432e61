"""Runs the matmul kernel in Pallas's interpreter, with race detection."""

import dataclasses
import functools
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from jax_ext import lax_utils
from jax_ext._src.hopper import backend
from jax_ext._src.hopper import plan as plan_lib
from tests.helpers import test_util
from tests.hopper import problems
from tests.hopper.problems import BF16
from tests.hopper.problems import F32

_IDLE = -1


@dataclasses.dataclass(frozen=True)
class _LateTensorCores:
  """Stands in for TensorCores, reading operands as late as the hardware may.

  A product happens in the wait that covers it. So a missing wait gives a wrong
  sum, and releasing a slot too soon is a race.
  """

  plan: plan_lib.TilePlan
  a_boxes: object
  b_boxes: object

  def zeros(self):
    sums = jnp.zeros((plan_lib.BOX_ROWS, self.plan.tile_n), self.plan.sum_dtype)
    return sums, jnp.int32(_IDLE), jnp.int32(_IDLE)

  def issue(self, state, slot, *, accumulate=True):
    sums, _, newer = state
    return sums if accumulate else jnp.zeros_like(sums), newer, slot

  def _product(self, slot):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def read(boxes, along_k):
      stack = boxes[slot].astype(self.plan.sum_dtype)
      stack = stack if along_k else stack.swapaxes(1, 2)
      return stack.reshape(-1, self.plan.tile_k)

    a = read(self.a_boxes, self.plan.a_along_k)
    b = read(self.b_boxes, self.plan.b_along_k)
    plgpu.commit_smem()  # The real reads are in the copy engine's proxy.
    return a @ b.T

  def wait(self, state, pending):
    sums, *slots = state
    for i in range(2 - pending):
      add = lambda x, slot=slots[i]: x + self._product(slot)
      sums = lax.cond(slots[i] == _IDLE, lambda x: x, add, sums)
      slots[i] = jnp.int32(_IDLE)
    return sums, *slots

  def sums(self, state):
    return state[0]


class PipelineTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    problems.require_recent_jax()
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jax_ext._src.hopper import tensor_cores

    self.races = gpu_callbacks.get_races
    params = plgpu.InterpretGPUParams(detect_races=True)
    if hasattr(params, "on_race"):  # Raising would break every later callback.
      params = dataclasses.replace(params, on_race="warn")
    self.enter_context(plgpu.force_gpu_interpret_mode(params))
    self.patch(tensor_cores, "TensorCores", _LateTensorCores)

  def patch(self, *args):
    self.enter_context(mock.patch.object(*args))

  def use_plan(self, **fields):
    """Makes a small problem wrap around the ring and take several tiles."""
    choose = plan_lib.choose
    replaced = lambda **problem: dataclasses.replace(
      choose(**problem), **fields
    )
    self.patch(plan_lib, "choose", replaced)

  def run_kernel(self, function, *args, activation=None, out_dtype=F32):
    bound = functools.partial(
      function,
      activation=activation,
      out_dtype=np.dtype(out_dtype),
      context=lax_utils.KernelContext(None, None),
    )
    results = jax.block_until_ready(jax.jit(bound)(*args))
    self.assertFalse(self.races().races_found)
    return results

  @parameterized.named_parameters(
    ("one_ragged_tile", 63, 17, 15, BF16, {}),
    ("ring_wraps", 130, 136, 200, BF16, dict(tile_n=64, cluster=1, stages=3)),
    ("wide", 128, 264, 130, jnp.float16, dict(tile_n=256, stages=2)),
    ("cluster", 300, 72, 192, BF16, dict(tile_n=64, cluster=2, stages=2)),
    ("fp8", 70, 200, 300, problems.E4M3, dict(tile_n=64, stages=2)),
    ("int8", 130, 60, 300, jnp.int8, dict(stages=2)),
  )
  def test_exact(self, m, n, k, dtype, fields):
    self.use_plan(multiprocessors=2, **fields)
    out_dtype = jnp.int32 if dtype == jnp.int8 else F32
    a, b = (problems.integers(self.rng, s, dtype) for s in ((m, k), (k, n)))
    bias = problems.integers(self.rng, n, out_dtype)
    actual = self.run_kernel(
      backend.KERNEL.forward, a, b, bias, out_dtype=out_dtype
    )
    self.assert_close(actual, problems.result(a, b, bias))

  def test_two_outputs_and_transposed_operands(self):
    a, b, bias = operands = problems.layer(self.rng, 70, 136, 72, BF16)
    params = {"activation": jax.nn.gelu, "out_dtype": BF16}
    self.use_plan(tile_n=128, stages=2, multiprocessors=1)
    y, saved = self.run_kernel(backend.KERNEL.save, *operands, **params)
    for actual, name in ((y, "gelu"), (saved[0], None)):
      expected = problems.result(a, b, bias, name)
      self.assert_close(actual, expected, rtol=2**-8, atol=1e-5)
    cotangent = self.rng.normal(size=y.shape).astype(BF16)
    expected = problems.gradients(*operands, "gelu", cotangent)
    for i in range(2):  # One launch at a time: each resets the race detector.
      wanted = [i == j for j in range(3)]
      backward = functools.partial(backend.KERNEL.backward, wanted=wanted)
      actual = self.run_kernel(backward, saved, operands, cotangent, **params)
      self.assertLess(problems.relative_error(actual[i], expected[i]), 2**-8)

  def test_planted_missing_wait_is_caught(self):
    wait = _LateTensorCores.wait
    self.patch(
      _LateTensorCores, "wait", lambda x, state, pending: wait(x, state, 1)
    )
    self.use_plan(tile_n=64, stages=2, multiprocessors=1)
    a, b = (problems.integers(self.rng, (128, 128), BF16) for _ in "ab")
    with self.assertRaisesRegex(AssertionError, "Mismatched elements"):
      actual = self.run_kernel(backend.KERNEL.forward, a, b, None)
      self.assert_close(actual, problems.result(a, b))

  def test_planted_race_is_caught(self):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    wait = plgpu.wait_smem_to_gmem
    skip = lambda n, **kwargs: None if n else wait(n, **kwargs)
    self.patch(plgpu, "wait_smem_to_gmem", skip)
    self.use_plan(tile_n=128, multiprocessors=1)
    a, b = np.ones((64, 64), BF16), np.ones((64, 128), BF16)
    with self.assertRaisesRegex(AssertionError, "True is not false"):
      self.run_kernel(backend.KERNEL.forward, a, b, None)


if __name__ == "__main__":
  test_util.main()
