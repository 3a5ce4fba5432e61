"""Arrays past 2^31 elements, and jobs past the memory. Needs 14 GB."""

import contextlib
import functools
import pathlib
import resource

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import fused
from jax_ext import nn
from jax_ext import prims
from jax_ext import rnn
from tests.helpers import test_util

_HALF = jnp.bfloat16
# With rows of 2^24 elements, the last begins at element 2^31.
_ROWS = 129


def _tall(row, last_row):
  """Returns `_ROWS` rows, of which only the last differs."""
  is_last = (np.arange(_ROWS) == _ROWS - 1).reshape(-1, *[1] * row.ndim)
  return jax.jit(jnp.where)(is_last, last_row, row)


@contextlib.contextmanager
def _spare_memory(size):
  pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
  before = resource.getrlimit(resource.RLIMIT_AS)
  limit = pages * resource.getpagesize() + size
  resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
  try:
    yield
  finally:
    resource.setrlimit(resource.RLIMIT_AS, before)


class LargeArrayCheck(test_util.TestCase):
  """Rows are independent, so the ends must equal a call on those alone."""

  def check_ends(self, function, row_shape):
    ends = self.rng.normal(size=(2, *row_shape)).astype(_HALF)
    jitted = jax.jit(functools.partial(function, implementation="cpu"))
    results = jitted(_tall(*ends))
    pick = lambda a: np.asarray(a)[[0, -1]]
    self.assert_close(jax.tree.map(pick, results), jitted(ends))

  def test_rnn_input_and_its_gradient(self):
    params = rnn.init(jax.random.key(0), "gru", 2**12, 3)

    def gradient(x, **options):
      y, vjp = jax.vjp(lambda x: rnn.apply(params, x, **options)[0], x)
      return y, vjp(y)

    self.check_ends(gradient, (2**12, 2**12))

  def test_rnn_output(self):
    params = rnn.init(jax.random.key(0), "tanh", 1, 16, bidirectional=True)
    apply = lambda x, **options: rnn.apply(params, x, **options)[0]
    self.check_ends(apply, (2**19, 1))

  def test_rnn_saved_records(self):
    params = rnn.init(jax.random.key(0), "lstm", 1, 16, proj_size=1)

    def gradient(x, **options):
      return jax.grad(lambda x: rnn.apply(params, x, **options)[0].sum())(x)

    self.check_ends(gradient, (2**24 // 97 + 1, 1))  # 97 numbers per record.

  def test_max_pool_and_its_gradient(self):
    def gradient(x, **options):
      y, vjp = jax.vjp(lambda x: nn.max_pool(x, (4, 4), 4, **options), x)
      return y, vjp(y)

    self.check_ends(gradient, (2**10, 2**10, 16))

  def test_online_softmax(self):
    statistics = functools.partial(prims.prepare_softmax_online, axis=-1)
    self.check_ends(statistics, (2**12, 2**12))

  def test_fused(self):
    centre = lambda x: x - x.max(-1, keepdims=True)
    region = lambda x, **options: fused.fused(centre, **options)(x)
    self.check_ends(region, (2**12, 2**12))

  def test_random(self):
    seed, size = np.uint32([1, 2]), 2**31 + 1000
    draw = functools.partial(prims.random, seed, (size,), dtype=_HALF)
    expected = jax.jit(lambda: draw(implementation="xla")[-2000:])()
    self.assert_close(np.asarray(draw(implementation="cpu"))[-2000:], expected)


class OutOfMemoryCheck(test_util.TestCase):
  def check_refused(self, params, x, message):
    apply = jax.jit(functools.partial(rnn.apply, implementation="cpu"))
    compiled = apply.lower(params, x).compile()
    jax.block_until_ready((params, x))
    with (
      _spare_memory(2**30),
      self.assertRaisesRegex((jax.errors.JaxRuntimeError, ValueError), message),
    ):
      jax.block_until_ready(compiled(params, x))
    self.assertTrue(np.isfinite(apply(params, x[:1, :1])[0]).all())

  def test_results_too_large(self):
    params = rnn.init(jax.random.key(0), "relu", 1, 1024)
    self.check_refused(params, jnp.ones((2**10, 2**12, 1)), "Out of memory")

  def test_scratch_space_too_large(self):
    # Every layer is packed anew, though all are one array.
    shared = jnp.zeros((4096, 4096))
    weights = {
      f"weight_{k}_l{i}": shared for k in ("ih", "hh") for i in range(32)
    }
    x = jnp.ones((16, 16, 4096))
    self.check_refused(rnn.Params(weights, "relu"), x, "memory for scratch")


if __name__ == "__main__":
  test_util.main()
