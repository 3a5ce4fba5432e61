"""To and from PyTorch's state dicts, without importing PyTorch."""

from collections.abc import Mapping
from typing import Any
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from .. import params as params_lib
from ..params import Params


def _to_numpy(value: Any) -> np.ndarray:
  """Copies an array or a tensor, so that later training cannot change it."""
  if hasattr(value, "detach"):
    value = value.detach().cpu()
    if str(value.dtype) == "torch.bfloat16":  # NumPy cannot read that.
      return np.asarray(value.float()).astype(jnp.bfloat16)
  return np.asarray(value).copy()


def from_torch(
  state_dict: Mapping[str, Any], cell: str, *, prefix: str = ""
) -> Params:
  """Returns the weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one cell.

  >>> params = rnn.from_torch(model.state_dict(), "lstm", prefix="encoder.")

  Args:
    state_dict: Names to tensors or arrays. Other layers' entries are ignored.
    cell: "lstm", "gru", "tanh" or "relu"; or "gru_reset_before", for weights
      that `to_torch` exported from one.
    prefix: What comes before `weight_ih_l0` in the names. Its last dot may be
      left out.
  """
  params_lib.check_cell("rnn.from_torch", cell)
  if not isinstance(state_dict, Mapping):
    raise TypeError(
      f"rnn.from_torch: state_dict is a {type(state_dict).__name__}, but must "
      "map names to arrays, as module.state_dict() does."
    )
  prefixes = sorted(
    name.rpartition("weight_ih")[0]
    for name in map(str, state_dict)
    if name.endswith(("weight_ih_l0", "weight_ih"))
  )
  if prefix not in prefixes and f"{prefix}." in prefixes:
    prefix += "."
  if prefix not in prefixes:
    raise ValueError(
      f"rnn.from_torch: state_dict has no {prefix + 'weight_ih_l0'!r}. The "
      f"prefixes of its recurrent layers are {prefixes}, and its first names "
      f"are {list(state_dict)[:5]}."
    )
  # The names in an LSTMCell, GRUCell or RNNCell have no layer.
  layer = "" if prefix + "weight_ih_l0" in state_dict else "_l0"
  weights = {}
  for key in filter(lambda key: str(key).startswith(prefix), state_dict):
    name = str(key).removeprefix(prefix) + layer
    if params_lib.WEIGHT_NAME.fullmatch(name):
      weights[name] = _to_numpy(state_dict[key])
  params_lib.architecture("rnn.from_torch", cell, weights)
  return Params(jax.tree.map(jnp.asarray, weights), cell)


def to_torch(params: Params) -> dict[str, np.ndarray]:
  """Returns the weights under PyTorch's names, in its order.

  Warns if no PyTorch layer computes what `params` does.

  >>> arrays = rnn.to_torch(params)
  >>> lstm.load_state_dict({k: torch.tensor(v) for k, v in arrays.items()})
  """
  sizes = params_lib.check_params("rnn.to_torch", params)
  lacking = {
    "a GRU that resets before the product": sizes.cell == "gru_reset_before",
    "a layer that runs only in reverse": params.reverse,
    "a projection to hidden_size or more": (
      (sizes.proj_size or 0) >= sizes.hidden_size
    ),
  }
  if found := [what for what, present in lacking.items() if present]:
    warnings.warn(
      f"rnn.to_torch: PyTorch has no such layer as {' or '.join(found)}, so "
      "it will not compute the same from these weights.",
      stacklevel=2,
    )
  return {name: np.array(params.weights[name]) for name in sizes.shapes()}
