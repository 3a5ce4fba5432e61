"""Small fusible primitives, with native CPU kernels. See docs/prims.md."""

from ._src.prims.fma import fma
from ._src.prims.random import lookup_seed
from ._src.prims.random import randint
from ._src.prims.random import random
from ._src.prims.random import seed
from ._src.prims.random import seeds
from ._src.prims.softmax import prepare_softmax_online

__all__ = [
  "fma",
  "lookup_seed",
  "prepare_softmax_online",
  "randint",
  "random",
  "seed",
  "seeds",
]
