"""Fits a Kalman filter to 44 years of weekly CO2 readings from Mauna Loa.

    tools/bazel run //tools/examples:kalman_fit

The model is a local linear trend plus a yearly cycle that drifts. Adam finds
its four noise levels by maximum likelihood, once with `jax.lax.scan` and once
with `jax_ext.scan`. Prints both fits and their times.
"""

from collections.abc import Callable
import functools
import pathlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_ext

Scan = Callable[..., Any]
# The logarithm of each noise's standard deviation, which keeps that positive.
Params = dict[str, jax.Array]
# The mean and covariance of the state: level, slope, and a pair per harmonic.
Belief = tuple[jax.Array, jax.Array]

DATA = pathlib.Path(__file__).parent / "kalman" / "co2.csv"
NOISES = ("reading", "level", "slope", "season")
WEEKS_PER_YEAR, HARMONICS, STEPS = 365.25 / 7, 3, 300


def load_co2() -> jax.Array:
  """Returns each week's CO2 in ppmv, or NaN if there was no reading."""
  return jnp.asarray(np.genfromtxt(DATA, delimiter=",")[:, 1])


def transition_matrix() -> jax.Array:
  """Returns the matrix that moves the state on by a week."""
  blocks = [np.array([[1.0, 1.0], [0.0, 1.0]])]
  for harmonic in range(1, HARMONICS + 1):
    angle = 2 * np.pi * harmonic / WEEKS_PER_YEAR
    cos, sin = np.cos(angle), np.sin(angle)
    blocks.append(np.array([[cos, sin], [-sin, cos]]))
  return jax.scipy.linalg.block_diag(*blocks)


def log_likelihood(scan: Scan, params: Params, co2: jax.Array) -> jax.Array:
  """Returns the log-likelihood of the readings, from a Kalman filter."""
  var = {name: jnp.exp(2 * value) for name, value in params.items()}
  transition = transition_matrix()
  # A reading is the level plus the first of each harmonic's pair.
  design = jnp.array([1.0, 0.0] * (1 + HARMONICS))
  drift = jnp.diag(
    jnp.array([var["level"], var["slope"]] + [var["season"]] * 2 * HARMONICS)
  )

  def step(belief: Belief, reading: jax.Array) -> tuple[Belief, jax.Array]:
    mean, cov = belief
    # A week without a reading teaches nothing, but the state still moves on.
    seen = ~jnp.isnan(reading)
    error = jnp.where(seen, reading - design @ mean, 0)
    error_var = design @ cov @ design + var["reading"]
    gain = jnp.where(seen, cov @ design / error_var, 0)
    mean = mean + gain * error
    cov = cov - jnp.outer(gain, gain) * error_var
    # Rounding makes it lopsided, and nothing else in the filter undoes that.
    cov = (cov + cov.T) / 2
    log_p = jax.scipy.stats.norm.logpdf(error, scale=jnp.sqrt(error_var))
    belief = transition @ mean, transition @ cov @ transition.T + drift
    return belief, jnp.where(seen, log_p, 0)

  # A vague first belief: about 315 ppmv, with no slope and no cycle.
  mean = jnp.zeros(len(design)).at[0].set(315)
  _, log_ps = scan(step, (mean, 10 * jnp.eye(len(design))), co2)
  return log_ps.sum()


def fit(scan: Scan, co2: jax.Array) -> tuple[Params, jax.Array]:
  """Returns the most likely parameters, and their log-likelihood."""
  # Gradients shrink a lot on the way, so Adam must forget the early ones.
  optimizer = optax.adam(optax.cosine_decay_schedule(0.2, STEPS), b2=0.9)

  def update(_: int, carry: tuple[Params, Any]) -> tuple[Params, Any]:
    params, state = carry
    grads = jax.grad(lambda p: -log_likelihood(scan, p, co2))(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state

  params = {name: jnp.log(0.1) for name in NOISES}
  carry = params, optimizer.init(params)
  params, _ = jax.lax.fori_loop(0, STEPS, update, carry)
  return params, log_likelihood(scan, params, co2)


def main() -> None:
  co2 = load_co2()
  print(f"{len(co2)} weeks, {jnp.isnan(co2).sum()} missing; {STEPS} Adam steps")
  for name, scan in (("lax", jax.lax.scan), ("jax_ext", jax_ext.scan)):
    start = time.perf_counter()
    run = jax.jit(functools.partial(fit, scan)).lower(co2).compile()
    compiled = time.perf_counter()
    params, value = jax.block_until_ready(run(co2))
    fitted = time.perf_counter()
    for noise in NOISES:
      print(f"{name} {noise} noise: {np.exp(params[noise]):.4g}")
    print(f"{name} log-likelihood: {value:.2f}")
    print(f"{name} seconds to compile: {compiled - start:.2f}")
    print(f"{name} seconds to fit: {fitted - compiled:.2f}")


if __name__ == "__main__":
  main()
