"""Regions that split, join, reshape and index, and those that work in place."""

import functools
import re

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import fused
from tests.codegen import backend
from tests.codegen import guard_pages
from tests.helpers import test_util


def swiglu(xp, x):
  gate, value = xp.split(x, 2, -1)
  return gate / (1 + xp.exp(-gate)) * value


def rotary_halves(xp, x, cos, sin):
  a, b = xp.split(x, 2, -1)
  return x * cos + xp.concatenate([-b, a], -1) * sin


def rotary_pairs(xp, x, cos, sin):
  a, b = x[..., ::2], x[..., 1::2]
  return xp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def rotary_complex(xp, x, angles):
  pairs = x.reshape(*x.shape[:-1], -1, 2)
  z = (pairs[..., 0] + 1j * pairs[..., 1]) * xp.exp(1j * angles)
  return xp.stack([z.real, z.imag], -1).reshape(x.shape)


def _standardized(xp, x, axes):
  centred = x - x.mean(axes, keepdims=True)
  return centred / xp.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5)


def group_norm(xp, x, scale):
  groups = _standardized(xp, x.reshape(len(x), 4, -1), -1)
  return groups.reshape(x.shape) * scale[:, None, None]


def group_norm_channels_last(xp, x, scale):
  groups = _standardized(xp, x.reshape(*x.shape[:-1], 4, -1), (1, 2, 4))
  return groups.reshape(x.shape) * scale


def picked_log_softmax(xp, x):
  shifted = x - x.max(-1, keepdims=True)
  logs = shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))
  return xp.take_along_axis(logs, np.arange(3 * len(x)).reshape(-1, 3) % 7, -1)


def image(xp, mean, deviation):
  pixels = np.arange(2 * 9 * 11 * 3, dtype=np.uint8).reshape(2, 9, 11, 3)
  return (xp.asarray(pixels) / 255 - mean) / xp.exp(deviation)


def unlike_reshapes(xp, x, a, b):
  return ((x + a).reshape(35, 33) * b).reshape(-1)[5:]


def sums_of_joined_parts(xp, x):
  wide, tall = (
    xp.concatenate([x, x[:, :3] ** 2], -1),
    xp.concatenate([x, x[:9]]),
  )
  return wide.sum(0), (tall**2).sum(0), (wide**2).sum(), tall.max(-1)


def equal_parts(xp, x):
  """Each of the parts counts, however alike they are."""
  padded = xp.pad(x, ((0, 0), (2, 2)), constant_values=1)
  wide, tall = xp.concatenate([x, x], -1), xp.concatenate([x, x, x])
  along = padded.var(-1), wide.sum(-1), xp.stack([x, x], 1).sum((1, 2))
  across = tall.sum(0), tall.sum(), xp.pad(x, 3, constant_values=1).sum(0)
  return along, across, xp.exp(padded) / xp.exp(padded).sum(-1, keepdims=True)


def shifts(xp, x):
  return xp.diff(xp.pad(x, ((1, 1), (2, 3)), mode="reflect")), xp.roll(x, 3, -1)


def empty_parts(xp, x):
  rest = x[:, x.shape[1] :]
  joined = xp.concatenate([x * x, rest], -1)
  return joined + rest.sum(-1, keepdims=True) + rest.prod(), xp.roll(x, 0, 0)


def average_pool(xp, x):
  return x.reshape(2, 4, 2, 5, 2, 3).mean((2, 4)), xp.repeat(x, 2, 2)


def complex_results(xp, x, y):
  z = xp.exp(1j * x) * (y + 2j)
  return z, (z * z.conj()).real.sum(-1), z.sum(0)


