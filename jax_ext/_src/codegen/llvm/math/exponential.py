"""The exponential, and the hyperbolic functions and sigmoids made from it."""

import math

import numpy as np

from ...ir.expression import select
from ...ir.expression import Value
from . import avx512
from . import coefficients
from . import constants
from . import floats
from . import gpu_division
from .floats import muladd

_LN2 = math.log(2)


def _excess(x: Value, n: Value, careful: bool = False) -> Value:
  """Returns the q for which exp(x) is 2^n (1 + q).

  Args:
    x: The argument.
    n: The integer nearest to x / log(2).
    careful: Whether to spend two instructions on half an ulp of q.
  """
  # The first piece is short enough that its product with n is exact.
  sizes = floats.by_size(x, (16, 24), (42, 53))
  high, low = constants.pieces(constants.LN2, *sizes)
  rough = muladd(n, -high, x)
  r = muladd(n, -low, rough)
  tail = floats.polynomial(r, coefficients.EXP)
  if careful:
    return rough + muladd(r * r, tail, n * -low)
  return muladd(r * r, tail, r)


def _reduce(
  x: Value, bias: int = 0, careful: bool = False
) -> tuple[Value, Value]:
  """Writes exp(x) as 2^n (1 + q), if n fits in an exponent.

  Returns:
    `n + bias`, as an integer shifted to the exponent's place, and q.
  """
  shifter = floats.shifter(x) + bias
  shifted = muladd(x, 1 / _LN2, shifter)
  q = _excess(x, shifted - shifter, careful)
  return floats.unsigned(shifted) << floats.fraction_bits(x), q


def _exp_by_scaling(x: Value) -> Value:
  """`exp` on AVX-512, whose scaling needs no check of the range."""
  n = muladd(x, 1 / _LN2, floats.shifter(x)) - floats.shifter(x)
  # For a huge x the polynomial is NaN or some positive number, and n decides.
  power = 1 + _excess(x, n)
  return avx512.scale(select(power < 2, power, 2), n)


def _log_of_power(x: Value, n: int) -> float:
  """Returns the float that is nearest to log(2^n) on the side of zero."""
  nearest = x.dtype.type(float(n * constants.LN2))
  if abs(float(nearest)) > abs(n * constants.LN2):
    nearest = np.nextafter(nearest, x.dtype.type(0))
  return float(nearest)


def _or_underflow(x: Value, result: Value) -> Value:
  return select(x < _log_of_power(x, 1 - floats.bias(x)), 0, result)


def _or_overflow(x: Value, result: Value, halvings: int = 0) -> Value:
  # Correcting the result, instead of clamping x, keeps the comparison off the
  # critical path. Adding infinity to x propagates a NaN.
  limit = _log_of_power(x, floats.bias(x) + 1 + halvings)
  return select(x <= limit, result, x + np.inf)


def exp(x: Value) -> Value:
  if avx512.is_target(x):
    return _exp_by_scaling(x)
  exponent, q = _reduce(x)
  return _or_underflow(x, _or_overflow(x, floats.scaled(1 + q, exponent)))


def exp_of_negative(x: Value) -> Value:
  """A shorter `exp`, for x <= 0."""
  if avx512.is_target(x):
    return _exp_by_scaling(x)
  exponent, q = _reduce(x, floats.bias(x))
  scale = exponent.bitcast(x.dtype)
  return _or_underflow(x, (1 + q) * scale)


def exp_of_sum(x: Value, small: Value) -> Value:
  """Returns exp(x + small), where `small` is about a rounding error of x."""
  exponent, q = _reduce(x)
  result = floats.scaled(1 + (q + muladd(q, small, small)), exponent)
  return _or_underflow(x, _or_overflow(x, result))


def exp2_of_parts(shifted: Value, fraction: Value, x: Value) -> Value:
  """Returns 2^x, given its integer part plus `shifter`, and the rest."""
  power = muladd(fraction, floats.polynomial(fraction, coefficients.EXP2), 1)
  result = floats.scaled(
    power, floats.unsigned(shifted) << floats.fraction_bits(x)
  )
  result = select(x < floats.bias(x) + 1, result, x + np.inf)
  return select(x < 1 - floats.bias(x), 0, result)


def exp2(x: Value) -> Value:
  shifted = x + floats.shifter(x)
  return exp2_of_parts(shifted, x - (shifted - floats.shifter(x)), x)


def moderate_expm1(x: Value) -> Value:
  """A shorter `expm1`, for |x| < 80. It loses the sign of a zero."""
  exponent, q = _reduce(x, floats.bias(x))
  scale = exponent.bitcast(x.dtype)
  return muladd(scale, q, scale - 1)


def expm1(x: Value) -> Value:
  # Half of 2^n is finite whenever the result is.
  exponent, q = _reduce(
    floats.at_least(x, -40), floats.bias(x) - 1, careful=True
  )
  scale = exponent.bitcast(x.dtype)
  result = _or_overflow(x, 2 * muladd(scale, q, scale - 0.5))
  return select(abs(x) < 2.0**-60, x, result)


def logistic(x: Value) -> Value:
  # At these limits 2^n has the bits of 0 and of infinity. LLVM would move a
  # plain negation into the clamp, and make that longer.
  bias = floats.bias(x)
  x = floats.at_most(floats.at_least(0 - x, -bias * _LN2), (bias + 1) * _LN2)
  exponent, q = _reduce(x, bias)
  divisor = muladd(1 + q, exponent.bitcast(x.dtype), 1)
  return gpu_division.moderate_reciprocal(divisor)


def tanh(x: Value) -> Value:
  # Past the limit the result rounds to 1.
  size = floats.at_most(abs(x), 20)
  grown = moderate_expm1(size + size)
  return floats.copy_sign(gpu_division.moderate_divide(grown, grown + 2), x)


def _half_exp(x: Value) -> Value:
  """Returns exp(x) / 2 for x >= 0, even where exp(x) overflows."""
  exponent, q = _reduce(x, -1)
  return _or_overflow(x, floats.scaled(1 + q, exponent), halvings=1)


def sinh(x: Value) -> Value:
  size = abs(x)
  grown = moderate_expm1(size)
  result = 0.5 * (grown + grown / (grown + 1))
  return floats.copy_sign(select(size < 20, result, _half_exp(size)), x)


def cosh(x: Value) -> Value:
  half = _half_exp(abs(x))
  return half + 0.25 / half
