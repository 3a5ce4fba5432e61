"""The `vmap`s around a call, kept as leading axes until it is lowered.

Merging a mapped axis into the batch at once would reshape sharded arrays, and
make XLA gather them. So the merge waits until each device has its own shard.
"""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from .axes import Labels

# Takes arrays and returns a list of arrays.
FlatFunction = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Level:
  """One `vmap`. Levels are listed outermost first, as their axes are.

  Attributes:
    size: The length of the mapped axis, over all devices.
    operands: Whether each operand has the axis.
    results: Whether each result has it. One that does not is summed over it,
      which is how the gradient of an unmapped operand comes about.
  """

  size: Any
  operands: tuple[bool, ...]
  results: tuple[bool, ...]

  def __repr__(self) -> str:
    return f"vmap({self.size})"


def result_shape(
  levels: Sequence[Level], index: int, shape: Sequence[Any]
) -> tuple[Any, ...]:
  """Returns `shape` with the mapped axes of result `index` before it."""
  return (*(level.size for level in levels if level.results[index]), *shape)


def add_labels(
  levels: Sequence[Level],
  operands: Sequence[Labels],
  results: Sequence[Labels],
) -> tuple[list[Labels], list[Labels]]:
  """Returns the labels with one more for each mapped axis."""

  def prefixed(
    labels: Sequence[Labels], flags: Sequence[Sequence[bool]]
  ) -> list[Labels]:
    return [
      (*(f"vmap {n}" for n, has in enumerate(flags) if has[i]), *own)
      for i, own in enumerate(labels)
    ]

  return (
    prefixed(operands, [level.operands for level in levels]),
    prefixed(results, [level.results for level in levels]),
  )


def _sum_unmapped(level: Level, results: Sequence[Any]) -> list[jax.Array]:
  return [
    result if mapped else jnp.sum(result, axis=0).astype(result.dtype)
    for result, mapped in zip(results, level.results)
  ]


def _vectorise(level: Level, inner: FlatFunction, *args: Any) -> list[Any]:
  in_axes = tuple(0 if mapped else None for mapped in level.operands)
  return _sum_unmapped(level, jax.vmap(inner, in_axes)(*args))


def vectorised(levels: Sequence[Level], function: FlatFunction) -> FlatFunction:
  """Maps plain JAX code over the levels."""
  for level in reversed(levels):
    function = functools.partial(_vectorise, level, function)
  return function


def _loop(level: Level, inner: FlatFunction, *args: Any) -> list[Any]:
  def one(slices: list[Any]) -> Sequence[jax.Array]:
    return inner(*(a if s is None else s for a, s in zip(args, slices)))

  stacked = [a if mapped else None for a, mapped in zip(args, level.operands)]
  return _sum_unmapped(level, jax.lax.map(one, stacked))


def _merge(
  level: Level,
  label: str,
  operands: Sequence[Labels],
  results: Sequence[Labels],
  inner: FlatFunction,
  *args: Any,
) -> list[Any]:
  """Calls `inner` once, with the mapped axis merged into axis `label`."""
  size = args[level.operands.index(True)].shape[0]
  merged, rows = list(args), 0
  for i, (arg, labels) in enumerate(zip(args, operands)):
    if label in labels:
      at = labels.index(label)
      if not level.operands[i]:
        arg = jax.lax.broadcast(arg, (size,))
      rows = arg.shape[at + 1]
      merged[i] = jax.lax.collapse(jnp.moveaxis(arg, 0, at), at, at + 2)
  outputs = list(inner(*merged))
  for i, (output, labels) in enumerate(zip(outputs, results)):
    if label in labels:
      at = labels.index(label)
      shape = (*output.shape[:at], size, rows, *output.shape[at + 1 :])
      split = jnp.moveaxis(output.reshape(shape), at, 0)
      outputs[i] = split if level.results[i] else split.sum(0, split.dtype)
  return outputs


def merged_or_looped(
  levels: Sequence[Level],
  function: FlatFunction,
  operands: Sequence[Labels],
  results: Sequence[Labels],
  *,
  can_vmap: bool,
) -> FlatFunction:
  """Maps a kernel over the levels, in as few calls as its labels allow."""
  for depth in reversed(range(len(levels))):
    level = levels[depth]
    inner_in, inner_out = add_labels(levels[depth + 1 :], operands, results)
    mapped = [
      labels
      for labels, has in zip(
        inner_in + inner_out, level.operands + level.results
      )
      if has
    ]
    shared = [
      label
      for label in mapped[0]
      if label and all(label in labels for labels in mapped)
    ]
    if shared:
      function = functools.partial(
        _merge, level, shared[0], inner_in, inner_out, function
      )
    else:
      function = functools.partial(
        _vectorise if can_vmap else _loop, level, function
      )
  return function
