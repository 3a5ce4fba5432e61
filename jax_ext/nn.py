"""Faster replacements for functions of `jax.nn`, Flax and Optax."""

from ._src.nn.functions import cross_entropy
from ._src.nn.functions import dropout
from ._src.nn.functions import logsumexp
from ._src.nn.functions import softmax
from ._src.nn.pooling import max_pool

__all__ = ["cross_entropy", "dropout", "logsumexp", "max_pool", "softmax"]
