"""Recurrences as people write them. Each takes a `scan`, then its arrays."""

from collections.abc import Callable
import functools
from typing import Any, NamedTuple

import jax
from jax import nn
import jax.numpy as jnp
import numpy as np

Scan = Callable[..., Any]
Array = jax.Array


def garch(scan: Scan, raw: Array, returns: Array) -> Array:
  """The negative log-likelihood terms of a GARCH(1, 1) model."""
  omega, alpha, beta = nn.sigmoid(raw) * jnp.array([0.2, 0.15, 0.85])

  def step(variance: Array, r: Array) -> Any:
    variance = omega + alpha * r**2 + beta * variance
    return variance, jnp.log(variance) + r**2 / variance

  return scan(step, jnp.ones(returns.shape[1:]), returns)[1]


def kalman(scan: Scan, drift: Array, sensor: Array, observed: Array) -> Array:
  """The same for a Kalman filter with one observation at each step."""
  eye = jnp.eye(len(sensor))
  a = 0.9 * eye + 0.05 * drift

  def step(state: Any, y: Array) -> Any:
    mean, cov = state
    mean, cov = a @ mean, a @ cov @ a.T + 0.1 * jnp.eye(len(sensor))
    spread, error = sensor @ cov @ sensor + 0.5, y - sensor @ mean
    gain = cov @ sensor / spread
    state = mean + gain * error, cov - spread * jnp.outer(gain, gain)
    return state, jnp.log(spread) + error**2 / spread

  return scan(step, (jnp.zeros(len(sensor)), eye), observed)[1]


def oscillators(
  scan: Scan, mu: Array, start: Array, steps: int = 2000
) -> Array:
  """Van der Pol oscillators, by the classical Runge-Kutta method."""

  def field(s: Array) -> Array:
    return jnp.stack([s[1], nn.sigmoid(mu) * (1 - s[0] ** 2) * s[1] - s[0]])

  def step(s: Array, _: None, dt: float = 0.01) -> Any:
    k1 = field(s)
    k2 = field(s + dt / 2 * k1)
    k3 = field(s + dt / 2 * k2)
    s = s + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(s + dt * k3))
    return s, s[0]

  return scan(step, start, None, length=steps)[1]


def hmm(scan: Scan, moves: Array, likelihoods: Array) -> Array:
  """The forward algorithm of a hidden Markov model, in log space."""
  moves = nn.log_softmax(moves)

  def step(alpha: Array, likelihood: Array) -> Any:
    alpha = nn.logsumexp(alpha[:, :, None] + moves, 1) + likelihood
    total = nn.logsumexp(alpha, 1)
    return alpha - total[:, None], total

  return scan(step, jnp.zeros(likelihoods.shape[1:]), likelihoods)[1]


@jax.custom_jvp
def _spike(v: Array) -> Array:
  return (v > 0).astype(v.dtype)


@_spike.defjvp
def _surrogate(primals: Any, tangents: Any) -> Any:
  return _spike(*primals), tangents[0] / (1 + 5 * jnp.abs(primals[0])) ** 2


def spiking(scan: Scan, decay: Array, currents: Array) -> Array:
  """Leaky integrate-and-fire neurons, with a surrogate gradient."""
  decay = nn.sigmoid(decay)

  def step(state: Any, current: Array) -> Any:
    synapse, v = state
    synapse = 0.8 * synapse + current
    v = decay * v + synapse
    fired = _spike(v - 1)
    return (synapse, v - fired), fired

  return scan(step, (jnp.zeros(currents.shape[1:]),) * 2, currents)[1]


def _linear(decay: Array, drive: Array) -> Array:
  """Returns each `h = decay * h + drive`, by `lax.associative_scan`."""

  def combine(early: Any, late: Any) -> Any:
    return early[0] * late[0], late[0] * early[1] + late[1]

  drive = drive.astype(decay.dtype)
  pairs = jnp.broadcast_to(decay, drive.shape), drive
  return jax.lax.associative_scan(combine, pairs)[1]


def min_gru(scan: Scan, gates: Array, candidates: Array) -> Array:
  """A GRU whose gates do not read the state."""

  def step(h: Array, x: Any) -> Any:
    z = nn.sigmoid(x[0])
    h = (1 - z) * h + z * x[1]
    return h, h

  return scan(step, jnp.zeros(gates.shape[1:]), (gates, candidates))[1]


def _parallel_min_gru(gates: Array, candidates: Array) -> Array:
  z = nn.sigmoid(gates)
  return _linear(1 - z, z * candidates)


def lru(scan: Scan, nu: Array, theta: Array, drive: Array) -> Array:
  """A linear recurrent unit, whose state is complex."""
  decay = jnp.exp(-jnp.exp(nu) + 1j * theta)

  def step(h: Array, x: Array) -> Any:
    h = decay * h + x
    return h, h.real

  return scan(step, jnp.zeros(drive.shape[1:], decay.dtype), drive)[1]


