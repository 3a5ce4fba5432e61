"""PyTorch's and ONNX Runtime's RNNs, run in the user's own interpreter."""

from collections.abc import Callable
import importlib.util
import os
import pathlib
import sys
from typing import Any

import numpy as np

_THREADS = len(os.sched_getaffinity(0))


def _torch(
  x: np.ndarray, cell: str, hidden: int, layers: int, train: bool
) -> Callable[[], Any]:
  import torch

  torch.set_num_threads(_THREADS)
  kind = torch.nn.LSTM if cell == "lstm" else torch.nn.GRU
  model = kind(x.shape[2], hidden, layers)
  inputs = torch.tensor(x, requires_grad=train)
  if not train:
    return torch.inference_mode()(lambda: model(inputs))
  wrt = [inputs, *model.parameters()]
  return lambda: torch.autograd.grad(model(inputs)[0].sum(), wrt)


def _onnx_runtime(
  x: np.ndarray, cell: str, hidden: int, layers: int
) -> Callable[[], Any]:
  from onnx import helper
  from onnx import numpy_helper
  from onnx import TensorProto
  import onnxruntime

  rng = np.random.default_rng(0)
  rows = hidden * (4 if cell == "lstm" else 3)
  options: dict[str, Any] = {"hidden_size": hidden}
  if cell == "gru":
    options["linear_before_reset"] = 1
  nodes = []
  constants = [numpy_helper.from_array(np.array([1]), "direction_axis")]
  for i in range(layers):
    shapes = {
      f"W{i}": (1, rows, hidden if i else x.shape[2]),
      f"R{i}": (1, rows, hidden),
      f"B{i}": (1, 2 * rows),
    }
    for name, shape in shapes.items():
      value = rng.uniform(-1, 1, shape) * hidden**-0.5
      constants.append(numpy_helper.from_array(value.astype(x.dtype), name))
    nodes += [
      helper.make_node(
        cell.upper(),
        [f"x{i}", *shapes],
        [f"y{i}"],
        **options,
      ),
      helper.make_node("Squeeze", [f"y{i}", "direction_axis"], [f"x{i + 1}"]),
    ]
  graph = helper.make_graph(
    nodes,
    "rnn",
    [helper.make_tensor_value_info("x0", TensorProto.FLOAT, x.shape)],
    [helper.make_tensor_value_info(f"x{layers}", TensorProto.FLOAT, None)],
    constants,
  )
  model = helper.make_model(
    graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
  )
  settings = onnxruntime.SessionOptions()
  settings.intra_op_num_threads = _THREADS
  # Its threads would otherwise spin on, through the next framework's turn.
  settings.add_session_config_entry("session.force_spinning_stop", "1")
  session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
  return lambda: session.run(None, {"x0": x})


def prepare(
  cell: str,
  batch: int,
  steps: int,
  features: int,
  hidden: int,
  layers: int,
  train: bool,
) -> dict[str, Callable[[], Any]]:
  """Returns a function to time for each framework that is installed."""
  # Time-major, which is what both are fastest on.
  x = np.random.default_rng(0).standard_normal((steps, batch, features), "f")
  runs = {}
  if importlib.util.find_spec("torch"):
    runs["PyTorch"] = _torch(x, cell, hidden, layers, train)
  if not train and all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
    runs["ONNX Runtime"] = _onnx_runtime(x, cell, hidden, layers)
  return runs


if __name__ == "__main__":
  sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
  from tools.benchmarks import timing

  timing.serve(prepare)
