"""Loops inside a step, and the gradients that are made of them."""

import functools
import re
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.scan import blocking
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util
from tools.benchmarks import scan_cases


def _cell(scan, w, xs):
  def step(h, x):
    h = w * h / 4 + x
    return h, h * x

  return scan(step, xs[0], xs, reverse=len(xs) % 2 == 1)


class InnerLoopTest(util.ScanTestCase):
  @parameterized.product(ours=[False, True], lanes=[1, 37])
  def test_loops_in_sequence_and_in_each_other(self, ours, lanes):
    self.sample_one_in(3)

    def function(scan, w, xs):
      inner = scan if ours else lax.scan

      def deep(h, x):
        h = lax.fori_loop(0, 3, lambda i, h: jnp.sin(w * h + i), h + x)
        return h, h.sum()

      def step(h, x):
        h, sums = inner(deep, h, x)
        total, rows = inner(
          lambda c, r: (c + r * h, c * w), h / 2, x, reverse=True
        )
        fixed = lax.fori_loop(0, 2, lambda _, v: jnp.cos(v), w)
        return jnp.tanh(total + fixed), (sums, rows)

      return scan(step, xs[0, 0], xs)

    with util.finely_divided(3):
      self.check_with_gradients(
        function, self.normal(lanes) / 2, self.normal(18, 4, lanes)
      )

  @parameterized.parameters(0, 1, 5)
  def test_with_no_outer_carry(self, length):
    def function(scan, xs):
      running = lambda x: lax.scan(lambda h, x: (h * x, h), jnp.ones(3), x)
      return scan(lambda _, x: (None, running(x)), None, xs)[1]

    with util.finely_divided(2):
      self.check_with_gradients(function, self.normal(200, length, 3))

  def test_a_sum_of_lanes_at_each_inner_step(self):
    def inner(carry, _):
      h, total = carry
      return (h * 3 + 1, total * 2 + h.sum(dtype=h.dtype)), None

    def step(total, x):
      (_, total), _ = lax.scan(inner, (x, total), length=3)
      return total, total

    self.check(
      lambda scan, xs: scan(step, jnp.int32(0), xs),
      jnp.arange(4 * 64, dtype=jnp.int32).reshape(4, 64),
    )

  def test_code_does_not_grow_with_the_inner_length(self):
    def size(count):
      step = lambda h, _: (
        lax.fori_loop(0, count, lambda _, h: jnp.sin(h), h),
        h,
      )
      return len(
        jax.jit(lambda h: util.scan(step, h, length=5))
        .lower(jnp.ones(8))
        .as_text()
      )

    self.assertLess(size(10**6), 1.2 * size(10))

  def test_what_an_inner_step_cannot_hold_is_named(self):
    step = lambda h, _: (
      lax.fori_loop(0, 3, lambda _, h: jnp.fft.fft(h).real, h),
      None,
    )
    with self.assertRaisesRegex(
      jax_ext.FusionError, "fft at .*inner_loops_test"
    ):
      jax_ext.scan(step, jnp.ones(3), length=2)


class BlockedGradientTest(util.ScanTestCase):
  @backend.not_on_a_gpu
  def test_a_long_cheap_loop_saves_one_carry_in_sixteen(self):
    types = [
      jax.ShapeDtypeStruct(s, jnp.float32) for s in [(4096,), (1024, 4096)]
    ]
    loss = lambda *a: _cell(jax_ext.scan, *a)[1].sum()
    forward, _ = jax_ext.explain(jax.grad(loss), *types).ops
    self.assertIn("64 blocks of 16 steps", str(forward))
    self.assertIn("gradient: 1.0 MB in float32[64, 4096]", str(forward))

  @backend.cpu_only
  @parameterized.parameters(2048, 2039)
  def test_a_mamba_layer_stores_little_at_any_length(self, length):
    def loss(a, *xs):
      return jnp.square(scan_cases.mamba(jax.lax.scan, a, *xs)).mean()

    shapes = (1536, 16), *((length, 4, n) for n in (1536, 1536, 16, 16))
    types = [jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes]
    gradient = jax.jit(jax.grad(jax_ext.fuse_loops(loss), range(5)))
    memory = gradient.lower(*types).compile().memory_analysis()
    scratch = re.findall(
      r"scratch: (\S+) MB", str(jax_ext.explain(gradient, *types))
    )
    self.assertLess(
      memory.temp_size_in_bytes / 1e6 + sum(map(float, scratch)), 80
    )

  @parameterized.product(length=[17, 37], reverse=[False, True])
  def test_steps_that_are_left_over(self, length, reverse):
    def function(scan, w, xs):
      step = lambda h, x: (jnp.tanh(w * h + x), (h * x, h.sum()))
      return scan(step, xs[0], xs, reverse=reverse)

    self.enter_context(mock.patch.object(blocking, "_LARGE_BYTES", 0))
    self.enter_context(mock.patch.object(blocking, "_MIN_SAVED_BYTES", 0))
    self.enter_context(util.finely_divided(3))
    self.check_with_gradients(
      function, self.normal(70), self.normal(length, 3, 70)
    )

  @parameterized.product(
    length=[32, 45, 23],
    transform=[
      lambda g: g,
      lambda g: jax.grad(lambda *a: util.energy(g(*a)), (0, 1)),
      lambda g: lambda w, xs: jax.vmap(g, (None, 1))(w, xs),
      lambda g: lambda *a: jax.jvp(g, a, a),
    ],
  )
  def test_gradients(self, length, transform):
    self.sample_one_in(3)
    gradient = lambda f: transform(
      jax.grad(lambda *a: util.energy(f(*a)), (0, 1))
    )
    with (
      mock.patch.object(blocking, "_MIN_SAVED_BYTES", 0),
      mock.patch.object(blocking, "_MIN_STEP_BYTES", 1),
      util.finely_divided(3),
    ):
      self.check(
        _cell, self.normal(21), self.normal(length, 3, 21), transform=gradient
      )

  @backend.cpu_only
  def test_it_gives_the_forward_bits(self):
    args = self.normal(2048), self.normal(512, 2048)
    f = functools.partial(_cell, util.scan)
    plain, (blocked, _) = (
      jax.jit(f)(*args),
      jax.jit(lambda *a: jax.vjp(f, *a))(*args),
    )
    self.assertIn(
      "[32, 2048]", str(jax_ext.explain(lambda *a: jax.vjp(f, *a), *args))
    )
    np.testing.assert_array_equal(blocked[1], plain[1])

  @backend.cpu_only
  def test_blocks_with_steps_left_over_inside_a_loop_of_jaxs(self):
    def loss(scan, w, xs):
      run = lambda w: scan(lambda h, x: (jnp.tanh(h * w + x), None), xs[0], xs)
      return lax.scan(lambda w, _: run(w), w, None, 2)[0].sum()

    args = self.normal(40_000) / 3, self.normal(37, 40_000)
    gradient = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
    self.assert_near(
      gradient(util.scan, *args), gradient(lax.scan, *args), 1e-5
    )


if __name__ == "__main__":
  test_util.main()
