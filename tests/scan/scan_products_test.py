"""Large products in a step, which the native library's GEMM computes."""

import contextlib
import functools
import io
import os
import re
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

import jax_ext
from jax_ext._src.codegen import options
from tests.codegen import backend
from tests.codegen import guard_pages
from tests.helpers import test_util
from tests.scan import util


def _gru(scan, wi, wh, wo, xs):
  """Has products of the inputs, of the carry, and that only give outputs."""

  def step(h, x):
    (z, n), (hz, hn) = jnp.split(x @ wi, 2, -1), (h @ w.T for w in wh)
    z = jax.nn.sigmoid(z + hz)
    h = z * h + (1 - z) * jnp.tanh(n + hn)
    return h, h @ wo

  return scan(step, jnp.zeros((*xs.shape[1:-1], len(wo)), xs.dtype), xs)


def _passes(fn, *args):
  """Returns the nests that `fn` compiles to, as text."""
  printed = io.StringIO()
  with mock.patch.dict(os.environ, JAX_EXT_PRINT_PASSES="1"):
    with contextlib.redirect_stderr(printed):
      jax.jit(fn).lower(*args)
  return re.findall(
    r"After vectorise\n(.*?)\n===", printed.getvalue(), re.DOTALL
  )


class ProductsTest(util.ScanTestCase):
  def tearDown(self):
    jax.clear_caches()  # They would hide a change of instruction set.
    super().tearDown()

  def arguments(self, steps, batch, features, hidden, dtype=np.float32):
    matrix = lambda *s: self.normal(*s, dtype=dtype) / dtype(s[-2] ** 0.5)
    return (
      matrix(features, 2 * hidden),
      [matrix(hidden, hidden) for _ in range(2)],
      matrix(hidden, 33),
      self.normal(steps, *batch, features, dtype=dtype),
    )

  @parameterized.parameters(
    (0, 1, (), 32, 32, np.float32),
    (1, 37, (1,), 17, 47, np.float32),
    (2, 20, (7,), 130, 33, np.float64),
    (0, 70, (37,), 40, 65, np.float32),
    (1, 9, (3, 2, 5), 33, 40, np.float64),
    (2, 3, (300,), 600, 36, np.float32),
  )
  def test_a_cell(self, level, steps, batch, features, hidden, dtype):
    self.sample_one_in(2)
    sets = test_util.instruction_sets()
    level *= backend.NAME == "cpu"  # The GPU's code needs FMA.
    with (
      jax.enable_x64(dtype == np.float64),
      test_util.instruction_set(sets[level % len(sets)]),
      guard_pages.guard_pages(guard_pages.MODES[steps % 2]),
      util.finely_divided(3),
    ):
      args = self.arguments(steps, batch, features, hidden, dtype)
      self.check_with_gradients(
        _gru, *args, tolerance=100 * np.finfo(dtype).eps
      )

  def test_one_sequence_shares_each_product_among_threads(self):
    self.check_with_gradients(_gru, *self.arguments(5, (), 300, 270))

  def test_sums_over_very_many_steps(self):
    with (
      options.overridden(max_matmul_steps=16),
      util.finely_divided(2),
    ):
      self.check_with_gradients(_gru, *self.arguments(300, (4,), 32, 32))

  def test_half_precision_weights(self):
    args = jax.tree.map(
      lambda x: x.astype(jnp.bfloat16), self.arguments(9, (5,), 32, 40)
    )
    self.check_with_gradients(
      _gru, *args, tolerance=4 * jnp.finfo(jnp.bfloat16).eps
    )

  def test_batched_products(self):
    def function(scan, memory, heads, xs):
      def step(h, x):
        weights = jax.nn.softmax(jnp.einsum("bh,bsh->bs", h, memory))
        h = jnp.einsum("bs,bsh->bh", weights, memory) + x[:, 0]
        mixed = jnp.einsum("bnh,nhk->bnk", x[:, :2] * h[:, None], heads)
        square = jnp.einsum("bih,bjh->bij", x, x * h[:, None])
        return jnp.tanh(mixed.mean(1) / 6), square / 40

      return scan(step, xs[0, :, 0], xs)

    shapes = (5, 33, 40), (2, 40, 40), (18, 5, 34, 40)
    args = [self.normal(*shape, dtype=np.float64) for shape in shapes]
    # Attention this sharp magnifies rounding errors, hence float64.
    with jax.enable_x64(), util.finely_divided(2):
      self.check_with_gradients(function, *args, tolerance=1e-11)

  def test_a_map_over_weights_and_a_scan_over_layers(self):
    def ensemble(scan, ws, xs):
      one = lambda w: scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)
      return jax.vmap(one)(ws), scan(
        lambda h, w: (jnp.tanh(h @ w), None), xs[0], ws
      )

    with util.finely_divided(3):
      self.check_with_gradients(
        ensemble, self.normal(5, 36, 36) / 6, self.normal(20, 6, 36)
      )

  def test_a_product_with_a_carry_that_is_updated_in_place(self):
    def function(scan, xs):
      def step(state, x):
        t, cache = state
        cache = cache.at[t].set(x[0])
        return (t + 1, cache), (x @ cache.T, x[:, :36] @ cache)

      return scan(step, (0, jnp.zeros((36, 40), xs.dtype)), xs)[1]

    self.check_with_gradients(function, self.normal(20, 8, 40))

  @backend.cpu_only
  def test_where_each_product_runs(self):
    f = functools.partial(_gru, util.scan)
    args = self.arguments(50, (4,), 32, 32)
    with util.finely_divided(1):
      forward, backward = _passes(
        jax.grad(lambda *a: util.energy(f(*a)), (0, 1, 2, 3)), *args
      )

    def counts(text):
      """Counts the calls before the chunks, and before, in and after a step."""
      parts = re.split(r"^ *for t<.*$", text, flags=re.MULTILINE)
      indent = re.match(r"\n( *)", parts[-1])[1]
      parts[-1:] = re.split(rf"\n(?!{indent})", parts[-1], maxsplit=1)
      return [len(re.findall(r"= (?:matmul|pack)", part)) for part in parts]

    # The two products of the carry are one. Nothing is computed twice.
    self.assertIn(
      "products: 1 in a step, 2 hoisted", str(jax_ext.explain(f, *args))
    )
    self.assertEqual(counts(forward), [3, 1, 1, 1])
    self.assertEqual(counts(backward), [4, 2, 2, 4])

  @backend.cpu_only
  def test_bits_depend_on_neither_the_threads_nor_a_checkpoint(self):
    args, results = self.arguments(40, (9,), 200, 150), []
    for cores in (1, 2, 9):
      with util.finely_divided(cores):
        results.append(jax.jit(lambda *a: _gru(util.scan, *a))(*args))
    results.append(jax.vjp(functools.partial(_gru, util.scan), *args)[0])
    for result in results[1:]:
      self.assert_close(result, results[0])

  def test_a_checkpointed_step_saves_only_its_carry(self):
    def saved(wrap):
      scan = lambda step, *rest: jax_ext.scan(wrap(step), *rest)
      pull = lambda *a: jax.vjp(functools.partial(_gru, scan), *a)
      report = str(jax_ext.explain(pull, *self.arguments(10, (4,), 32, 32)))
      return re.search("saved for the gradient: .* in (.*)", report)[1]

    self.assertEqual(saved(jax.checkpoint), "float32[10, 4, 32]")
    self.assertRegex(saved(lambda step: step), r"^[2-9] x |\], ")

  @backend.cpu_only
  def test_a_sharded_batch(self):
    mesh = test_util.mesh(data=(4, AxisType.Auto))
    *weights, xs = args = self.arguments(20, (8,), 32, 32)
    xs = jax.device_put(xs, NamedSharding(mesh, P(None, "data")))
    gradient = lambda scan: jax.jit(
      jax.grad(lambda *a: (_gru(scan, *a)[1] ** 2).sum(), (0, 1, 2))
    )
    text = gradient(util.scan).lower(*weights, xs).compile().as_text()
    self.assertNotIn("all-gather", text)
    actual = gradient(util.scan)(*weights, xs)
    with jax.enable_x64():
      self.assert_near(
        actual, gradient(jax.lax.scan)(*util.widened(args)), 1e-5
      )


if __name__ == "__main__":
  test_util.main()
