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


def rough_reciprocal(x: Value) -> Value:
  """Returns 1 / x within an ulp. Denormals count as zero, on both sides."""
  x = intrinsics.as_vector(x)
  f = x.builder
  elements = (f.shuffle([i], x) for i in range(x.width))
  return memory.joined(
    [f.vector(F32, 1, f"call float @reciprocal({y})") for y in elements]
  )


def _corrected(a: Value, b: Value, rough: Value) -> Value:
  """Improves the reciprocal by Newton's method, and then the quotient."""
  inverse = muladd(muladd(-b, rough, 1), rough, rough)
  quotient = a * inverse
  return muladd(muladd(-b, quotient, a), inverse, quotient)


def moderate_divide(a: Value, b: Value) -> Value:
  """Divides a finite number by one from 1 to 2^126. A zero loses its sign."""
  return _corrected(a, b, rough_reciprocal(b)) if applies_to(a) else a / b


def divide(a: Value, b: Value) -> Value:
  """Returns a / b, rounded correctly unless it or `a` is below 2^-100."""
  divisor = intrinsics.known(b)
  if divisor is not None and _SMALLEST <= abs(divisor) <= 1 / _SMALLEST:
    rough = b.constant(1 / divisor)
    if abs(np.frexp(divisor)[0]) == 0.5:
      return a * rough
  else:
    scale = floats.either(abs(b) < _SMALLEST, 2.0**24, 1, b)
    scale = select(abs(b) > 1 / _SMALLEST, 0.25, scale)
    a, b = a * scale, b * scale
    rough = rough_reciprocal(b)
  quotient = _corrected(a, b, rough)
  # The corrections turn an infinity into NaN, and may flip a zero's sign.
  return select(abs(quotient) > 0, quotient, a * rough)
