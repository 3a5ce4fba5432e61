"""Loops whose lanes each get a team of GPU threads."""

import dataclasses
import functools
import unittest
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.codegen import options
from jax_ext._src.codegen import pipeline
from jax_ext._src.codegen.gpu import grid
from jax_ext._src.codegen.gpu import plans
from jax_ext._src.codegen.gpu import team_reductions
from jax_ext._src.scan import hoisting
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util


def _random_cell(rng):
  """Returns a recurrent cell with large products, and its arguments' shapes."""
  size = int(rng.choice([32, 33, 48, 50, 64, 67, 96, 128]))
  gates = int(rng.integers(1, 5 if size < 100 else 3))
  batch = [(), (3,), (2, 2)][rng.integers(3)]
  is_turned, is_normalised, is_joined, reverse = rng.random(4) < 0.4
  heads = int(rng.choice([1, 1, 2])) if size <= 50 else 1

  def function(scan, w, u, v, h, xs):
    def step(h, x):
      weights = jnp.concatenate([u[:5], u[5:]]) if is_joined else u
      weights = (weights.T if is_turned else weights) / size**0.5
      sums = h @ weights + (x @ w / 6)[..., None, :]
      if is_normalised:
        sums = jax.nn.standardize(sums)
      first, *others = jnp.split(sums, gates, -1)
      h = jnp.tanh(first) + jnp.flip(h, -2) / 4
      for gate in others:
        h *= jax.nn.sigmoid(gate)
      return h, (h @ v / 6, h.sum())

    return scan(step, h, xs, reverse=bool(reverse))

  u = (size, gates * size)[:: -1 if is_turned else 1]
  xs = int(rng.integers(2, 12)), *batch, 35
  return function, [
    (35, gates * size),
    u,
    (size, 40),
    (*batch, heads, size),
    xs,
  ]


