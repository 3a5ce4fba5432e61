"""PyTorch's side of prims.py, run by an interpreter that has it."""

from collections.abc import Callable
import pathlib
import sys
from typing import Any

import torch


def _max_pool(shape: list[int], channels_last: bool) -> Callable[[], Any]:
  layout = torch.channels_last if channels_last else torch.contiguous_format
  x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
  pool = torch.nn.MaxPool2d(3, 2, 1)
  dy = torch.randn_like(pool(x))
  return lambda: torch.autograd.grad(pool(x), x, dy)


def _logsumexp(shape: list[int], axis: int) -> Callable[[], Any]:
  x = torch.randn(shape)
  return lambda: torch.logsumexp(x, axis)


_CASES: dict[str, Callable[..., Callable[[], Any]]] = {
  "max_pool": _max_pool,
  "logsumexp": _logsumexp,
  "rand": lambda size: lambda: torch.rand(size),
  "randn": lambda size: lambda: torch.randn(size),
  "randint": lambda size, high: (
    lambda: torch.randint(high, (size,), dtype=torch.int32)
  ),
}

if __name__ == "__main__":
  sys.path.append(str(pathlib.Path(__file__).absolute().parents[2]))
  from tools.benchmarks import timing

  timing.serve(lambda op, **sizes: {"PyTorch": _CASES[op](**sizes)})
