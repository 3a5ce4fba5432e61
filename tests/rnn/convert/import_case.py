"""What the importers' tests share."""

import functools

import jax
import numpy as np

from jax_ext import rnn
from tests.helpers import test_util

BATCH, STEPS, FEATURES, UNITS = 2, 6, 3, 5


class ImportCase(test_util.TestCase):
  def setUp(self):
    super().setUp()
    self.x = self.random(BATCH, STEPS, FEATURES)

  def random(self, *shape):
    return self.rng.uniform(-1, 1, shape).astype(np.float32)

  def randomized(self, tree):
    """Replaces every array: zero biases would hide a wrong gate order."""
    return jax.tree.map(lambda a: jax.numpy.array(self.random(*a.shape)), tree)

  def assert_computes(self, params, y, state=None, **arguments):
    """Checks the output, and any final state, on both CPU back ends."""
    initial = arguments.pop("initial", None)
    for implementation in ("cpu", "xla"):
      run = functools.partial(rnn.apply, implementation=implementation)
      actual = jax.jit(run)(params, self.x, initial, **arguments)
      self.assert_close(actual[0], y, rtol=1e-5, atol=1e-5)
      if state is not None:
        self.assert_close(actual[1], state, rtol=1e-5, atol=1e-5)
