"""prims.force_stride_order, read from compiled layouts."""

import itertools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import prims
from tests.helpers import test_util
from tests.prims import util

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
CYCLIC = (1, 8, 2)  # Axis 1 is the slowest, then 2, then 0.


def cyclic(x):
  return prims.force_stride_order(x, CYCLIC)


class StrideOrderTest(util.TestCase):
  @parameterized.parameters(*itertools.permutations(range(3)))
  def test_layout_is_that_of_numpy_strides(self, *order):
    like = np.empty([X.shape[i] for i in order]).transpose(np.argsort(order))
    force = lambda x: prims.force_stride_order(x, like.strides)
    compiled = jax.jit(force).lower(X).compile()
    self.assertEqual(compiled.output_formats.layout.major_to_minor, order)
    for y in (force(X), compiled(X)):
      self.assertEqual(y.format.layout.major_to_minor, order)
      self.assert_close(y, X)

  def test_inside_a_computation(self):
    f = lambda x: jnp.sin(cyclic(x * 2))
    # HLO lists axes from minor to major. For a GPU, XLA sorts the axes instead.
    laid_out = r"f32\[2,3,4\]\{0,2,1\}"
    if test_util.platform() != "cpu":
      laid_out += r"|f32\[3,4,2\]\{2,1,0\}"
    self.assertRegex(test_util.compiled_text(f, X), laid_out)
    self.assert_close(jax.jit(f)(X), np.sin(X * 2), atol=1e-6)

  def test_no_copy_if_it_holds(self):
    y = cyclic(X)
    self.assertEqual(
      cyclic(y).unsafe_buffer_pointer(), y.unsafe_buffer_pointer()
    )
    f = lambda x: cyclic(x) + 1
    self.assertNotIn(
      " copy(", test_util.compiled_text(lambda x: cyclic(f(x)), y)
    )
    row_major = lambda x: prims.force_stride_order(x * 2, (12, 4, 1)) + 1
    self.assertNotIn(" copy(", test_util.compiled_text(row_major, X))

  def test_ties_keep_their_order(self):
    y = prims.force_stride_order(X, (1, 5, 1))
    self.assertEqual(y.format.layout.major_to_minor, (1, 0, 2))
    self.assertEqual(prims.force_stride_order(3.0, ()), 3)

  def test_vmap_and_grad(self):
    batch = np.stack([X, -X])
    for mapped in (jax.vmap(cyclic), jax.jit(jax.vmap(cyclic))):
      self.assertEqual(mapped(batch).format.layout.major_to_minor, (0, 2, 3, 1))
      self.assert_close(mapped(batch), batch)
    self.assert_close(jax.grad(lambda x: jnp.sum(cyclic(x) ** 2))(X), 2 * X)

  def test_batch_sharding(self):
    f, x = lambda x: cyclic(x * 2) + 1, np.tile(X, (4, 1, 1))
    mesh = test_util.mesh(data=(4, jax.sharding.AxisType.Auto))
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    self.assert_close(jax.jit(f)(placed), x * 2 + 1)
    if jax.__version_info__ >= (0, 11):  # Before, XLA gathers the array.
      self.assert_shards(f, x)

  @parameterized.parameters(((1, 2),), ((1, 2, -3),), ((1, 2, 3.0),), (1,))
  def test_bad_strides(self, strides):
    with self.assertRaisesRegex((TypeError, ValueError), "order: strides="):
      prims.force_stride_order(X, strides)


if __name__ == "__main__":
  test_util.main()
