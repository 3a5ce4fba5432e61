"""Counts the launches per time step of RNN training with resets, on an H100.

It needs no GPU: XLA compiles for a description of one, and nothing is run.
"""

from collections.abc import Callable
import re
from typing import Any, NamedTuple

from flax import linen
import jax
import jax.numpy as jnp

from jax_ext import rnn
from tests.helpers.h100 import h100
from tools.benchmarks import timing

_BATCH, _STEPS, _SIZE = 256, 128, 256
# Copies count too, those on another stream included.
_LAUNCH = re.compile(r" (?:fusion|custom-call|copy|[a-z-]+-start)\(")


class Counts(NamedTuple):
  """`launches` has those of a step of each loop."""

  launches: list[int]
  temporary_bytes: int


def _count(model: Callable[..., jax.Array], weights: Any) -> Counts:
  x = jax.ShapeDtypeStruct((_STEPS, _BATCH, _SIZE), jnp.float32)
  reset = jax.ShapeDtypeStruct((_STEPS, _BATCH), bool)
  step = jax.grad(lambda *args: jnp.square(model(*args)).sum(), (0, 1))
  args = h100.place((weights, x, reset))
  # As on a machine that has one. What a gradient saves depends on that.
  with jax.default_device(h100.device()):
    compiled: Any = jax.jit(step).lower(*args).compile()
  text, launches = compiled.as_text(), []
  for name in re.findall(r" while\(.*?body=%?([\w.\-]+)", text):
    (body,) = re.findall(rf"(?ms)^%?{re.escape(name)} \(.*?^}}", text)
    launches.append(len(_LAUNCH.findall(body)))
  return Counts(launches, compiled.memory_analysis().temp_size_in_bytes)


def ours(cell: str) -> Counts:
  def model(params: rnn.Params, x: jax.Array, reset: jax.Array) -> jax.Array:
    return rnn.apply(params, x, reset=reset, time_major=True)[0]

  init = lambda: rnn.init(jax.random.key(0), cell, _SIZE, _SIZE)
  return _count(model, jax.eval_shape(init))


def flax(cell: str) -> Counts:
  module = {"gru": linen.GRUCell, "lstm": linen.OptimizedLSTMCell}[cell](_SIZE)
  key, shape = jax.random.key(0), (_BATCH, _SIZE)

  def model(weights: Any, x: jax.Array, reset: jax.Array) -> jax.Array:
    def step(state: Any, inputs: Any) -> Any:
      state = jax.tree.map(lambda s: jnp.where(inputs[1][:, None], 0, s), state)
      return module.apply(weights, state, inputs[0])

    return jax.lax.scan(step, module.initialize_carry(key, shape), (x, reset))[
      1
    ]

  def init() -> Any:
    return module.init(
      key, module.initialize_carry(key, shape), jnp.ones(shape)
    )

  return _count(model, jax.eval_shape(init))


def main() -> None:
  rows = [["Cell", "Launches per step", "Flax", "Temporaries, MB", "Flax"]]
  for cell in "gru", "lstm":
    both = ours(cell), flax(cell)
    rows.append(
      [
        cell.upper(),
        *(" + ".join(map(str, x.launches)) for x in both),
        *(f"{x.temporary_bytes / 1e6:.0f}" for x in both),
      ]
    )
  print(f"JAX {jax.__version__}, B={_BATCH}, T={_STEPS}, I=H={_SIZE}:\n")
  print(timing.markdown_table(rows))


if __name__ == "__main__":
  main()
