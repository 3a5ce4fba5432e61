"""Times fused regions beside `jax.jit`, with their kernels and temporaries.

  tools/bazel run //tools/benchmarks:fused [-- --sizes 1024 --only softmax]

Set JAX_EXT_HUGE_PAGES=0 to see the gain from fusion alone.
"""

import argparse
import re
import statistics
import time
from typing import Any, NamedTuple

import jax

from jax_ext._src import native
from jax_ext.fused import fused
from tools.benchmarks import fused_cases
from tools.benchmarks import timing

_KERNEL = r" (?:fusion|custom-call|call|while|reduce\S*|copy)\("
# A launch takes as long as a small kernel, so a GPU is timed on several.
_CALLS_ON_A_GPU = 10


class Contestant(NamedTuple):
  sampler: timing.Sampler
  kernels: int
  temporary_bytes: int
  compile_seconds: float


def _on_gpu() -> bool:
  return jax.default_backend() != "cpu"


def _scratch_bytes() -> int:
  return 0 if _on_gpu() else native.module("cpu").take_peak_scratch_bytes()


def _contestant(function: Any, case: fused_cases.Case) -> Contestant:
  args, count = case.arguments(), case.donated
  start = time.perf_counter()
  compiled: Any = (
    jax.jit(function, donate_argnums=range(count)).lower(*args).compile()
  )
  seconds = time.perf_counter() - start
  calls = _CALLS_ON_A_GPU if _on_gpu() else 1

  def run() -> None:
    for _ in range(calls):
      results = compiled(*args)
      args[:count] = jax.tree.leaves(results)[:count]
    jax.block_until_ready(results)

  _scratch_bytes()
  sampler = timing.sampler(run)
  return Contestant(
    lambda limit: [x / calls for x in sampler(limit)],
    len(re.findall(_KERNEL, compiled.as_text().partition("\nENTRY")[2])),
    _scratch_bytes() + compiled.memory_analysis().temp_size_in_bytes,
    seconds,
  )


def _report(size: int, only: str) -> None:
  implementation = "gpu" if _on_gpu() else None
  cases = fused_cases.cases(size, implementation)
  rows = [["Case", "jit", "fused", "Speed-up", "Kernels", "Temporaries, MB"]]
  several, longest = [], 0.0
  for name, case in cases.items():
    if not re.search(only, name):
      continue
    both = [_contestant(function, case) for function in (case.plain, case.ours)]
    before, after = timing.medians(
      {str(n): x.sampler for n, x in enumerate(both)}
    ).values()
    rows.append(
      [
        name,
        *map(timing.milliseconds, (before, after)),
        f"{before / after:.2f}x",
        " / ".join(str(x.kernels) for x in both),
        " / ".join(f"{x.temporary_bytes / 1e6:.2f}" for x in both),
      ]
    )
    several += [before / after] * (both[0].kernels > 1)
    longest = max(longest, both[1].compile_seconds)
  print(f"{size} x {size}, in ms:\n\n{timing.markdown_table(rows)}\n")
  if several:
    mean = statistics.geometric_mean(several)
    print(
      f"Where XLA makes several kernels, the geometric mean is {mean:.2f}x."
    )
  print(f"The longest compile took {longest:.2f} s.")
  _yardsticks(cases["nn.softmax"], implementation)


def _yardsticks(case: fused_cases.Case, implementation: str | None) -> None:
  """Prints how long it takes just to read an array, and to copy it."""
  functions = {"Reading": lambda x: x.sum(-1), "copying": lambda x: x + 1}
  samplers = {
    f"{name} {n}": _contestant(wrap(function), case).sampler
    for name, function in functions.items()
    for n, wrap in enumerate(
      [lambda f: f, fused(implementation=implementation)]
    )
  }
  times = timing.medians(samplers)
  read, copy = (
    timing.milliseconds(min(times[f"{name} {n}"] for n in (0, 1)))
    for name in functions
  )
  print(
    f"Reading such an array takes {read} ms at best, "
    f"and copying it {copy} ms.\n"
  )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 4096])
  parser.add_argument(
    "--only", default="", help="a pattern for the cases' names"
  )
  args = parser.parse_args()
  for size in args.sizes:
    _report(size, args.only)


if __name__ == "__main__":
  main()
