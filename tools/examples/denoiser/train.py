"""Trains the model that stream_torch.py runs. Needs PyTorch and NumPy alone.

Writes model.npz, and recording.npz with a signal and PyTorch's output for it.
"""

import pathlib

import numpy as np
import torch


class Denoiser(torch.nn.Module):
  def __init__(self) -> None:
    super().__init__()
    self.gru = torch.nn.GRU(1, 16, num_layers=2, batch_first=True)
    self.head = torch.nn.Linear(16, 1)

  def forward(self, x: torch.Tensor) -> torch.Tensor:
    return self.head(self.gru(x)[0])


def tones(count: int, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
  """Returns sine waves with and without noise."""
  pitch, phase = torch.rand(2, count, 1, 1)
  clean = torch.sin(
    (0.1 + 0.1 * pitch) * torch.arange(steps)[:, None] + 7 * phase
  )
  return clean + 0.4 * torch.randn_like(clean), clean


def main() -> None:
  torch.manual_seed(0)
  model = Denoiser()
  optimizer = torch.optim.Adam(model.parameters(), 0.01)
  for _ in range(300):
    noisy, clean = tones(32, 100)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(noisy), clean).backward()
    optimizer.step()
  folder = pathlib.Path(__file__).parent
  np.savez(folder / "model.npz", **model.state_dict())
  noisy, clean = tones(1, 1000)
  output = model(noisy).detach()
  np.savez(folder / "recording.npz", noisy=noisy, clean=clean, pytorch=output)


if __name__ == "__main__":
  main()
