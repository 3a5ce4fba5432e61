"""Models whose loops are inside other libraries, as their users write them.

Each imports its library when it is built, as some are not always installed.
"""

from collections.abc import Callable
import functools
import importlib.util
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array


class Model(NamedTuple):
  """`function(weights, data)`, which is differentiable in `weights`."""

  function: Callable[[Any, Any], Any]
  weights: Any
  data: Any = None


class Case(NamedTuple):
  """A model, with the sizes at which it is timed and tested."""

  library: str
  build: Callable[..., Model]
  large: dict[str, int]
  small: dict[str, int]

  def installed(self) -> bool:
    return importlib.util.find_spec(self.library) is not None


def _normal(*shape: int) -> Array:
  rng = np.random.default_rng(shape)
  return jnp.asarray(rng.standard_normal(shape, np.float32))


def _lengths(batch: int, longest: int) -> Array:
  """Returns lengths from `longest` down to about half of it."""
  return jnp.asarray(np.linspace(longest, longest // 2, batch).astype(np.int32))


def linen_rnn(
  cell: str,
  *,
  batch: int,
  steps: int,
  hidden: int,
  ragged: bool = False,
  bidirectional: bool = False,
  **options: Any,
) -> Model:
  from flax import linen

  one = lambda: linen.RNN(getattr(linen, cell)(hidden), **options)
  layer = linen.Bidirectional(one(), one()) if bidirectional else one()

  def function(weights: Any, lengths: Array | None) -> Any:
    return layer.apply(*weights, seq_lengths=lengths, return_carry=True)

  x = _normal(batch, steps, hidden // 2)
  weights = layer.init(jax.random.key(0), x), x
  return Model(function, weights, _lengths(batch, steps) if ragged else None)


def nnx_rnn(
  cell: str,
  *,
  batch: int,
  steps: int,
  hidden: int,
  ragged: bool = False,
  bidirectional: bool = False,
  **options: Any,
) -> Model:
  from flax import nnx

  rngs = nnx.Rngs(0)
  one = lambda: nnx.RNN(
    getattr(nnx, cell)(hidden // 2, hidden, rngs=rngs), **options
  )
  layer = nnx.Bidirectional(one(), one()) if bidirectional else one()
  graph, state = nnx.split(layer)
  params, rest = nnx.split_state(state, nnx.Param, ...)

  def function(weights: Any, data: Any) -> Any:
    (params, x), (rest, lengths) = weights, data
    layer = nnx.merge(graph, params, rest, copy=True)
    return layer(x, seq_lengths=lengths, return_carry=True)

  weights = params, _normal(batch, steps, hidden // 2)
  lengths = _lengths(batch, steps) if ragged else None
  return Model(function, weights, (rest, lengths))


def equinox_rnn(cell: str, *, batch: int, steps: int, hidden: int) -> Model:
  import equinox

  def sequence(module: Any, x: Array) -> Array:
    def step(state: Any, x: Array) -> Any:
      state = module(x, state)
      return state, jax.tree.leaves(state)[0]

    h = jnp.zeros(hidden)
    return jax.lax.scan(step, (h, h) if cell == "LSTMCell" else h, x)[1]

  module = getattr(equinox.nn, cell)(hidden // 2, hidden, key=jax.random.key(0))
  return Model(
    lambda weights, _: jax.vmap(sequence, (None, 0))(*weights),
    (module, _normal(batch, steps, hidden // 2)),
  )


def optax_ctc(*, batch: int, steps: int, labels: int, classes: int) -> Model:
  import optax

  def padding(longest: int) -> Array:
    past_end = jnp.arange(longest) >= _lengths(batch, longest)[:, None]
    return past_end.astype(jnp.float32)

  targets = jax.random.randint(jax.random.key(0), (batch, labels), 1, classes)
  return Model(
    lambda logits, data: optax.ctc_loss(logits, *data),
    _normal(batch, steps, classes),
    (padding(steps), targets, padding(labels)),
  )


def dynamax_hmm(*, batch: int, steps: int, states: int) -> Model:
  from dynamax import hidden_markov_model

  def function(weights: Any, _: None) -> Any:
    start, transitions, log_likelihoods = weights
    return jax.vmap(hidden_markov_model.hmm_filter, (None, None, 0))(
      jax.nn.softmax(start), jax.nn.softmax(transitions), log_likelihoods
    )

  shapes = (states,), (states, states), (batch, steps, states)
  return Model(function, [_normal(*shape) for shape in shapes])


def dynamax_kalman(
  *, batch: int, steps: int, states: int, sensors: int
) -> Model:
  from dynamax.linear_gaussian_ssm import inference

  eye = jnp.eye(states)
  params = inference.make_lgssm_params(
    initial_mean=jnp.zeros(states),
    initial_cov=eye,
    dynamics_weights=0.8 * eye + 0.05 * _normal(states, states),
    dynamics_cov=0.1 * eye,
    emissions_weights=_normal(sensors, states),
    emissions_cov=0.5 * jnp.eye(sensors),
  )
  return Model(
    jax.vmap(inference.lgssm_filter, (None, 0)),
    params,
    _normal(batch, steps, sensors),
  )


def gymnax_cartpole(*, batch: int, steps: int, hidden: int) -> Model:
  """Rollouts with the actions' log-probabilities, as policy gradients need."""
  import gymnax

  env, settings = gymnax.make("CartPole-v1")

  def rollout(policy: Any, key: Array) -> Any:
    def step(carry: Any, key: Array) -> Any:
      seen, state = carry
      action_key, step_key = jax.random.split(key)
      logits = jnp.tanh(seen @ policy["in"] + policy["bias"]) @ policy["out"]
      action = jax.random.categorical(action_key, logits)
      seen, state, reward, *_ = env.step(step_key, state, action, settings)
      log_probability = jax.nn.log_softmax(logits)[action]
      return (seen, state), (seen, action, reward, log_probability)

    reset_key, key = jax.random.split(key)
    start = env.reset(reset_key, settings)
    return jax.lax.scan(step, start, jax.random.split(key, steps))[1]

  policy = {
    "in": _normal(4, hidden) / 2,
    "bias": jnp.zeros(hidden),
    "out": _normal(hidden, 2) / hidden,
  }
  keys = jax.random.split(jax.random.key(0), batch)
  return Model(jax.vmap(rollout, (None, 0)), policy, keys)


def _rnn(
  library: str, build: Callable[..., Model], cell: str, **options: Any
) -> Case:
  return Case(
    library,
    functools.partial(build, cell, **options),
    large=dict(batch=32, steps=100, hidden=128),
    small=dict(batch=5, steps=9, hidden=40),
  )


def _flax(
  api: str, build: Callable[..., Model], *extra: str
) -> dict[str, Case]:
  case = functools.partial(_rnn, "flax", build)
  cells = ("SimpleCell", "GRUCell", "LSTMCell", "OptimizedLSTMCell", *extra)
  return {f"{api}_{cell}": case(cell) for cell in cells} | {
    f"{api}_seq_lengths": case("OptimizedLSTMCell", ragged=True),
    f"{api}_reverse": case("GRUCell", reverse=True, keep_order=True),
    f"{api}_bidirectional": case("GRUCell", ragged=True, bidirectional=True),
  }


CASES = {
  **_flax("linen", linen_rnn, "MGUCell"),
  **_flax("nnx", nnx_rnn),
  "equinox_GRUCell": _rnn("equinox", equinox_rnn, "GRUCell"),
  "equinox_LSTMCell": _rnn("equinox", equinox_rnn, "LSTMCell"),
  "optax_ctc": Case(
    "optax",
    optax_ctc,
    large=dict(batch=16, steps=400, labels=80, classes=32),
    small=dict(batch=3, steps=30, labels=9, classes=5),
  ),
  "dynamax_hmm": Case(
    "dynamax",
    dynamax_hmm,
    large=dict(batch=16, steps=1000, states=16),
    small=dict(batch=3, steps=20, states=5),
  ),
  "dynamax_kalman": Case(
    "dynamax",
    dynamax_kalman,
    large=dict(batch=16, steps=1000, states=4, sensors=2),
    small=dict(batch=3, steps=20, states=3, sensors=2),
  ),
  "gymnax_cartpole": Case(
    "gymnax",
    gymnax_cartpole,
    large=dict(batch=64, steps=500, hidden=32),
    # Long enough for poles to fall, and episodes to start again.
    small=dict(batch=5, steps=60, hidden=8),
  ),
}
