"""From Equinox's recurrent cells, without importing Equinox."""

from typing import Any

import jax.numpy as jnp

from ..params import Params
from . import common

_CALLER = "rnn.from_equinox"
_CELLS = {"LSTMCell": "lstm", "GRUCell": "gru"}


def from_equinox(cell: Any) -> Params:
  """Returns the weights of an `equinox.nn.LSTMCell` or `GRUCell`.

  It can be traced, and gradients reach the cell.

  >>> y, (h, c) = rnn.apply(rnn.from_equinox(cell), x)
  """
  kind = common.library_class(cell, "__call__", "equinox")
  if kind not in _CELLS:
    raise TypeError(
      f"{_CALLER}: cell is a {type(cell).__name__}, but must be an "
      "equinox.nn.LSTMCell or GRUCell with its own __call__."
    )
  weights = {
    "weight_ih": cell.weight_ih,
    "weight_hh": cell.weight_hh,
    "bias_ih": cell.bias,
  }
  if kind == "GRUCell" and cell.bias_n is not None:
    weights["bias_hh"] = jnp.pad(cell.bias_n, (2 * cell.hidden_size, 0))
  return common.assemble(_CALLER, _CELLS[kind], [[weights]])
