"""The primitives of `jax.random`, with JAX's streams.

Each element is a function of its key and its row-major position alone. Nothing
is flattened, so an array's axes stay lanes.
"""

from collections.abc import Callable, Sequence
import dataclasses
import math
from typing import Any

import jax
from jax.extend import core

from .... import compat
from ... import ir
from ...errors import Unsupported
from ...ir import expression
from ...ir.builder import ProgramBuilder
from ...ir.expression import select
from ...ir.expression import U32
from ...ir.expression import U64
from ...llvm.math import threefry
from .. import jaxprs
from ..dtypes import each_part
from ..dtypes import RandomKey
from . import shapes


def _hash(key: Any, x: Any, y: Any, which: int) -> Any:
  return expression.apply("threefry", *key, x, y, attribute=which)


def _both(key: Any, x: Any, y: Any) -> RandomKey:
  return RandomKey(
    *(_hash(key, x, y, i) for i in (threefry.FIRST, threefry.SECOND))
  )


def _halves(x: Any) -> tuple[Any, Any]:
  """Returns an integer's high and low words. Below 64 bits, high is 0."""
  high = (x >> 32).convert(U32) if x.dtype.itemsize == 8 else x.constant(0, U32)
  return high, x.convert(U32)


def _joined(high: Any, low: Any) -> Any:
  return (high.convert(U64) << 32) | low.convert(U64)


@dataclasses.dataclass(frozen=True)
class _Partitionable:
  """Draws `size` elements, each from a hash of its `position`."""

  position: Any
  size: int

  def keys(self, key: RandomKey) -> RandomKey:
    return _both(key, *_halves(self.position))

  def bits(self, key: RandomKey, width: int) -> Any:
    """Returns integers whose low `width` bits are the result."""
    if width == 64:
      return _joined(*self.keys(key))
    return _hash(key, *_halves(self.position), threefry.MIXED)

  def two_words(self, key: RandomKey) -> Sequence[Any]:
    return self.keys(key)


@dataclasses.dataclass(frozen=True)
class _Original:
  """Draws `size` elements as JAX does without `jax_threefry_partitionable`."""

  position: Any
  size: int

  def _word(self, key: RandomKey, index: Any, count: int) -> Any:
    """Returns one of `count` words. JAX hashes word i with i + count / 2."""
    if count >= 2**32 - 1:
      raise Unsupported("draws 2**32 words with jax_threefry_partitionable off")
    half = (count + 1) // 2
    early = index < half
    x = select(early, index, index - half)
    y = x + half
    if count % 2:
      y = select(y.eq(count), 0, y)
    return select(early, *_both(key, x, y))

  def _halves_of_a_draw(self, key: RandomKey) -> Sequence[Any]:
    at, size = self.position, self.size
    return [self._word(key, i, 2 * size) for i in (at, at + size)]

  def keys(self, key: RandomKey) -> RandomKey:
    first = 2 * self.position
    return RandomKey(
      *(self._word(key, i, 2 * self.size) for i in (first, first + 1))
    )

  def bits(self, key: RandomKey, width: int) -> Any:
    at, size = self.position, self.size
    if width == 64:
      return _joined(*self._halves_of_a_draw(key))
    if width == 32:
      return self._word(key, at, size)
    per_word = 32 // width
    words = ir.ceil_div(size, per_word)
    word = self._word(key, at >> int(math.log2(per_word)), words)
    return word >> ((at & (per_word - 1)) * width)

  def two_words(self, key: RandomKey) -> Sequence[Any]:
    if compat.STREAMS_SPLIT_THEIR_KEY:
      return [self.bits(child, 32) for child in _children(self, key, 2)]
    return self._halves_of_a_draw(key)


_Stream = _Partitionable | _Original


def _children(like: _Stream, key: RandomKey, count: int) -> list[RandomKey]:
  """Returns `split(key, count)`."""
  places = (like.position.constant(i, U32) for i in range(count))
  return [type(like)(place, count).keys(key) for place in places]


def _stream(
  builder: ProgramBuilder, eqn: core.JaxprEqn, key: RandomKey
) -> tuple[_Stream, RandomKey]:
  """Returns the stream that fills a result, and each element's key."""
  shape, rank = jaxprs.result_type(eqn).shape, jaxprs.operand_type(eqn).ndim
  size = math.prod(shape[rank:])
  dtype = U32 if size < 2**32 else U64
  terms = [
    builder.iota(shape, dim).convert(dtype) * math.prod(shape[dim + 1 :])
    for dim in range(rank, len(shape))
    if shape[dim] > 1
  ] or [builder.full(0, dtype)]
  with eqn.ctx.manager:
    partitionable = jax.config.jax_threefry_partitionable
  kind = _Partitionable if partitionable else _Original
  return (
    kind(sum(terms[1:], terms[0]), size),
    each_part(lambda x: x.broadcast(shape, range(rank)), key),
  )


def _split(
  builder: ProgramBuilder, eqn: core.JaxprEqn, key: RandomKey
) -> RandomKey:
  stream, key = _stream(builder, eqn, key)
  return stream.keys(key)


def _bits(builder: ProgramBuilder, eqn: core.JaxprEqn, key: RandomKey) -> Any:
  stream, key = _stream(builder, eqn, key)
  dtype, count = jaxprs.result_type(eqn).dtype, len(eqn.outvars)
  width = 8 * dtype.itemsize
  if count == 1:
    drawn = [stream.bits(key, width)]
  else:
    # A key gives two words an element, and is split if more are needed.
    needed = count if width == 64 else count // 2
    keys = _children(stream, key, needed) if needed > 1 else [key]
    pairs = list(map(stream.two_words, keys))
    drawn = [word for pair in pairs for word in pair]
    if width == 64:
      drawn = [_joined(*pair) for pair in pairs]
  drawn = [x.convert(dtype) for x in drawn]
  return drawn if eqn.primitive.multiple_results else drawn[0]


def _wrap(_: ProgramBuilder, eqn: core.JaxprEqn, data: Any) -> RandomKey:
  shape = jaxprs.result_type(eqn).shape
  return RandomKey(*shapes.unstack(data, shape=shape, axis=len(shape)))


def _unwrap(_: ProgramBuilder, eqn: core.JaxprEqn, key: Any) -> Any:
  shape = jaxprs.result_type(eqn).shape
  return shapes.stack(*key, shape=shape, axis=len(shape) - 1)


RULES: dict[str, Callable[..., Any]] = {
  "random_bits": _bits,
  "random_clone": lambda _, eqn, key: key,
  "random_fold_in": lambda _, eqn, key, x: _both(key, *_halves(x.convert(U32))),
  "random_seed": lambda _, eqn, seed: RandomKey(*_halves(seed)),
  "random_split": _split,
  "random_unwrap": _unwrap,
  "random_wrap": _wrap,
  "threefry2x32": lambda _, eqn, a, b, x, y: list(_both((a, b), x, y)),
}
