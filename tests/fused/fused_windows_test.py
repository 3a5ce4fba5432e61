"""Regions with windows, depthwise convolutions, running sums and transposes."""

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import nn
from jax_ext import prims
from tests.codegen import backend
from tests.helpers import test_util


def causal_filter(x, w):
  numbers = "NWC", "WIO", "NWC"
  y = lax.conv_general_dilated(x, w, [1], [(3, 0)], None, None, numbers, 33)
  return jax.nn.silu(y)


def strided_filter(x, w):
  return lax.conv_general_dilated(
    x * x, w, [2, 1], "SAME", None, [1, 2], None, 5
  )


def max_pool(x):
  return lax.reduce_window(
    2 * x, -np.inf, lax.max, (1, 3, 2), (1, 2, 2), "SAME"
  )


def own_pool(x):
  return nn.max_pool(jnp.tanh(x), (3, 2), 2, "SAME") + 1


def pool_with_offsets(x):
  values, offsets = prims.max_pool_with_offsets(x * x, (2, 3), 2, 1, 1, True)
  return values * offsets


def put(x, values):
  at = None, np.array([3, -1, 17, 3])
  return 2 * prims.unsafe_index_put(x, at, jnp.sin(values), True)


def moving_mean(x):
  return lax.reduce_window(x, 0.0, lax.add, (1, 70), (1, 3), "VALID") / 70


def running_sums(x):
  return jnp.exp(-jnp.cumsum(x * x, 1) / 9), lax.cumsum(x, 0, reverse=True)


def running_extremes(x):
  return lax.cummax(x, 1), lax.cumlogsumexp(x, 0)


def transposes(x, y):
  return jnp.tanh(x).T + y


def heads(x):
  return jax.nn.softmax(x.swapaxes(1, 2))


class WindowsTest(backend.TestCase):
  @parameterized.parameters(
    (causal_filter, (2, 21, 33), (4, 1, 33)),
    (strided_filter, (2, 5, 9, 19), (5, 1, 2, 2)),
    (max_pool, (3, 9, 37)),
    (own_pool, (2, 9, 7, 17)),
    (pool_with_offsets, (3, 6, 37)),
    (put, (5, 33), (5, 4)),
    (moving_mean, (3, 200)),
    (running_sums, (19, 70)),
    (running_extremes, (3, 70)),
    (transposes, (150, 201), (201, 150)),
    (heads, (2, 7, 3, 17)),
  )
  def test_values_and_gradients(self, function, *shapes):
    args = [self.rng.standard_normal(x, np.float32) for x in shapes]
    region = jax_ext.fused(function, implementation=backend.NAME)
    (op,) = jax_ext.explain(region, *args).ops
    self.assertEndsWith(op.details[0], ": 1 kernel")

    def with_gradients(f):
      loss = lambda *a: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*a)))
      return jax.jit(lambda *a: (f(*a), jax.grad(loss, range(len(a)))(*a)))

    actual = jax.block_until_ready(with_gradients(region)(*args))
    with jax.enable_x64():
      expected = with_gradients(function)(*map(np.float64, args))
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
      np.testing.assert_allclose(a, e, 0, 1e-5 * np.abs(np.asarray(e)).max())

  @parameterized.parameters(range(4))
  def test_windows_that_nest_too_deep_are_stored(self, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(17, 22, 3).tolist()
    x = rng.standard_normal((2, 3, 40), np.float32)

    def pool(x, k):
      y, offsets = prims.max_pool_with_offsets(x, (k,), 1, k // 2)
      return y + offsets / 8

    def mean(x, k):
      return lax.reduce_window(x, 0.0, lax.add, (1, 1, k), (1,) * 3, "SAME") / k

    def blur(x, k):
      w = np.linspace(0, 1, 3 * k, dtype=np.float32).reshape(3, 1, k)
      return lax.conv_general_dilated(x, w, [1], "SAME", feature_group_count=3)

    stages = np.roll([pool, mean, blur], seed)

    def chain(x):
      return [x := 2 * f(x, k) for f, k in zip(stages, sizes)][seed // 3 * 2 :]

    region = jax_ext.fused(chain, implementation=backend.NAME)
    (op,) = jax_ext.explain(region, x).ops
    self.assertEndsWith(op.details[0], ": 3 kernels")
    for a, e in zip(jax.jit(region)(x), chain(x), strict=True):
      np.testing.assert_allclose(a, e, 0, 1e-5 * np.abs(e).max())

  @parameterized.parameters(3, 100)
  def test_complex_windows(self, size):
    rng = np.random.default_rng(size)
    x, w = (
      rng.standard_normal(shape, np.float32).view(np.complex64)
      for shape in [(2, 3, 260), (3, 1, 10)]
    )

    def filters(x, w):
      sums = lax.reduce_window(x, 0j, lax.add, (1, 1, size), (1, 1, 2), "SAME")
      taps = lax.conv_general_dilated(x, w, [1], "SAME", feature_group_count=3)
      return sums, taps

    def with_gradients(function):
      results, pull = jax.vjp(function, x, w)
      return *results, *pull(results)

    region = jax_ext.fused(filters, implementation=backend.NAME)
    for a, e in zip(*map(with_gradients, (region, filters)), strict=True):
      np.testing.assert_allclose(a, e, 0, 1e-5 * np.abs(e).max())

  @parameterized.parameters(3, 17)
  def test_a_window_that_waits_for_all_rows_is_refused(self, size):
    """The larger second window has the first one stored."""

    def chain(x, w):
      y = lax.conv_general_dilated(
        x, w.sum(0), [1], "SAME", feature_group_count=3
      )
      return lax.reduce_window(y, 0.0, lax.add, (1, 1, size), (1,) * 3, "SAME")

    rng = np.random.default_rng(size)
    x, w = (rng.random(s, np.float32) for s in [(4, 3, 400), (5, 3, 1, 17)])
    with self.assertRaisesRegex(jax_ext.FusionError, "sums over leading axes"):
      jax_ext.fused(chain)(x, w)
    region = jax_ext.fused(chain, strict=False, implementation=backend.NAME)
    np.testing.assert_allclose(region(x, w), chain(x, w), 1e-5)

  def test_a_pool_of_too_many_positions_is_refused(self):
    region = jax_ext.fused(lambda x: nn.max_pool(x, (5, 13)))
    with self.assertRaisesRegex(jax_ext.FusionError, "65 positions.*is 64"):
      jax.eval_shape(region, np.zeros((9, 20, 3), np.float32))


if __name__ == "__main__":
  test_util.main()
