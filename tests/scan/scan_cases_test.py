"""Small loops with known answers, each a kind of fault, on every back end."""

import functools
import itertools

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util


@jax.custom_vjp
def _halves_gradient(x):
  return x


_halves_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


class _Cases(metaclass=parameterized.TestGeneratorMetaclass):
  implementation = None

  def scan(self, *args, **kwargs):
    return jax_ext.scan(*args, **kwargs, implementation=self.implementation)

  def test_every_carry_is_read_before_any_is_written(self):
    step = lambda c, _: ((c[1], c[0] + c[1]), None)
    one = np.int32(1)
    self.assert_close(self.scan(step, (one, one), length=5), ((8, 13), None))
    lanes = np.ones(37, np.int32)
    self.assert_close(
      self.scan(step, (lanes, lanes), length=5)[0], (8 * lanes, 13 * lanes)
    )

  @parameterized.parameters(3, 16, 100)
  def test_a_carry_may_permute_itself(self, size):
    if self.implementation == "gpu" and size >= 100:
      self.skipTest("A GPU leaves so large a lane to XLA.")
    start = jnp.arange(1.0, size + 1)
    self.assert_close(
      self.scan(lambda h, _: (h[::-1], None), start, length=3)[0], start[::-1]
    )
    self.assert_close(
      self.scan(lambda h, _: (jnp.roll(h, 1), None), start, length=2)[0],
      np.roll(start, 2),
    )
    self.assert_close(start, np.arange(1.0, size + 1))
    square = jnp.outer(start, start**2)
    self.assert_close(
      self.scan(lambda h, _: (h.T, None), square, length=3)[0], square.T
    )

  def test_reverse(self):
    step = lambda h, x: (h + x, h + x)
    result = self.scan(step, 0.0, jnp.array([1.0, 2, 3]), reverse=True)
    self.assert_close(result, (6, np.array([6, 5, 3])))

  @parameterized.named_parameters(
    (
      "length_0",
      lambda h, x: (h + x, h * x),
      np.ones(3, "f"),
      np.ones((0, 3), "f"),
      None,
    ),
    ("length_0_weak", lambda h, x: (h + 1, h), 0.0, None, 0),
    (
      "empty_carry",
      lambda h, x: (h * x, h.sum() + x),
      np.ones((2, 0), "f"),
      np.ones(4, "f"),
      None,
    ),
    (
      "empty_outputs",
      lambda h, x: (h + x.sum(), x * h),
      1.0,
      np.ones((4, 0), "f"),
      None,
    ),
    ("only_empty", lambda h, x: (h * 2, h), np.ones(0, "f"), None, 3),
    ("no_xs", lambda h, _: (h + 1, h), 0, None, 4),
    ("no_carry", lambda _, x: (None, x * 2), None, np.arange(5), None),
    ("no_outputs", lambda h, x: (h * x, None), 1.0, np.ones(4, "f"), None),
    ("nothing", lambda h, x: ((), {}), (), None, 3),
    (
      "weak_becomes_strong",
      lambda h, x: (h + x, 1.0),
      0,
      np.ones(3, "e"),
      None,
    ),
    (
      "passed_through",
      lambda h, x: ((h[0], h[1] * h[0]), x),
      (2.0, 1.0),
      np.ones(3, "f"),
      None,
    ),
    (
      "constants",
      lambda h, x: (jnp.float32(2), (h, 3)),
      np.float32(1),
      None,
      3,
    ),
  )
  def test_edges_are_as_in_jax(self, step, init, xs, length):
    for wrap in (lambda f: f, jax.jit):
      actual = wrap(lambda: self.scan(step, init, xs, length))()
      expected = wrap(lambda: lax.scan(step, init, xs, length))()
      self.assert_close(actual, expected)
      self.assertEqual(
        *(jax.tree.map(jax.typeof, x) for x in (actual, expected))
      )

  def test_the_gradient_of_an_empty_loop(self):
    loss = lambda w, h: self.scan(lambda h, _: (w * h, None), h, length=0)[0]
    self.assert_close(jax.grad(loss, (0, 1))(np.inf, 3.0), (0, 1))

  def test_the_gradient_never_divides_to_recover_a_carry(self):
    loss = lambda a: self.scan(
      lambda h, _: (a * h, None), jnp.ones(2), length=3
    )[0].sum()
    self.assert_close(jax.grad(loss)(jnp.array([0.0, 2])), np.array([0, 12]))

  @parameterized.parameters(9, 40)
  def test_a_nan_stays_in_its_lane(self, lanes):
    def states(w, xs):
      step = lambda h, x: (jnp.tanh(w * h + x),) * 2
      return self.scan(step, jnp.zeros(lanes), xs)[1]

    def run(w, xs):
      y, pull = jax.vjp(states, w, xs)
      return y, *pull(jnp.ones_like(y))

    w, xs = self.normal(lanes), self.normal(20, lanes)
    clean = run(w, xs)
    xs[3, 4] = np.nan
    spoiled = run(w, xs)
    others = functools.partial(np.delete, obj=4, axis=-1)
    self.assert_close(*(list(map(others, x)) for x in (spoiled, clean)))
    self.assertTrue(np.isnan(spoiled[1][4]))

  def test_a_branch_not_taken_adds_no_nan(self):
    def root(x):
      step = lambda _, x: (None, lax.cond(x > 0, jnp.sqrt, lambda x: x, x))
      return self.scan(step, None, x[None])[1][0]

    def inside(x):
      choose = lambda x: lax.cond(x > 0, jnp.sqrt, lambda x: x, x)
      return self.scan(lambda h, _: (jax.vmap(choose)(h), None), x, length=1)[0]

    x, expected = jnp.array([-1.0, 4]), (np.array([-1, 2]), np.array([1, 0.25]))
    self.assert_close(jax.vmap(jax.value_and_grad(root))(x), expected)
    self.assert_close(jax.value_and_grad(root)(-1.0), (-1, 1))
    for f in (jax.vmap(root), inside):
      self.assert_close(
        (f(x), jax.grad(lambda x, f=f: f(x).sum())(x)), expected
      )

  def test_a_branch_not_taken_adds_no_nan_to_a_shared_weight(self):
    def loss(w):
      step = lambda h, x: (
        h + lax.cond(x[0] > 0, lambda: (w * jnp.sqrt(x)).sum(), lambda: 0.0),
        None,
      )
      return self.scan(step, 0.0, jnp.array([[-1.0] * 32, [4.0] * 32]))[0]

    self.assert_close(jax.grad(loss)(3.0), 64)

  def test_custom_rules_are_kept(self):
    loss = lambda h: self.scan(
      lambda h, _: (2 * _halves_gradient(h), None), h, length=3
    )[0]
    self.assert_close(jax.value_and_grad(loss)(1.0), (8, 1))
    self.assert_close(jax.grad(jax.checkpoint(loss))(1.0), 1)
    tripled = jax.custom_jvp(lambda x: x)
    tripled.defjvp(lambda p, t: (p[0], 3 * t[0]))
    loss = lambda h: self.scan(lambda h, _: (tripled(h), None), h, length=2)[0]
    self.assert_close(
      (jax.grad(loss)(1.0), jax.jvp(loss, [1.0], [1.0])[1]), (9, 9)
    )
    loss = lambda h: self.scan(
      lambda h, _: (h * lax.stop_gradient(h), None), h, length=2
    )[0]
    self.assert_close(jax.grad(loss)(2.0), 8)

  def test_an_unused_output_adds_no_nan(self):
    step = lambda h, x: (h * x, jnp.sqrt(h * x))
    loss = lambda xs: self.scan(step, 1.0, xs)[0]
    for f in (loss, jax.jit(loss), jax.checkpoint(loss)):
      self.assert_close(jax.grad(f)(jnp.array([0.0, 2])), np.array([2, 0]))

  def test_an_unused_carry_or_a_constant_operand_adds_no_nan(self):
    def loss(xs):
      step = lambda c, x: (
        (c[0] * x, jnp.sqrt(c[0] * x + c[1]), jnp.sqrt(c[2])),
        c[2],
      )
      (product, _, _), roots = self.scan(step, (1.0, 0.0, 0.0), xs)
      return product + roots.sum()

    xs = jnp.array([0.0, 2])
    self.assert_close(jax.grad(loss)(xs), np.array([2, 0]))
    self.assert_close(jax.jacfwd(loss)(xs), np.array([2, 0]))


