"""Times hopper.matmul in bfloat16 beside cuBLAS and XLA, on a Hopper GPU.

It exits with status 1 if a result is wrong or a target is missed.
"""

import argparse
from collections.abc import Callable
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext import hopper
from tools.benchmarks import timing

# Launches queued per sample, so that the GPU never waits for Python.
_LAUNCHES = 20
# bfloat16 results that are rounded differently stay well within this.
_TOLERANCE = 2**-7
# Without its own generated products, XLA calls cuBLAS.
_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


def _sampler(fn: Callable[..., jax.Array], args: Any) -> timing.Sampler:
  def run() -> None:
    for _ in range(_LAUNCHES - 1):
      fn(*args)
    fn(*args).block_until_ready()

  return timing.sampler(run)


def _rates(functions: dict[str, Any], size: int) -> dict[str, float]:
  """Returns each function's TFLOP/s, after checking that they agree."""
  shapes = (size, size), (size, size), (size,)
  keys = jax.random.split(jax.random.key(0), 3)
  a, b, bias = (
    jax.random.normal(key, shape, jnp.bfloat16)
    for key, shape in zip(keys, shapes)
  )
  args = a, b / size**0.5, bias
  ours, peer = (fn(*args).astype(jnp.float32) for fn in functions.values())
  error = jnp.linalg.norm(ours - peer) / jnp.linalg.norm(peer)
  if not error < _TOLERANCE:
    sys.exit(f"At size {size}, the results differ by {error:.2g}.")
  samplers = {name: _sampler(fn, args) for name, fn in functions.items()}
  seconds = timing.medians(samplers, rounds=9, seconds=0.3)
  return {k: 2e-12 * size**3 * _LAUNCHES / t for k, t in seconds.items()}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--sizes", type=int, nargs="+", default=[4096, 8192])
  parser.add_argument("--implementation", choices=["gpu", "xla"], default="gpu")
  flags = parser.parse_args()
  device = jax.devices()[0]
  on_hopper = getattr(device, "compute_capability", None) == "9.0"
  if flags.implementation == "gpu" and not on_hopper:
    print(f"Skipped: this needs a Hopper GPU, not {device.device_kind}.")
    return

  matmul = functools.partial(hopper.matmul, implementation=flags.implementation)
  # (what, ours, the peer's name, the peer, the least ratio of their speeds)
  contests = [
    (
      "a @ b",
      jax.jit(lambda a, b, _: matmul(a, b)),
      "cuBLAS",
      jax.jit(lambda a, b, _: a @ b, compiler_options=_CUBLAS),
      0.95,
    ),
    (
      "gelu(a @ b + bias)",
      jax.jit(lambda a, b, bias: matmul(a, b, bias=bias, activation="gelu")),
      "XLA",
      jax.jit(lambda a, b, bias: jax.nn.gelu(a @ b + bias)),
      1.0,
    ),
  ]
  rows = [["Function", "M = N = K", "TFLOP/s", "Peer", "Ratio", "Target"]]
  all_met = True
  for what, ours, name, peer, target in contests:
    for size in flags.sizes:
      rates = _rates({"ours": ours, name: peer}, size)
      ratio = rates["ours"] / rates[name]
      all_met &= ratio >= target
      verdict = f"{target:.2f}: {'met' if ratio >= target else 'missed'}"
      figures = f"{rates['ours']:.3g}", f"{name} {rates[name]:.3g}"
      rows.append([what, str(size), *figures, f"{ratio:.3f}", verdict])
  print(f"{device.device_kind}, JAX {jax.__version__}\n")
  print(timing.markdown_table(rows))
  sys.exit(0 if all_met else 1)


if __name__ == "__main__":
  main()
