"""A multiply-add with one rounding.

XLA contracts `a * b + c` only when it likes, rewrites the error terms of float
tricks away, and flushes denormals. So this works on the operands' bits, with
integers of two words: 64 bits in all, or 128 for float64.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

from ..lax_utils.make_prim import make_prim
from . import arguments
from . import words
from .words import Words

# Zero's exponent: low enough that a product with it is below every number.
_ZERO_EXPONENT = -(2**14)


class _Format:
  """The constants of a float type."""

  def __init__(self, dtype: Any) -> None:
    info = jnp.finfo(dtype)
    self.storage = np.dtype(f"uint{info.bits}")
    self.word = np.uint64 if info.bits == 64 else np.uint32
    self.width = max(info.bits, 32)
    self.fraction_bits = int(info.nmant)
    self.bias = int(info.maxexp) - 1
    self.sign = self.word(1 << (info.bits - 1))
    self.infinity = self.word((2 * self.bias + 1) << self.fraction_bits)
    self.nan = self.infinity | self.word(1 << (self.fraction_bits - 1))


class _Number(NamedTuple):
  """A float whose significand has its leading bit second from the top."""

  negative: jax.Array
  magnitude: jax.Array
  exponent: jax.Array
  significand: jax.Array


def _unpack(x: jax.Array, f: _Format) -> _Number:
  bits = jax.lax.bitcast_convert_type(x, f.storage).astype(f.word)
  magnitude = bits & ~f.sign
  # Denormals have the exponent of the least normal number, and no hidden bit.
  biased = jnp.maximum(magnitude >> f.fraction_bits, 1)
  significand = magnitude - ((biased - 1) << f.fraction_bits)
  zeros = jax.lax.clz(significand)
  exponent = biased.astype(np.int32) - zeros.astype(np.int32)
  exponent += f.width - 1 - f.fraction_bits - f.bias
  return _Number(
    bits >= f.sign,
    magnitude,
    jnp.where(magnitude == 0, _ZERO_EXPONENT, exponent),
    significand << (zeros - 1),
  )


def _select(condition: jax.Array, a: Words, b: Words) -> Words:
  return [jnp.where(condition, x, y) for x, y in zip(a, b)]


def _negate_if(condition: jax.Array, x: Words) -> Words:
  low, high = x
  return _select(condition, (-low, ~high + (low == 0).astype(low.dtype)), x)


def _sticky(kept: jax.Array, lost: jax.Array) -> jax.Array:
  """Notes in the lowest bit whether any was lost: all that rounding needs."""
  return kept | (lost != 0).astype(kept.dtype)


def _shift_right(x: Words, count: jax.Array, f: _Format) -> Words:
  """Shifts two words, whose top bit is clear, keeping a sticky bit."""
  count = jnp.minimum(count, 2 * f.width - 1).astype(f.word)
  far = (_sticky(x[1], x[0]), jnp.zeros_like(x[1]))
  low, high = _select(count >= f.width, far, x)
  count &= f.width - 1
  rest = f.width - count  # XLA gives 0 for a shift by the whole width.
  return _sticky((low >> count) | (high << rest), low << rest), high >> count


def _round(total: Words, exponent: jax.Array, f: _Format) -> jax.Array:
  """Returns the bits of `total * 2**(exponent + 4 - 2 * width)`, if not 0."""
  small = total[1] == 0
  low, high = _select(small, (jnp.zeros_like(total[0]), total[0]), total)
  zeros = jax.lax.clz(high)
  top = _sticky((high << zeros) | (low >> (f.width - zeros)), low << zeros)
  biased = exponent + (f.bias + 3) - zeros.astype(np.int32)
  biased -= small.astype(np.int32) * f.width
  denormal_shift = jnp.clip(1 - biased, 0, f.width).astype(f.word)
  top = _sticky(top >> denormal_shift, top << (f.width - denormal_shift))
  spare = f.width - 1 - f.fraction_bits
  kept, rest = top >> spare, top & f.word((1 << spare) - 1)
  round_up = rest + (kept & 1) > f.word(1 << (spare - 1))
  # The hidden bit, and a carry out of the fraction, each add 1 to the exponent.
  field = jnp.clip(biased - 1, 0, 2 * f.bias).astype(f.word)
  bits = (field << f.fraction_bits) + kept + round_up.astype(f.word)
  return jnp.minimum(bits, f.infinity)


@jax.custom_jvp
def _reference(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
  f = _Format(x.dtype)
  a, b, c = (_unpack(v, f) for v in (x, y, z))
  product_negative = a.negative ^ b.negative
  opposed = product_negative ^ c.negative

  # Both terms get their unit four bits from the top, which leaves room for the
  # product's second integer bit, a carry and a sign.
  product = words.multiply_wide(a.significand, b.significand)
  addend = (jnp.zeros_like(c.significand), c.significand >> 2)
  gap = a.exponent + b.exponent - c.exponent
  larger = _select(gap >= 0, product, addend)
  smaller = _shift_right(_select(gap >= 0, addend, product), jnp.abs(gap), f)
  total = words.add(larger, _negate_if(opposed, smaller))
  flipped = total[1] >> (f.width - 1) == 1
  total = _negate_if(flipped, total)
  negative = jnp.where(gap >= 0, product_negative, c.negative) ^ flipped
  bits = _round(total, c.exponent + jnp.maximum(gap, 0), f)

  zero = (total[0] | total[1]) == 0
  bits = jnp.where(zero, 0, bits)
  negative = jnp.where(zero, product_negative & c.negative, negative)

  factor = jnp.maximum(a.magnitude, b.magnitude)
  product_infinite, c_infinite = factor == f.infinity, c.magnitude == f.infinity
  bits = jnp.where(product_infinite | c_infinite, f.infinity, bits)
  negative = jnp.where(product_infinite, product_negative, negative)
  negative = jnp.where(c_infinite, c.negative, negative)
  invalid = (jnp.maximum(factor, c.magnitude) > f.infinity) | (
    product_infinite
    & ((jnp.minimum(a.magnitude, b.magnitude) == 0) | (c_infinite & opposed))
  )
  bits = jnp.where(invalid, f.nan, jnp.where(negative, bits | f.sign, bits))
  return jax.lax.bitcast_convert_type(bits.astype(f.storage), x.dtype)


@functools.partial(_reference.defjvp, symbolic_zeros=True)
def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
  a, b, _ = primals
  terms = [
    tangent if factor is None else tangent * factor
    for tangent, factor in zip(tangents, (b, a, None))
    if not isinstance(tangent, SymbolicZero)
  ]
  return _fma(*primals), functools.reduce(operator.add, terms)


_fma = make_prim("fma", _reference, sharding="..., ..., ... -> ...")


@jax.jit
def _broadcast_fma(*operands: jax.Array) -> jax.Array:
  return _fma(*jnp.broadcast_arrays(*operands))


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> jax.Array:
  """Returns `a * b + c`, rounded once, to nearest with ties to even.

  The operands broadcast and are promoted as in `a * b + c`, to float16,
  bfloat16, float32 or float64. Denormal operands and results are exact too.
  """
  op, given = "prims.fma", dict(a=a, b=b, c=c)
  arrays = [arguments.as_array(op, *item) for item in given.items()]
  dtype = jnp.result_type(*arrays)
  arguments.check_float(op, "the common dtype of a, b and c", dtype)
  shapes = [x.shape for x in arrays]
  try:
    jnp.broadcast_shapes(*shapes)
  except ValueError:
    raise ValueError(
      f"{op}: a, b and c have shapes {shapes}, which do not broadcast."
    ) from None
  return _broadcast_fma(*(jnp.asarray(x, dtype) for x in given.values()))
