"""prims.fma against exact rational arithmetic."""

from fractions import Fraction
import itertools
import math

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import prims
from tests.helpers import test_util
from tests.prims import util


def exact_fma(a, b, c, info):
  """Returns IEEE 754's answer for Python floats, in the format `info`."""
  if not (math.isfinite(a) and math.isfinite(b)):
    return a * b + c
  if not math.isfinite(c):
    return c
  total = Fraction(a) * Fraction(b) + Fraction(c)
  if total == 0:
    return a * b + c if c == 0 else 0.0
  # The denominator is a power of two, so this is the exact exponent.
  exponent = total.numerator.bit_length() - total.denominator.bit_length()
  ulp = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
  rounded = round(abs(total) / ulp) * ulp
  magnitude = math.inf if rounded > float(info.max) else float(rounded)
  return -magnitude if total < 0 else magnitude


def hard_operands(rng, dtype, count=1500):
  """Returns [3, n] operands that reach every branch of a rounding."""
  info = jnp.finfo(dtype)
  unsigned, digits = np.dtype(f"uint{info.bits}"), int(info.nmant)

  def any_bits(*shape):
    return rng.integers(0, 2**info.bits, shape, unsigned).view(dtype)

  def few_bits(low, high):
    """Numbers near powers of two, whose sums land on and beside ties."""
    tail = rng.choice([-1, 0, 1], count) * 2.0 ** -rng.integers(
      1, digits + 1, count
    )
    signed = (1 + tail) * rng.choice([-1, 1], count)
    return np.ldexp(signed, rng.integers(low, high, count))

  edges = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, info.max, np.inf]
  edges = [sign * float(x) for x in edges for sign in (1, -1)] + [np.nan]
  with np.errstate(all="ignore"):
    groups = [np.transpose(list(itertools.product(edges, repeat=3)))]
    groups.append(any_bits(3, count))
    for middle in (0, info.minexp - digits // 2, info.maxexp):
      half = middle // 2
      a, b = (few_bits(half - 2, half + 2) for _ in "ab")
      groups.append([a, b, few_bits(middle - 3 * digits, middle + digits)])
      a, b = np.ldexp(rng.uniform(0.5, 2, (2, count)), half).astype(dtype)
      nudge = rng.integers(-2, 3, count).astype(unsigned)
      groups.append([a, b, ((-a * b).view(unsigned) + nudge).view(dtype)])
    return np.concatenate([np.array(g).astype(dtype) for g in groups], axis=1)


class FmaTest(util.TestCase):
  @parameterized.parameters(*util.FLOATS)
  def test_is_exact(self, dtype):
    operands, info = hard_operands(self.rng, dtype), jnp.finfo(dtype)
    with np.errstate(invalid="ignore"):
      rows = operands.T.astype(np.float64).tolist()
    expected = np.array([exact_fma(*row, info) for row in rows])
    numbers = ~np.isnan(expected)
    with util.x64_for(dtype):
      for fma in (prims.fma, jax.jit(prims.fma)):
        result = np.asarray(fma(*operands))
        self.assertEqual(result.dtype, dtype)
        self.assert_close(result, expected)
        self.assert_close(
          np.signbit(result)[numbers], np.signbit(expected)[numbers]
        )

  def test_known_answers(self):
    a = np.float32(1 + 2**-12)
    folded = lambda *args: jax.jit(lambda: prims.fma(*args))()
    for fma in (prims.fma, jax.jit(prims.fma), folded):
      self.assertEqual(fma(a, a, -(1 + 2**-11)), 2**-24)
      self.assertEqual(fma(a, a, 2**-60), float.fromhex("0x1.002002p0"))

  def test_broadcasts_and_promotes(self):
    a, b = jnp.arange(3, dtype=jnp.bfloat16)[:, None], np.arange(4)
    result = prims.fma(a, b, 0.5)
    self.assertEqual(result.dtype, jnp.bfloat16)
    self.assert_close(result, np.arange(3)[:, None] * b + 0.5)
    self.assertEqual(prims.fma(a, np.float16(1), 1).dtype, np.float32)
    self.assertEqual(prims.fma(jnp.ones((0, 1)), b, 1).shape, (0, 4))

  def test_derivatives(self):
    a, b = self.rng.integers(-5, 5, (2, 3, 4)).astype(np.float32)
    total = lambda *args: prims.fma(*args).sum()
    self.assert_close(
      jax.grad(total, (0, 1, 2))(a, b[0], 1.0),
      (np.tile(b[0], (3, 1)), a.sum(0), 12),
    )
    self.assertEqual(jax.hessian(lambda x: prims.fma(x, x, x))(3.0), 2)
    # An operand that is not differentiated does not turn inf into NaN.
    _, slope = jax.jvp(lambda c: prims.fma(np.inf, 2.0, c), (1.0,), (1.0,))
    self.assertEqual(slope, 1)

  def test_vmap_and_sharding(self):
    a, b = self.rng.integers(-5, 5, (2, 8, 8)).astype(np.float32)
    mapped = jax.vmap(prims.fma, (1, 0, None))
    self.assert_close(mapped(a, b, 2.0), a.T * b + 2)
    self.assert_shards(lambda a, b: prims.fma(a, b, 1.0), a, b)

  def test_errors(self):
    with self.assertRaisesRegex(TypeError, "a, b and c is int32"):
      prims.fma(1, 2, 3)
    with self.assertRaisesRegex(TypeError, "b=None is not an array"):
      prims.fma(1.0, None, 3.0)
    with self.assertRaisesRegex(ValueError, r"\(2,\), \(3,\).*not broadcast"):
      prims.fma(np.ones(2), np.ones(3), 1)


if __name__ == "__main__":
  test_util.main()
