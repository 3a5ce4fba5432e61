"""`jax.random` in a step gives JAX's own streams."""

import functools
import inspect

from absl.testing import parameterized
import jax
from jax import lax
from jax import random
import jax.extend.random
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

import jax_ext
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util

_SETTINGS = parameterized.parameters(True, False)


def _keys(*shape):
  return random.split(random.key(7), shape)


def _is_key(x):
  return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _data(tree):
  return jax.tree.map(lambda x: random.key_data(x) if _is_key(x) else x, tree)


def _mapped(function):
  return lambda scan, *xs: scan(lambda _, x: (None, function(*x)), None, xs)[1]


def _noisy(scan, w, h, key):
  """Has dropout and noise, so the gradient needs each step's key."""

  def step(state, _):
    h, key = state
    key, drop, noise = random.split(key, 3)
    kept = jnp.where(random.bernoulli(drop, 0.7, h.shape), h, 0)
    h = jnp.tanh(w * kept + w * random.normal(noise, h.shape, jnp.float32))
    return (h, key), h

  (h, _), hs = scan(step, (h, key), length=9)
  return h, hs


def _loss(scan):
  return lambda *args: sum(jnp.sum(x * x) for x in _noisy(scan, *args))


class KeysTest(util.ScanTestCase):
  def both(self, function, *args):
    """Returns the leaves of the kernel's result, and of XLA's."""
    ours = jax.jit(functools.partial(function, util.scan))(*args)
    theirs = test_util.jit_oracle(functools.partial(function, lax.scan))(*args)
    self.assertEqual(*(jax.tree.map(jax.typeof, x) for x in (ours, theirs)))
    return [util.widened(jax.tree.leaves(_data(x))) for x in (ours, theirs)]

  def exactly(self, function, *args):
    for n, (a, e) in enumerate(zip(*self.both(function, *args))):
      np.testing.assert_array_equal(a, e, err_msg=f"result {n}", strict=True)

  def test_the_published_vector(self):
    # The known answer in Random123 for the digits of pi.
    words = np.array([[0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]], "u4")
    function = _mapped(lambda x: jax.extend.random.threefry2x32_p.bind(*x))
    self.assertEqual(
      [int(x[0]) for x in function(util.scan, words)], [0xC4923A9C, 0x483DF7A0]
    )

  @_SETTINGS
  def test_bits(self, partitionable):
    def draw(key):
      return [
        random.bits(key, shape, dtype)
        for shape in ((), (0, 2), (6,), (3, 1, 7))
        for dtype in ("uint8", "uint16", "uint32", "uint64")
      ]

    with jax.threefry_partitionable(partitionable), jax.enable_x64():
      self.exactly(_mapped(draw), _keys(3))

  @_SETTINGS
  def test_several_streams(self, partitionable):
    if "num_streams" not in inspect.signature(random.bits).parameters:
      self.skipTest("This JAX draws one stream at a time.")

    def draw(key):
      return [
        random.bits(key, (5,), dtype, num_streams=count)
        for count in (2, 4)
        for dtype in ("uint8", "uint32", "uint64")
      ]

    with jax.threefry_partitionable(partitionable), jax.enable_x64():
      self.exactly(_mapped(draw), _keys(2))

  @_SETTINGS
  def test_new_keys(self, partitionable):
    def function(key, many, n):
      each = lambda f, *axes: jax.vmap(f, axes)
      return [
        [random.split(key, shape) for shape in (0, 1, 3, (2, 3))],
        random.fold_in(key, n),
        each(random.fold_in, None, 0)(key, jnp.arange(5)),
        each(random.fold_in, 0, None)(many, 3),
        each(random.split, 0)(many),
        each(random.bits, 0)(many),
        random.clone(many),
      ]

    with jax.threefry_partitionable(partitionable):
      self.exactly(_mapped(function), _keys(3), _keys(3, 5), np.arange(-1, 2))

  def test_seeds(self):
    seeds = np.array([0, 5, -1, -(2**40) - 77, 2**63 - 1])
    typed = [seeds.astype(t) for t in "i1 u1 i2 i4 u4 i8 u8".split()]
    with jax.enable_x64():
      self.exactly(_mapped(lambda *xs: list(map(random.key, xs))), *typed)

  def test_keys_move_and_compare(self):
    def function(keys, flag):
      data = random.key_data(keys)
      near = random.wrap_key_data(data ^ jnp.eye(4, 2, dtype=data.dtype))
      return [
        keys == near, keys != near, keys[0] == keys, keys.reshape(2, 2).T,
        jnp.concatenate([keys[::-1], near[:1]]), jnp.where(flag, keys, near),
        lax.cond(flag, lambda: keys[1], lambda: random.key(3)), data,
        keys[flag * 3], keys.at[flag * 2].set(near[0]),
        keys.at[data[:, 0] % 8].get(mode="fill"),
      ]  # fmt: skip

    self.exactly(_mapped(function), _keys(3, 4), np.array([True, False, True]))

  @parameterized.product(raw=(False, True), partitionable=(True, False))
  def test_keys_in_every_role(self, raw, partitionable):
    self.sample_one_in(3)

    def function(scan, first, keys):
      constant = concrete

      def step(key, other):
        key, used = random.split(key)
        drawn = [
          random.uniform(k, (3,)) for k in (used, other, first, constant)
        ]
        return key, (used, drawn)

      return scan(step, first, keys, reverse=True)

    concrete, *args = (_data if raw else list)([*_keys(2), _keys(20)])
    with jax.threefry_partitionable(partitionable):
      self.exactly(function, *args)
      eager = function(util.scan, *args)
      self.assert_close(_data(eager), _data(function(lax.scan, *args)))

  def test_the_setting_at_the_equation_counts(self):
    def draw(key):
      with jax.threefry_partitionable(False):
        old = random.bits(key, (4,))
      return old, random.bits(key, (4,))

    self.exactly(_mapped(draw), _keys(3))

  def test_exact_distributions(self):
    def draw(key, logits):
      return [
        [random.uniform(key, (19,), t) for t in ("f4", "f2", "bfloat16")],
        random.bernoulli(key, 0.3, (19,)),
        random.randint(key, (19,), -5, 1000),
        random.rademacher(key, (19,)),
        random.categorical(key, logits),
      ]

    self.exactly(_mapped(draw), _keys(50), self.normal(50, 3, 11))

  @parameterized.parameters("float32", "float64")
  def test_other_floats(self, dtype):
    def draw(key):
      kinds = random.normal, random.gumbel, random.exponential, random.laplace
      return [kind(key, (100,), dtype) for kind in kinds]

    with jax.enable_x64(dtype == "float64"):
      ours, theirs = self.both(_mapped(draw), _keys(10))
    self.assert_near(ours, theirs, 64 * np.finfo(dtype).eps)

  @parameterized.product(raw=(False, True), mapped=(False, True))
  def test_gradients(self, raw, mapped):
    def function(scan, *args):
      gradient = jax.value_and_grad(_loss(scan), (0, 1))
      return (jax.vmap(gradient, (None, 0, 0)) if mapped else gradient)(*args)

    batch = (19,) * mapped
    key = (_data if raw else random.clone)(_keys(*batch))
    args = self.normal(5), self.normal(*batch, 5), key
    with util.finely_divided(3):
      self.assert_near(*self.both(function, *args), 1e-5)

  def test_an_inner_loop_carries_a_key(self):
    def function(key):
      step = lambda key, _: (random.split(key)[0], random.bits(key, (3,)))
      return lax.scan(step, key, length=11)

    self.exactly(_mapped(function), _keys(3))

  def test_axes_stay_lanes(self):
    args = self.normal(), self.normal(37, 5), random.key(0)
    report = jax_ext.explain(functools.partial(_noisy, util.scan), *args)
    self.assertRegex(str(report), r"lanes: (185|37 x 5|5 x 37)")

  @backend.not_on_a_gpu
  @parameterized.parameters("auto", "explicit", "manual")
  def test_on_several_devices(self, mode):
    self.sample_one_in(2)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))

    def function(scan, w, h, keys):
      def local(w, h, keys):
        each = jax.vmap(jax.grad(_loss(scan), 1), (None, 0, 0))(w, h, keys)
        step = lambda key, _: (jax.vmap(random.fold_in, (0, None))(key, 1), ())
        return each, scan(step, keys, length=3)[0]

      if mode == "manual":
        specs = P(), P("x"), P("x")
        local = jax.shard_map(local, in_specs=specs, out_specs=P("x"))
      # One key for all rows: each device must count from its own first row.
      return local(w, h, keys), _noisy(scan, w, h, random.key(1))

    rows = functools.partial(jax.device_put, device=NamedSharding(mesh, P("x")))
    args = self.normal(5), rows(self.normal(8, 5)), rows(_keys(8))
    with jax.set_mesh(mesh):
      self.assert_near(*self.both(function, *args), 1e-5)
      text = test_util.compiled_text(
        functools.partial(function, util.scan), *args
      )
    self.assertNotIn("all-gather", text)

  def test_other_keys_are_refused(self):
    message = "works on key<rbg>, and only threefry2x32 keys are supported"
    with self.assertRaisesRegex(jax_ext.FusionError, f"the step {message}"):
      _mapped(random.bits)(util.scan, random.split(random.key(0, impl="rbg")))
    draw = lambda seed: random.bits(random.key(seed, impl="rbg"))
    where = r"random_seed at \S*scan_keys_test.py:\d+"
    with self.assertRaisesRegex(jax_ext.FusionError, f"{where} {message}"):
      _mapped(draw)(util.scan, np.arange(3))


if __name__ == "__main__":
  test_util.main()
