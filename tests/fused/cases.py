"""Regions with their right answers, which every back end must give.

`Cases` is mixed into a test case that has `evaluate(function, *args)`, which
returns what the back end makes of `function` as a region.
"""

import fractions
import functools

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jax_ext import prims
from tests.helpers import test_util

INF, NAN = np.inf, np.nan
SEED = np.array([12345, 678], np.uint32)
EDGES = [
  0.0,
  -0.0,
  1.0,
  -1.0,
  0.5,
  -1.5,
  2.5,
  1e-20,
  1e30,
  -1e30,
  INF,
  -INF,
  NAN,
]

# Each with NumPy's version and the range to test it on.
FUNCTIONS = [
  (lax.exp, np.exp, -86, 88.7),
  (lax.expm1, np.expm1, -3, 3),
  (lax.exp2, np.exp2, -20, 20),
  (lax.log, np.log, 0, 4),
  (lax.log1p, np.log1p, -1, 2),
  (lax.tanh, np.tanh, -6, 6),
  (lax.logistic, scipy.special.expit, -10, 30),
  (lax.erf, scipy.special.erf, -4, 4),
  (lax.erfc, scipy.special.erfc, -3, 9),
  (lax.sqrt, np.sqrt, 0, 9),
  (lax.rsqrt, lambda x: x**-0.5, 0, 9),
  (lax.cbrt, np.cbrt, -9, 9),
  (lax.sin, np.sin, -99, 99),
  (lax.cos, np.cos, -99, 99),
  (lax.tan, np.tan, -9, 9),
  (lax.asin, np.arcsin, -1, 1),
  (lax.acos, np.arccos, -1, 1),
  (lax.atan, np.arctan, -9, 9),
  (lax.sinh, np.sinh, -9, 9),
  (lax.cosh, np.cosh, -9, 9),
  (lax.asinh, np.arcsinh, -9, 9),
  (lax.acosh, np.arccosh, 1, 9),
  (lax.atanh, np.arctanh, -1, 1),
  (lambda x: x**-3, lambda x: x**-3.0, -4, 4),
  (lambda x: x**1.5, lambda x: x**1.5, 0, 4),
  (lambda x: jnp.arctan2(x, 2), lambda x: np.arctan2(x, 2), -4, 4),
]


def layer_norm(x, scale, bias, xp=jnp):
  centred = x - x.mean(-1, keepdims=True)
  variance = (centred**2).mean(-1, keepdims=True)
  return centred / xp.sqrt(variance + 1e-5) * scale + bias


def layer_norm_vjp(x, scale, bias, dy):
  return jax.vjp(layer_norm, x, scale, bias)[1](dy)


def layer_norm_vjp_oracle(x, scale, bias, dy):
  x, scale, dy = (np.float64(a) for a in (x, scale, dy))
  mean = functools.partial(np.mean, axis=-1, keepdims=True)
  unit, g = layer_norm(x, 1, 0, np), dy * scale
  deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
  dx = (g - mean(g) - unit * mean(g * unit)) / deviation
  leading = tuple(range(x.ndim - 1))
  return dx, (dy * unit).sum(leading), dy.sum(leading)


def causal_softmax(x):
  i = jnp.arange(x.shape[-1])
  return jax.nn.softmax(jnp.where(i[:, None] >= i, x, -INF))


def exact_operations(a, b):
  results = [a + b, a - b, a * b, lax.div(a, b), lax.rem(a, b), -a]
  results += [lax.max(a, b), lax.min(a, b), jnp.sign(a), abs(a)]
  results += [a < b, a <= b, a == b, a != b, a > b, a >= b, (a < b) ^ ~(a == b)]
  results += [jnp.where(a < b, a, b), lax.clamp(a, b, a * a)]
  results += [
    a.astype(t) for t in (bool, "int32", "uint32", "int64", "uint64", "float64")
  ]
  if jnp.issubdtype(a.dtype, np.integer):
    results += [a & b, a | b, a ^ b, ~a, a << b, a.astype("float32")]
    return results + [
      lax.shift_right_logical(a, b),
      lax.shift_right_arithmetic(a, b),
    ]
  results += [jnp.floor(a), jnp.ceil(a), jnp.round(a), lax.round(a)]
  return results + [jnp.isfinite(a), a.astype("bfloat16"), a.astype("float16")]


