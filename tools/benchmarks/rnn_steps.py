"""Steps, frames, ensembles and half weights, each beside its baseline."""

from collections.abc import Callable, Iterator
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import rnn
from tools.benchmarks import rnn_models
from tools.benchmarks import timing
from tools.benchmarks.rnn_models import Case
from tools.benchmarks.timing import Sampler

_CELLS = ("lstm", "gru")
_NETWORKS = 64

# A label, ours and the baseline.
_Comparison = tuple[str, Sampler, Sampler]


def _timed(
  model: rnn_models.Model, weights: Any, x: Any, train: bool = False
) -> Sampler:
  return rnn_models.compile_model(model, weights, x, train).sampler


def _in_a_scan(case: Case) -> Iterator[_Comparison]:
  def plain(w: Any, x: jax.Array, state: Any) -> Any:
    state = rnn_models.plain_cell(case.cell, state, x @ w[0] + w[2], w[1], w[3])
    return state[0], state

  def rollout(step: Callable[..., Any], weights: Any, state: Any) -> Sampler:
    def model(weights: Any, xs: jax.Array) -> Any:
      return jax.lax.scan(lambda s, x: step(weights, x, s)[::-1], state, xs)[1]

    return _timed(model, weights, case.x().swapaxes(0, 1))

  ((weights,),) = rnn_models.hoisted_scan(case)[1]
  baseline = rollout(
    plain, weights, (jnp.zeros((case.batch, case.hidden)),) * 2
  )
  params = case.params()
  for kind in rnn.pack(params), params:
    ours = rollout(rnn.step, kind, rnn.initial_state(params, case.batch))
    sizes = f"{case.cell.upper()} B={case.batch} H={case.hidden}"
    label = f"{case.steps} steps on `{type(kind).__name__}`, {sizes}"
    yield f"{label} / the cell in JAX", ours, baseline


def _frames(peer: timing.Peer, cell: str) -> Iterator[_Comparison]:
  """Each call takes and returns NumPy arrays, and passes the state on."""
  case = Case(cell, 1, 1, 40, 256, layers=3)
  packed, x = rnn.pack(case.params()), np.asarray(case.x()[:, 0])
  state = rnn.initial_state(packed, 1)

  def frame() -> np.ndarray:
    nonlocal state
    y, state = rnn.step(packed, x, state)
    return np.asarray(y)

  for name, baseline in peer.samplers(
    **vars(case), train=False, frames=True
  ).items():
    label = f"A frame from Python, 3 {cell.upper()} layers / {name}"
    yield label, timing.sampler(frame), baseline


def _ensemble() -> Iterator[_Comparison]:
  case = Case("gru", 8, 100, 16, 48)
  many = lambda tree: jax.tree.map(lambda w: jnp.stack([w] * _NETWORKS), tree)
  models = (rnn_models.ours, case.params()), rnn_models.hoisted_scan(case)
  for mode, train in ("forward", False), ("training", True):
    ours, baseline = (
      _timed(jax.vmap(model), many(weights), many(case.x()), train)
      for model, weights in models
    )
    yield (
      f"{_NETWORKS} GRUs under vmap, {mode} / a vmapped scan",
      ours,
      baseline,
    )


def _half_weights() -> Iterator[_Comparison]:
  case = Case("lstm", 1, 50, 1024, 1024)
  for pack in rnn.pack, lambda params: params:
    both = [pack(case.params(dtype=dtype)) for dtype in ("bfloat16", "float32")]
    ours, baseline = (_timed(rnn_models.ours, w, case.x()) for w in both)
    label = f"bfloat16 `{type(both[0]).__name__}`, LSTM B=1 H=1024 / float32"
    yield label, ours, baseline


def report(peer: timing.Peer | None, rounds: int) -> None:
  sizes = itertools.product([(1, 200), (16, 128)], _CELLS)
  rows = [["Comparison", "ms", "Baseline ms", "Speed-up"]]
  for label, ours, baseline in itertools.chain(
    *(_in_a_scan(Case(cell, b, 100, h, h)) for (b, h), cell in sizes),
    *(_frames(peer, cell) for cell in _CELLS if peer),
    _ensemble(),
    _half_weights(),
  ):
    times = timing.medians({"ours": ours, "baseline": baseline}, rounds=rounds)
    speed_up = f"{times['baseline'] / times['ours']:.2f}x"
    rows.append([label, *map(timing.milliseconds, times.values()), speed_up])
  print(timing.markdown_table(rows))
