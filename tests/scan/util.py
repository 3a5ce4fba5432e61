"""What the tests of `scan` share."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.codegen import options
from tests.codegen import backend
from tests.codegen import guard_pages
from tests.helpers import test_util

# Raises where XLA would otherwise take over.
scan = functools.partial(jax_ext.scan, implementation=backend.NAME)
while_loop = functools.partial(jax_ext.while_loop, implementation=backend.NAME)
fuse_loops = functools.partial(jax_ext.fuse_loops, implementation=backend.NAME)

_LEFT_TO_XLA_ON_A_GPU = (
  "'gpu' cannot run .*(has large products|a (thread|block) needs)"
)


def finely_divided(cores):
  """Splits even tiny loops into tasks and chunks, as large ones are split."""
  return options.overridden(
    cores=cores,
    min_task_cost=1,
    min_step_cost=0.01,
    min_share_cost=1,
    chunk_bytes=256,
    max_chunk=16,
  )


def scrambled(rng):
  """Makes the costs random, so that any legal plan may be chosen."""
  return options.overridden(perturb=lambda _: 1e9 * rng.random())


def kernel_count(fn, *args):
  return backend.launches(test_util.compiled_text(fn, *args))


def uncompilable(x):
  """Returns `x`, but for rounding, through an operation that no kernel has."""
  return jnp.fft.ifft(jnp.fft.fft(x)).real


def in_a_step(test, function, *xs):
  """Returns `function` of each row of `xs`, and checks that kernels gave it."""
  run = lambda *xs: scan(lambda _, x: (None, function(*x)), None, xs)[1]
  try:
    compiled = jax.jit(run).lower(*xs).compile()
  except ValueError as error:
    if re.search(_LEFT_TO_XLA_ON_A_GPU, str(error)):
      test.skipTest("A GPU leaves this loop to XLA.")
    raise
  test.assertNotIn(" while(", compiled.as_text())
  return compiled(*xs)


def widened(tree):
  """Returns the arrays with floats as float64, for an oracle."""

  def widen(x):
    x = np.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
      return x.astype(np.complex128)
    return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

  return jax.tree.map(widen, tree)


def energy(tree):
  """Returns a scalar that depends on every float, each in its own way."""
  total = 0.0
  for x in jax.tree.leaves(tree):
    if jnp.issubdtype(x.dtype, jnp.inexact):
      weights = np.cos(np.arange(x.size)).reshape(x.shape).astype(np.float32)
      total += jnp.sum(weights * (x.real + x.imag / 2) + jnp.abs(x * x) / 4)
  return total


class ScanTestCase(backend.TestCase):
  """Compares functions of `(scan, *arrays)` with `lax.scan` in float64."""

  def normal(self, *shape, dtype=np.float32):
    return self.rng.standard_normal(shape).astype(dtype)

  def assert_near(self, actual, expected, tolerance):
    """Bounds each array's error by a share of its largest element, or of 1."""
    leaves, tree = jax.tree.flatten_with_path(widened(actual))
    self.assertEqual(tree, jax.tree.structure(expected))
    for (path, a), e in zip(leaves, jax.tree.leaves(widened(expected))):
      where = jax.tree_util.keystr(path)
      self.assertEqual(a.shape, e.shape, where)
      if e.dtype.kind in "fc":
        scale = np.abs(e[np.isfinite(e)]).max(initial=1.0)
        np.testing.assert_allclose(a, e, 0, tolerance * scale, err_msg=where)
      else:
        np.testing.assert_array_equal(a, e, err_msg=where)

  def check(self, function, *args, tolerance=1e-5, transform=lambda f: f):
    """Checks `transform(function)`'s values, and that kernels gave them."""
    ours = transform(functools.partial(function, scan))
    try:
      compiled = jax.jit(ours).lower(*args).compile()
      self.assertNotIn(" while(", compiled.as_text())
    except ValueError as error:
      if not re.search(_LEFT_TO_XLA_ON_A_GPU, str(error)):
        raise
      ours = transform(functools.partial(function, jax_ext.scan))
      compiled = jax.jit(ours).lower(*args).compile()
    theirs = transform(functools.partial(function, jax.lax.scan))
    self.assertEqual(jax.eval_shape(ours, *args), jax.eval_shape(theirs, *args))
    actual = jax.block_until_ready(compiled(*args))
    with jax.enable_x64():
      expected = test_util.jit_oracle(theirs)(*widened(args))
    self.assert_near(actual, expected, tolerance)

  def check_with_gradients(self, function, *args, tolerance=1e-5):
    """Checks the values, and the gradients in all arguments that have them."""
    floats = [
      i
      for i, arg in enumerate(args)
      if all(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(arg))
    ]
    self.check(function, *args, tolerance=tolerance)
    gradient = lambda f: jax.grad(lambda *a: energy(f(*a)), floats)
    self.check(function, *args, tolerance=tolerance, transform=gradient)


class RandomTestCase(ScanTestCase):
  """Runs random programs, each under other choices of the generator."""

  def tearDown(self):
    jax.clear_caches()  # They would hide a change of instruction set.
    super().tearDown()

  def vary_the_plan(self, seed):
    """Picks the instruction set, guard pages, tasks and costs for one test."""
    rng = np.random.default_rng([seed, 2])
    if backend.NAME == "cpu":
      sets = test_util.instruction_sets()
      self.enter_context(test_util.instruction_set(sets[seed // 2 % len(sets)]))
      self.enter_context(guard_pages.guard_pages(rng.choice(guard_pages.MODES)))
    elif seed % 3 != 2:
      self.enter_context(options.overridden(always_spread=True))
    if cores := rng.choice([0, 2, 3, 8]):
      self.enter_context(finely_divided(int(cores)))
    if seed % 2:
      self.enter_context(scrambled(rng))
    rare = dict(always_distribute=True), dict(max_function_size=8), {}, {}
    self.enter_context(options.overridden(**rare[rng.integers(len(rare))]))

  def skip_if_left_to_xla(self, error):
    if not re.search(_LEFT_TO_XLA_ON_A_GPU, str(error)):
      raise error
    self.skipTest("A GPU leaves this loop to XLA.")
