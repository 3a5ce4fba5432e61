"""What the RNN's features cost, and how it grows, against its plain self."""

from collections.abc import Iterator
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ext import rnn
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


def _one_step(case: Case) -> tuple[Compiled, Compiled]:
  """Returns a single step with its state, as ours and as a plain cell."""
  zeros = jnp.zeros((1, case.batch, case.hidden))

  def ours(params: Any, inputs: Any) -> Any:
    x, h, c = inputs
    return rnn.apply(params, x, (h, c) if case.cell == "lstm" else h)

  def plain(w: Any, inputs: Any) -> Any:
    x, h, c = inputs
    from_x = x[:, 0] @ w[0] + w[2]
    h, c = rnn_models.plain_cell(case.cell, (h[0], c[0]), from_x, w[1], w[3])
    return (h, c) if case.cell == "lstm" else h

  inputs, ((weights,),) = (
    (case.x(), zeros, zeros),
    rnn_models.hoisted_scan(case)[1],
  )
  return (
    rnn_models.compile_model(ours, case.params(), inputs, train=False),
    rnn_models.compile_model(plain, weights, inputs, train=False),
  )


def _comparisons() -> Iterator[tuple[str, Compiled, Compiled]]:
  for cell in ("lstm", "gru"):
    for batch in (1, 64):
      label = f"One {cell.upper()} step, B={batch} / the cell under jit"
      yield label, *_one_step(Case(cell, batch, 1, 256, 256))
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
        "-" if label.startswith("One") else f"{memory[0] / memory[1]:.2f}x",
      ]
    )
  print(timing.markdown_table(rows))
