"""The random streams, against their definition in exact arithmetic."""

import hashlib
import math

from absl.testing import parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec
import numpy as np

from jax_ext import prims
from jax_ext._src.prims import random as random_lib
from jax_ext._src.prims import streams
from tests.codegen import backend
from tests.helpers import test_util
from tests.prims import util

SEED = np.array([0x12345678, 0x9ABCDEF0], np.uint32)
ZERO_BLOCK = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
ONES_BLOCK = [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def philox(key, counter):
  (k0, k1), (c0, c1, c2, c3) = map(int, key), counter
  for _ in range(10):
    high0, low0 = divmod(c0 * 0xD2511F53, 2**32)
    high1, low1 = divmod(c2 * 0xCD9E8D57, 2**32)
    c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
    k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
  return [c0, c1, c2, c3]


def bits(seed, index, words):
  """Returns the integer that item `index` takes, where each takes `words`."""
  block, at = divmod(index * words, 4)
  drawn = philox(seed, (block % 2**32, block >> 32, 0, 0))[at : at + words]
  return sum(word << 32 * i for i, word in enumerate(drawn))


def uniform(seed, index, dtype):
  words, precision = 1 + (dtype == np.float64), jnp.finfo(dtype).nmant + 1
  return (bits(seed, index, words) >> 32 * words - precision) / 2**precision


def normal(seed, index, dtype):
  wide = np.float64 if dtype == np.float64 else np.float32
  u, v = (uniform(seed, index // 2 * 2 + i, wide) for i in (0, 1))
  wave = math.sin if index % 2 else math.cos
  return math.sqrt(-2 * math.log(1 - u)) * wave(2 * math.pi * v)


def integer(seed, index, low, high, dtype):
  words = 4 if np.dtype(dtype).itemsize == 8 else 2
  return low + (bits(seed, index, words) * (high - low) >> 32 * words)


class RandomTest(util.TestCase):
  def test_philox_known_answers(self):
    for word, block in ((0, ZERO_BLOCK), (2**32 - 1, ONES_BLOCK)):
      self.assertEqual(philox([word] * 2, [word] * 4), block)
      array = jnp.uint32(word)
      found = streams.philox([array] * 2, [array] * 4)
      self.assertEqual(list(map(int, found)), block)

  @util.each_back_end
  def test_streams_are_pinned(self, implementation):
    zero, on = np.zeros(2, np.uint32), dict(implementation=implementation)
    self.assertEqual(
      (prims.random(zero, (4,), **on) * 2**24).tolist(),
      [word >> 8 for word in ZERO_BLOCK],
    )
    self.assertEqual(
      prims.randint(zero, (2,), 0, 2**32, np.uint32, **on).tolist(),
      ZERO_BLOCK[1::2],
    )
    self.assert_close(
      prims.random(zero, (4,), "randn", **on),
      np.array([0.7379257, -0.6884337, -1.2860192, -1.003789]),
      rtol=1e-6,
    )

  @parameterized.parameters(
    ("float32", "45e4620a5152b72d"), ("float64", "91d71765d62bb99b")
  )
  def test_the_last_bits_of_normals_are_pinned(self, dtype, digest):
    if not util.GENERATED or test_util.instruction_sets() == ["SSE2"]:
      self.skipTest("They are those of a kernel with FMA.")
    with util.x64_for(dtype):
      on = dict(implementation=util.GENERATED[0])
      normals = np.asarray(prims.random(SEED, 4099, "randn", dtype, **on))
    self.assertEqual(hashlib.sha256(normals).hexdigest()[:16], digest)

  @parameterized.product(implementation=util.BACK_ENDS, dtype=util.FLOATS)
  def test_floats(self, implementation, dtype):
    shape = (3, 13, 33)
    both = lambda seed: [
      prims.random(seed, shape, mode, dtype, implementation=implementation)
      for mode in ("rand", "randn")
    ]
    uniforms, normals = (
      np.reshape([f(SEED, i, dtype) for i in range(math.prod(shape))], shape)
      for f in (uniform, normal)
    )
    wide = util.eps(np.float64 if dtype == np.float64 else np.float32)
    with util.x64_for(dtype):
      for u, n in self.results(implementation, both, SEED):
        self.assertEqual((u.dtype, n.dtype), (dtype, dtype))
        self.assert_close(u, uniforms)
        self.assert_close(n, normals, rtol=util.eps(dtype) / 2, atol=16 * wide)

  @parameterized.product(
    implementation=util.BACK_ENDS,
    dtype=(np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64),
  )
  def test_integers(self, implementation, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    ranges = [(least, most + 1), (least + 3, most // 3 * 2), (most, most + 1)]
    with util.x64_for(dtype):
      for low, high in ranges:
        draw = lambda seed, low=low, high=high: prims.randint(
          seed, 601, low, high, dtype, implementation=implementation
        )
        expected = [integer(SEED, i, low, high, dtype) for i in range(601)]
        found = [draw(SEED)]
        if implementation != "xla" and low == least + 3:
          found += self.results(implementation, draw, SEED)
        for result in found:
          self.assertEqual((result.dtype, result.tolist()), (dtype, expected))

  @parameterized.parameters(*util.FLOATS)
  def test_extreme_bits(self, dtype):
    words = 1 + (dtype == np.float64)
    with util.x64_for(dtype):
      extremes = jnp.array([0, 2**32 - 1], np.uint32)
      uniforms = streams.to_uniform([extremes] * words, dtype)
      self.assert_close(uniforms, np.array([0, 1 - util.eps(dtype) / 2]))
      for odd in (False, True):
        normals = streams.to_normal([extremes] * 2 * words, odd, dtype)
        self.assertTrue(jnp.isfinite(normals).all())

  @util.each_back_end
  def test_distributions(self, implementation):
    n, on = 2**18, dict(implementation=implementation)
    error = 2.5 / math.sqrt(n)  # Five standard deviations of a fair coin.
    draws = np.asarray(prims.randint(SEED, n, 0, 3 * 2**29, **on))
    self.assertAlmostEqual(np.mean(draws < 2**30), 2 / 3, delta=error)
    self.assert_close(np.bincount(draws % 3) / n, np.full(3, 1 / 3), atol=error)
    normals = np.asarray(prims.random(SEED, n, "randn", **on))
    for z in (-3, -1, 0, 0.5, 2):
      cdf = (1 + math.erf(z / math.sqrt(2))) / 2
      self.assertAlmostEqual(np.mean(normals < z), cdf, delta=error)
    for i in (2**16 - 1, 2**16, n - 1):  # In different threads' shares.
      self.assertEqual(draws[i], integer(SEED, i, 0, 3 * 2**29, np.int32))
      self.assertAlmostEqual(normals[i], normal(SEED, i, np.float32), 5)

  @util.each_back_end
  def test_a_tile_far_into_the_stream(self, implementation):
    # A device's part starts at a multiple of its size.
    shape, rows, columns = (2**31, 2**20 - 1), (2**30 + 2, 2), (2**20 - 6, 5)
    positions = [
      jnp.arange(n, dtype=np.uint32) + at for at, n in (rows, columns)
    ]
    params = dict(shape=shape, mode="rand", dtype=np.dtype(np.float32))
    tile = random_lib._random(
      SEED[None], *positions, implementation=implementation, **params
    )
    indices = [
      int(r) * shape[1] + int(c) for r in positions[0] for c in positions[1]
    ]
    expected = [uniform(SEED, i, np.float32) for i in indices]
    self.assertEqual(tile.ravel().tolist(), expected)

  @util.each_back_end
  def test_traced_and_array_bounds(self, implementation):
    draw = jax.jit(
      lambda low, high: prims.randint(
        SEED, 9, low, high, np.uint8, implementation=implementation
      )
    )
    for given, used in {
      (3, 256): (3, 256),
      (-5, 1000): (0, 256),
      (7, 7): (7, 8),
      (7, -1): (7, 8),
    }.items():
      expected = [integer(SEED, i, *used, np.uint8) for i in range(9)]
      self.assertEqual(draw(*given).tolist(), expected)
    highs = np.array([2, 100, 10**6])
    expected = [integer(SEED, i, -1, int(highs[i % 3]), "i4") for i in range(6)]
    per_column = lambda seed: prims.randint(
      seed, (2, 3), -1, highs, implementation=implementation
    )
    for found in self.results(implementation, per_column, SEED):
      self.assertEqual(found.ravel().tolist(), expected)

  @util.each_back_end
  def test_scalars_and_empty_shapes(self, implementation):
    on = dict(implementation=implementation)
    self.assertEqual(prims.random(SEED, (), **on), uniform(SEED, 0, np.float32))
    self.assertEqual(prims.random(SEED, (3, 0), "randn", **on).shape, (3, 0))
    self.assertEqual(prims.randint(SEED, (0,), 0, 5, **on).shape, (0,))

  @util.each_back_end
  def test_vmap(self, implementation):
    seeds = np.asarray(prims.seeds(jax.random.key(1), 6))
    draw = lambda seed: prims.random(seed, 5, implementation=implementation)
    nested = jax.vmap(jax.vmap(draw))
    expected = [[uniform(s, i, np.float32) for i in range(5)] for s in seeds]
    self.assert_close(
      nested(seeds.reshape(2, 3, 2)), np.reshape(expected, (2, 3, 5))
    )
    self.assert_one_call(implementation, nested, seeds.reshape(2, 3, 2))
    below = lambda high: prims.randint(
      SEED, 3, 0, high, implementation=implementation
    )
    self.assertEqual(
      jax.vmap(below)(np.array([5, 500])).tolist(),
      [[integer(SEED, i, 0, n, "i4") for i in range(3)] for n in (5, 500)],
    )

  @util.each_back_end
  def test_sharded_seeds(self, implementation):
    draw = lambda s: prims.randint(s, 5, 0, 99, implementation=implementation)
    self.assert_shards(jax.vmap(draw), prims.seeds(jax.random.key(1), 8))

  @backend.not_on_a_gpu
  @parameterized.product(
    implementation=util.BACK_ENDS, kind=(AxisType.Auto, AxisType.Explicit)
  )
  def test_each_device_makes_its_own_part(self, implementation, kind):
    shape, spec = (6, 3, 14), PartitionSpec("x", None, "y")
    mesh = test_util.mesh(x=(2, kind), y=(2, kind))
    on = dict(
      implementation=implementation,
      out_sharding=spec if kind == AxisType.Explicit else None,
    )
    draw = lambda seed: (
      prims.random(seed, shape, **on),
      prims.random(seed, shape, "randn", **on),
    )
    with jax.set_mesh(mesh):
      jitted = jax.jit(draw, out_shardings=NamedSharding(mesh, spec))
      compiled = jitted.lower(SEED).compile()
      uniforms, normals = map(np.ravel, jax.device_get(compiled(SEED)))
    self.assert_no_traffic(compiled)
    self.assertNotIn("6,3,14]", compiled.as_text())
    indices = range(math.prod(shape))
    self.assertEqual(list(uniforms), [uniform(SEED, i, "f4") for i in indices])
    expected = np.array([normal(SEED, i, "f4") for i in indices])
    self.assert_close(normals, expected, atol=2e-6)

  def test_no_temporary(self):
    if not util.GENERATED:
      self.skipTest("Tests the generated kernel.")
    draw = lambda s: prims.random(s, 2**24, implementation=util.GENERATED[0])
    compiled = jax.jit(draw).lower(SEED).compile()
    self.assertEqual(backend.launches(compiled.as_text()), 1)
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1024)

  def test_exports_for_any_shape(self):
    like = jax.jit(lambda x: prims.random(SEED, x.shape))
    shape = jax.export.symbolic_shape("a, b")
    exported = jax.export.export(like)(jax.ShapeDtypeStruct(shape, np.float32))
    x = np.zeros((3, 5), np.float32)
    self.assert_close(exported.call(x), like(x))

  def test_seeds(self):
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
      self.assert_close(prims.seed(key), jax.random.bits(key, (2,), np.uint32))
      seeds = prims.seeds(key, 3)
      self.assert_close(seeds, jax.random.bits(key, (3, 2), np.uint32))
    traced = jax.jit(prims.lookup_seed)
    for index in (0, 2, -1, jnp.int32(1)):
      self.assert_close(prims.lookup_seed(seeds, index), seeds[index])
      self.assert_close(traced(seeds, index), seeds[index])
    self.assert_close(traced(seeds, 7), seeds[2])
    for index in (3, -4, jnp.int32(3)):
      with self.assertRaisesRegex(IndexError, f"index={index} .* 3 seeds"):
        prims.lookup_seed(seeds, index)

  def test_errors(self):
    key, random, randint = jax.random.key(0), prims.random, prims.randint
    for message, call in {
      r"seed is key<fry>\[\].*prims.seed": lambda: random(key, 3),
      r"seed is uint32\[3\]": lambda: random(np.zeros(3, np.uint32), 3),
      "mode='normal'": lambda: random(SEED, 3, "normal"),
      "dtype is int32": lambda: random(SEED, 3, dtype=np.int32),
      "float64 needs jax_enable_x64": lambda: random(SEED, 3, dtype=np.float64),
      r"shape=\(-1,\)": lambda: random(SEED, (-1,)),
      "shape=2.5": lambda: random(SEED, (2.5,)),
      r"2\*\*59 elements": lambda: random(SEED, (2**31, 2**31)),
      "low=5, high=5 is empty": lambda: randint(SEED, 3, 5, 5),
      "low=0, high=-1 is empty": lambda: randint(SEED, 3, 0, -1, np.uint8),
      "high=257 is outside": lambda: randint(SEED, 3, 0, 257, np.uint8),
      "low=-1 is outside": lambda: randint(SEED, 3, -1, 5, np.uint8),
      "high is float64": lambda: randint(SEED, 3, 0, 2.5),
      "low has shape": lambda: randint(SEED, 3, np.zeros(2, int), 5),
      "dtype is float32": lambda: randint(SEED, 3, 0, 5, np.float32),
      "count=-1": lambda: prims.seeds(key, -1),
      r"seeds is uint32\[2\]": lambda: prims.lookup_seed(SEED, 0),
      "index=0.5": lambda: prims.lookup_seed(SEED[None], 0.5),
    }.items():
      with self.assertRaisesRegex((TypeError, ValueError), message):
        call()


if __name__ == "__main__":
  test_util.main()