_IDIOMS = [
  (swiglu, (5, 7, 66)),
  (rotary_halves, (2, 9, 3, 32), (9, 1, 32), (9, 1, 32)),
  (rotary_pairs, (2, 9, 3, 38), (9, 1, 19), (9, 1, 19)),
  (rotary_complex, (2, 9, 3, 32), (9, 1, 16)),
  (group_norm, (3, 16, 5, 7), (16,)),
  (group_norm, (1, 16, 5, 7), (16,)),
  (group_norm_channels_last, (3, 5, 7, 16), (16,)),
  (group_norm_channels_last, (1, 5, 7, 48), (48,)),
  (picked_log_softmax, (20, 33)),
  (image, (3,), (3,)),
  (unlike_reshapes, (77, 15), (15,), (33,)),
  (sums_of_joined_parts, (40, 11)),
  (equal_parts, (40, 16)),
  (shifts, (6, 40)),
  (empty_parts, (6, 40)),
  (average_pool, (2, 8, 10, 3)),
  (complex_results, (12, 21), (21,)),
]


def _parts(tree):
  return jax.tree.map(lambda x: np.stack([np.real(x), np.imag(x)]), tree)


class Base(backend.TestCase):
  def run_as_one_kernel(self, function, *args):
    (op,) = jax_ext.explain(function, *args).ops[-1:]
    self.assertEqual(op.implementation, backend.NAME)
    self.assertEndsWith(op.details[0], ": 1 kernel")
    self.assertNotIn("split", str(op.details))
    return jax.block_until_ready(jax.jit(function)(*args))


class ViewsTest(Base):
  def setUp(self):
    super().setUp()
    if backend.NAME == "cpu":
      self.enter_context(guard_pages.guard_pages("end"))

  def test_small_examples(self):
    m, i = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]]), np.array([[3], [0]])
    for function, expected in [
      (lambda m: jnp.multiply(*jnp.split(m, 2, -1)), [[3, 8], [35, 48]]),
      (lambda m: 2 * m[:, :2], [[2, 4], [10, 12]]),
      (lambda m: jnp.concatenate([m, -m], -1), np.hstack([m, -m])),
      (lambda m: m.reshape(2, 2, 2).sum(-1), [[3, 7], [11, 15]]),
      (lambda m: 2 * jnp.take_along_axis(m, i, -1), [[8], [10]]),
    ]:
      y = self.run_as_one_kernel(fused(function), m)
      self.assert_close(y, np.array(expected))
    y = self.run_as_one_kernel(fused(lambda v: v / 255), np.uint8([0, 51, 255]))
    self.assert_close(y, np.float32([0, 0.2, 1]))

  @parameterized.parameters(_IDIOMS)
  def test_everyday_code_and_its_gradient(self, function, *shapes):
    args = [self.rng.standard_normal(shape, np.float32) for shape in shapes]
    wide, plain = list(map(np.float64, args)), functools.partial(function, jnp)
    expected = function(np, *wide)
    values = self.run_as_one_kernel(fused(plain), *args)
    self.assert_close(_parts(values), _parts(expected), rtol=1e-5, atol=1e-5)

    def pullback(f):
      return lambda y, *args: jax.vjp(f, *args)[1](y)

    gradients = self.run_as_one_kernel(pullback(fused(plain)), values, *args)
    with jax.enable_x64():
      wanted = jax.device_get(jax.jit(pullback(plain))(expected, *wide))
    for actual, exact in zip(gradients, wanted):
      self.assert_close(actual, exact, atol=3e-5 * max(abs(exact).max(), 1))

  @parameterized.parameters("fill", "clip")
  def test_indices_out_of_range_follow_jax(self, mode):
    def function(x, i):
      joined = jnp.concatenate([x, 2 * x], -1)
      return (
        jnp.take_along_axis(joined, i, -1, mode=mode),
        x.at[i[:, 0]].get(mode=mode),
        x.at[:, i[0]].add(1, mode=mode),
        lax.dynamic_slice_in_dim(joined, i[1, 1], 9, -1),
        lax.dynamic_update_slice_in_dim(x, joined[:, :3], i[1, 0], -1),
      )

    x = jnp.asarray(self.rng.standard_normal((3, 7), np.float32))
    i = np.int32([[6, -1], [2**31 - 1, -(2**31)], [-15, 14]])
    self.assert_close(
      self.run_as_one_kernel(fused(function), x, i), function(x, i)
    )

  def test_jax_random_has_its_own_bits(self):
    def function(key, x):
      return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0)

    args = jax.random.key(3), np.ones((5, 33), np.float32)
    self.assert_close(
      self.run_as_one_kernel(fused(function), *args), function(*args)
    )

  @parameterized.parameters(range(2, 10))
  def test_short_rows(self, width):
    x = self.rng.standard_normal((1003, width), np.float32)
    function = lambda x: (jax.nn.softmax(x), x.sum(0), x.argmax(-1), x > 0)
    y = self.run_as_one_kernel(fused(function), x)
    self.assert_close(y, function(x), rtol=1e-5, atol=1e-4)

  def test_a_sum_has_one_value_wherever_it_is_used(self):
    def function(x):
      sums = x.sum((1, 2))
      return (sums == sums.max()).sum(), jnp.concatenate([sums, sums[1:]])

    x = self.rng.standard_normal((50, 13, 41), np.float32)
    count, sums = self.run_as_one_kernel(fused(function), x)
    self.assertEqual(count, 1)
    self.assert_close(sums[1:50], sums[50:])


