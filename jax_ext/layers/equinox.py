"""Recurrent layers for Equinox. See docs/layers.md."""

from .._src.layers.equinox import GRU
from .._src.layers.equinox import LSTM
from .._src.layers.equinox import RNN

__all__ = ["GRU", "LSTM", "RNN"]
