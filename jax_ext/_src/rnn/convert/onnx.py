"""From the LSTM, GRU and RNN nodes of an ONNX model."""

from collections.abc import Mapping
from typing import Any
import warnings

import numpy as np

from ..params import Params
from . import common

_CALLER = "rnn.from_onnx"
# Where PyTorch's gates are among ONNX's.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": common.GRU_FROM_ZRN, "RNN": (0,)}
# The activations of one direction that we compute. The first is the default.
_ACTIVATIONS = {
  "LSTM": [["sigmoid", "tanh", "tanh"]],
  "GRU": [["sigmoid", "tanh"]],
  "RNN": [["tanh"], ["relu"]],
}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def _cell(where: str, op: str, attributes: Mapping[str, Any], n: int) -> str:
  """Returns the cell of a node with `n` directions, or refuses the node."""
  for name, off in (("clip", None), ("input_forget", 0)):
    if attributes.get(name, off) != off:
      raise ValueError(f"{where}: {name}={attributes[name]} is not supported.")
  given = [name.decode() for name in attributes.get("activations", ())]
  allowed = _ACTIVATIONS[op]
  # Some exporters list two directions' activations for one.
  used = [name.lower() for name in given][: n * len(allowed[0])]
  if used and used not in [names * n for names in allowed]:
    raise ValueError(
      f"{where}: activations={given} is not supported: every direction must "
      f"have {' or '.join(map(str, allowed))}, and the same."
    )
  if op == "GRU":
    return (
      "gru" if attributes.get("linear_before_reset") else "gru_reset_before"
    )
  return "lstm" if op == "LSTM" else (used or allowed[0])[0]


def _check_shapes(
  where: str, arrays: Mapping[str, np.ndarray], n: int, gates: int, size: Any
) -> None:
  for name in ("W", "R"):
    if name not in arrays:
      raise ValueError(f"{where}: {name} is missing.")
  size = size or (arrays["R"].shape or (0,))[-1]
  wanted = {
    "W": (n, gates * size, *(arrays["W"].shape or (0,))[-1:]),
    "R": (n, gates * size, size),
    "B": (n, 2 * gates * size),
  }
  for name, array in arrays.items():
    if array.shape != wanted[name]:
      raise ValueError(
        f"{where}: {name} has shape {array.shape}, but hidden_size={size} in "
        f"{n} direction(s) needs {wanted[name]}."
      )


def _convert(where: str, node: Any, scope: Any) -> Params:
  from . import onnx_graph

  attributes = onnx_graph.attributes(node)
  direction = attributes.get("direction", b"forward").decode()
  if direction not in _DIRECTIONS:
    raise ValueError(
      f"{where}: direction={direction!r} is not one of {list(_DIRECTIONS)}."
    )
  count, order = _DIRECTIONS[direction], _GATE_ORDER[node.op_type]
  cell = _cell(where, node.op_type, attributes, count)
  inputs = {role: name for role, name in zip(_INPUTS, node.input) if name}
  arrays = {}
  for role in filter(inputs.__contains__, ("W", "R", "B", "P")):
    try:
      arrays[role] = scope.constant(inputs[role])
    except onnx_graph.NotConstantError as why:
      what = "P (peepholes)" if role == "P" else role
      raise ValueError(f"{where}: {what} is not a constant: {why}.") from None
  if np.any(arrays.pop("P", 0)):
    raise ValueError(f"{where}: peepholes (input P) are not supported.")
  _check_shapes(where, arrays, count, len(order), attributes.get("hidden_size"))
  for role in ("initial_h", "initial_c"):
    if role in inputs and scope.holds_nonzero_constant(inputs[role]):
      warnings.warn(
        f"{where}: the model's {role} is not zero, and Params hold no state. "
        "Pass it to rnn.apply.",
        stacklevel=3,
      )
  parts = {"weight_ih": arrays["W"], "weight_hh": arrays["R"]}
  if "B" in arrays:
    parts["bias_ih"], parts["bias_hh"] = np.split(arrays["B"], 2, axis=1)
  layer = [
    {kind: common.reorder_gates(a[i], order) for kind, a in parts.items()}
    for i in range(count)
  ]
  return common.assemble(where, cell, [layer], direction == "reverse")


def from_onnx(model_or_path: Any) -> list[Params]:
  """Returns the weights of each LSTM, GRU and RNN node, in the graph's order.

  Needs the `onnx` package. A stacked network is one node per layer.

  >>> for params in rnn.from_onnx("model.onnx"):
  ...   x, _ = rnn.apply(params, x)

  Args:
    model_or_path: An `onnx.ModelProto`, or the path of a file. Weights may be
      initializers or constants, or be sliced, cast or dequantized from those.
  """
  try:
    from . import onnx_graph
  except ImportError as error:
    raise ImportError(f"{_CALLER} needs `pip install onnx`: {error}") from error

  found, others = [], set()
  for node, scope in onnx_graph.load(_CALLER, model_or_path).nodes():
    name = node.name or next(filter(None, node.output), "")
    where = f"{_CALLER}: {node.op_type} node {name!r}"
    if node.op_type in _GATE_ORDER and node.domain in ("", "ai.onnx"):
      found.append(_convert(where, node, scope))
    elif node.op_type.endswith(tuple(_GATE_ORDER)):
      raise ValueError(f"{where}, from {node.domain}, is not supported.")
    else:
      others.add(node.op_type)
  if not found:
    raise ValueError(
      f"{_CALLER}: the model has no LSTM, GRU or RNN node, only "
      f"{sorted(others)}."
    )
  return found
