"""Integer division, shifts and counts of bits, defined for every operand."""

from ...ir.expression import apply
from ...ir.expression import F32
from ...ir.expression import F64
from ...ir.expression import select
from ...ir.expression import Value
from . import floats
from . import intrinsics


def _quotient(a: Value, b: Value) -> Value:
  """Divides, with a meaningless result where `b` is 0."""
  trouble = b.eq(0)
  if a.dtype.kind == "i":
    # The one quotient that overflows wraps around to `a`.
    trouble |= a.eq(floats.sign_bit(a)) & b.eq(-1)
  divisor = select(trouble, 1, b)
  if a.dtype.itemsize == 8 or intrinsics.known(b) is not None:
    return apply("quotient", a, divisor)
  # CPUs have vector division only for floats. The wider float has bits to
  # spare, so no quotient is rounded up to an integer.
  wide = F64 if a.dtype.itemsize == 4 else F32
  return apply(
    "cast", a.convert(wide) / divisor.convert(wide), attribute=a.dtype
  )


def divide(a: Value, b: Value) -> Value:
  return select(b.eq(0), -1, _quotient(a, b))


def remainder(a: Value, b: Value) -> Value:
  return a - _quotient(a, b) * b


def _in_range(count: Value) -> Value:
  return floats.unsigned(count) < 8 * count.dtype.itemsize


def _or_zero(shifted: Value, count: Value) -> Value:
  """Returns `shifted`, or 0 where the count is out of range."""
  is_valid = _in_range(count)
  if intrinsics.is_gpu(count) and count.dtype.itemsize == 8:
    # LLVM would drop the select, since PTX's shifts clamp their counts. But
    # they read only a count's lower half, so the test is hidden from LLVM.
    is_valid = intrinsics.call("arithmetic.fence", is_valid.convert(F32)) > 0
  return select(is_valid, shifted, 0)


def shift_left(x: Value, count: Value) -> Value:
  return _or_zero(x << count, count)


def shift_right_logical(x: Value, count: Value) -> Value:
  shifted = floats.unsigned(x) >> floats.unsigned(count)
  return _or_zero(shifted.bitcast(x.dtype), count)


def shift_right_arithmetic(x: Value, count: Value) -> Value:
  count = select(_in_range(count), count, 8 * x.dtype.itemsize - 1)
  return (floats.signed(x) >> floats.signed(count)).bitcast(x.dtype)


def population_count(x: Value) -> Value:
  return intrinsics.call("ctpop", x)


def count_leading_zeros(x: Value) -> Value:
  return intrinsics.call("ctlz", x, flag="false")
