"""Recurrent networks: LSTM, GRU and Elman cells. See docs/rnn.md."""

from ._src.rnn.api import apply
from ._src.rnn.convert.torch import from_torch
from ._src.rnn.convert.torch import to_torch
from ._src.rnn.params import init
from ._src.rnn.params import Params

__all__ = [
  "Params",
  "apply",
  "from_torch",
  "init",
  "to_torch",
]
