"""One call of a vendor's library: a stack of layers, forward or backward.

Arrays are time-major and in the problem's dtype. The libraries take no length
of zero, leave padding unwritten and may multiply it by zero, so the caller
gives lengths from 1 and finite padding, and ignores the padding of `dx`.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...lax_utils import ffi
from ..spec import GATES
from ..spec import types_of
from ..spec import Weights
from .vendor import MemoryPlan
from .vendor import Problem
from .vendor import Vendor


class Operands(NamedTuple):
  """As in jaxlib_ext/gpu/rnn_handlers.h; `c` is empty but for an LSTM."""

  lengths: jax.Array
  x: jax.Array
  h: jax.Array
  c: jax.Array
  weights: jax.Array


class Saved(NamedTuple):
  """What the backward pass needs beside the operands."""

  y: jax.Array
  reserve: jax.Array


def zero_padding(x: jax.Array, lengths: jax.Array) -> jax.Array:
  """Zeroes time-major `x` from each row's length on, NaN included."""
  steps = jax.lax.broadcasted_iota(jnp.int32, (*x.shape[:2], 1), 0)
  return jnp.where(steps < lengths[None, :, None], x, 0)


@dataclasses.dataclass(frozen=True)
class Stack:
  """A problem on a library."""

  vendor: Vendor
  problem: Problem

  @property
  def plan(self) -> MemoryPlan:
    return self.vendor.plan(self.problem)

  def pack(self, weights: Sequence[Weights]) -> jax.Array:
    """Returns the library's weight space. XLA makes this one kernel."""
    dtype, gates = self.problem.dtype, GATES[self.problem.cell]

    def split(name: str, weight: Any) -> Any:
      count = 1 if name == "weight_hr" else gates
      return None if weight is None else jnp.split(weight.ravel(), count)

    rows = [list(map(split, Weights._fields, w)) for w in weights]
    pieces, end = [], 0
    for block in self.plan.blocks:
      piece = rows[block.pseudo_layer][block.kind][block.gate].astype(dtype)
      pieces += [np.zeros(block.offset - end, dtype), piece]
      end = block.offset + piece.size
    size = self.plan.weight_bytes // dtype.itemsize
    pieces.append(np.zeros(size - end, dtype))
    return jax.lax.concatenate([piece for piece in pieces if piece.size], 0)

  def _call(
    self, name: str, results: Sequence[Any], *operands: Any, **options: Any
  ) -> Sequence[jax.Array]:
    """Returns the results and the reserve space."""
    spaces = [
      jax.ShapeDtypeStruct((size,), np.uint8)
      for size in (self.plan.reserve_bytes, self.plan.workspace_bytes)
    ]
    target = f"jax_ext_{self.vendor.name}_{name}"
    attributes = self.problem.attributes()
    return ffi.call(
      target, [*results, *spaces], operands, attributes, **options
    )[:-1]

  def _padded(self, y: jax.Array, operands: Operands) -> jax.Array:
    return zero_padding(y, operands.lengths) if self.problem.has_lengths else y

  def y_type(self, operands: Operands) -> jax.ShapeDtypeStruct:
    width = (1 + self.problem.bidirectional) * operands.h.shape[2]
    shape = (*operands.x.shape[:2], width)
    return jax.ShapeDtypeStruct(shape, self.problem.dtype)

  def forward(self, operands: Operands) -> tuple[tuple[Any, ...], Saved]:
    """Returns `(y, h, c)`, and what `backward` needs if this is training."""
    results = [self.y_type(operands), *types_of([operands.h, operands.c])]
    y, h, c, reserve = self._call("forward", results, *operands)
    y = self._padded(y, operands)
    return (y, h, c), Saved(y, reserve)

  def backward(
    self,
    operands: Operands,
    saved: Saved,
    cotangents: Sequence[jax.Array],
    want_weights: bool,
  ) -> tuple[Any, ...]:
    """Returns the cotangents of the operands, with None where there is none."""
    dy, dh, dc = cotangents
    args = *operands, saved.y, self._padded(dy, operands), dh, dc, saved.reserve
    results = types_of(list(operands[1:]))
    if not want_weights:
      results[-1] = results[-1].update(shape=(0,))
    # The library overwrites the reserve space. Told so, XLA copies it if it is
    # read again, as it is by a second call of the same VJP.
    aliases = {len(args) - 1: len(results)}
    *gradients, dweights, _ = self._call(
      "backward", results, *args, aliases=aliases
    )
    return None, *gradients, dweights if want_weights else None
