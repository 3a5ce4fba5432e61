"""Faster replacements for functions of `jax.nn`, Flax and Optax."""

from ._src.nn.cross_entropy import cross_entropy
from ._src.nn.dropout import dropout
from ._src.nn.pooling import max_pool
from ._src.nn.softmax import log_softmax
from ._src.nn.softmax import logsumexp
from ._src.nn.softmax import softmax

__all__ = [
  "cross_entropy",
  "dropout",
  "log_softmax",
  "logsumexp",
  "max_pool",
  "softmax",
]
