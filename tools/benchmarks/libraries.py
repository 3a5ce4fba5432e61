"""Times other libraries' loops as they are, and through `fuse_loops`."""

import argparse
from collections.abc import Callable
import pathlib
import time
from typing import Any

import jax
import jax.numpy as jnp

import jax_ext
from tools.benchmarks import libraries_cases
from tools.benchmarks import timing
from tools.benchmarks.libraries_cases import Model

Function = Callable[..., Any]

_JOBS = ("forward", "training")


def _floats(tree: Any) -> list[jax.Array]:
  return [x for x in jax.tree.leaves(tree) if x.dtype == jnp.float32]


def _for_job(job: str, function: Function) -> Function:
  if job == "forward":
    return function
  return jax.grad(
    lambda *a: sum(jnp.square(x).mean() for x in _floats(function(*a)))
  )


def _compile(function: Function, model: Model) -> Callable[[], Any]:
  # Flat, or walking a library's pytrees at each call would be timed too.
  leaves, tree = jax.tree.flatten((model.weights, model.data))
  flat = jax.jit(
    lambda *a: jax.tree.leaves(function(*jax.tree.unflatten(tree, a)))
  )
  compiled = flat.lower(*leaves).compile()
  return lambda: jax.block_until_ready(compiled(*leaves))


def _row(
  name: str, model: Model, job: str, peer: timing.Peer | None
) -> list[str]:
  own = _compile(_for_job(job, model.function), model)
  start = time.perf_counter()
  fused = jax_ext.fuse_loops(model.function, strict=True)
  ours = _compile(_for_job(job, fused), model)
  compile_seconds = time.perf_counter() - start
  for a, b in zip(_floats(ours()), _floats(own())):
    assert jnp.linalg.norm(a - b) <= 1e-3 * jnp.linalg.norm(b), (name, job)
  samplers = {"own": timing.sampler(own), "ours": timing.sampler(ours)}
  if peer and name == "optax_ctc":
    samplers |= peer.samplers(job=job, **libraries_cases.CASES[name].large)
  times = timing.medians(samplers)
  return [
    name,
    *(timing.milliseconds(times.get(x)) for x in ("own", "PyTorch", "ours")),
    f"{times['own'] / times['ours']:.1f}x",
    f"{compile_seconds:.1f}",
  ]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--peer_python", help="an interpreter that has torch")
  parser.add_argument("--only", default="", help="a part of the cases' names")
  flags = parser.parse_args()
  cases = {k: v for k, v in libraries_cases.CASES.items() if flags.only in k}
  if not cases:
    known = list(libraries_cases.CASES)
    parser.error(f"--only={flags.only} matches none of {known}")
  if missing := {x.library for x in cases.values() if not x.installed()}:
    print(f"Not installed: {sorted(missing)}. Use --config=libraries.\n")
  models = {k: x.build(**x.large) for k, x in cases.items() if x.installed()}
  script = pathlib.Path(__file__).with_name("libraries_peers.py")
  peer = timing.Peer(flags.peer_python, script) if flags.peer_python else None
  for job in _JOBS:
    rows = [["Case", "Its own", "PyTorch", "Fused", "Speed-up", "Compile, s"]]
    rows += [_row(name, model, job, peer) for name, model in models.items()]
    table = timing.markdown_table(rows)
    print(f"{job.capitalize()}, in ms:\n\n{table}\n", flush=True)
  if peer:
    peer.close()


if __name__ == "__main__":
  main()