def _parallel_lru(nu: Array, theta: Array, drive: Array) -> Array:
  return _linear(jnp.exp(-jnp.exp(nu) + 1j * theta), drive).real


def mamba(scan: Scan, a: Array, *inputs: Array) -> Array:
  """A selective state-space layer."""
  a = -jnp.exp(a)

  def step(h: Array, x: Any) -> Any:
    u, delta, b, c = x
    delta = nn.softplus(delta)[:, :, None]
    h = jnp.exp(delta * a) * h + delta * b[:, None] * u[:, :, None]
    return h, jnp.einsum("bdn,bn->bd", h, c)

  return scan(step, jnp.zeros((inputs[0].shape[1], *a.shape)), inputs)[1]


def _parallel_mamba(
  a: Array, u: Array, delta: Array, b: Array, c: Array
) -> Array:
  delta = nn.softplus(delta)[..., None]
  h = _linear(
    jnp.exp(delta * -jnp.exp(a)), delta * b[:, :, None] * u[..., None]
  )
  return jnp.einsum("tbdn,tbn->tbd", h, c)


def _parallel_garch(raw: Array, returns: Array) -> Array:
  omega, alpha, beta = nn.sigmoid(raw) * jnp.array([0.2, 0.15, 0.85])
  variance = _linear(beta, (omega + alpha * returns**2).at[0].add(beta))
  return jnp.log(variance) + returns**2 / variance


class Case(NamedTuple):
  """A loop at one size.

  Attributes:
    shapes: Those of its arrays, which are standard normal.
    parallel: The same function by `lax.associative_scan`, if it is linear.
    scales_matrices: Whether matrices are weights, of a variance that keeps a
      product's near 1.
  """

  function: Callable[..., Array]
  shapes: list[tuple[int, ...]]
  parallel: Callable[..., Array] | None = None
  scales_matrices: bool = False

  def arguments(self) -> list[Array]:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in self.shapes]
    if self.scales_matrices:
      arrays = [x / len(x) ** 0.5 if np.ndim(x) == 2 else x for x in arrays]
    return [jnp.asarray(x, jnp.float32) for x in arrays]


CASES = {
  "garch": Case(garch, [(3,), (50_000,)], _parallel_garch),
  "kalman": Case(kalman, [(4, 4), (4,), (10_000,)]),
  "oscillators": Case(oscillators, [(64,), (2, 64)]),
  "hmm": Case(hmm, [(8, 8), (1000, 32, 8)]),
  "spiking": Case(spiking, [(256,), (300, 32, 256)]),
  "min_gru": Case(min_gru, [(1024, 16, 256)] * 2, _parallel_min_gru),
  "lru": Case(lru, [(256,), (256,), (1024, 16, 256)], _parallel_lru),
  "mamba": Case(
    mamba,
    [(256, 16), *((512, 4, n) for n in (256, 256, 16, 16))],
    _parallel_mamba,
  ),
}


def _filters(scan: Scan, drift: Array, sensor: Array, series: Array) -> Array:
  return jax.vmap(lambda y: kalman(scan, drift, sensor, y))(series)


def _leaky_cell(scan: Scan, w: Array, inputs: Array) -> Array:
  def step(h: Array, x: Array) -> Any:
    h = 0.9 * h + 0.1 * jnp.tanh(w * h + x)
    return h, h

  return scan(step, jnp.zeros(inputs.shape[1:]), inputs)[1]


def _lorenz(scan: Scan, raw: Array, start: Array, steps: int) -> Array:
  """Euler steps of the Lorenz system, below the onset of chaos."""
  sigma, rho, beta = jnp.array([10, 8, 8 / 3]) + 0.1 * raw

  def step(s: Array, _: None) -> Any:
    x, y, z = s.T
    slope = sigma * (y - x), x * (rho - z) - y, x * y - beta * z
    return (s + 0.005 * jnp.stack(slope, -1),) * 2

  return scan(step, start, None, length=steps)[1]


def resized(lanes: int, steps: int) -> dict[str, Case]:
  """Returns loops with that many independent sequences, and steps."""
  run = functools.partial
  return {
    "garch": Case(garch, [(3,), (steps, lanes)]),
    "kalman, vmap": Case(_filters, [(4, 4), (4,), (lanes, steps)]),
    "oscillators": Case(run(oscillators, steps=steps), [(lanes,), (2, lanes)]),
    "hmm": Case(hmm, [(5, 5), (steps, lanes, 5)]),
    "leaky cell": Case(_leaky_cell, [(), (steps, lanes)]),
    "lorenz": Case(run(_lorenz, steps=steps), [(3,), (lanes, 3)]),
  }
