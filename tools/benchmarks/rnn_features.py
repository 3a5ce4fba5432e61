"""What the RNN's features cost, and how it grows, against its plain self."""

from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
from typing import Any

import numpy as np

from tools.benchmarks import rnn_models
from tools.benchmarks import timing
from tools.benchmarks.rnn_models import Case
from tools.benchmarks.rnn_models import Compiled

_ROLLOUT = Case("lstm", 128, 128, 256, 256)


def _ours(
  case: Case, train: bool, dtype: Any = "float32", **options: Any
) -> Compiled:
  model = functools.partial(rnn_models.ours, **options)
  x = case.x().astype(dtype)
  return rnn_models.compile_model(model, case.params(dtype=dtype), x, train)


def _crowded(model: Compiled) -> Compiled:
  """Returns `model`, to be timed while a process spins on every core."""

  def sample(seconds: float) -> list[float]:
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
      for _ in os.sched_getaffinity(0):
        process = subprocess.Popen(spin, stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout
        process.stdout.readline()
      return model.sampler(seconds)

  return dataclasses.replace(model, sampler=sample)


def _comparisons() -> Iterator[tuple[str, Compiled, Compiled]]:
  for batch in (1, 16):
    alone = _ours(Case("lstm", batch, 200, 256, 256), train=True)
    yield f"Every core busy / idle, B={batch}, training", _crowded(alone), alone
  rng = np.random.default_rng(0)
  grid = _ROLLOUT.batch, _ROLLOUT.steps
  features: dict[str, dict[str, Any]] = {
    "Resets on 3% of steps / none": {"reset": rng.random(grid) < 0.03},
    "Half padding / none": {"lengths": rng.permutation(grid[0]) + 1},
    "bfloat16 / float32": {"dtype": "bfloat16"},
  }
  small = Case("lstm", 16, 100, 128, 128, layers=2)
  for mode, train in (("forward", False), ("training", True)):
    full = _ours(_ROLLOUT, train)
    for label, options in features.items():
      yield f"{label}, {mode}", _ours(_ROLLOUT, train, **options), full
    base = _ours(small, train)
    for name in ("steps", "batch"):
      large = dataclasses.replace(small, **{name: 10 * getattr(small, name)})
      yield f"Ten times the {name}, {mode}", _ours(large, train), base


def report(rounds: int) -> None:
  rows = [["Comparison", "ms", "Baseline ms", "Time", "Memory"]]
  for label, subject, baseline in _comparisons():
    samplers = {"subject": subject.sampler, "baseline": baseline.sampler}
    times = list(timing.medians(samplers, rounds=rounds).values())
    memory = subject.temporary_bytes, baseline.temporary_bytes
    rows.append(
      [
        label,
        *map(timing.milliseconds, times),
        f"{times[0] / times[1]:.2f}x",
        f"{memory[0] / memory[1]:.2f}x",
      ]
    )
  print(timing.markdown_table(rows))
