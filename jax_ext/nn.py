"""Faster replacements for functions of `jax.nn`, Flax and Optax."""

from ._src.nn.functions import cross_entropy
from ._src.nn.functions import dropout
from ._src.nn.functions import logsumexp
from ._src.nn.functions import softmax

__all__ = ["cross_entropy", "dropout", "logsumexp", "softmax"]