class Cases(metaclass=parameterized.TestGeneratorMetaclass):
  """See the module's docstring."""

  def normal(self, *shape):
    return self.rng.standard_normal(shape, np.float32)

  def assert_same(self, actual, expected):
    """Compares dtypes too, and integers of any size."""
    self.assertEqual(jax.tree.structure(actual), jax.tree.structure(expected))
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected))
    for i, (a, e) in enumerate(pairs):
      a, e = np.asarray(a), np.asarray(e)
      self.assertEqual((a.dtype, a.shape), (e.dtype, e.shape), i)
      if a.dtype.itemsize == 2:
        a, e = a.astype(np.float32), e.astype(np.float32)
      np.testing.assert_array_equal(a, e, err_msg=f"result {i}")

  @parameterized.parameters(np.float32, np.float64)
  def test_functions_are_good_to_a_few_ulps(self, dtype):
    xs = [
      np.append(self.rng.uniform(low, high, 300), EDGES).astype(dtype)
      for _, _, low, high in FUNCTIONS
    ]
    with jax.enable_x64():
      ys = self.evaluate(
        lambda xs: [f[0](x) for f, x in zip(FUNCTIONS, xs)], xs
      )
    for (function, oracle, *_), x, y in zip(FUNCTIONS, xs, ys):
      with np.errstate(all="ignore"):
        expected = oracle(np.float64(x)).astype(dtype)
      if oracle.__name__ == "<lambda>":  # NumPy's powers differ from C's there.
        y, expected = (
          np.asarray(v)[np.isfinite(x) & (x != 0)] for v in (y, expected)
        )
      # SciPy's own erfc loses digits far out.
      ulps = 64 if function is lax.erfc and dtype == np.float64 else 4
      np.testing.assert_allclose(
        y, expected, rtol=ulps * np.finfo(dtype).eps, err_msg=str(function)
      )

  @parameterized.parameters(
    "float32",
    "float64",
    "bfloat16",
    "float16",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
  )
  def test_exact_operations_match_xla_at_the_edges(self, dtype):
    if "int" in dtype:
      info = np.iinfo(dtype)
      values = [0, 1, 5, 31, 32, 33, 64, info.max, info.min, info.max - 6]
      values += [-1, -7] if info.min else []
    else:
      values = [v for v in EDGES if v != 1e-20] + [65504, 3e9, 1 + 2**-8]
    with jax.enable_x64(), np.errstate(over="ignore"):
      a, b = np.meshgrid(*[np.array(values, jnp.dtype(dtype))] * 2)
      expected = test_util.on_cpu(jax.jit(exact_operations))(a, b)
      self.assert_same(self.evaluate(exact_operations, a, b), expected)

  def test_quotients_are_rounded_correctly(self):
    a, b = self.rng.integers(0, 2**32, (2, 200_000), np.uint32).view("f4")
    b[:999] = np.ldexp(
      np.float32(2 - 2.0**-23), self.rng.integers(-99, 99, 999)
    )
    a[-1], b[-1] = 3.4028233e38, 0.99999994
    divisors = np.float32([0.99999994, 3, -0.1, 255, 2.0**-9, 1e38])
    divide = lambda a, b: [a / b, *(a / float(x) for x in divisors)]
    with np.errstate(all="ignore"):
      expected = [a / x for x in (b, *divisors)]
    for x, y in zip(self.evaluate(divide, a, b), expected):
      # Processors differ in denormals.
      kept = np.minimum(np.minimum(abs(a), abs(b)), abs(y)) > 2.0**-126
      np.testing.assert_array_equal(np.asarray(x)[kept], y[kept])

  @parameterized.parameters("float32", "float64", "int32", "uint32", "int64")
  def test_reductions(self, dtype):
    x = self.rng.integers(-3, 4, (6, 45)).astype(dtype)
    if "float" in dtype:
      x[0, 0] = x[1, 17] = x[1, 30] = x[2, 44] = NAN
      x[3, 9], x[4] = INF, -INF

    def reduce(x):
      sums = x.sum(-1), x.sum(0)
      extremes = x.max(-1), x.min(-1), x.argmax(-1), x.argmin(-1)
      factors = (abs(x) > 2).astype(x.dtype) + 1
      tests = (x > 2).any(-1), (x != 3).all(-1), (x != 5).all(-1)
      return sums, extremes, factors.prod(-1), tests

    with jax.enable_x64(), np.errstate(invalid="ignore"):
      self.assert_same(self.evaluate(reduce, x), reduce(x))

  @parameterized.parameters(
    [((5, 1),), ((700, 3),), ((9, 31),), ((9, 32),), ((2, 3, 33),)]
    + [((40, 1000),), ((3, 1025),), ((2, 5000),)]
  )
  def test_layer_norm_gradients_at_any_width(self, shape):
    width = shape[-1]
    args = self.normal(*shape), self.normal(width), self.normal(width)
    args += (self.normal(*shape),)
    self.assert_close(
      self.evaluate(layer_norm_vjp, *args),
      layer_norm_vjp_oracle(*args),
      rtol=1e-4,
      atol=1e-4,
    )

  def test_one_iota_on_two_axes(self):
    x = self.normal(2, 37, 37)
    masked = np.where(np.tri(37, dtype=bool), np.float64(x), -INF)
    self.assert_close(
      self.evaluate(causal_softmax, x),
      scipy.special.softmax(masked, -1),
      rtol=2e-6,
    )

  def test_softmax_does_not_contract_across_the_maximum(self):
    x = np.array([0.1, 0.7, 0.3], np.float32)
    y = self.evaluate(lambda x: jax.nn.softmax(x * 1e14), x)
    self.assert_close(y, np.array([0, 1, 0]))

  def test_sums_over_any_axes_and_what_follows_them(self):
    def function(x, w):
      return (
        [(x * w).sum(axis) for axis in (0, 1, (0, 1), (0, 2), (1, 2), None)],
        x.mean(0) + 1,
        x.sum(-1).max(-1),
        x.max(-1).sum() * 2,
        w + 1,
      )

    x = self.rng.integers(-9, 9, (4, 40, 70)).astype(np.float32)
    w = self.rng.integers(-9, 9, (40, 1)).astype(np.float32)
    self.assert_same(self.evaluate(function, x, w), function(x, w))

  def test_rows_of_two_widths(self):
    function = lambda a, b: a.sum(-1) + b.max(-1)
    a = self.rng.integers(-9, 9, (6, 10)).astype(np.float32)
    self.assert_same(
      self.evaluate(function, a, a[:, :4]), function(a, a[:, :4])
    )

  def test_half_types_round_each_step_and_sum_in_float32(self):
    def function(x, big):
      return x.sum(-1), x.sum(0), (x + 2.0**-9) - x, big * 2 / 4

    x, big = np.ones((600, 600), jnp.bfloat16), np.float16([60000, 8])
    self.assert_same(
      self.evaluate(function, x, big),
      (x[0] * x.dtype.type(600),) * 2 + (x - x, np.float16([INF, 4])),
    )

  def test_fma_rounds_once(self):
    a = np.float32([1 + 2**-12] * 2)
    c = np.float32([-(1 + 2**-11), 2**-60])
    expected = np.float32([2**-24, float.fromhex("0x1.002002p0")])
    self.assert_same(self.evaluate(prims.fma, a, a, c), expected)

  @parameterized.parameters(
    (jnp.bfloat16, 8, 2**-40),
    (jnp.bfloat16, 8, 2**-100),
    (np.float16, 11, 2**-24),
  )
  def test_half_fma_rounds_once(self, dtype, bits, nudge):
    # 1.5 times an odd significand is a tie, which only the nudge breaks.
    a = 4 + 4 * np.arange(1, 21, 2) * 2.0 ** (1 - bits)
    c = np.array([[nudge], [-nudge]])
    exact = np.vectorize(fractions.Fraction)
    step = fractions.Fraction(2) ** (3 - bits)
    expected = np.vectorize(lambda v: float(round(v / step) * step))(
      exact(a) * 3 / 2 + exact(c)
    )
    y = self.evaluate(prims.fma, a.astype(dtype), dtype(1.5), c.astype(dtype))
    self.assert_same(y, expected.astype(dtype))

  def test_online_softmax(self):
    x = np.full((4, 4098), -INF, np.float32)
    x[0, -2:], x[2, 5:8], x[3, 77] = 0, INF, NAN
    y = self.evaluate(lambda x: prims.prepare_softmax_online(x, -1), x)
    expected = [[0], [-INF], [INF], [NAN]], [[2], [0], [3], [NAN]]
    self.assert_same(y, tuple(map(np.float32, expected)))

  def test_random_streams_are_those_of_prims(self):
    def draw(seeds, high):
      options = dict(shape=(3, 37))
      random = functools.partial(prims.random, seeds[1], **options)
      randint = functools.partial(prims.randint, seeds[1], **options)
      exact = [random(dtype=t) for t in ("f4", "f8", "f2", "bfloat16")]
      exact += [
        randint(low=-5, high=high),
        randint(low=-(2**62), high=2**62 + 12345, dtype="int64"),
        jax.vmap(lambda s: prims.random(s, **options))(seeds),
      ]
      return exact, [random(mode="randn", dtype=t) for t in ("f4", "f8")]

    seeds, high = np.stack([SEED, SEED + 1]), np.arange(37, dtype="i4") << 25
    with jax.enable_x64():
      exact, normals = self.evaluate(draw, seeds, high)
      expected = jax.jit(draw)(seeds, high)
    self.assert_same(exact, expected[0])
    self.assert_close(normals[0], expected[1][0], atol=3e-6)
    self.assert_close(normals[1], expected[1][1], atol=1e-14)
