"""prims.prepare_softmax_online against NumPy in float64."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import prims
from jax_ext._src.prims import softmax_kernels
from tests.helpers import test_util
from tests.prims import util

INF, NAN = np.inf, np.nan


def oracle(x, axis, d_max, d_sum):
  """Returns the maximum, the sum and the gradient, for a finite maximum."""
  x, d_max, d_sum = (a.astype(np.float64) for a in (x, d_max, d_sum))
  maximum = x.max(axis, keepdims=True)
  weights = np.exp(x - maximum)
  total = weights.sum(axis, keepdims=True)
  shares = (x == maximum) / np.sum(x == maximum, axis, keepdims=True)
  return maximum, total, weights * d_sum + shares * (d_max - total * d_sum)


def prepare(implementation, axis):
  return functools.partial(
    prims.prepare_softmax_online, axis=axis, implementation=implementation
  )


class OnlineSoftmaxTest(util.TestCase):
  @parameterized.product(
    (
      *(dict(shape=(3, 2083), axis=-1, dtype=t) for t in util.FLOATS),
      *(dict(shape=(2, 19, 33), axis=1, dtype=t) for t in util.FLOATS),
      dict(shape=(5, 31), axis=1, dtype=np.float32),
      dict(shape=(4, 1), axis=1, dtype=np.float32),
      dict(shape=(140001,), axis=0, dtype=np.float32),
      dict(shape=(2100, 3), axis=0, dtype=np.float32),
      dict(shape=(9, 2, 1025), axis=-3, dtype=np.float32),
    ),
    implementation=util.BACK_ENDS,
  )
  def test_matches_oracle(self, implementation, shape, axis, dtype):
    # In eighths, so that the maximum is often tied.
    x = (np.round(self.rng.normal(-50, 3, shape) * 8) / 8).astype(dtype)
    if shape[axis] > 20:
      x[self.rng.random(shape) < 0.1] = -INF
    reduced = x.sum(axis, keepdims=True).shape
    cotangents = tuple(self.rng.uniform(1, 2, (2, *reduced)).astype(dtype))
    cotangents = -cotangents[0], cotangents[1]  # Then no terms cancel.
    maximum, total, gradient = oracle(x, axis, *cotangents)

    def run(x, cotangents):
      results, vjp = jax.vjp(prepare(implementation, axis), x)
      return *results, *vjp(cotangents)

    wide = util.eps(np.float64 if dtype == np.float64 else np.float32)
    rtol = util.eps(dtype) / 2 + 16 * wide
    with util.x64_for(dtype):
      for result in self.results(implementation, run, x, cotangents):
        self.assertEqual({r.dtype for r in result}, {x.dtype})
        self.assert_close(result[0], maximum)
        self.assert_close(result[1], total, rtol=rtol)
        self.assert_close(result[2], gradient, rtol=rtol, atol=rtol)

  @parameterized.parameters(test_util.seeds(4))
  def test_columns_in_blocks(self, seed):
    if not util.GENERATED:
      self.skipTest("Tests the generated kernel.")
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 9, rng.integers([1, 33, 2], [4, 99, 50])).astype("f4")
    x[rng.random(x.shape) < 0.1], x[0, 5, 0], x[0, :, 1] = -INF, np.nan, -INF
    least = {k: (1, v[1], 1) for k, v in softmax_kernels._MIN_IN_BLOCKS.items()}
    self.enter_context(mock.patch.dict(softmax_kernels._MIN_IN_BLOCKS, least))
    expected = test_util.jit_oracle(prepare("xla", 1))(x)
    for result in self.results(*util.GENERATED, prepare(*util.GENERATED, 1), x):
      self.assert_close(result, expected, rtol=2e-6)

  @parameterized.product(
    implementation=util.BACK_ENDS, axis=(0, 1), length=(3, 4098, 66000)
  )
  def test_infinities_and_nan(self, implementation, axis, length):
    # The fill, the first element, the last two, and the answer.
    cases = [
      (-INF, -INF, [0, 0], (0, 2)),
      (-INF, 5, [-INF, -INF], (5, 1)),
      (-INF, -INF, [-INF, -INF], (-INF, 0)),
      (1, INF, [-INF, INF], (INF, 2)),
      (1, 2, [INF, 3], (INF, 1)),
      (1, NAN, [INF, 3], (NAN, NAN)),
      (-INF, -INF, [-INF, NAN], (NAN, NAN)),
      (-INF, NAN, [1, 2], (NAN, NAN)),
      (-3e38, -3e38, [3e38, -3e38], (3e38, 1)),
    ]
    x = np.empty((len(cases), length), np.float32)
    for row, (fill, first, last, _) in zip(x, cases):
      row[:], row[0], row[-2:] = fill, first, last
    expected = np.array([case[-1] for case in cases], np.float32).T
    x = x if axis else x.T
    for result in self.results(
      implementation, prepare(implementation, axis), x
    ):
      self.assert_close(np.reshape(result, (2, -1)), expected)

  @util.each_back_end
  def test_masked_rows_have_finite_gradients(self, implementation):
    x = np.array([[-INF, -INF], [0, -INF]], np.float32)
    _, vjp = jax.vjp(prepare(implementation, 1), x)
    ones = np.ones((2, 1), np.float32)
    self.assert_close(vjp((ones, ones))[0], np.array([[0.5, 0.5], [1, 0]]))

  @util.each_back_end
  def test_no_contraction_across_the_maximum(self, implementation):
    scaled = jax.jit(lambda x: prepare(implementation, 0)(x * 1e14))
    self.assertEqual(scaled(jnp.array([0.1, 0.7, 0.3]))[1], 1)

  @util.each_back_end
  def test_empty(self, implementation):
    x = jnp.zeros((2, 0))
    self.assert_close(
      prepare(implementation, 1)(x), (np.full((2, 1), -INF), np.zeros((2, 1)))
    )
    self.assertEqual(prepare(implementation, 0)(x)[1].shape, (1, 0))
    total = lambda x: prepare(implementation, 1)(x)[1].sum()
    self.assertEqual(jax.grad(total)(x).shape, (2, 0))

  @util.each_back_end
  def test_derivatives_of_logsumexp(self, implementation):
    def logsumexp(x):
      maximum, total = prepare(implementation, 0)(x)
      return (maximum + jnp.log(total))[0]

    x = np.array([1, 3, 3, -2], np.float32)
    p = np.exp(x) / np.exp(x).sum()
    self.assert_close(jax.jit(jax.jacfwd(logsumexp))(x), p, atol=1e-6)
    self.assert_close(
      jax.jit(jax.hessian(logsumexp))(x), np.diag(p) - np.outer(p, p), atol=1e-6
    )

  @util.each_back_end
  def test_vmap_and_sharding(self, implementation):
    x = self.rng.normal(size=(8, 5)).astype(np.float32)
    mapped = jax.vmap(prepare(implementation, 0), 1, 1)
    self.assert_close(mapped(x), oracle(x, 0, x, x)[:2], rtol=1e-6)
    self.assert_one_call(implementation, mapped, x)

    def step(x):
      results, vjp = jax.vjp(prepare(implementation, 1), x)
      return results, vjp(results)

    self.assert_shards(step, x, rtol=1e-6, atol=1e-6)

  def test_errors(self):
    with self.assertRaisesRegex(ValueError, r"axis=2 .* shape \(2, 3\)"):
      prims.prepare_softmax_online(np.ones((2, 3)), 2)
    with self.assertRaisesRegex(TypeError, "axis=None is not a static integer"):
      prims.prepare_softmax_online(np.ones(3), None)
    with self.assertRaisesRegex(TypeError, "x is int32"):
      prims.prepare_softmax_online(np.arange(3), 0)


if __name__ == "__main__":
  test_util.main()