def adamw(w, m, v, g):
  m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
  return w - 0.1 * (m / (jnp.sqrt(v) + 1e-8) + 0.01 * w), m, v


class DonationTest(Base):
  def donated(self, function, count, shape=(64, 256)):
    """Checks the results, and returns the compiled function."""
    arity = function.__code__.co_argcount
    args = [
      self.rng.uniform(1, 2, shape).astype(np.float32) for _ in range(arity)
    ]
    step = jax.jit(fused(function), donate_argnums=range(count))
    compiled = step.lower(*args).compile()
    # Guard pages would give each buffer a copy of its own.
    with guard_pages.guard_pages("off"):
      results = jax.block_until_ready(compiled(*map(jnp.array, args)))
    self.assert_close(results, function(*args), rtol=1e-5, atol=1e-6)
    return compiled

  def aliases(self, compiled):
    found = re.findall(
      r"output_to_operand_aliasing=\{(.*?\))\}", compiled.as_text()
    )
    return sum(text.count(":") for text in found)

  @parameterized.parameters(
    (lambda w, g: w - 0.1 * g, 1),
    (adamw, 3),
    (lambda x: jax.nn.softmax(x), 1),
    (
      lambda x, y: (x + y, (x + y) / jnp.linalg.norm(x + y, axis=1)[:, None]),
      2,
    ),
    (lambda x: rotary_pairs(jnp, x, 0.6, 0.8), 1),
    (lambda x: jnp.roll(x, 128, -1), 1),
  )
  def test_updates_are_in_place(self, function, count):
    compiled = self.donated(function, count)
    self.assertEqual(self.aliases(compiled), count)
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1000)

  def test_results_find_their_operands_in_any_order(self):
    region = fused(lambda *args: adamw(*args)[::-1])
    step = jax.jit(lambda *args: region(*args)[::-1], donate_argnums=(0, 1, 2))
    compiled = step.lower(*[np.ones((64, 256), np.float32)] * 4).compile()
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1000)

  @parameterized.parameters(
    lambda x: x[::-1] + 1,
    lambda x: jnp.roll(x, 1, -1) + x,
    lambda x: x - x[0],
    lambda x: x - x[:, :1],
    lambda x: x / x[:, ::2].sum(-1, keepdims=True)[::-1],
  )
  def test_what_is_read_later_is_not_overwritten(self, function):
    self.assertEqual(self.aliases(self.donated(function, 1, (300, 500))), 0)

  def test_only_what_is_donated_is_aliased(self):
    self.assertEqual(self.aliases(self.donated(adamw, 0)), 0)
    twice = jax.jit(lambda x: fused(jnp.add)(x, x), donate_argnums=0)
    self.assertEqual(self.aliases(twice.lower(np.ones(9)).compile()), 0)


if __name__ == "__main__":
  test_util.main()
