"""Factorisations that run as loops in a step, against LAPACK's."""

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np

from tests.helpers import test_util
from tests.scan import util


class FactorisationsTest(util.RandomTestCase):
  def draw(self, *shape, dtype):
    x = self.rng.standard_normal((2, *shape))
    return (x[0] + 1j * x[1] if dtype[0] == "c" else x[0]).astype(dtype)

  def definite(self, *batch, size, dtype):
    x = self.draw(*batch, size, size, dtype=dtype)
    return x @ x.mT.conj() / size + np.eye(size, dtype=dtype)

  def assert_as_xla(self, function, *xs, tolerance):
    with jax.enable_x64(xs[0].real.dtype == np.float64):
      expected = test_util.on_cpu(jax.jit(jax.vmap(function)))(*xs)
      self.assert_near(util.in_a_step(self, function, *xs), expected, tolerance)

  @parameterized.parameters((17, "f4", (3,)), (64, "f8", ()), (20, "c8", ()))
  def test_cholesky_lu_and_solves(self, size, dtype, batch):
    def function(a, b):
      lower = lax.linalg.cholesky(jnp.tril(a), symmetrize_input=False)
      upper = jsl.solve_triangular(a, b, unit_diagonal=True, trans="C")
      return lower, upper, lax.linalg.lu(b[..., :-1]), jnp.linalg.solve(a, b)

    a = self.definite(2, *batch, size=size, dtype=dtype)
    b = self.draw(2, *batch, size, size, dtype=dtype)
    self.assert_as_xla(
      function, a, b, tolerance=1e-11 if dtype == "f8" else 2e-5
    )

  def test_cholesky_fails_as_xla_does(self):
    a = self.definite(3, size=20, dtype="f4")
    a[0, 0, 0] = a[1, 19, 19] = -1
    self.assert_as_xla(jnp.linalg.cholesky, a, tolerance=1e-6)

  @parameterized.parameters(
    (1, 1, "f4"), (5, 3, "c8"), (3, 6, "f4"), (500, 4, "f4"), (64, 64, "f8")
  )
  def test_qr_has_lapacks_signs(self, rows, columns, dtype):
    a = self.draw(4, 2, rows, columns, dtype=dtype)
    a[0, :, :, 0], a[1] = 0, np.triu(a[1])
    mode = "complete" if rows < 9 else "reduced"
    function = lambda a: tuple(jnp.linalg.qr(a, mode))
    self.assert_as_xla(function, a, tolerance=1e-11 if dtype == "f8" else 1e-5)

  @parameterized.parameters(1e-30, 1e30)
  def test_no_square_overflows(self, scale):
    def function(a):
      values, vectors = jnp.linalg.eigh(a)
      return jnp.linalg.qr(a).R / scale, values / scale, vectors

    a = self.definite(2, size=4, dtype="f4") * np.float32(scale)
    self.assert_as_xla(function, a, tolerance=2e-5)

  @parameterized.parameters(test_util.seeds(4, quick=2))
  def test_eigh_has_lapacks_signs(self, seed):
    self.rng = np.random.default_rng(seed)
    self.vary_the_plan(seed)
    size = [2, 5, 10, 25, 1, 3, 8, 17][seed % 8]
    dtype, lower = self.rng.choice(["f8", "f8", "c16"]), self.rng.random() < 0.6
    batch = [(), (3,), (19,)][self.rng.integers(3)]
    a = self.draw(4, *batch, size, size, dtype=dtype)
    a[0] = np.diag(self.rng.permutation(size))
    a[1, ..., size // 2 :, : size // 2] = a[
      1, ..., : size // 2, size // 2 :
    ] = 0
    function = lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    self.assert_as_xla(lambda a: tuple(function(a)), a, tolerance=1e-10)

  def test_eigh_of_hard_matrices(self):
    size = 64
    q = np.linalg.qr(self.draw(size, size, dtype="f8")).Q
    spectra = np.geomspace(1e-9, 1, size), np.arange(size) // 20, np.zeros(size)
    a = np.float32([q * x @ q.T for x in spectra] + [np.ones((size, size))])
    values, vectors = util.widened(util.in_a_step(self, jnp.linalg.eigh, a))
    self.assert_near(values, np.linalg.eigvalsh(util.widened(a)), 3e-6)
    self.assert_near(vectors * values[:, None] @ vectors.mT, a, 1e-5)
    self.assert_near(vectors @ vectors.mT, np.stack([np.eye(size)] * 4), 1e-5)

  def test_eigh_keeps_a_small_block_beside_a_large_one(self):
    a = np.float32([[[1e20, 0, 0], [0, 2, 1], [0, 1, 2]]] * 2)
    values = util.in_a_step(self, jnp.linalg.eigvalsh, a)
    self.assert_close(values, np.array([[1, 3, 1e20]] * 2), rtol=1e-6)

  def test_lu_of_no_columns(self):
    order = lambda x: lax.linalg.lu(jnp.zeros((20, 0)) + x)[2]
    actual = util.in_a_step(self, order, self.normal(2))
    np.testing.assert_array_equal(actual, [np.arange(20)] * 2)

  def test_eigh_of_nan_is_nan(self):
    a = self.definite(2, size=5, dtype="f4")
    a[0, 3, 1] = np.nan
    values, _ = util.in_a_step(self, jnp.linalg.eigh, a)
    np.testing.assert_array_equal(np.isnan(values).all(1), [True, False])

  @parameterized.parameters((1, "f4"), (2, "f4"), (9, "c8"), (200, "f8"))
  def test_tridiagonal_solves_pivot(self, size, dtype):
    below, diagonal, above = self.draw(3, 2, 3, size, dtype=dtype)
    below[..., 0] = above[..., -1] = 0
    diagonal[0, :, 0] = size == 1
    args = below, diagonal, above, self.draw(2, 3, size, 2, dtype=dtype)
    tolerance = 1e-9 if dtype == "f8" else 2e-5
    self.assert_as_xla(lax.linalg.tridiagonal_solve, *args, tolerance=tolerance)

  @parameterized.named_parameters(
    ("qr", 4, lambda a: tuple(jnp.linalg.qr(a))),
    ("eigh", 4, lambda a: ((x := jnp.linalg.eigh(a))[0], x[1] ** 2)),
    ("solve", 18, lambda a: jnp.linalg.solve(a, a[0] ** 2)),
    ("cholesky", 18, jnp.linalg.cholesky),
    (
      "tridiagonal",
      5,
      lambda a: lax.linalg.tridiagonal_solve(
        a[0].at[0].set(0), a[1] + 5, a[2].at[-1].set(0), a
      ),
    ),
  )
  def test_gradients(self, size, function):
    run = lambda scan, xs: scan(lambda _, a: (None, function(a)), None, xs)[1]
    a = self.definite(2, size=size, dtype="f4")
    self.check_with_gradients(run, a, tolerance=5e-5)


if __name__ == "__main__":
  test_util.main()
