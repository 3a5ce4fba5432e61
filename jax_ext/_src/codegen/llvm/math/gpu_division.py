"""Division of float32 on a GPU, with no branch.

PTX's own division calls a subroutine for rare operands. The assembler moves no
instruction across that call, so a thread could not overlap its steps or loads.
"""

import numpy as np

from ...ir.expression import F32
from ...ir.expression import select
from ...ir.expression import Value
from .. import memory
from . import floats
from . import intrinsics
from .floats import muladd

# Between this and its inverse, a number and its reciprocal are both normal.
_SMALLEST = 2.0**-126


def applies_to(x: Value) -> bool:
  return intrinsics.is_gpu(x) and x.dtype == F32


def _rough_reciprocal(x: Value) -> Value:
  """Returns 1 / x within an ulp. Denormals count as zero, on both sides."""
  x = intrinsics.as_vector(x)
  f = x.builder
  elements = (f.shuffle([i], x) for i in range(x.width))
  return memory.joined(
    [f.vector(F32, 1, f"call float @reciprocal({y})") for y in elements]
  )


def _refined(x: Value, rough: Value) -> Value:
  """Improves a reciprocal by a step of Newton's method."""
  return muladd(muladd(-x, rough, 1), rough, rough)


def _corrected(a: Value, b: Value, rough: Value) -> Value:
  inverse = _refined(b, rough)
  quotient = a * inverse
  return muladd(muladd(-b, quotient, a), inverse, quotient)


def moderate_reciprocal(x: Value) -> Value:
  """Returns 1 / x, for x of 1 or more."""
  if not applies_to(x):
    return 1 / x
  x = floats.at_most(x, 2 / _SMALLEST)  # Infinity would give NaN, and not zero.
  return _refined(x, _rough_reciprocal(x))


def moderate_divide(a: Value, b: Value) -> Value:
  """Divides a finite number by one from 1 to 2^126. A zero loses its sign."""
  return _corrected(a, b, _rough_reciprocal(b)) if applies_to(a) else a / b


def divide(a: Value, b: Value) -> Value:
  """Returns a / b, which is rounded correctly unless it is denormal."""
  divisor = intrinsics.known(b)
  is_known = divisor is not None and _SMALLEST <= abs(divisor) <= 1 / _SMALLEST
  if is_known and abs(np.frexp(divisor)[0]) == 0.5:
    return a * float(1 / divisor)
  # A tiny dividend's remainder could underflow, and the first guess at a quotient
  # that is larger than its dividend could overflow. So those are scaled.
  is_tiny, grows = abs(a) < 2.0**-80, abs(b) < 1
  factor = lambda sign: select(
    is_tiny, 2.0 ** (48 * sign), floats.either(grows, 0.5**sign, 1, b)
  )
  a *= factor(1)
  if is_known:
    rough = b.constant(1 / divisor)
  else:
    scale = floats.either(abs(b) < _SMALLEST, 2.0**24, 1, b)
    scale = select(abs(b) > 1 / _SMALLEST, 0.25, scale)
    a, b = a * scale, b * scale
    rough = _rough_reciprocal(b)
  quotient = _corrected(a, b, rough)
  # The corrections turn an infinity into NaN, and may flip a zero's sign.
  quotient = select(abs(quotient) > 0, quotient, a * rough)
  return quotient * factor(-1)
