"""Recurrent layers for Flax NNX. See docs/layers.md."""

from .._src.layers.nnx import GRU
from .._src.layers.nnx import LSTM
from .._src.layers.nnx import RNN

__all__ = ["GRU", "LSTM", "RNN"]
