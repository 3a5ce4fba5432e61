"""Recurrent layers for Flax Linen. See docs/layers.md."""

from .._src.layers.linen import GRU
from .._src.layers.linen import LSTM
from .._src.layers.linen import RNN

__all__ = ["GRU", "LSTM", "RNN"]
