"""How the CPU kernels want weights laid out: see cpu/simd/gemm.h.

A matrix's depth is cut into blocks. A block holds strips, each a vector of one
gate's units for every step of the depth. A packed matrix has the shape
`[blocks, strips, longest block, lanes]`, with any padding at its very end. That
shape fixes the layout, so the layout cannot be parted from the numbers.
"""

from collections.abc import Iterator
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .spec import GATES
from .spec import Inputs
from .spec import Spec
from .spec import Weights

_RANK = 4


def _ceil_div(x: int, y: int) -> int:
  return -(-x // y)


class Matrix(NamedTuple):
  """The sizes of a weight matrix, `[sum(groups) * units, depth]`.

  Attributes:
    groups: The number of gates in each of the products that it is used for.
  """

  groups: tuple[int, ...]
  units: int
  depth: int

  def packed_shape(self, blocks: int, lanes: int) -> tuple[int, ...]:
    strips = sum(self.groups) * _ceil_div(self.units, lanes)
    return blocks, strips, _ceil_div(self.depth, blocks), lanes

  def fits(self, shape: tuple[int, ...]) -> bool:
    """Whether some layout gives this shape."""
    if len(shape) != _RANK or 0 in shape or shape[0] > self.depth:
      return False
    return shape == self.packed_shape(shape[0], shape[-1])

  def _cuts(self, blocks: int) -> list[int]:
    return [self.depth * i // blocks for i in range(blocks + 1)]

  def pack(self, plain: jax.Array, blocks: int, lanes: int) -> jax.Array:
    gates = plain.reshape(-1, self.units, self.depth)
    gates = jnp.pad(gates, [(0, 0), (0, -self.units % lanes), (0, 0)])
    pieces = []
    for group in jnp.split(gates, self.groups[:-1]):
      strips = group.reshape(len(group), -1, lanes, self.depth)
      for block in jnp.split(strips, self._cuts(blocks)[1:-1], -1):
        pieces.append(block.transpose(1, 0, 3, 2).ravel())
    shape = self.packed_shape(blocks, lanes)
    padding = shape[1] * lanes * (-self.depth % blocks)
    flat = jnp.concatenate([*pieces, jnp.zeros(padding, plain.dtype)])
    return flat.reshape(shape)

  def unpack(self, packed: jax.Array) -> jax.Array:
    blocks, _, _, lanes = packed.shape
    rest, vectors, groups = packed.ravel(), _ceil_div(self.units, lanes), []
    for gates in self.groups:
      pieces = []
      for begin, end in itertools.pairwise(self._cuts(blocks)):
        block, rest = jnp.split(rest, [vectors * gates * (end - begin) * lanes])
        pieces.append(block.reshape(vectors, gates, -1, lanes))
      strips = jnp.concatenate(pieces, 2).transpose(1, 0, 3, 2)
      groups.append(strips.reshape(gates, -1, self.depth)[:, : self.units])
    return jnp.concatenate(groups).reshape(-1, self.depth)


def matrices(
  cell: str, features: int, hidden: int, output: int
) -> dict[str, Matrix]:
  """Returns the sizes of one direction of a layer, by kind of weight."""
  gates = (GATES[cell],)
  return {
    "weight_ih": Matrix(gates, hidden, features),
    "weight_hh": Matrix(
      (2, 1) if cell == "gru_reset_before" else gates, hidden, output
    ),
    "weight_hr": Matrix((1,), output, hidden),
  }


def _matrices_of(inputs: Inputs, spec: Spec) -> Iterator[dict[str, Matrix]]:
  directions, output = len(spec.reverse), inputs.h.shape[2]
  for i, weights in enumerate(inputs.weights):
    features = inputs.x.shape[2] if i < directions else directions * output
    sizes = matrices(spec.cell, features, inputs.hidden_size, output)
    yield {k: v for k, v in sizes.items() if getattr(weights, k) is not None}


class Layout(NamedTuple):
  """What one CPU's kernels take."""

  lanes: int
  max_block_depth: int

  def _blocks(self, matrix: Matrix) -> int:
    return _ceil_div(matrix.depth, self.max_block_depth)

  def pack(self, matrix: Matrix, plain: jax.Array) -> jax.Array:
    return matrix.pack(plain, self._blocks(matrix), self.lanes)

  def describes(self, inputs: Inputs, spec: Spec) -> bool:
    return all(
      getattr(weights, kind).shape
      == matrix.packed_shape(self._blocks(matrix), self.lanes)
      for weights, sizes in zip(inputs.weights, _matrices_of(inputs, spec))
      for kind, matrix in sizes.items()
    )


def is_packed(inputs: Inputs) -> bool:
  return inputs.weights[0].weight_ih.ndim == _RANK


def unpacked(inputs: Inputs, spec: Spec) -> Inputs:
  """Returns the operands with PyTorch's layout, whichever they have."""
  if not is_packed(inputs):
    return inputs

  def plain(weights: Weights, sizes: dict[str, Matrix]) -> Weights:
    changes: dict[str, Any] = {
      kind: matrix.unpack(getattr(weights, kind))
      for kind, matrix in sizes.items()
    }
    return weights._replace(**changes)

  weights = map(plain, inputs.weights, _matrices_of(inputs, spec))
  return inputs._replace(weights=tuple(weights))
