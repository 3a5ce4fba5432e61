"""Trains a character-level RNN on a text file, in about a minute."""

import argparse
from collections.abc import Callable
import functools
import math
import os
import pathlib
from pydoc_data import topics
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm

import jax_ext
from jax_ext import rnn

BATCH = 32
WINDOW = 64
EMBEDDING = 64
# A twentieth is held out, and each of its BATCH rows needs a few characters.
MIN_CHARACTERS = 2000


def python_reference() -> str:
  """Returns the text behind `help()`, without its repeated paragraphs."""
  paragraphs = "\n\n".join(topics.topics.values()).split("\n\n")
  return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(name: str, encoding: str) -> str:
  """Returns the file's text, or exits with one line that says why not."""
  # `bazel run` starts elsewhere than the user stood.
  path = pathlib.Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), name)
  try:
    text = path.read_text(encoding=encoding)
  except OSError as error:
    sys.exit(f"char_lm: cannot read {name}: {error.strerror}.")
  except (UnicodeError, LookupError) as error:
    sys.exit(f"char_lm: cannot decode {name} ({error}); set --encoding.")
  if "\0" in text:
    sys.exit(f"char_lm: {name} holds NULs; if it is UTF-16, set --encoding.")
  if len(text) < MIN_CHARACTERS:
    size = f"has only {len(text)} characters" if text else "is empty"
    sys.exit(f"char_lm: {name} {size}; at least {MIN_CHARACTERS} are needed.")
  return text


def glorot(key: jax.Array, *shape: int) -> jax.Array:
  return jax.nn.initializers.glorot_uniform()(key, shape)


def init_lstm(key: jax.Array, hidden: int) -> Any:
  return rnn.init(key, "lstm", EMBEDDING, hidden)


def init_norm_lstm(key: jax.Array, hidden: int) -> Any:
  x_key, h_key = jax.random.split(key)
  return {
    "wx": glorot(x_key, EMBEDDING, 4 * hidden),
    "wh": glorot(h_key, hidden, 4 * hidden),
    "gain": jnp.ones(4 * hidden),
    "bias": jnp.zeros(4 * hidden),
  }


def norm_lstm(p: Any, xs: jax.Array, state: Any, **options: Any) -> Any:
  """An LSTM with layer normalisation of its gates and of its cell."""

  def step(state: Any, x: jax.Array) -> Any:
    h, c = state
    gates = jax.nn.standardize(x @ p["wx"] + h @ p["wh"])
    i, f, g, o = jnp.split(gates * p["gain"] + p["bias"], 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(jax.nn.standardize(c))
    return (h, c), h

  if state is None:
    state = (jnp.zeros((len(xs), len(p["wh"]))),) * 2
  state, ys = jax_ext.scan(step, state, xs.swapaxes(0, 1), **options)
  return ys.swapaxes(0, 1), state


def init_min_gru(key: jax.Array, hidden: int) -> Any:
  return {"w": glorot(key, EMBEDDING, 2 * hidden), "bias": jnp.zeros(hidden)}


def min_gru(p: Any, xs: jax.Array, state: Any, **options: Any) -> Any:
  """A GRU whose gate and candidate see only the input."""

  def step(h: jax.Array, x: jax.Array) -> Any:
    gate, candidate = jnp.split(x @ p["w"], 2, axis=-1)
    h += jax.nn.sigmoid(gate + p["bias"]) * (candidate - h)
    # The state is linear in the past, so the output needs a non-linearity.
    return h, jax.nn.relu(h)

  if state is None:
    state = jnp.zeros((len(xs), len(p["bias"])))
  state, ys = jax_ext.scan(step, state, xs.swapaxes(0, 1), **options)
  return ys.swapaxes(0, 1), state


# How to make each cell's weights, and how to run it as `rnn.apply` is run.
CELLS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
  "lstm": (init_lstm, rnn.apply),
  "norm_lstm": (init_norm_lstm, norm_lstm),
  "min_gru": (init_min_gru, min_gru),
}


def init_model(
  key: jax.Array, cell: str, vocabulary: int, hidden: int
) -> dict[str, Any]:
  embedding_key, cell_key = jax.random.split(key)
  init, _ = CELLS[cell]
  return {
    "embedding": jax.random.normal(embedding_key, (vocabulary, EMBEDDING)),
    # Named by a key, as `jit` takes no strings among the leaves.
    "cell": {cell: init(cell_key, hidden)},
    "output": jnp.zeros((hidden, vocabulary)),
    "bias": jnp.zeros(vocabulary),
  }


def predict(
  model: Any, tokens: Any, state: Any = None, implementation: str | None = None
) -> tuple[jax.Array, Any]:
  """Returns the logits of the character after each one, and the new state."""
  ((cell, weights),) = model["cell"].items()
  _, apply = CELLS[cell]
  x = model["embedding"][tokens]
  y, state = apply(weights, x, state, implementation=implementation)
  return y @ model["output"] + model["bias"], state


