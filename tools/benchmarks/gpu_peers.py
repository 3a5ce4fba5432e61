"""PyTorch's RNN on a GPU, run in the user's own interpreter."""

from collections.abc import Callable
import pathlib
import sys
from typing import Any

import torch


def prepare(
  cell: str, features: int, hidden: int, layers: int, device: str, **sizes: int
) -> dict[str, Callable[[], Any]]:
  """Returns a training step that waits for the GPU."""
  kind = torch.nn.LSTM if cell == "lstm" else torch.nn.GRU
  # Batch-major and with TF32 allowed, as the JAX models are.
  model = kind(features, hidden, layers, batch_first=True, device=device)
  shape = sizes["batch"], sizes["steps"], features
  x = torch.randn(shape, device=device, requires_grad=True)

  def step() -> None:
    torch.autograd.grad(model(x)[0].sum(), [x, *model.parameters()])
    torch.get_device_module(device).synchronize()

  return {"PyTorch": step}


if __name__ == "__main__":
  sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
  from tools.benchmarks import timing

  timing.serve(prepare)
