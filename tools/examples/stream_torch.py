"""Streams a signal, chunk by chunk, through a model that PyTorch trained.

    tools/bazel run //tools/examples:stream_torch -- --chunk 64  # Or 1

The model is a two-layer GRU and a linear head, from denoiser/train.py.
"""

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
import pathlib

import jax
import numpy as np

from jax_ext import rnn

_DATA = pathlib.Path(__file__).with_name("denoiser")


def stream(
  state_dict: Mapping[str, np.ndarray], chunks: Iterable[np.ndarray], size: int
) -> Iterator[np.ndarray]:
  """Yields the output for each `[1, at most size, 1]` chunk as it arrives."""
  gru = rnn.pack(rnn.from_torch(state_dict, "gru", prefix="gru."))
  weight, bias = state_dict["head.weight"], state_dict["head.bias"]
  apply, h = jax.jit(rnn.apply), rnn.initial_state(gru, 1)
  for chunk in chunks:
    length = chunk.shape[1]
    if length == 1:
      y, h = rnn.step(gru, chunk[:, 0], h)
      outputs = np.asarray(y)[:, None]
    else:
      # Padding short chunks lets one compilation serve them all.
      x = np.pad(chunk, [(0, 0), (0, size - length), (0, 0)])
      y, h = apply(gru, x, h, lengths=np.array([length]))
      outputs = np.asarray(y)[:, :length]
    yield outputs @ weight.T + bias


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("--chunk", type=int, default=64, help="steps per chunk")
  size = parser.parse_args(argv).chunk
  with np.load(_DATA / "model.npz") as file:
    state_dict = dict(file)
  with np.load(_DATA / "recording.npz") as file:
    noisy, clean, pytorch = file["noisy"], file["clean"], file["pytorch"]
  steps = noisy.shape[1]
  if not 1 <= size <= steps:
    parser.error(f"--chunk {size} is outside 1..{steps}.")
  chunks = np.split(noisy, range(size, steps, size), axis=1)
  output = np.concatenate(list(stream(state_dict, chunks, size)), axis=1)
  print(f"chunks: {len(chunks)}")
  print(f"noise before: {np.std(noisy - clean):.3f}")
  print(f"noise after: {np.std(output - clean):.3f}")
  print(f"largest difference from PyTorch: {abs(output - pytorch).max():.1e}")


if __name__ == "__main__":
  main()
