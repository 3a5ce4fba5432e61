"""Networks and inputs for the RNN's tests."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import rnn

CELLS = ("lstm", "gru", "gru_reset_before", "tanh", "relu")


def counter(*, bidirectional=False, dtype=np.float32):
  """A ReLU cell of size 1 with both weights 1: a running sum."""
  endings = ("", "_reverse") if bidirectional else ("",)
  names = [f"weight_{kind}_l0{e}" for kind in ("ih", "hh") for e in endings]
  return rnn.Params({name: jnp.ones((1, 1), dtype) for name in names}, "relu")


def column(*rows, dtype=np.float32):
  """Returns rows of numbers as sequences with one feature."""
  return np.array(rows, dtype)[..., None]


@dataclasses.dataclass(frozen=True)
class Case:
  """The sizes and features of one call."""

  cell: str = "lstm"
  batch: int = 3
  steps: int = 5
  input_size: int = 4
  hidden_size: int = 6
  num_layers: int = 1
  bidirectional: bool = False
  reverse: bool = False
  proj_size: int | None = None
  bias: bool = True
  state: bool = True
  lengths: bool = False
  mask: bool = False
  reset: bool = False
  dropout: float = 0.0
  time_major: bool = False
  dtype: str = "float32"
  weight_dtype: str | None = None

  def arguments(self, rng):
    """Returns `(params, x, state)` and the keyword arguments."""
    names = "num_layers bidirectional reverse proj_size bias".split()
    shapes = jax.eval_shape(
      lambda: rnn.init(
        jax.random.key(0),
        self.cell,
        self.input_size,
        self.hidden_size,
        **{name: getattr(self, name) for name in names},
      )
    )

    def draw(shape, dtype, scale=1.0):
      return (scale * rng.uniform(-1, 1, shape)).astype(jnp.dtype(dtype))

    scale = self.hidden_size**-0.5
    params = jax.tree.map(
      lambda w: draw(w.shape, self.weight_dtype or self.dtype, scale), shapes
    )
    grid = (self.batch, self.steps)[:: -1 if self.time_major else 1]
    x = draw((*grid, self.input_size), self.dtype)
    state = None
    if self.state:
      wide = "float64" in (self.dtype, self.weight_dtype)
      dtype = "float64" if wide else "float32"
      outer = (self.num_layers * (1 + self.bidirectional), self.batch)
      state = draw((*outer, self.proj_size or self.hidden_size), dtype)
      if self.cell == "lstm":
        state = state, draw((*outer, self.hidden_size), dtype)
    options = {"time_major": self.time_major}
    if self.lengths:
      options["lengths"] = rng.integers(0, self.steps + 1, self.batch, np.int32)
    if self.mask:
      options["mask"] = rng.random(grid) < 0.7
    if self.reset:
      options["reset"] = rng.random(grid) < 0.25
    if self.dropout:
      options |= {"dropout": self.dropout, "key": jax.random.key(7)}
    return (params, x, state), options


def random_case(seed):
  """Returns a seeded mix of every feature."""
  rng = np.random.default_rng(seed)
  chance = lambda p: bool(rng.random() < p)
  among = lambda *values: values[rng.integers(len(values))]
  cell, bidirectional = CELLS[seed % len(CELLS)], chance(0.4)
  return Case(
    cell=cell,
    batch=among(1, 2, 5, 7, 13, 40),
    steps=among(1, 2, 3, 9, 20),
    input_size=among(1, 3, 8, 19),
    hidden_size=among(1, 5, 16, 23, 40),
    num_layers=among(1, 1, 2, 3),
    bidirectional=bidirectional,
    reverse=not bidirectional and chance(0.3),
    proj_size=among(None, 3, 17) if cell == "lstm" else None,
    bias=chance(0.8),
    state=chance(0.7),
    lengths=chance(0.5),
    mask=chance(0.3),
    reset=chance(0.3),
    dropout=among(0.0, 0.3),
    time_major=chance(0.3),
    dtype=among("float32", "float32", "float64"),
  )
