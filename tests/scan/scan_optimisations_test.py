"""Random loops that aim at what merged products, hoisting and blocks assume."""

import functools
import random
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.codegen import options
from jax_ext._src.codegen.cpu import call
from jax_ext._src.codegen.cpu import host
from jax_ext._src.codegen.llvm import machine
from jax_ext._src.codegen.loops import chunk
from jax_ext._src.codegen.passes import allocate
from jax_ext._src.scan import blocking
from jax_ext._src.scan import primitive
from tests.helpers import test_util
from tests.scan import random_steps
from tests.scan import util

_SIDE = 32


class _Products:
  """A step of large products, whose operands change between and within steps.

  A product may be packed, merged with another or moved out of the loop only if
  the operands that it then sees are the same.
  """

  def __init__(self, seed, rows, weights, place):
    self.rng, self.place = random.Random(seed), place
    self.rows, self.weights = list(rows), list(weights)

  def row(self):
    return self.rng.choice(self.rows[-2:] + self.rows)

  def updated(self, x):
    return x.at[(self.place + 1) % len(x)].set(jnp.sin(self.row()[0]))

  def products(self):
    left = self.row()
    for _ in range(self.rng.choice([1, 2, 3])):
      right = self.rng.choice(self.weights)
      right = self.rng.choice([right, right, right.T, right[::-1], right / 2])
      self.rows.append(jnp.tanh(left @ right / 8))
      if self.rng.random() < 0.3:
        left = self.updated(left)

  def mix(self):
    self.rows.append((self.row() + self.row()) / 2)

  def learn(self):
    old = self.rng.choice(self.weights)
    outer = self.row().T @ self.row() / 64
    self.weights.append(self.rng.choice([self.updated(old), old / 2 + outer]))

  def loop(self):
    seed = self.rng.random()

    def step(i, h):
      inner = _Products(seed, [*self.rows, h], self.weights, self.place + i)
      inner.products()
      return inner.rng.choice([inner.updated(h), inner.rows[-1]])

    self.rows.append(lax.fori_loop(0, 3, step, self.row()))

  def branch(self):
    left, seeds = self.row(), [self.rng.random() for _ in range(3)]

    def case(seed):
      inner = _Products(seed, [left], self.weights, self.place)
      inner.products()
      return inner.rows[-1]

    cases = [functools.partial(case, seed) for seed in seeds]
    self.rows.append(lax.switch(self.place % 3, cases))


def _product_loop(seed):
  """Returns `function(scan, *args)` and its arguments."""
  rng = np.random.default_rng(seed)
  length, batch = rng.choice([2, 3, 18, 40]), rng.choice([1, 3, 20])
  shapes = [(_SIDE, _SIDE)] * 3 + [(length, _SIDE, _SIDE)]
  shapes += [(batch, _SIDE), (length, batch, _SIDE)]

  def function(scan, first, second, fast, sliced, start, xs):
    def step(carry, x):
      (h, fast), (x, own, place) = carry, x
      pool = _Products(seed, [x, h], [first, second] * 2 + [fast, own], place)
      pool.products()
      for _ in range(pool.rng.randint(1, 3)):
        kinds = [pool.products, pool.products, pool.mix, pool.learn, pool.loop]
        pool.rng.choice(kinds)()
      if seed % 2:
        pool.branch()
      new = (
        pool.rng.choice([pool.row(), pool.rows[-1], pool.updated(h)]),
        pool.rng.choice([pool.updated(fast), pool.weights[-1] / 2]),
      )
      return new, sum(pool.rows[-3:])

    steps = xs, sliced, jnp.arange(length)
    return scan(step, (start, fast), steps, reverse=seed % 3 == 0)

  return function, [rng.standard_normal(shape) / 2 for shape in shapes]


def _row_loop(seed):
  """Returns a loop whose step passes several times over a product's rows.

  Each pass waits for a reduction of the last, so its rows go through memory.
  """
  rng = np.random.default_rng(seed)
  batch, width = rng.choice([2, 5, 24]), rng.choice([70, 128, 300])
  shapes = [(_SIDE, width), (batch, width), (5, batch, _SIDE)]

  def function(scan, weights, start, xs):
    def step(h, x):
      pick, rows = random.Random(seed), [x @ weights, h]
      for _ in range(pick.randint(3, 6)):
        mixed = pick.choice(rows) + pick.choice(rows)[:, ::-1] * rows[-1]
        reduce = pick.choice([jnp.mean, jnp.max])
        total = reduce(mixed, pick.choice([0, 1, None]), keepdims=True)
        rows.append(jnp.sin(mixed - total))
      return rows[-1], pick.choice(rows[2:]) @ weights.T

    return scan(step, start, xs, reverse=seed % 3 == 0)

  return function, [rng.standard_normal(shape) / 4 for shape in shapes]


