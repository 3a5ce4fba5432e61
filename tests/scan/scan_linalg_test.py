"""Small factorisations and solves in a step, against LAPACK in float64."""

import functools
import itertools

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax.scipy.stats import multivariate_normal
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np
import scipy.linalg

import jax_ext
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util

_lower_factor = functools.partial(lax.linalg.cholesky, symmetrize_input=False)


def _mapped(function):
  return lambda scan, *xs: scan(lambda _, x: (None, function(*x)), None, xs)[1]


def _run(function, *xs, scan=util.scan):
  return jax.jit(functools.partial(_mapped(function), scan))(*xs)


class LinalgTest(util.ScanTestCase):
  def draw(self, *shape, dtype="f4"):
    x = self.normal(*shape)
    return x + 1j * self.normal(*shape) if dtype == "c8" else x

  def definite(self, *batch, size, dtype="f4"):
    x = self.draw(*batch, size, size, dtype=dtype)
    return x @ x.mT.conj() / size + np.eye(size, dtype=dtype)

  def general(self, *batch, size):
    """Returns well-conditioned matrices that need pivoting."""
    return np.linalg.qr(self.draw(*batch, size, size)).Q @ self.definite(
      *batch, size=size
    )

  @parameterized.parameters((1, "f4"), (3, "c8"), (5, "f4"), (16, "f4"))
  def test_cholesky_reads_the_lower_triangle(self, size, dtype):
    a = self.definite(3, 2, size=size, dtype=dtype)
    spoiled = np.where(np.tri(size, dtype=bool), a, np.nan)
    expected = np.linalg.cholesky(util.widened(a))
    self.assert_near(_run(_lower_factor, spoiled), expected, 1e-6)

  def test_cholesky_fails_as_jax_does(self):
    a = self.definite(8, size=3)
    for k in range(3):
      a[k, k, k] = -1
      a[3 + k] = np.diag(np.arange(3) != k)
    a[6] = 1
    actual = _run(_lower_factor, a)
    self.assertTrue(np.isnan(actual[:7, 0, 0]).all())
    self.assert_near(actual, _run(_lower_factor, a, scan=lax.scan), 1e-6)

  @parameterized.parameters("f4", "c8")
  def test_triangular_solve_with_every_option(self, dtype):
    names = "left_side lower transpose_a conjugate_a unit_diagonal".split()

    def function(a, b):
      results = []
      for flags in itertools.product((False, True), repeat=5):
        left, lower, _, conjugate, unit = flags
        if conjugate == (dtype == "c8") and (dtype == "f4" or not unit):
          read = np.tri(3, k=-unit, dtype=bool)
          results.append(
            lax.linalg.triangular_solve(
              jnp.where(read if lower else read.T, a, np.nan),
              b if left else b.T,
              **dict(zip(names, flags)),
            )
          )
      return results

    a = self.draw(2, 3, 3, dtype=dtype) + self.definite(2, size=3) * 3
    self.check(_mapped(function), a, self.draw(2, 3, 2, dtype=dtype))

  @parameterized.parameters(
    (1, 1, "f4"), (4, 4, "c8"), (5, 3, "f4"), (2, 4, "f4"), (16, 16, "f4")
  )
  def test_lu_has_lapacks_pivots(self, rows, columns, dtype):
    a = self.draw(9, rows, columns, dtype=dtype)
    factors, pivots, order = _run(lax.linalg.lu, a)
    expected = zip(*map(scipy.linalg.lu_factor, util.widened(a)))
    self.assert_near((factors, pivots), tuple(map(np.stack, expected)), 1e-5)
    self.assert_close(order, test_util.on_cpu(lax.linalg.lu)(a)[2])

  def test_lu_with_ties_and_zero_pivots(self):
    a = self.rng.integers(-1, 2, (60, 3, 3)).astype("f4")
    a[0], a[1, :, 0] = 0, 0
    self.check(_mapped(lax.linalg.lu), a)

  def test_pivots_to_permutation(self):
    function = lambda x: lax.linalg.lu_pivots_to_permutation(x, 6)
    pivots = self.rng.integers(-8, 8, (40, 2, 4), np.int32)
    self.check(_mapped(function), pivots)

  def test_the_short_sorts_that_undo_pivots(self):
    function = lambda x: (jnp.sort(x), jnp.argsort(x, 0, dtype=np.int32))
    self.check(_mapped(function), self.rng.integers(-3, 3, (3, 5, 16), np.int8))

  def test_empty_matrices(self):
    def function(a, b):
      solved = jsl.solve_triangular(a, b), jsl.solve_triangular(b.T @ b, b.T)
      return (
        jnp.linalg.cholesky(a),
        lax.linalg.lu(b),
        lax.linalg.lu(b.T),
        solved,
      )

    self.check(_mapped(function), self.draw(2, 0, 0), self.draw(2, 0, 3))

  @parameterized.named_parameters(
    ("solve", jnp.linalg.solve),
    ("inv", lambda a, _: jnp.linalg.inv(a)),
    ("det", lambda a, _: jnp.linalg.det(a)),
    ("slogdet", lambda a, _: tuple(jnp.linalg.slogdet(a))),
    ("triangular", lambda a, b: jsl.solve_triangular(a @ a.T, b, trans=1)),
  )
  def test_general_gradients(self, function):
    args = self.general(3, size=4), self.draw(3, 4)
    self.check_with_gradients(_mapped(function), *args)

  @parameterized.named_parameters(
    ("cho_solve", lambda a, b: jsl.cho_solve(jsl.cho_factor(a), b)),
    ("positive", functools.partial(jsl.solve, assume_a="pos")),
    ("logpdf", lambda a, b: multivariate_normal.logpdf(b, b[::-1], a)),
  )
  def test_definite_gradients(self, function):
    args = self.definite(3, 5, size=3), self.draw(3, 5, 3)
    self.check_with_gradients(_mapped(jax.vmap(function)), *args)

  def test_float64(self):
    args = util.widened((self.general(3, size=5), self.draw(3, 5, 2)))
    with jax.enable_x64():
      actual = _run(jnp.linalg.solve, *args)
    self.assert_near(actual, np.linalg.solve(*args), 1e-14)

  @backend.not_on_a_gpu
  @parameterized.parameters("auto", "explicit", "manual")
  def test_on_several_devices(self, mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))

    def function(scan, a):
      def step(a, _):
        # JAX 0.10 cannot trace a Cholesky factor along Explicit axes.
        root = a if mode == "explicit" else jnp.linalg.cholesky(a)
        solved = lax.linalg.triangular_solve(root, a, lower=True)
        return a + solved @ solved.mT / 8, lax.linalg.lu(a)[0]

      a, factors = scan(step, a, length=3)
      return a + factors.sum(0)

    ours = functools.partial(function, util.scan)
    if mode == "manual":
      ours = jax.shard_map(ours, in_specs=P("x"), out_specs=P("x"))
    a = self.definite(8, size=3)
    placed = jax.device_put(a, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
      self.assertNotIn("all-gather", test_util.compiled_text(ours, placed))
      results = jax.jit(ours)(placed), ours(placed)
    for actual in results:
      self.assert_near(actual, function(lax.scan, a), 1e-5)
      self.assertEqual(jax.typeof(actual), jax.typeof(results[0]))

  @parameterized.parameters(
    ("cholesky", jnp.linalg.cholesky),
    ("lu", jnp.linalg.inv),
    ("triangular_solve", lambda a: jsl.solve_triangular(a, a)),
  )
  def test_larger_matrices_are_refused(self, name, function):
    message = rf"{name} at \S*scan_linalg_test.py:\d+ works on a 65 x 65 matrix"
    with self.assertRaisesRegex(jax_ext.FusionError, message):
      _run(function, self.draw(2, 65, 65))


if __name__ == "__main__":
  test_util.main()
