"""The CPU handlers refuse buffers that do not fit together."""

from absl.testing import parameterized
import jax
import numpy as np

from jax_ext._src import native
from tests.helpers import test_util

f32 = lambda *shape: np.zeros(shape, np.float32)
u32 = lambda *shape: np.zeros(shape, np.uint32)
i8 = lambda *shape: np.zeros(shape, np.int8)

SHAPE = dict(shape=np.array([4]))
RANDOM = dict(normal=False, **SHAPE)
AXIS = dict(axis=np.int64(1))
POOL = dict(window=np.array([4, 2, 2, 2, 1, 0]), channels_last=False)
NO_STRIDE = POOL | dict(window=np.array([4, 2, 2, 0, 1, 0]))
FAR = POOL | dict(window=np.array([4, 2, 2, 2**62, 1, 0]))


class HandlersTest(test_util.TestCase):
  @parameterized.parameters(
    ("random", [u32(1, 2), u32(1)], [f32(2, 4)], RANDOM, "seeds is"),
    ("random", [u32(1, 2), u32(0)], [f32(1, 4)], RANDOM, "origin is"),
    ("random", [u32(1, 2), u32(1)], [f32()], RANDOM, "rank 0"),
    ("random", [u32(1, 2), u32(1)], [i8(1, 4)], RANDOM, "float type"),
    ("randint", [u32(1, 2), u32(1), u32(9), u32()], [u32(1, 4)], SHAPE, "low"),
    ("online_softmax", [f32(3)], [f32(1)] * 2, AXIS, "axis=1"),
    ("online_softmax", [f32(3, 2)], [f32(2, 1)] * 2, AXIS, "statistic"),
    ("online_softmax_backward", [f32(3, 1)] * 4, [f32(2, 1)], AXIS, "dx is"),
    ("max_pool", [f32(3)], [f32(2)], POOL, "axis 0"),
    ("max_pool", [f32(4)], [f32(2)], NO_STRIDE, "axis 0"),
    ("max_pool", [f32(4)], [f32(2)], FAR, "too large"),
    ("max_pool", [f32()], [f32()], POOL, "rank 0"),
    ("max_pool", [f32(4)], [f32(2), i8(1)], POOL, "offsets is"),
    ("max_pool_tangent", [i8(2), f32(4)], [f32(1)], POOL, "values is"),
    ("max_pool_backward", [i8(1), f32(2)], [f32(4)], POOL, "offsets is"),
  )
  def test_refuses(self, target, operands, results, attributes, message):
    self.assertIsNone(native.unavailable("cpu"))
    call = jax.ffi.ffi_call(f"jax_ext_{target}", results)
    with (
      jax.default_device(jax.devices("cpu")[0]),
      self.assertRaisesRegex(jax.errors.JaxRuntimeError, message),
    ):
      jax.block_until_ready(call(*operands, **attributes))


if __name__ == "__main__":
  test_util.main()
