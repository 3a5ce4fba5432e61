"""prims.unsafe_index_put against NumPy."""

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import prims
from tests.helpers import test_util
from tests.prims import util

put = prims.unsafe_index_put


class IndexPutTest(util.TestCase):
  @parameterized.product(
    shapes=(
      [(7,)],
      [None, (2, 3)],
      [(2, 1), (3,)],
      [(4,), None, (4,)],
      [None, (3,), None, ()],
      [None, (5,), (1,)],
      [None],
      [(0,)],
    ),
    accumulate=(False, True),
  )
  def test_matches_numpy(self, shapes, accumulate):
    x = self.rng.integers(0, 9, (3, 4, 5, 2)).astype(np.float32)
    indices = [
      None if shape is None else self.rng.integers(-n, n, shape)
      for n, shape in zip(x.shape, shapes)
    ]
    key = tuple(slice(None) if i is None else i for i in indices)
    # Duplicates carry one value, so that any of them may win.
    source = self.rng.integers(10, 99, x.shape).astype(np.float32)
    expected = x.copy()
    if accumulate:
      np.add.at(expected, key, source[key])
    else:
      expected[key] = source[key]
    self.assert_close(put(x, indices, source[key], accumulate), expected)

  def test_duplicates(self):
    x, values, at = jnp.zeros(3), jnp.array([1.0, 2, 3]), (np.array([0, 0, 2]),)
    dy = jnp.array([10.0, 20, 30])
    y, vjp = jax.vjp(lambda x, v: put(x, at, v, True), x, values)
    self.assert_close((y, vjp(dy)), (np.array([3, 0, 3]), (dy, dy[at])))

    y, vjp = jax.vjp(lambda x, v: put(x, at, v), x, values)
    self.assertIn(y.tolist(), ([1, 0, 3], [2, 0, 3]))
    winner = np.array([y[0] == 1, y[0] == 2, True])
    self.assert_close(vjp(dy), (np.array([0, 20, 0]), winner * dy[at]))

  def test_values_broadcast_and_are_cast(self):
    x, at = jnp.zeros((2, 300), jnp.bfloat16), (None, np.int8([-1, 5]))
    y = put(x, at, np.array([1, 2]))
    self.assertEqual(y.dtype, x.dtype)
    self.assertEqual(y[:, [299, 5]].tolist(), [[1, 2], [1, 2]])
    self.assertEqual(jax.grad(lambda v: put(x, at, v).sum())(1.0), 4)
    self.assertEqual(put(np.zeros(2, bool), (1,), True).tolist(), [False, True])

  @parameterized.product(accumulate=(False, True), axis=(0, 1))
  def test_in_place_when_donated(self, accumulate, axis):
    update = lambda x, i, v: put(x, (None,) * axis + (i,), v, accumulate)
    x, indices = jnp.zeros((512, 512)), jnp.array([3, 7])
    compiled = (
      jax.jit(update, donate_argnums=0).lower(x, indices, 1.0).compile()
    )
    address, size = x.unsafe_buffer_pointer(), x.nbytes
    y = compiled(x, indices, 1.0)
    self.assertEqual((y.unsafe_buffer_pointer(), y.sum()), (address, 1024))
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, size / 10)

  def test_vmap_and_sharding(self):
    x = self.rng.integers(0, 9, (8, 5)).astype(np.float32)
    indices = self.rng.integers(0, 5, (8, 3))
    expected = x.copy()
    np.add.at(expected, (np.arange(8)[:, None], indices), 2)
    mapped = jax.vmap(lambda x, i: put(x, (i,), 2.0, True))
    self.assert_close(mapped(x, indices), expected)
    self.assert_shards(mapped, x, indices)

    def step(x, v):
      y, vjp = jax.vjp(lambda x, v: put(x, (None, np.array([4, 1])), v), x, v)
      return y, vjp(y)

    self.assert_shards(step, x, -x[:, :2])

  def test_keeps_the_sharding_of_an_indexed_axis(self):
    mesh = test_util.mesh(data=(4, jax.sharding.AxisType.Explicit))
    with jax.set_mesh(mesh):
      x = jax.device_put(np.zeros(8, np.float32), jax.P("data"))
      y = put(x, (np.array([1, 6]),), 1)
    self.assertEqual(jax.typeof(y), jax.typeof(x))
    self.assertEqual(y.tolist(), [0, 1, 0, 0, 0, 0, 1, 0])

  def test_errors(self):
    x, i = jnp.zeros((3, 4)), np.array([0, 1])
    for message, args in {
      "must be a tuple": (i, 1),
      r"3 entries.*\(3, 4\)": ((i, i, i), 1),
      r"indices\[1\] is bool": ((i, i > 0), 1),
      r"indices\[0\]=slice": ((slice(1),), 1),
      "do not broadcast": ((i, np.arange(3)), 1),
      r"values has shape \(3,\).*\(2, 4\)": ((i,), np.ones(3)),
    }.items():
      with self.assertRaisesRegex((TypeError, ValueError), message):
        put(x, *args)


if __name__ == "__main__":
  test_util.main()