def _with_sines(scan, step, *args, **kwargs):
  """Runs `scan` on a step whose outputs each pass through a sine."""

  def sines(carry, x):
    carry, ys = step(carry, x)
    return carry, [jnp.sin(y) for y in ys]

  return scan(sines, *args, **kwargs)


class OptimisationsTest(util.RandomTestCase):
  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_products(self, seed):
    function, args = _product_loop(seed)
    self.vary_the_plan(seed)
    with jax.enable_x64():
      self.check_with_gradients(function, *args, tolerance=1e-11)

  @parameterized.parameters(test_util.seeds(6, quick=2))
  def test_storage_that_is_reused_in_chunks_of_one_step(self, seed):
    function, args = _row_loop(seed)
    self.vary_the_plan(seed)
    packs = self.spy(allocate, "_pack")
    with (
      jax.enable_x64(),
      options.overridden(max_chunk=1),
      mock.patch.object(chunk, "_MATMUL_ROWS", (1, 1)),
    ):
      self.check_with_gradients(function, *args, tolerance=1e-11)
    shared = [
      total < sum(x.nbytes for _, _, x in lifetimes)
      for (lifetimes, _), total in packs
    ]
    self.assertIn(True, shared)

  @parameterized.parameters(test_util.seeds(4, quick=1))
  def test_code_that_llvm_fails_to_optimise(self, seed):
    loop, args = random_steps.make(seed, np.float32)
    # A random step may only return its input, which would need no kernel.
    function = lambda scan, *a: loop(functools.partial(_with_sines, scan), *a)
    self.vary_the_plan(seed)
    # The cache of images could hold this kernel's optimised code.
    self.enter_context(mock.patch.object(call, "_compile", machine.compile))
    with mock.patch.object(machine, "_is_valid", return_value=False) as spy:
      self.check_with_gradients(function, *args, tolerance=2e-5)
    spy.assert_called()

  @parameterized.parameters(np.int8, np.int32)
  def test_division_by_constants(self, dtype):
    def step(_, x):
      divisors = 1, 2, 3, 8, 64, -4, 0
      return None, [(x // n, x % n, x[::-1] // n + x.T % n) for n in divisors]

    info = np.iinfo(dtype)
    xs = self.rng.integers(info.min, info.max, (3, 19, 19), dtype)
    xs[0, 0, :4] = info.min, info.max, 0, -1
    self.check(lambda scan, xs: scan(step, None, xs), xs)

  @parameterized.parameters(test_util.seeds(4))
  def test_products_that_leave_xlas_loop(self, seed):
    """A GPU leaves such a loop to XLA, with its products hoisted."""
    function, args = _product_loop(seed)

    def run(scan):
      loss = lambda *args: util.energy(function(scan, *args))
      both = jax.value_and_grad(loss, range(len(args)))
      return test_util.jit_oracle(both)(*args)

    with (
      jax.enable_x64(),
      mock.patch.object(host, "unavailable", lambda: "it is away"),
      mock.patch.object(primitive, "_NO_HOISTING", ()),
    ):
      self.assert_near(run(jax_ext.scan), run(lax.scan), 1e-11)

  @parameterized.parameters(test_util.seeds(6, quick=3))
  def test_gradients_in_blocks(self, seed):
    function, args = random_steps.make(seed, np.float32, lengths=[10, 35, 48])
    self.vary_the_plan(seed)
    gradient = lambda f: jax.grad(lambda *a: util.energy(f(*a)), (0, 1, 2))
    in_blocks = mock.Mock(wraps=blocking.in_blocks)
    with mock.patch.multiple(
      blocking,
      _MIN_SAVED_BYTES=0,
      _MIN_STEP_BYTES=0,
      _work=lambda _: 0,
      _BLOCK_LENGTHS=(5, 4),
      in_blocks=in_blocks,
    ):
      self.check(function, *args, tolerance=2e-5, transform=gradient)
    in_blocks.assert_called()

  @parameterized.parameters(test_util.seeds(2))
  def test_logsumexp_and_its_derivative_with_infinities(self, seed):
    self.vary_the_plan(seed)
    self.rng = np.random.default_rng(seed)
    values = np.float32([-np.inf, -np.inf, np.inf, np.nan, 0, 1, -3, 50])
    xs = self.rng.choice(values, (40, 3, 3))

    def function(scan, xs, tangent):
      total = functools.partial(jax.nn.logsumexp, axis=seed % 2)
      step = lambda _, x: (None, jax.jvp(total, [x], [tangent]))
      return scan(step, None, xs)[1]

    # With JAX 0.10, XLA drops the NaN of 0 * inf where it sees the identity.
    self.check(function, xs, np.eye(3, dtype=np.float32))


if __name__ == "__main__":
  test_util.main()
