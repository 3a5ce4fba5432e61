"""Convolutions, windows, users' reductions and dot algorithms in a step."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from jax_ext._src.codegen.frontend.decompositions import products
from tests.helpers import test_util
from tests.scan import util


def _mapped(function):
  """Returns a loop over the first argument, which shares the others."""

  def run(scan, xs, *rest):
    return scan(lambda _, x: (None, function(x, *rest)), None, xs)[1]

  return run


def _random_convolution(rng):
  """Returns a convolution, and the shapes of its operands."""
  pick = lambda *options: int(rng.choice(options))
  rank, groups = pick(1, 2, 2), pick(1, 1, 2, 5)
  by_batch = groups > 1 and rng.random() < 0.3
  channels, outputs = pick(1, 1, 3, 32), groups * pick(1, 2, 16)
  each = lambda *options: tuple(pick(*options) for _ in range(rank))
  window, space = each(1, 2, 3, 9), each(18, 19, 21)
  specs = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
  batch, features = pick(1, 3), channels
  batch, features = (
    (batch * groups, features) if by_batch else (batch, features * groups)
  )
  logical = (batch, features, *space), (outputs, channels, *window)
  shapes = [np.array(x)[np.argsort(spec)] for x, spec in zip(logical, specs)]
  function = functools.partial(
    lax.conv_general_dilated,
    window_strides=each(1, 1, 2, 3),
    padding=list(zip(each(0, 1, 4, -1), each(0, 2))),
    lhs_dilation=each(1, 1, 1, 2),
    rhs_dilation=each(1, 1, 2),
    dimension_numbers=lax.ConvDimensionNumbers(*specs),
    feature_group_count=1 if by_batch else groups,
    batch_group_count=groups if by_batch else 1,
  )
  return function, shapes


class WindowsTest(util.RandomTestCase):
  @parameterized.parameters(test_util.seeds(4, quick=2))
  def test_random_convolutions(self, seed):
    self.vary_the_plan(seed)
    function, (x, w) = _random_convolution(np.random.default_rng(seed))
    limit = 500 if seed % 4 == 3 else products._MAX_COPIED
    with mock.patch.object(products, "_MAX_COPIED", limit):
      self.check_with_gradients(
        _mapped(function), self.normal(3, *x), self.normal(*w) / 8
      )

  @parameterized.parameters(np.int32, np.complex64, jnp.bfloat16)
  def test_convolutions_of_other_types(self, dtype):
    x, w = (self.rng.integers(-3, 4, n).astype(dtype) for n in ((2, 30), 5))
    function = lambda x, w: lax.conv(x[None, None], w[None, None], [1], "SAME")
    self.check(_mapped(function), x, w, tolerance=0)

  def test_a_convolutional_cell(self):
    def function(scan, w, xs):
      numbers = "NHWC", "HWIO", "NHWC"

      def step(h, x):
        y = lax.conv_general_dilated(
          h, w / 9, (1, 1), "SAME", None, None, numbers
        )
        return jnp.tanh(y[..., :8] + x) * jax.nn.sigmoid(y[..., 8:]), h

      return scan(step, xs[0], xs)

    args = self.normal(3, 3, 8, 16), self.normal(4, 2, 7, 6, 8)
    self.check_with_gradients(function, *args)

  @parameterized.parameters(test_util.seeds(4, quick=2))
  def test_random_pools(self, seed):
    self.vary_the_plan(seed)
    rng = np.random.default_rng(seed)
    each = lambda *options: tuple(map(int, rng.choice(options, 3)))
    start, combine = [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)][
      seed % 3
    ]
    window = (1, 9, 8) if seed % 6 == 3 else each(1, 2, 3)
    geometry = window, each(1, 2, 3), list(zip(each(0, 1), each(0, 0, 2)))
    dilations = (each(1, 2), each(1, 1, 2)) if seed % 6 == 0 else ()
    pool = lambda x: lax.reduce_window(x, start, combine, *geometry, *dilations)
    # Ties show which of several equal elements gets the gradient.
    xs = self.normal(2, 5, 11, 18).round()
    function = _mapped(lambda x: jnp.tanh(pool(x)))
    self.check_with_gradients(function, xs)
    xs, tangents = self.normal(2, *xs.shape)
    self.check(
      function,
      xs,
      transform=lambda f: lambda x: jax.jvp(f, [x], [tangents.astype(x.dtype)]),
    )

  @parameterized.parameters((3,), (20,), (1100,))
  def test_a_reduction_by_a_users_function(self, size):
    def first_largest(a, b):
      stays = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
      return tuple(jnp.where(stays, x, y) for x, y in zip(a, b))

    def function(x):
      places = lax.broadcasted_iota(np.int32, x.shape, 1)
      start = jnp.asarray(-np.inf, x.dtype), np.int32(0)
      found = lax.reduce((x.round(), places), start, first_largest, [1])
      return found, lax.reduce(x, jnp.zeros((), x.dtype), jnp.hypot, [0, 1])

    self.check(_mapped(function), self.normal(2, 3, size))

  def test_gradients_of_users_functions(self):
    def function(x):
      start = jnp.asarray(-30, x.dtype)
      return lax.reduce(x, start, jnp.logaddexp, [1])

    self.check_with_gradients(_mapped(function), self.normal(2, 3, 9))

  @parameterized.parameters(2, 5)
  def test_padding_is_no_term_of_a_users_function(self, size):
    def function(x):
      start, add = jnp.ones((), x.dtype), lambda a, b: a + b + 0
      return lax.reduce_window(x, start, add, (size, size), (1, 2), "SAME")

    self.check(_mapped(function), self.normal(2, 6, 7))

  @parameterized.parameters("BF16_BF16_F32", "F16_F16_F32", "BF16_BF16_F32_X6")
  def test_dot_algorithms(self, name):
    a, b = self.normal(2, 5, 40), self.normal(40, 30)
    actual = util.in_a_step(self, lambda a: jnp.dot(a, b, precision=name), a)
    if name.startswith("F16"):
      a, b = a.astype(np.float16), b.astype(np.float16)
    self.assertEqual(actual.dtype, np.float32)
    self.assert_near(actual, util.widened(a) @ util.widened(b), 1e-6)

  def test_an_algorithm_as_the_default_precision(self):
    a, b = self.normal(2, 5, 9), self.normal(9, 7)
    with jax.default_matmul_precision("F32_F32_F32"):
      actual = util.in_a_step(self, lambda a: a @ b, a)
    self.assert_near(actual, util.widened(a) @ util.widened(b), 1e-6)

  @parameterized.parameters((np.int8, np.int32), (np.float16, np.float32))
  def test_the_default_algorithm_sums_in_the_results_type(self, dtype, result):
    default = lax.DotAlgorithmPreset.DEFAULT
    dot = lambda a: jnp.dot(
      a, a, precision=default, preferred_element_type=result
    )
    actual = util.in_a_step(self, dot, np.full((2, 7), 100, dtype))
    np.testing.assert_array_equal(actual, [70_000] * 2)

  def test_sums_of_no_terms(self):
    def function(x):
      pool = lambda x: lax.reduce_window(x, -np.inf, lax.max, [3], [2], "VALID")
      none = jnp.zeros((1, 0, 3)) + x
      return jax.grad(lambda x: pool(x).sum())(x), lax.conv(
        none, none, [1], "SAME"
      )

    actual = util.in_a_step(self, function, self.normal(2, 1))
    self.assert_close(actual, (np.zeros((2, 1)), np.zeros((2, 1, 1, 3))))

  def test_attention_in_bfloat16(self):
    attend = lambda q: jax.nn.dot_product_attention(q, q, q)
    # On AVX2, XLA aborts while compiling the oracle for heads of 8 features.
    xs = self.normal(2, 1, 6, 2, 7).astype(jnp.bfloat16)
    loss = lambda run, xs: run(xs).astype(np.float32).var()
    actual, expected = (
      jax.value_and_grad(loss, 1)(functools.partial(_mapped(attend), scan), xs)
      for scan in (util.scan, lax.scan)
    )
    self.assert_near(actual, expected, 2**-8)


if __name__ == "__main__":
  test_util.main()
