"""Times the RNN on CPU beside Flax, `lax.scan`, PyTorch and ONNX Runtime."""

import argparse
import dataclasses
import pathlib
import shutil
import statistics
import subprocess

import jax
import numpy as np

from jax_ext._src import native
from tools.benchmarks import rnn_models
from tools.benchmarks import timing
from tools.benchmarks.rnn_models import Case

_HERE = pathlib.Path(__file__).parent
_OURS = "jax_ext"
_PEERS = ("PyTorch", "ONNX Runtime", "Flax", "scan")

# Batch, steps, features, hidden size, layers.
SHAPES = {
  "stream": (1, 256, 128, 128, 1),
  "rl": (32, 128, 64, 64, 1),
  "speech": (16, 200, 256, 256, 2),
  "lm": (64, 50, 512, 512, 2),
  "wide": (32, 35, 1024, 1024, 1),
}


def measure(
  case: Case, train: bool, peer: timing.Peer | None, rounds: int
) -> tuple[dict[str, float], dict[str, int]]:
  """Returns each framework's seconds, and the JAX ones' temporary bytes."""
  x = case.x()
  models = {
    _OURS: (rnn_models.ours, case.params()),
    "Flax": rnn_models.flax_rnn(case),
    "scan": rnn_models.hoisted_scan(case),
  }
  if not train:  # A fast wrong answer would not count.
    ours, scan = (
      jax.jit(models[n][0])(models[n][1], x) for n in (_OURS, "scan")
    )
    np.testing.assert_allclose(ours, scan, atol=1e-5)
  compiled = {
    name: rnn_models.compile_model(*model, x, train)
    for name, model in models.items()
  }
  samplers = {name: model.sampler for name, model in compiled.items()}
  if peer:
    samplers |= peer.samplers(**dataclasses.asdict(case), train=train)
  memory = {name: model.temporary_bytes for name, model in compiled.items()}
  return timing.medians(samplers, rounds=rounds), memory


def report(
  shapes: list[str],
  train: bool,
  peer: timing.Peer | None,
  rounds: int,
  peak: float,
) -> dict[str, float]:
  """Prints one table, and returns each case's speed-up."""
  peers = [name for name in _PEERS if not (train and name == "ONNX Runtime")]
  rows = [["Case", _OURS, *peers, "Speed-up", "Of peak", "MB", "Flax MB"]]
  speed_ups = {}
  for shape in shapes:
    for cell in ("lstm", "gru"):
      case, label = Case(cell, *SHAPES[shape]), f"{shape} {cell.upper()}"
      seconds, memory = measure(case, train, peer, rounds)
      best = min(seconds[name] for name in peers if name in seconds)
      speed_ups[label] = best / seconds[_OURS]
      rows.append(
        [
          label,
          *(timing.milliseconds(seconds.get(name)) for name in (_OURS, *peers)),
          f"{speed_ups[label]:.2f}x",
          f"{case.flops(train) / seconds[_OURS] / peak / 1e9:.0%}",
          *(f"{memory[name] / 1e6:.1f}" for name in (_OURS, "Flax")),
        ]
      )
  mean = statistics.geometric_mean(speed_ups.values())
  print(f"\n{'Training' if train else 'Forward'}, median ms:\n")
  print(timing.markdown_table(rows))
  print(f"\nGeometric mean over the fastest peer: {mean:.2f}x", flush=True)
  return speed_ups


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument(
    "--peer_python",
    help="an interpreter that has torch, onnx and onnxruntime, or some of them",
  )
  parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
  parser.add_argument("--rounds", type=int, default=5)
  args = parser.parse_args()
  if args.peer_python and not shutil.which(args.peer_python):
    parser.error(f"--peer_python={args.peer_python} is no program's full path")

  peak = float(subprocess.check_output([_HERE / "fma_peak"]))
  simd = native.module("cpu").instruction_set()
  print(f"jax {jax.__version__}, {simd}, FMA peak {peak:.0f} GFLOP/s")
  peer = None
  if args.peer_python:
    peer = timing.Peer(args.peer_python, _HERE / "rnn_peers.py")
  else:
    print("PyTorch and ONNX Runtime are left out: pass --peer_python.")
  for train in (False, True):
    report(args.shapes, train, peer, args.rounds, peak)
  if peer:
    peer.close()


if __name__ == "__main__":
  main()
