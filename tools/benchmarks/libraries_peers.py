"""PyTorch's side of libraries.py, run by an interpreter that has it."""

from collections.abc import Callable
import pathlib
import sys
from typing import Any

import torch


def _ctc(
  job: str, batch: int, steps: int, labels: int, classes: int
) -> Callable[[], Any]:
  logits = torch.randn(steps, batch, classes, requires_grad=job == "training")
  targets = torch.randint(1, classes, (batch, labels))
  # Those of Optax's case. PyTorch skips the padding, where Optax masks it.
  lengths = [torch.linspace(n, n // 2, batch).long() for n in (steps, labels)]

  def losses() -> torch.Tensor:
    return torch.nn.functional.ctc_loss(
      logits.log_softmax(-1), targets, *lengths, reduction="none"
    )

  if job == "forward":
    return losses
  return lambda: torch.autograd.grad(losses().square().mean(), logits)


if __name__ == "__main__":
  sys.path.append(str(pathlib.Path(__file__).absolute().parents[2]))
  from tools.benchmarks import timing

  timing.serve(lambda **case: {"PyTorch": _ctc(**case)})