def _random_mixing(rng):
  """Returns a loop that moves and reduces elements, and arguments' shapes."""
  rows = int(rng.choice([1, 2, 5, 8, 19]))
  columns = int(rng.choice([3, 8, 17, 32, 100, 130, 1200 // rows]))
  mixes = [
    lambda h: jnp.roll(h, 1, 1),
    lambda h: h[::-1],
    lambda h: jnp.pad(h[:, 2:], ((0, 0), (1, 1)), constant_values=0.5),
    lambda h: h.T.reshape(h.shape),
    lambda h: h - h.mean(1, keepdims=True),
    lambda h: h - h.max(0, keepdims=True),
    lambda h: h / (1 + (h * h).sum(1, keepdims=True) / columns),
    lambda h: jnp.where((h > 1).any(), h, -h),
    lambda h: h.at[:, h[0].argmax()].add(1),
    lambda h: h + h[:, h[0].argmin(), None],
    lambda h: lax.cummax(h, 0),
    lambda h: lax.cond(h[0, 0] > 0, lambda: jnp.roll(h, 2), lambda: h),
    lambda h: lax.fori_loop(0, 2, lambda _, h: jnp.roll(h, 1, 1) / 2, h),
  ]
  chosen = [mixes[n] for n in rng.choice(len(mixes), 3)]

  def function(scan, h, xs):
    def step(h, x):
      for mix in chosen:
        h = mix(h) + x
      return (jnp.sin(h),) * 2

    return scan(step, h, xs)

  return function, [(rows, columns), (int(rng.integers(2, 7)), rows, columns)]


@unittest.skipIf(backend.NAME != "gpu", "It is about the GPU's back end.")
class TeamsTest(util.RandomTestCase):
  def teams(self):
    """Returns a function that tells whether kernels from now on have teams."""
    calls = self.spy(plans, "faster")
    return lambda: {plans.has_teams(nests[0]) for _, nests in calls}

  @parameterized.parameters(test_util.seeds(8, quick=3))
  def test_random_cells(self, seed):
    function, shapes = _random_cell(np.random.default_rng(seed))
    teams, args = self.teams(), [self.normal(*x) for x in shapes]
    if seed % 2:  # Weights' gradients are then summed in several blocks.
      self.enter_context(mock.patch.object(hoisting, "_MAX_TERMS", 20_000))
    gradient = lambda f: jax.grad(lambda *a: util.energy(f(*a)), range(5))
    for transform in lambda f: f, gradient:
      ours = jax.jit(transform(functools.partial(function, util.scan)))
      with jax.enable_x64():
        theirs = transform(functools.partial(function, lax.scan))
        expected = test_util.jit_oracle(theirs)(*util.widened(args))
      self.assert_near(ours(*args), expected, 1e-5)
    self.assertEqual(teams(), {True})

  @parameterized.parameters(test_util.seeds(12, quick=5))
  def test_a_team_gives_the_bits_of_a_thread(self, seed):
    function, shapes = _random_mixing(np.random.default_rng(seed))
    args = [self.normal(*x) for x in shapes]
    self.enter_context(mock.patch.object(plans, "_MIN_TEAM_GAIN", np.inf))
    results = []
    for always in True, False:
      jax.clear_caches()
      with options.overridden(always_spread=always):
        try:
          results.append(jax.jit(functools.partial(function, util.scan))(*args))
        except ValueError as error:
          if always:
            self.skip_if_left_to_xla(error)
          self.assertIn("a thread needs", str(error))
    self.assert_close(results[0], results[-1])
    expected = test_util.jit_oracle(functools.partial(function, lax.scan))
    self.assert_near(results[0], expected(*args), 1e-4)

  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_very_long_reductions_go_in_groups(self, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4), 32 * rng.integers(16, 33)
    total = functools.partial(jnp.sum, dtype=np.int32)
    reduce = [jnp.max, jnp.min, total][seed % 3]
    cuts = self.spy(team_reductions, "_in_two")

    def function(scan, xs):
      step = lambda h, x: (3 * x - h + reduce(h, 1, keepdims=True),) * 2
      return scan(step, xs[0], xs)

    with options.overridden(always_spread=True):
      self.check(function, rng.integers(-(10**6), 10**6, (4, *shape), np.int32))
    self.assertIn(True, [len(ops) > 1 for _, ops in cuts])

  @parameterized.parameters(jnp.bfloat16, jnp.float16)
  def test_narrow_weights(self, dtype):
    def function(scan, u, h):
      step = lambda h, _: (jnp.tanh(h @ u.astype(h.dtype) / 8), None)
      return scan(step, h, length=5)[0]

    self.check(function, self.normal(70, 70).astype(dtype), self.normal(2, 70))

  def test_padding_keeps_an_infinity_from_becoming_nan(self):
    step = lambda u: lambda h, _: (jnp.tanh(h @ u), None)
    run = lambda scan, u, h: scan(step(u), h, length=3)[0]
    u, h = np.ones((37, 37), np.float32), np.ones(37, np.float32)
    u[-1] = h[-1] = np.inf
    self.check(run, u, h)

  @parameterized.parameters(10_000, 10**7)
  def test_a_weights_gradient_takes_each_steps_sum_whole(self, most):
    """Every second step's rows cancel, and would swallow the total so far."""
    self.enter_context(mock.patch.object(hoisting, "_MAX_TERMS", most))
    xs = np.zeros((6, 40, 64), "f")
    xs[::2] = self.rng.integers(-9, 9, xs[::2].shape)
    xs[1::2, 0], xs[1::2, -1] = 2.0**40, -(2.0**40)
    weights = np.arange(64, dtype="f") % 7

    def loss(w):
      step = lambda h, x: (x @ w + h @ np.zeros((64, 64), "f"),) * 2
      return (util.scan(step, xs[0], xs)[1] * weights).sum()

    gradient = jax.jit(jax.grad(loss))(jnp.zeros((64, 64)))
    self.assert_close(gradient, np.outer(xs[::2].sum((0, 1)), weights))

  def test_weights_that_are_a_product_themselves(self):
    def function(scan, u, h):
      return scan(lambda h, _: (jnp.tanh(h @ (u @ u) / 64), None), h, length=4)

    teams = self.teams()
    self.check(function, self.normal(40, 40), self.normal(3, 40))
    self.assertEqual(teams(), {True})

  def test_a_sum_of_terms_that_underflow_is_positive_zero(self):
    def step(h, x):
      return h + jnp.vdot(h, x), jnp.vdot(h, x)

    h = np.full(48, 1e-30, np.float32)
    with options.overridden(always_spread=True):
      self.assertFalse(
        np.signbit(util.scan(step, h, -np.stack([h, h]))[1]).any()
      )

  def test_each_member_of_an_ensemble_has_its_own_weights(self):
    def function(scan, u, h):
      return scan(lambda h, _: (jnp.tanh(h @ u / 8),) * 2, h, length=4)

    mapped = lambda scan, *args: jax.vmap(functools.partial(function, scan))(
      *args
    )
    self.check_with_gradients(
      mapped, self.normal(3, 40, 40), self.normal(3, 40)
    )

  @parameterized.parameters(1024, 1500)
  def test_lanes_that_an_any_ties_together(self, size):
    def function(while_loop, x):
      def step(state):
        x, count, table = state
        goes_on = x > 1
        table = table.at[:, count].set(x)
        return jnp.where(goes_on, x * 0.7, x), count + 1, table

      first = x, np.int32(0), jnp.zeros((len(x), 20))
      return while_loop(lambda s: (s[0] > 1).any(), step, first)

    teams, x = self.teams(), np.exp(self.normal(size))
    actual = jax.jit(functools.partial(function, util.while_loop))(x)
    self.assert_close(actual, function(lax.while_loop, x))
    self.assertEqual(teams(), {True})

  def test_explain_describes_the_teams(self):
    step = lambda u: lambda h, x: (jnp.tanh(h @ u + x @ u), None)
    run = lambda u, xs: jax_ext.scan(step(u), xs[0], xs)
    report = str(
      jax_ext.explain(run, self.normal(64, 64), self.normal(9, 5, 64))
    )
    self.assertIn("large products hoisted: 1 before the loop", report)
    self.assertIn("lanes: 5, each on 64 threads", report)

  @unittest.skipUnless(backend.ON_HOST, "Only the host makes a race certain.")
  def test_a_missing_barrier_shows(self):
    self.enter_context(mock.patch.object(pipeline, "barriers", lambda x: x))
    step = lambda h, _: (jnp.sin(h[::-1]), None)
    with self.assertRaisesRegex(AssertionError, "Not equal"):
      self.check(lambda scan, h: scan(step, h, length=5), self.normal(200))


@unittest.skipIf(backend.NAME != "gpu", "It is about the GPU's back end.")
class WarpShapeTest(util.RandomTestCase):
  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_the_shape_with_the_fewest_partial_sums(self, seed):
    rng = np.random.default_rng(seed)
    lanes, across = rng.integers(3, 40, 3), int(rng.integers(3))
    shapes = self.spy(grid, "_leanest_tiles")

    def function(scan, xs):
      step = lambda h, x: (3 * h + x, (h * x).sum(across))
      return scan(step, xs[0], xs)

    # As if there were room for that shape's partial sums alone.
    fits = lambda _, tiles: any(tiles is x for _, x in shapes)
    self.enter_context(mock.patch.object(grid, "_fits", fits))
    self.enter_context(mock.patch.object(plans, "_MIN_TEAM_CYCLES", np.inf))
    self.check(function, rng.integers(-99, 99, (5, *lanes), np.int32))
    self.assertNotEmpty(shapes)


@unittest.skipIf(backend.NAME != "gpu", "It is about the GPU's back end.")
class LookaheadTest(util.RandomTestCase):
  @parameterized.parameters(test_util.seeds(8, quick=4))
  def test_every_step_gets_its_own_slice(self, seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 2, 23, 24, 25, 31, 32, 33, 63, 64, 65, 99]))
    lanes, width = rng.choice([1, 5, 40_000]), rng.integers(1, 4)

    def function(scan, xs, ys):
      def step(h, inputs):
        x, y = inputs
        return 3 * h + x[:, ::-1] * y + x[:, :1], h

      return scan(step, xs[0], (xs, ys), reverse=bool(seed % 2))

    draw = lambda *shape: rng.integers(-99, 99, (length, *shape), np.int32)
    self.check(function, draw(lanes, width), draw())

  @parameterized.parameters(4, 16, 20, 66)
  def test_a_batch_outlives_the_steps_other_arrays(self, width):
    def function(scan, h, xs):
      step = lambda s, x: ((jnp.roll(s[0], 1, 1) + s[1], s[0] + x), None)
      return scan(step, (h, xs[0]), xs)[0]

    self.enter_context(mock.patch.object(plans, "_MIN_TEAM_GAIN", np.inf))
    # As if registers were too few, which puts every array in scratch memory.
    few = dataclasses.replace(pipeline.GPU, max_stack_array_bytes=0)
    real = pipeline.allocate
    in_scratch = lambda nest, _: real(nest, few)
    self.enter_context(mock.patch.object(pipeline, "allocate", in_scratch))
    self.check(function, self.normal(20, width), self.normal(7, 20, width))


if __name__ == "__main__":
  test_util.main()