class KernelCasesTest(_Cases, util.ScanTestCase):
  implementation = backend.NAME

  @parameterized.parameters((1, 10**6), (1000, 1000), (10**6, 1))
  def test_a_shared_weights_gradient_does_not_drift(self, lanes, steps):
    def loss(w, xs):
      return self.scan(lambda h, x: (h + w * x, None), jnp.zeros(lanes), xs)[
        0
      ].sum()

    def by_product(w, xs):
      return self.scan(lambda _, x: (None, x[:, None] @ w), None, xs)[1].sum()

    xs = jnp.full((steps, lanes), 0.1)
    self.assert_close(jax.grad(loss)(1.0, xs), 1e5, rtol=1e-4)
    self.assert_close(
      jax.grad(by_product)(jnp.ones(1), xs), np.array([1e5]), rtol=1e-4
    )

  @parameterized.parameters((1000, 1000), (8, 4000), (2, 50_000))
  @backend.cpu_only
  def test_a_large_weights_gradient_does_not_drift_in_inner_loops(
    self, outer, inner
  ):
    def loss(w, xs):
      def step(h, x):
        return h * x[0], jnp.where(h > 0, h, 0) @ w

      def block(h, xs):
        h, ys = lax.scan(step, h, xs)
        return h, ys.sum() / 10

      return self.scan(block, jnp.ones((2, 32)), xs)[1].sum()

    xs = jnp.ones((outer, inner, 1))
    self.assert_close(
      jax.jit(jax.grad(loss))(jnp.ones((32, 32)), xs),
      np.full((32, 32), outer * inner / 5),
      rtol=1e-4,
    )

  def test_an_accumulators_terms_are_computed_before_they_are_summed(self):
    steps = 100_000
    a = jnp.full((steps, 4), 256.0)
    total = lambda term, *xs: self.scan(
      lambda c, x: (c + term(*x), None), jnp.zeros((), "f"), xs
    )[0]
    gaps = total(lambda a, b: b.sum() - a.sum(), a, a.at[:, 0].add(2**-13))
    self.assert_close(gaps, steps * 2**-13, rtol=1e-5)
    scaled = total(lambda x: x.sum() / 2.0**40, a * 2.0**110)
    self.assert_close(scaled, steps * 2.0**80, rtol=1e-5)

  @backend.cpu_only
  def test_long_sums_within_a_step_do_not_drift(self):
    step = lambda h, x: (x * h / 2, (x.sum(), (h + 1) @ x, jnp.cumsum(x)[-1]))
    sums = self.scan(step, jnp.zeros(10**6), jnp.full((2, 10**6), 0.1))[1]
    self.assert_close(sums, (np.full(2, 1e5),) * 3, rtol=1e-4)

  def test_accumulators_keep_their_types_arithmetic(self):
    count = lambda h, x: (h + x, None)
    ones = jnp.ones(1000, jnp.bfloat16)
    self.assert_close(self.scan(count, jnp.bfloat16(0), ones)[0], 256)
    large = np.full(100, 2**30 + 1, np.int32)
    self.assert_close(self.scan(count, np.int32(5), large)[0], 105)
    self.assert_close(
      self.scan(lambda h, _: (h + 2.5, None), 1.0, length=100)[0], 251
    )

  def test_a_product_with_two_readers_is_not_contracted(self):
    scores, k = jnp.array([[[1e14, 2e14]]]), np.float32(0.3)
    twice = lambda s: jnp.exp(s * k - (s * k).max())
    for f in (lambda s: jax.nn.softmax(s * k), twice):
      result = self.scan(lambda _, s, f=f: (None, f(s)), None, scores)[1]
      self.assert_close(result, np.array([[[0, 1]]]))

  @parameterized.parameters(itertools.product([1, 3, 48], [4, 24, 100]))
  def test_the_gradient_sees_the_forward_bits(self, lanes, size):
    """A rule that returns its input shows what the backward loop computed."""
    if backend.NAME == "gpu" and size == 100:
      self.skipTest("A GPU leaves large products to XLA.")

    @jax.custom_vjp
    def leak(value, port):
      return port

    leak.defvjp(
      lambda value, port: (port, value), lambda value, g: (None, value + 0 * g)
    )

    def run(ports, w, xs):
      def step(h, x):
        x, port = x
        mixed = jnp.tanh(h @ w + 0.7 * x) * h + x
        value = (mixed * x).sum(-1) + jnp.einsum("bn,bn->b", mixed, h) * 0.3
        return jax.nn.softmax(mixed), (value, leak(value, port))

      values, leaked = self.scan(step, xs[0], (xs, ports))[1]
      return leaked.sum(), values

    args = (
      jnp.zeros((40, lanes)),
      self.normal(size, size),
      self.normal(40, lanes, size),
    )
    backward, forward = jax.jit(jax.grad(run, has_aux=True))(*args)
    self.assert_close(backward, forward)
    self.assert_close(jax.jit(run)(*args)[1], forward)

  def test_an_extreme_is_compared_with_the_terms_that_it_came_from(self):
    def loss(w, xs):
      step = lambda h, x: (h + w * x, jnp.tanh(h * x).max())
      return self.scan(step, w, xs)[1].sum()

    args = jnp.ones(8), jnp.ones((5, 8))
    saved = jax.tree.leaves(jax.vjp(loss, *args)[1])
    terms = np.tanh(np.arange(1.0, 6))[:, None].repeat(8, 1)
    self.assertTrue(
      any(x.shape == (5, 8) and np.allclose(x, terms) for x in saved)
    )

  @backend.cpu_only
  def test_results_do_not_depend_on_the_threads(self):
    def run(w, xs):
      step = lambda h, x: (jax.nn.softmax(h @ w + x),) * 2
      return self.scan(step, xs[0], xs)

    args, results = (self.normal(20, 20), self.normal(50, 70, 20)), []
    for cores in (1, 2, 5, 64):
      with util.finely_divided(cores):
        results.append(jax.jit(lambda *a: run(*a))(*args))
    for result in results[1:]:
      self.assert_close(result, results[0])


class XlaCasesTest(_Cases, util.ScanTestCase):
  implementation = "xla"


if __name__ == "__main__":
  test_util.main()