def bits_per_character(
  model: Any, tokens: Any, state: Any = None, implementation: str | None = None
) -> tuple[jax.Array, Any]:
  logits, state = predict(model, tokens[:, :-1], state, implementation)
  nats = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
  return nats.mean() / math.log(2), state


def train_step(
  optimizer: Any, implementation: str | None, carry: Any, tokens: Any
) -> tuple[Any, jax.Array]:
  model, optimizer_state = carry
  (loss, _), gradients = jax.value_and_grad(bits_per_character, has_aux=True)(
    model, tokens, None, implementation
  )
  updates, optimizer_state = optimizer.update(gradients, optimizer_state)
  return (optax.apply_updates(model, updates), optimizer_state), loss


def characters_per_second(steps: list[Any], *args: Any) -> list[float]:
  """Times training steps in turns, so that they meet the same conditions."""
  times: list[list[float]] = [[] for _ in steps]
  for _ in range(15):
    for step, samples in zip(steps, times):
      start = time.perf_counter()
      jax.block_until_ready(step(*args))
      samples.append(time.perf_counter() - start)
  return [BATCH * WINDOW / statistics.median(samples) for samples in times]


@functools.partial(jax.jit, static_argnames="length")
def generate(model: Any, prompt: Any, key: jax.Array, length: int) -> jax.Array:
  def next_character(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    logits, state = carry
    token = jax.random.categorical(key, logits[:, -1:] / 0.7)
    return predict(model, token, state), token[0, 0]

  logits, state = predict(model, prompt[None])
  keys = jax.random.split(key, length)
  return jax_ext.scan(next_character, (logits[:, -1:], state), keys)[1]


def printable(text: str) -> str:
  """Replaces the characters that the output's encoding lacks."""
  encoding = sys.stdout.encoding or "utf-8"
  return text.encode(encoding, "replace").decode(encoding)


def validate(model: Any, tokens: np.ndarray) -> float:
  """Reads BATCH rows in windows, carrying the state from one to the next."""
  rows = tokens[: len(tokens) // BATCH * BATCH].reshape(BATCH, -1)
  evaluate = jax.jit(bits_per_character)
  state, total = None, 0.0
  for start in range(0, rows.shape[1] - 1, WINDOW):
    window = rows[:, start : start + WINDOW + 1]
    bits, state = evaluate(model, window, state)
    total += float(bits) * (window.shape[1] - 1)
  return total / (rows.shape[1] - 1)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
  parser = argparse.ArgumentParser(prog="char_lm", description=__doc__)
  parser.add_argument(
    "file", nargs="?", help="the text (default: Python's language reference)"
  )
  parser.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
  parser.add_argument(
    "--cell", choices=CELLS, default="lstm", help="default: lstm"
  )
  parser.add_argument("--steps", type=int, default=1000, help="default: 1000")
  parser.add_argument(
    "--hidden_size", type=int, default=256, help="default: 256"
  )
  args = parser.parse_args(argv)
  for name in ("steps", "hidden_size"):
    if getattr(args, name) < 1:
      sys.exit(f"char_lm: --{name}={getattr(args, name)} must be at least 1.")
  return args


def main(argv: list[str] | None = None) -> None:
  args = parse_arguments(argv)
  named = args.file is not None
  text = read_text(args.file, args.encoding) if named else python_reference()
  codes = np.fromiter(map(ord, text), np.int32, len(text))
  alphabet, tokens = np.unique(codes, return_inverse=True)
  training, held_out = np.split(tokens.astype(np.int32), [len(text) * 19 // 20])
  print(f"text: {len(text):,} characters, {len(alphabet)} distinct", flush=True)

  model = init_model(
    jax.random.key(0), args.cell, len(alphabet), args.hidden_size
  )
  optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adam(optax.cosine_decay_schedule(8e-3, args.steps)),
  )
  carry = model, optimizer.init(model)
  step, xla_step = (
    jax.jit(functools.partial(train_step, optimizer, implementation))
    for implementation in (None, "xla")
  )
  windows = np.lib.stride_tricks.sliding_window_view(training, WINDOW + 1)
  rng = np.random.default_rng(0)
  interval = 0.1 if sys.stderr.isatty() else 5.0
  progress = tqdm.trange(args.steps, desc="training", mininterval=interval)
  for _ in progress:
    batch = windows[rng.integers(len(windows), size=BATCH)]
    carry, loss = step(carry, batch)
    progress.set_postfix_str(f"{float(loss):.2f} bits/char", refresh=False)

  print("back end:", jax_ext.explain(step, carry, batch).ops[0].implementation)
  ours, xla = characters_per_second([step, xla_step], carry, batch)
  print(
    f"speed: {ours:,.0f} chars/s, {ours / xla:.1f}x xla's {xla:,.0f} chars/s"
  )
  model = carry[0]
  sample = generate(model, training[:WINDOW], jax.random.key(1), length=400)
  characters = "".join(map(chr, alphabet[np.asarray(sample)]))
  print(f"sample:\n{printable(characters)}\n")
  print(f"validation: {validate(model, held_out):.2f} bits/char")


if __name__ == "__main__":
  main()
