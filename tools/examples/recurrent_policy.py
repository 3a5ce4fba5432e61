"""Trains a recurrent policy on rollouts that cut across episodes.

    tools/bazel run //tools/examples:recurrent_policy

An episode lasts 3 to 6 steps. It shows a cue on the first, and rewards naming
that cue on the last. The policy acts one step at a time, and learns from each
whole rollout in one call, with `reset` clearing its memory between episodes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_ext import rnn

CUES, UNITS, ENVIRONMENTS, ROLLOUT_STEPS, UPDATES = 4, 32, 64, 16, 150


class World(NamedTuple):
  """Each environment's episode, and the policy's memory of it."""

  cue: jax.Array
  steps_left: jax.Array
  memory: jax.Array


class Rollout(NamedTuple):
  """Arrays of `[time, environment, ...]`."""

  seen: jax.Array
  first: jax.Array
  last: jax.Array
  action: jax.Array
  reward: jax.Array
  logits: jax.Array


def start(key: jax.Array) -> tuple[Any, World]:
  core = rnn.init(key, "gru", CUES, UNITS)
  zeros = jnp.zeros(ENVIRONMENTS, int)
  world = World(zeros, zeros, rnn.initial_state(core, ENVIRONMENTS))
  return {"core": core, "head": jnp.zeros((UNITS, CUES))}, world


def collect(params: Any, world: World, key: jax.Array) -> tuple[World, Rollout]:
  core = rnn.pack(params["core"])  # Once for the whole rollout.

  def step(world: World, draws: tuple[jax.Array, ...]) -> tuple[World, Rollout]:
    new_cue, new_length, noise = draws
    first = world.steps_left == 0
    cue = jnp.where(first, new_cue, world.cue)
    steps_left = jnp.where(first, new_length, world.steps_left) - 1
    seen = jax.nn.one_hot(cue, CUES) * first[:, None]
    y, memory = rnn.step(core, seen, world.memory, reset=first)
    logits = y @ params["head"]
    action, last = jnp.argmax(logits + noise, -1), steps_left == 0
    record = Rollout(seen, first, last, action, last & (action == cue), logits)
    return World(cue, steps_left, memory), record

  keys, shape = jax.random.split(key, 3), (ROLLOUT_STEPS, ENVIRONMENTS)
  draws = (
    jax.random.randint(keys[0], shape, 0, CUES),
    jax.random.randint(keys[1], shape, 3, 7),
    jax.random.gumbel(keys[2], (*shape, CUES)),
  )
  return jax.lax.scan(step, world, draws)


def replay(params: Any, rollout: Rollout, memory: jax.Array) -> jax.Array:
  """Returns the logits again, from the memory that the rollout began with."""
  y, _ = rnn.apply(
    params["core"], rollout.seen, memory, reset=rollout.first, time_major=True
  )
  return y @ params["head"]


def loss(params: Any, rollout: Rollout, memory: jax.Array) -> jax.Array:
  """REINFORCE."""
  surprise = optax.softmax_cross_entropy_with_integer_labels(
    replay(params, rollout, memory), rollout.action
  )
  advantage = rollout.reward - rollout.reward.mean(where=rollout.last)
  return (advantage * surprise).mean(where=rollout.last)


def main() -> None:
  optimizer = optax.adam(0.01)

  @jax.jit
  def update(
    params: Any, moments: Any, world: World, i: int
  ) -> tuple[Any, ...]:
    after, rollout = collect(params, world, jax.random.key(i))
    grads = jax.grad(loss)(params, rollout, world.memory)
    updates, moments = optimizer.update(grads, moments)
    success = rollout.reward.mean(where=rollout.last)
    return optax.apply_updates(params, updates), moments, after, success

  params, world = start(jax.random.key(0))
  moments = optimizer.init(params)
  for i in range(1, UPDATES + 1):
    params, moments, world, success = update(params, moments, world, i)
    if i == 1 or i % 25 == 0:
      print(f"success at update {i}: {success:.2f}")


if __name__ == "__main__":
  main()
