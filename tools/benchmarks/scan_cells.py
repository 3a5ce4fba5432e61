"""Cells with large products. Each takes a `scan`, then its arrays."""

import functools
from typing import Any

import jax
from jax import nn
import jax.numpy as jnp

from jax_ext import rnn
from tools.benchmarks.scan_cases import Array
from tools.benchmarks.scan_cases import Case
from tools.benchmarks.scan_cases import Scan


def norm_lstm(
  scan: Scan, wi: Array, wh: Array, gain: Array, xs: Array
) -> Array:
  """An LSTM with layer normalisation."""

  def step(state: Any, x: Array) -> Any:
    h, c = state
    gates = gain * (nn.standardize(x @ wi) + nn.standardize(h @ wh))
    i, f, g, o = jnp.split(gates, 4, -1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(nn.standardize(c))
    return (h, c), h

  return scan(step, (jnp.zeros((xs.shape[1], len(wh))),) * 2, xs)[1]


def decoder(
  scan: Scan, wi: Array, wh: Array, wo: Array, memory: Array
) -> Array:
  """A GRU that attends to a memory, and is fed its own output."""

  def step(state: Any, _: None) -> Any:
    h, y = state
    weights = nn.softmax(jnp.einsum("bh,bsh->bs", h, memory) / 11)
    context = jnp.einsum("bs,bsh->bh", weights, memory)
    r, z, n = jnp.split(jnp.concatenate([y, context], -1) @ wi, 3, -1)
    hr, hz, hn = jnp.split(h @ wh, 3, -1)
    z = nn.sigmoid(z + hz)
    h = (1 - z) * jnp.tanh(n + nn.sigmoid(r + hr) * hn) + z * h
    y = h @ wo
    return (h, y), y

  start = tuple(jnp.zeros((len(memory), n)) for n in wo.shape)
  return scan(step, start, None, length=100)[1]


def _lstm_step(wi: Array, wh: Array, bias: Array, state: Any, x: Array) -> Any:
  i, f, g, o = jnp.split(x @ wi + state[0] @ wh + bias, 4, -1)
  c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
  h = nn.sigmoid(o) * jnp.tanh(c)
  return (h, c), h


def lstm(scan: Scan, xs: Array, *weights: Array) -> Array:
  """A stack of plain LSTMs, given three arrays for each."""
  for first in range(0, len(weights), 3):
    wi, wh, bias = weights[first : first + 3]
    start = (jnp.zeros((xs.shape[1], len(wh))),) * 2
    xs = scan(functools.partial(_lstm_step, wi, wh, bias), start, xs)[1]
  return xs


def lstm_case(
  batch: int, steps: int, features: int, hidden: int, layers: int
) -> Case:
  shapes: list[tuple[int, ...]] = [(steps, batch, features)]
  for size in [features] + [hidden] * (layers - 1):
    shapes += [(size, 4 * hidden), (hidden, 4 * hidden), (4 * hidden,)]
  return Case(lstm, shapes, scales_matrices=True)


def native_lstm(xs: Array, *weights: Array) -> tuple[rnn.Params, Array]:
  """Returns the arguments with which `rnn.apply` computes `lstm`."""
  named: dict[str, Array] = {}
  for n in range(len(weights) // 3):
    wi, wh, bias = weights[3 * n : 3 * n + 3]
    named |= {f"weight_ih_l{n}": wi.T, f"weight_hh_l{n}": wh.T}
    named |= {f"bias_ih_l{n}": bias, f"bias_hh_l{n}": 0 * bias}
  return rnn.from_torch(named, "lstm"), xs


def sampler(
  scan: Scan, table: Array, wi: Array, wh: Array, bias: Array, wo: Array
) -> Array:
  """Draws 1,000 characters from an LSTM, each the next step's input."""

  def step(state: Any, key: Array) -> Any:
    state, h = _lstm_step(wi, wh, bias, state[0], table[state[1]])
    drawn = jax.random.categorical(key, h @ wo)
    return (state, drawn), drawn

  start = (jnp.zeros(len(wh)),) * 2, jnp.int32(0)
  return scan(step, start, jax.random.split(jax.random.key(0), 1000))[1]


CASES = {
  "norm_lstm": Case(
    norm_lstm,
    [(64, 512), (128, 512), (512,), (100, 32, 64)],
    scales_matrices=True,
  ),
  "decoder": Case(
    decoder,
    [(144, 384), (128, 384), (128, 16), (8, 40, 128)],
    scales_matrices=True,
  ),
}
SAMPLER = Case(
  sampler,
  [(96, 64), (64, 1024), (256, 1024), (1024,), (256, 96)],
  scales_matrices=True,
)
# Batch, steps, features, hidden units and layers.
LSTM_SHAPES = {
  "rl": (32, 128, 64, 64, 1),
  "speech": (16, 200, 256, 256, 2),
  "lm": (64, 50, 512, 512, 2),
}
