"""Recurrent networks: LSTM, GRU and Elman cells. See docs/rnn.md."""

from ._src.rnn.api import apply
from ._src.rnn.api import initial_state
from ._src.rnn.api import step
from ._src.rnn.convert.equinox import from_equinox
from ._src.rnn.convert.flax import from_flax
from ._src.rnn.convert.haiku import from_haiku
from ._src.rnn.convert.keras import from_keras
from ._src.rnn.convert.onnx import from_onnx
from ._src.rnn.convert.torch import from_torch
from ._src.rnn.convert.torch import to_torch
from ._src.rnn.drop_in import get_num_params_in_lstm
from ._src.rnn.drop_in import init_lstm_weight
from ._src.rnn.drop_in import lstm
from ._src.rnn.drop_in import lstm_ref
from ._src.rnn.drop_in import swap_lstm_gates
from ._src.rnn.drop_in import unpack_lstm_weights
from ._src.rnn.packed import pack
from ._src.rnn.packed import Packed
from ._src.rnn.params import init
from ._src.rnn.params import Params

__all__ = [
  "Packed",
  "Params",
  "apply",
  "from_equinox",
  "from_flax",
  "from_haiku",
  "from_keras",
  "from_onnx",
  "from_torch",
  "get_num_params_in_lstm",
  "init",
  "init_lstm_weight",
  "initial_state",
  "lstm",
  "lstm_ref",
  "pack",
  "step",
  "swap_lstm_gates",
  "to_torch",
  "unpack_lstm_weights",
]
