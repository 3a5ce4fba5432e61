"""`jax_ext.associative_scan`, against JAX's."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.scan import associative
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util

_scan = functools.partial(jax_ext.associative_scan, implementation=backend.NAME)


def _linear(early, late):
  return early[0] * late[0], late[0] * early[1] + late[1]


class AssociativeScanTest(util.ScanTestCase):
  @parameterized.parameters(test_util.seeds(8))
  def test_random_shapes(self, seed):
    """The function does not commute, and on integers any difference shows."""
    rng = np.random.default_rng(seed)
    self.enter_context(mock.patch.object(associative, "_MAX_PASS", 9))
    shape = [*rng.integers(1, 4, rng.integers(3))]
    axis = int(rng.integers(len(shape) + 1))
    shape.insert(axis, [1, 2, 9, 36, 37, 47, 64, 101][seed % 8])
    elems = tuple(2 * rng.integers(-9, 9, (2, *shape), np.int32) + 1)
    reverse = rng.random() < 0.5

    def run(scan, axis):
      return jax.jit(lambda x: scan(_linear, x, reverse, axis))(elems)

    # JAX's own cannot reverse along a negative axis.
    expected = run(lax.associative_scan, axis)
    self.assert_near(run(_scan, axis - seed % 2 * len(shape)), expected, 0)

  @parameterized.parameters(((30, 16), False), ((600,), True))
  def test_gradients_under_vmap(self, shape, reverse):
    self.sample_one_in(2)

    def function(scan, decay, xs):
      scan = lax.associative_scan if scan is lax.scan else _scan
      decays = jnp.broadcast_to(0.9 * jnp.exp(1j * decay), shape)
      one = lambda x: scan(_linear, (decays, x.astype(decays.dtype)), reverse)
      return jax.vmap(one)(xs)[1].real

    args = self.normal(*shape[1:]), self.normal(2, *shape)
    self.check_with_gradients(function, *args)

  def test_the_first_element_meets_only_the_second(self):
    def loss(scan, w, xs):
      return scan(lambda a, b: a + w * jnp.sqrt(abs(b - a)), xs).sum()

    args = np.float32(2), np.float32([1, 5])
    gradient = lambda scan: jax.grad(functools.partial(loss, scan), (0, 1))(
      *args
    )
    self.assert_near(gradient(_scan), gradient(lax.associative_scan), 1e-6)

  def test_the_dropped_first_step_adds_no_nan(self):
    distance = lambda a, b: a + jnp.sqrt(abs(b - a))
    gradient = lambda scan: jax.grad(lambda xs: scan(distance, xs).sum())
    xs = np.float32([1, 5])
    self.assert_near(
      gradient(_scan)(xs), gradient(lax.associative_scan)(xs), 1e-6
    )

  def test_keys_and_weak_types(self):
    elems = jax.random.split(jax.random.key(0), 5), jnp.broadcast_to(1.0, [5])
    keys, ones = _scan(lambda early, _: early, elems)
    self.assertTrue((keys == elems[0][0]).all())
    self.assertFalse(ones.weak_type)

  @backend.cpu_only
  def test_long_sums_do_not_drift(self):
    xs = np.full((10**6, 2), 0.1, np.float32)
    self.assert_runs_on(
      "cpu", lambda x: jax_ext.associative_scan(jnp.add, x), xs
    )
    expected = np.cumsum(util.widened(xs), 0)
    self.assert_close(
      jax_ext.associative_scan(jnp.add, xs), expected, rtol=1e-4
    )

  @backend.cpu_only
  def test_jax_takes_what_no_loop_suits(self):
    xs = self.normal(9, 4)
    for fn, elems in [
      (lambda a, b: util.uncompilable(a + b), xs),
      (jnp.add, xs.astype(jnp.bfloat16)),
      (jnp.add, xs[:0]),
    ]:
      run = functools.partial(jax_ext.associative_scan, fn)
      self.assertEmpty(jax_ext.explain(run, elems).ops)
      self.assert_near(run(elems), lax.associative_scan(fn, elems), 0)

  def test_bad_arguments(self):
    xs = jnp.ones((3, 2))
    with self.assertRaisesRegex(TypeError, "associative_scan: fn=3 is not"):
      _scan(3, xs)
    with self.assertRaisesRegex(ValueError, "axis=2 is out of range for elems"):
      _scan(jnp.add, xs, axis=2)
    with self.assertRaisesRegex(
      ValueError, r"\(3, 2\), \(2, 3\)\], which differ"
    ):
      _scan(_linear, (xs, xs.T))
    with self.assertRaisesRegex(ValueError, "cannot run .* fft at"):
      _scan(lambda a, b: util.uncompilable(a + b), xs)


if __name__ == "__main__":
  test_util.main()
