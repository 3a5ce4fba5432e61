"""The notation that says along which axes an op's work is independent.

In `"b _, _ _ -> b _"` each array lists its axes. `_` is an axis that the op
needs whole. A name is an axis along which the work is independent, and which
may be split over devices or merged with a `vmap`. `...` stands for as many
named axes as the array's rank needs, aligned from the right. As in einsum, a
result that lacks a name is a sum over that axis.
"""

from collections.abc import Sequence
from typing import Any

# One array's axes: a name, or None for an axis that must be whole.
Labels = tuple[str | None, ...]


def whole(types: Sequence[Any]) -> tuple[Labels, ...]:
  """Returns labels that allow no splitting."""
  return tuple((None,) * len(t.shape) for t in types)


def parse_arrays(
  op_name: str, text: str, types: Sequence[Any]
) -> tuple[Labels, ...]:
  """Returns the labels that one side of a rule gives to arrays of `types`."""
  terms = text.split(",") if types or text.strip() else []
  if len(terms) != len(types):
    raise ValueError(
      f"{op_name}: sharding {text.strip()!r} describes {len(terms)} arrays, "
      f"but there are {len(types)}."
    )
  parsed = []
  for term, array in zip(terms, types):
    words = term.split()
    if "..." in words:
      at, count = words.index("..."), len(array.shape) - len(words) + 1
      words[at : at + 1] = [f"...{i}" for i in range(count, 0, -1)]
    names = [word for word in words if word != "_"]
    if len(words) != len(array.shape) or len(set(names)) != len(names):
      raise ValueError(
        f"{op_name}: sharding {term.strip()!r} does not fit an array of "
        f"shape {array.shape}: it needs one `_` or distinct name per axis."
      )
    parsed.append(tuple(None if word == "_" else word for word in words))
  return tuple(parsed)


def parse(
  op_name: str, rule: str, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[tuple[Labels, ...], tuple[Labels, ...]]:
  """Returns the labels of the operands and of the results."""
  left, arrow, right = rule.partition("->")
  if not arrow:
    raise ValueError(f"{op_name}: sharding {rule!r} has no '->'.")
  operand_labels = parse_arrays(op_name, left, operands)
  result_labels = parse_arrays(op_name, right, results)
  sizes: dict[str, Any] = {}
  for i, (labels, array) in enumerate(
    zip(operand_labels + result_labels, [*operands, *results])
  ):
    for label, size in zip(labels, array.shape):
      if label is None:
        continue
      if i >= len(operands) and label not in sizes:
        raise ValueError(
          f"{op_name}: in sharding {rule!r}, no operand has axis {label!r}."
        )
      if sizes.setdefault(label, size) != size:
        raise ValueError(
          f"{op_name}: in sharding {rule!r}, axis {label!r} has sizes "
          f"{sizes[label]} and {size}."
        )
  return operand_labels, result_labels
