"""Times GPU RNN training beside a scan, Flax, JAX's LSTM and PyTorch.

"jax_ext" is the default back end. The vendor's library and XLA are timed too.
"""

import argparse
import dataclasses
import importlib.util
import pathlib
import shutil
from typing import Any

import jax
from jax.experimental import rnn as experimental
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import rnn
from tools.benchmarks import rnn_models
from tools.benchmarks import timing
from tools.benchmarks.rnn_models import Case

_OURS, _VENDOR, _LEAN = "jax_ext", "On the library", "On XLA"
# Batch, steps, features, hidden size, layers.
_SHAPES = {
  "rl": (32, 128, 64, 64, 1),
  "small": (32, 128, 128, 128, 1),
  "speech": (16, 200, 256, 256, 2),
  "lm": (64, 50, 512, 512, 2),
  "long": (64, 500, 256, 512, 3),
  "large": (128, 100, 1024, 1024, 2),
}
_BACKENDS = {"cuda": "cudnn", "rocm": "miopen", "cpu": "cpu"}
# Each peer's time over ours should be at least this.
_TARGETS = {
  "scan": 3.0,
  "Flax": 3.0,
  "jax.experimental.rnn": 1.0,
  "PyTorch": 1 / 1.05,
}


def _experimental(case: Case) -> tuple[rnn_models.Model, Any]:
  sizes = case.features, case.hidden, case.layers

  def model(weights: jax.Array, x: jax.Array) -> jax.Array:
    zeros = jnp.zeros((case.layers, case.batch, case.hidden))
    lengths = jnp.full(case.batch, case.steps, jnp.int32)
    args = x, zeros, zeros, weights, lengths
    return experimental.lstm(*args, *sizes, 0.0, False)[0]

  return model, experimental.init_lstm_weight(jax.random.key(0), *sizes, False)


def measure(
  case: Case, platform: str, peer: timing.Peer | None, args: argparse.Namespace
) -> dict[str, float]:
  """Returns each framework's seconds for a forward and a backward pass."""

  def ours(name: str | None) -> tuple[rnn_models.Model, Any]:
    run = lambda params, x: rnn.apply(params, x, implementation=name)[0]
    return run, case.params(dtype=args.dtype)

  x = case.x().astype(args.dtype)
  names = {_OURS: None, _VENDOR: _BACKENDS[platform], _LEAN: "xla"}
  models = {key: ours(name) for key, name in names.items()}
  # A fast wrong answer would not count. Both sides may round to TF32.
  *others, want = (np.float32(jax.jit(f)(w, x)) for f, w in models.values())
  for got in others:
    np.testing.assert_allclose(got, want, atol=5e-3 if x.itemsize > 2 else 5e-2)
  if not args.alone:
    models["scan"] = rnn_models.hoisted_scan(case)
    if importlib.util.find_spec("flax"):
      models["Flax"] = rnn_models.flax_rnn(case)
    if case.cell == "lstm" and platform != "cpu":
      models["jax.experimental.rnn"] = _experimental(case)
  samplers = {
    name: rnn_models.compile_model(*model, x, train=True).sampler
    for name, model in models.items()
  }
  if peer:
    device = "cpu" if platform == "cpu" else "cuda"  # ROCm's too, in PyTorch.
    samplers |= peer.samplers(**dataclasses.asdict(case), device=device)
  return timing.medians(samplers, rounds=args.rounds, seconds=0.05)


def _beside(seconds: dict[str, float], peer: str) -> str:
  if peer not in seconds:
    return timing.milliseconds(None)
  ratio = seconds[peer] / seconds[_OURS]
  verdict = "" if ratio >= _TARGETS[peer] else ", short"
  return f"{timing.milliseconds(seconds[peer])} ({ratio:.2f}x{verdict})"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--peer_python", help="an interpreter that has torch")
  parser.add_argument("--shapes", nargs="+", choices=_SHAPES, default=_SHAPES)
  parser.add_argument("--rounds", type=int, default=5)
  parser.add_argument("--alone", action="store_true", help="with no peers")
  parser.add_argument(
    "--dtype", choices=["float32", "bfloat16"], default="float32"
  )
  args = parser.parse_args()
  if args.dtype != "float32" and not args.alone:
    parser.error(f"--dtype={args.dtype} needs --alone: the peers use float32")
  peer = None
  if args.peer_python:
    if not shutil.which(args.peer_python):
      parser.error(f"--peer_python={args.peer_python} is not a program")
    script = pathlib.Path(__file__).with_name("gpu_peers.py")
    peer = timing.Peer(args.peer_python, script)

  platform = jax_ext.explain(lambda: None).platform
  rows = [["Case", _OURS, _VENDOR, _LEAN, *_TARGETS]]
  for shape in args.shapes:
    for cell in ("lstm", "gru"):
      case = Case(cell, *_SHAPES[shape])
      seconds = measure(case, platform, peer, args)
      rows.append(
        [
          f"{shape} {cell.upper()}",
          *(timing.milliseconds(seconds[x]) for x in (_OURS, _VENDOR, _LEAN)),
          *(_beside(seconds, name) for name in _TARGETS),
        ]
      )
  print(
    f"jax {jax.__version__}, {_BACKENDS[platform]} on "
    f"{jax.devices()[0].device_kind}. Training in {args.dtype}, median ms, and "
    "in brackets our speed-up:\n"
  )
  print(timing.markdown_table(rows))
  if peer:
    peer.close()


if __name__ == "__main__":
  main()
