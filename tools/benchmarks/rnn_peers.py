"""The RNNs of PyTorch, ONNX Runtime and OpenVINO, in the user's interpreter."""

from collections.abc import Callable
import importlib.util
import os
import pathlib
import sys
from typing import Any

import numpy as np

_THREADS = len(os.sched_getaffinity(0))


def _torch(
  x: np.ndarray, cell: str, hidden: int, layers: int, both: bool, train: bool
) -> Callable[[], Any]:
  import torch

  torch.set_num_threads(_THREADS)
  kind = torch.nn.LSTM if cell == "lstm" else torch.nn.GRU
  model = kind(x.shape[2], hidden, layers, bidirectional=both)
  inputs = torch.tensor(x, requires_grad=train)
  if not train:
    return torch.inference_mode()(lambda: model(inputs))
  wrt = [inputs, *model.parameters()]
  return lambda: torch.autograd.grad(model(inputs)[0].sum(), wrt)


def _state_names(cell: str, layer: int) -> list[str]:
  return [f"{kind}{layer}" for kind in ("hc" if cell == "lstm" else "h")]


def _onnx_model(
  x: np.ndarray, cell: str, hidden: int, layers: int, both: bool, frames: bool
) -> bytes:
  """With `frames`, the layers' states are further inputs and outputs."""
  from onnx import helper
  from onnx import numpy_helper
  from onnx import TensorProto

  rng = np.random.default_rng(0)
  rows = hidden * (4 if cell == "lstm" else 3)
  options: dict[str, Any] = {"hidden_size": hidden}
  if cell == "gru":
    options["linear_before_reset"] = 1
  if both:
    options["direction"] = "bidirectional"
  count, nodes = 1 + both, []
  info = lambda name, shape=None: helper.make_tensor_value_info(
    name, TensorProto.FLOAT, shape
  )
  inputs, outputs = [info("x0", x.shape)], [info(f"x{layers}")]
  merged = np.array([*x.shape[:2], count * hidden])
  constants = [numpy_helper.from_array(merged, "shape")]
  for i in range(layers):
    shapes = {
      f"W{i}": (count, rows, count * hidden if i else x.shape[2]),
      f"R{i}": (count, rows, hidden),
      f"B{i}": (count, 2 * rows),
    }
    for name, shape in shapes.items():
      value = rng.uniform(-1, 1, shape) * hidden**-0.5
      constants.append(numpy_helper.from_array(value.astype(x.dtype), name))
    node = helper.make_node
    states = _state_names(cell, i) if frames else []
    finals = [f"final_{name}" for name in states]
    inputs += [info(name, (count, x.shape[1], hidden)) for name in states]
    outputs += map(info, finals)
    nodes.append(
      node(
        cell.upper(),
        [f"x{i}", *shapes, "", *states],
        [f"y{i}", *finals],
        **options,
      )
    )
    if both:
      nodes.append(node("Transpose", [f"y{i}"], [f"t{i}"], perm=[0, 2, 1, 3]))
    source = f"t{i}" if both else f"y{i}"
    nodes.append(node("Reshape", [source, "shape"], [f"x{i + 1}"]))
  graph = helper.make_graph(
    nodes,
    "rnn",
    inputs,
    outputs,
    constants,
  )
  model = helper.make_model(
    graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
  )
  return model.SerializeToString()


def _onnx_runtime(model: bytes, x: np.ndarray) -> Callable[[], Any]:
  import onnxruntime

  settings = onnxruntime.SessionOptions()
  settings.intra_op_num_threads = _THREADS
  # Its threads would otherwise spin on, through the next framework's turn.
  settings.add_session_config_entry("session.force_spinning_stop", "1")
  session = onnxruntime.InferenceSession(model, settings)
  states = {
    s.name: np.zeros(s.shape, x.dtype) for s in session.get_inputs()[1:]
  }

  def run() -> None:
    _, *finals = session.run(None, {"x0": x, **states})
    states.update(zip(list(states), finals))

  return run


def _openvino(model: bytes, x: np.ndarray) -> Callable[[], Any]:
  # Or it would report each use to its makers.
  sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
  import openvino

  core = openvino.Core()
  # Where the CPU has bfloat16 instructions, it would pick those.
  settings = {
    "INFERENCE_PRECISION_HINT": "f32",
    "INFERENCE_NUM_THREADS": _THREADS,
  }
  compiled = core.compile_model(core.read_model(model), "CPU", settings)
  request = compiled.create_infer_request()
  return lambda: request.infer([x], share_inputs=True, share_outputs=True)


def prepare(
  cell: str,
  batch: int,
  steps: int,
  features: int,
  hidden: int,
  layers: int,
  bidirectional: bool,
  train: bool,
  frames: bool = False,
) -> dict[str, Callable[[], Any]]:
  """Returns a function to time for each framework that is installed."""
  # Time-major, which is what both are fastest on.
  x = np.random.default_rng(0).standard_normal((steps, batch, features), "f")
  runs = {}
  if not frames and importlib.util.find_spec("torch"):
    runs["PyTorch"] = _torch(x, cell, hidden, layers, bidirectional, train)
  if not train and importlib.util.find_spec("onnx"):
    model = _onnx_model(x, cell, hidden, layers, bidirectional, frames)
    if importlib.util.find_spec("onnxruntime"):
      runs["ONNX Runtime"] = _onnx_runtime(model, x)
    if not frames and importlib.util.find_spec("openvino"):
      runs["OpenVINO"] = _openvino(model, x)
  return runs


if __name__ == "__main__":
  sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
  from tools.benchmarks import timing

  timing.serve(prepare)
