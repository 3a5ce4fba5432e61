"""Signs, order, quotients and whole powers, for every kind of element."""

from collections.abc import Callable

import numpy as np

from ...ir.expression import apply
from ...ir.expression import select
from ...ir.expression import Value
from . import avx512
from . import exact
from . import floats
from . import gpu_division
from . import integers
from . import intrinsics


def negate(x: Value) -> Value:
  return intrinsics.negate_float(x) if x.dtype.kind == "f" else 0 - x


def absolute(x: Value) -> Value:
  if x.dtype.kind == "f":
    return intrinsics.call("fabs", x)
  return select(x < 0, -x, x) if x.dtype.kind == "i" else x


def sign(x: Value) -> Value:
  if x.dtype.kind == "f":
    size = select(abs(x) > 0, 1, abs(x) * 0)
    return floats.flip_sign(size, x)
  return (x > 0).convert(x.dtype) - (x < 0).convert(x.dtype)


def invert(x: Value) -> Value:
  return x ^ -1


def is_finite(x: Value) -> Value:
  return abs(x) < np.inf


def divide(a: Value, b: Value) -> Value:
  if gpu_division.applies_to(a):
    return gpu_division.divide(a, b)
  if a.dtype.kind == "f":
    return apply("quotient", a, b)
  return integers.divide(a, b)


def remainder(a: Value, b: Value) -> Value:
  return (exact if a.dtype.kind == "f" else integers).remainder(a, b)


def either_extreme(beats: Callable[..., Value], best: Value, x: Value) -> Value:
  """Returns a maximum or minimum of floats that may be either of two zeros.

  It takes half the instructions of one that puts -0 below 0. A NaN wins.
  """
  bits = floats.unsigned(select(beats(x, best), x, best))
  return (bits | (0 - x.ne(x).convert(bits.dtype))).bitcast(x.dtype)


def _extreme(a: Value, b: Value, largest: bool) -> Value:
  """Returns a maximum or minimum. A NaN wins, and -0 is below 0."""
  pick = floats.at_least if largest else floats.at_most
  if a.dtype.kind != "f":
    return pick(a, b)
  if intrinsics.known(a) is not None:
    a, b = b, a
  limit = intrinsics.known(b)
  if limit is not None and not np.isnan(limit):
    if limit == 0 and np.signbit(limit) != largest:
      return select(a <= b if largest else a >= b, b, a)
    return pick(a, b)
  # A scalar would wait longer for the mask than it saves.
  if avx512.is_target(a) and intrinsics.as_vector(a).width > 2:
    return select(a.ne(a) | b.ne(b), np.nan, avx512.extreme(a, b, largest))
  # The two differ only for zeros and NaN, and a NaN survives an `or`.
  one, other = floats.unsigned(pick(a, b)), floats.unsigned(pick(b, a))
  bits = one | other
  if largest:
    bits ^= (one ^ other) & floats.sign_bit(a)
  return bits.bitcast(a.dtype)


def maximum(a: Value, b: Value) -> Value:
  return _extreme(a, b, largest=True)


def minimum(a: Value, b: Value) -> Value:
  return _extreme(a, b, largest=False)


def _rank(x: Value) -> Value:
  """Returns integers in the total order: -NaN, -inf, -0, 0, inf, NaN."""
  if x.dtype.kind != "f":
    return x
  bits = floats.signed(x)
  return select(bits < 0, bits ^ (floats.sign_bit(x) - 1), bits)


def total_equal(a: Value, b: Value) -> Value:
  return _rank(a).eq(_rank(b))


def total_less(a: Value, b: Value) -> Value:
  return _rank(a) < _rank(b)


def total_less_or_equal(a: Value, b: Value) -> Value:
  return _rank(a) <= _rank(b)


def square(x: Value) -> Value:
  return x * x


def one_minus_square(x: Value) -> Value:
  return (1 + x) * (1 - x)


def integer_pow(x: Value, y: int) -> Value:
  if y < 0:
    return 1 / integer_pow(x, -y)
  if y < 2:
    return x if y else x.constant(1)
  # The lowest bit first, which is JAX's order and so has its roundings.
  result = None
  for place in range(int(y).bit_length()):
    x = x * x if place else x
    if y >> place & 1:
      result = x if result is None else result * x
  assert result is not None
  return result


def sqrt(x: Value) -> Value:
  return intrinsics.call("sqrt", x)


def rsqrt(x: Value) -> Value:
  return 1 / sqrt(x)


def hypot(a: Value, b: Value) -> Value:
  """Returns sqrt(a^2 + b^2), where the squares need not be in range."""
  largest = floats.at_least(abs(a), abs(b))
  limit = floats.by_size(a, 2.0**40, 2.0**400)
  step = floats.by_size(a, 2.0**80, 2.0**600)
  large, small = largest > limit, largest < 1 / limit
  scale = select(large, 1 / step, floats.either(small, step, 1, a))
  unscale = select(large, step, floats.either(small, 1 / step, 1, a))
  x, y = a * scale, b * scale
  result = sqrt(floats.muladd(x, x, y * y)) * unscale
  return select(abs(a).eq(np.inf) | abs(b).eq(np.inf), np.inf, result)
