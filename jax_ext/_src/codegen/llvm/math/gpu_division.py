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
  if divisor is not None and _SMALLEST <= abs(divisor) <= 1 / _SMALLEST:
    if abs(np.frexp(divisor)[0]) == 0.5:
      return a * float(1 / divisor)
  # Scaled like this, any divisor has a normal reciprocal, and a first guess at
  # the quotient overflows only if the result does.
  scale = floats.either(abs(b) < 4, 2.0**24, 0.25, b)
  b *= scale
  # A tiny dividend is scaled too, or its remainder would underflow.
  is_tiny = abs(a) < 2.0**-80
  a = select(is_tiny, a * 2.0**48, a)
  scale = select(is_tiny, scale * 2.0**-48, scale)
  rough = _rough_reciprocal(b)
  quotient = _corrected(a, b, _refined(b, rough))
  # The corrections turn an infinity into NaN, and may flip a zero's sign.
  return select(abs(quotient) > 0, quotient, a * rough) * scale
