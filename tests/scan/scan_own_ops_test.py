"""`prims`, `nn`, `fused` and `rnn` in a step, against `lax.scan`."""

import functools

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

import jax_ext
from jax_ext import lax_utils
from jax_ext import nn
from jax_ext import prims
from jax_ext import rnn
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util


def _mapped(function):
  return lambda scan, *xs: scan(lambda _, x: (None, function(*x)), None, xs)[1]


def _both(function, *xs):
  return [
    jax.jit(functools.partial(_mapped(function), scan))(*xs)
    for scan in (util.scan, lax.scan)
  ]


def _chunked(scan, params, xs):
  """Runs an RNN over each chunk, and carries its state along."""

  def step(state, x):
    y, state = rnn.apply(params, x, state)
    return state, y

  state = jax.eval_shape(rnn.apply, params, xs[0])[1]
  zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state)
  return scan(step, zeros, xs)


class OwnOperationsTest(util.ScanTestCase):
  def seeds(self, *shape):
    return self.rng.integers(0, 2**32, (*shape, 2), np.uint32)

  def test_random(self):
    def function(seed, seeds, n):
      return [
        prims.random(seed, (3, 7)),
        prims.random(prims.lookup_seed(seeds, n), 5, dtype=jnp.bfloat16),
        jax.vmap(lambda s: prims.randint(s, 6, -3, 9 + n))(seeds),
        prims.seed(jax.random.wrap_key_data(seed)),
      ], prims.random(seed, 20, "randn")

    ours, theirs = _both(function, self.seeds(4), self.seeds(4, 3), np.r_[:4])
    self.assert_close(ours[0], theirs[0])
    self.assert_near(ours[1], theirs[1], 1e-6)

  @parameterized.parameters("float32", "bfloat16")
  def test_fma_rounds_once(self, dtype):
    def function(a, b):
      some = jax.vmap(jax.vmap(prims.fma, (0, None, 0)), (None, 0, 0))
      return prims.fma(a, b, -(a * b)), some(a[0], b[:, 0], b)

    args = (self.normal(3, 5, 9, dtype=jnp.dtype(dtype)) for _ in range(2))
    self.assert_close(*_both(function, *args))

  @parameterized.named_parameters(
    ("fma", lambda x: prims.fma(x, x[::-1], x[0])),
    ("statistics", lambda x: prims.prepare_softmax_online(x, 1)),
    ("mapped", jax.vmap(lambda x: prims.prepare_softmax_online(x, 0))),
    ("layout", lambda x: prims.force_stride_order(x, (1, 4))),
    (
      "put",
      lambda x: prims.unsafe_index_put(x, [x[:2].argmax(1) % 4], 2, True),
    ),
    ("offsets", lambda x: prims.max_pool_with_offsets(x, (2, 2), 2, 1)),
    ("pool", lambda x: nn.max_pool(x[None], (3,), (2,), "SAME")),
    ("softmax", lambda x: (nn.softmax(x), nn.logsumexp(x, 0))),
    ("entropy", lambda x: nn.cross_entropy(x, x.argmin(1))),
    ("dropout", lambda x: nn.dropout(jax.random.key(np.uint32(1)), x, 0.25)),
    ("fused", jax_ext.fused(lambda x: jnp.tanh(x) * x.sum(-1, keepdims=True))),
  )
  def test_values_and_gradients(self, function):
    def loss(scan, xs):
      results = _mapped(function)(scan, xs)
      return util.energy(results), results

    xs = self.normal(3, 4, 6)
    ours, theirs = (
      jax.jit(jax.grad(functools.partial(loss, scan), has_aux=True))
      for scan in (util.scan, lax.scan)
    )
    compiled = ours.lower(xs).compile()
    hlo = compiled.as_text()
    self.assertGreater(backend.launches(hlo), 0)
    self.assertContainsSubset(
      test_util.native_calls(hlo), ["jax_ext_generated"]
    )
    self.assert_near(compiled(xs), theirs(xs), 1e-5)

  def test_nothing_in_a_region_is_contracted(self):
    a, b = self.normal(3, 37), self.normal(3, 37)
    region = jax_ext.fused(lambda a, b, c: a * b - c)
    self.assertFalse(_mapped(region)(util.scan, a, b, a * b).any())

  def test_a_users_primitive(self):
    table = np.arange(5, dtype=np.float32)
    # Its name is also that of one of JAX's.
    op = lax_utils.make_prim("exp", lambda x: jnp.sin(x) * table)
    self.check_with_gradients(_mapped(op), self.normal(3, 5))

  def test_a_refusal_names_the_users_line(self):
    op = lax_utils.make_prim("spectrum", jnp.fft.fft)
    with self.assertRaisesRegex(
      jax_ext.FusionError, r"fft at \S*scan_own_ops_test.py:\d+"
    ):
      _mapped(op)(util.scan, self.normal(3, 5))

  @parameterized.parameters("lstm", "gru")
  def test_rnn(self, cell):
    params = rnn.init(jax.random.key(0), cell, 3, 4)
    self.check_with_gradients(_chunked, params, self.normal(3, 2, 5, 3))

  def test_rnn_tangents(self):
    params = rnn.init(jax.random.key(0), "tanh", 3, 4, bidirectional=True)
    tangent = lambda f: lambda *args: jax.jvp(f, args, args)
    self.check(_chunked, params, self.normal(3, 2, 5, 3), transform=tangent)

  @backend.not_on_a_gpu
  @parameterized.parameters("explicit", "manual")
  def test_on_several_devices(self, mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))
    params = rnn.init(jax.random.key(0), "tanh", 3, 3)

    def function(scan, x):
      def step(x, _):
        y = rnn.apply(params, x)[0]
        return prims.fma(y, nn.softmax(x), x), None

      return jax.grad(lambda x: scan(step, x, length=3)[0].sum())(x)

    ours = functools.partial(function, util.scan)
    if mode == "manual":
      ours = jax.shard_map(ours, in_specs=P("x"), out_specs=P("x"))
    x = self.normal(4, 5, 3)
    placed = jax.device_put(x, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
      actual = jax.jit(ours)(placed)
    self.assert_near(actual, function(lax.scan, x), 1e-5)


if __name__ == "__main__":
  test_util.main()
