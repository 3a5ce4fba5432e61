"""Branches in a step, and steps that cost only what they touch."""

import functools
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import rnn
from jax_ext._src.codegen import ir
from jax_ext._src.codegen import pipeline
from tests.codegen import backend
from tests.helpers import test_util
from tests.scan import util

_ROWS = 500


def _write(table, at, x):
  return table.at[at].set(table[at - 1] * x)


def _add(table, at, x):
  return table.at[jnp.stack([at, at, at // 2])].add(x)


def _cond(table, at, x):
  return lax.cond(at % 3 > 0, _write, lambda table, *_: table, table, at, x)


def _either(table, at, x):
  return lax.switch(
    at % 3, [_write, _add, lambda table, *_: table], table, at, x
  )


def _where(table, at, x):
  return jnp.where(at % 3 > 0, _write(table, at, x), table)


def _repeated(table, at, x):
  return lax.fori_loop(0, 3, lambda n, table: _cond(table, at + n, x), table)


def _until(table, at, x):
  step = lambda s: (s[0] + 1, _write(s[1], at + s[0], x))
  goes_on = lambda s: s[0] < at % 3
  return jax_ext.while_loop(goes_on, step, (0, table), max_steps=2)[1]


def _filled(update, scan, table, places, xs):
  return scan(lambda table, x: (update(table, *x), None), table, (places, xs))[
    0
  ]


def _nests(function, *args):
  """Returns the nests of a function's CPU kernels."""
  with mock.patch.object(pipeline, "allocate", wraps=pipeline.allocate) as spy:
    jax.jit(lambda *args: function(*args)).lower(*args)
  return [call.args[0] for call in spy.call_args_list]


class BranchTest(util.ScanTestCase):
  @parameterized.product(lanes=[None, 3, 50], size=[3, 40])
  def test_values_and_gradients(self, lanes, size):
    def function(scan, w, h, choices):
      branches = [
        lambda h: h,
        lambda h: jnp.tanh(w @ h),
        lambda h: jnp.sin(jnp.exp(jnp.cos(h)) * w[0]),
      ]
      step = lambda h, n: (lax.switch(n, branches, h),) * 2
      run = lambda h, choices: scan(step, h, choices)[1]
      return (jax.vmap(run) if lanes else run)(h, choices)

    first = (lanes,) if lanes else ()
    choices = self.rng.choice(np.int32([-1, 0, 0, 0, 1, 2, 5]), (*first, 9))
    w, h = self.normal(size, size) / size, self.normal(*first, size)
    with util.finely_divided(2):
      self.check_with_gradients(function, w, h, choices)

  def test_a_branch_that_is_not_taken_adds_no_nan_to_a_gradient(self):
    def function(scan, xs):
      root = lambda x: jnp.sin(jnp.sqrt(x)) + jnp.log(x)
      step = lambda h, x: (h + lax.cond(x > 0, root, jnp.abs, x) * h / 9, None)
      return jax.vmap(lambda xs: scan(step, xs[0], xs)[0])(xs)

    self.check_with_gradients(function, self.normal(40, 6))

  def test_each_branch_multiplies_by_its_own_matrix(self):
    def function(scan, a, b, h):
      times = lambda w: lambda h: jnp.tanh(h @ w / 6)
      step = lambda h, n: (lax.cond(n % 3 == 0, times(a), times(b), h), h)
      return scan(step, h, jnp.arange(9))

    self.check_with_gradients(
      function, *self.normal(2, 40, 40), self.normal(40)
    )

  def test_jacfwd_keeps_an_inner_loops_values_unmapped(self):
    step = lambda h, _: (lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), h), None)
    function = lambda scan, h: scan(step, h, length=3)[0]
    self.check(function, self.normal(3), transform=jax.jacfwd)


class InPlaceTest(util.ScanTestCase):
  def assert_no_step_passes_over_the_table(self, function, *args):
    if backend.NAME != "cpu":
      return
    for nest in _nests(function, *args):
      for op, path in nest.paths.items():
        in_a_step = any(
          isinstance(x, ir.LoopAxis) for x in ir.serial_axes(path)
        )
        if in_a_step and not isinstance(op, ir.Empty):
          sizes = [axis.size for axis in ir.inner_axes(op.axes)]
          self.assertNotIn(_ROWS, sizes, f"{op} in\n{nest}")

  def arguments(self, dtype, *lanes):
    places = self.rng.integers(0, _ROWS, (*lanes, 7), np.int32)
    shapes = (*lanes, _ROWS), places.shape
    table, xs = (self.rng.integers(-3, 4, x).astype(dtype) for x in shapes)
    return table, places, xs

  @parameterized.product(
    update=[_write, _add, _cond, _either, _where, _repeated, _until],
    dtype=[np.float32, jnp.bfloat16, np.complex64],
  )
  def test_updates(self, update, dtype):
    self.sample_one_in(2)
    function = functools.partial(_filled, update)
    for transform, lanes in (lambda f: f, ()), (jax.vmap, (2,)):
      args = self.arguments(dtype, *lanes)
      self.check(function, *args, transform=transform)
      ours = transform(functools.partial(function, util.scan))
      self.assert_no_step_passes_over_the_table(ours, *args)

  @parameterized.product(
    update=[_write, _cond, _either, _where, _repeated],
    dtype=[np.float32, jnp.bfloat16, np.complex64],
  )
  def test_gradients(self, update, dtype):
    self.sample_one_in(4)

    def function(scan, table, places, xs):
      loss = lambda *a: _filled(update, scan, a[0], places, a[1]).real.sum()
      return jax.grad(loss, (0, 1))(table, xs)

    for transform, lanes in (lambda f: f, ()), (jax.vmap, (2,)):
      args = self.arguments(dtype, *lanes)
      self.check(function, *args, transform=transform)
      ours = transform(functools.partial(function, util.scan))
      self.assert_no_step_passes_over_the_table(ours, *args)

  @parameterized.parameters(
    lambda a, n: jnp.where(
      n > 0,
      (a := jnp.where(jnp.arange(100) < 50, a, lax.stop_gradient(a)))
      .at[n]
      .set(0.0),
      a,
    ),
    lambda a, n: jnp.where(
      n < 2, a.at[n + 98].set(0.0, mode="promise_in_bounds"), a
    ),
    lambda a, n: jnp.where(
      n > 0, a.at[n * jnp.arange(3)].set(0.0, unique_indices=True), a
    ),
  )
  def test_a_guarded_write_keeps_its_gradient(self, update):
    def function(scan, a):
      with jax.numpy_dtype_promotion("strict"):
        return scan(lambda a, n: (update(a, n), None), a, jnp.arange(4))[0]

    self.check_with_gradients(function, self.normal(100))

  @parameterized.parameters(False, True)
  def test_a_step_that_skips_a_branch_adds_nothing_to_its_gradient(self, flip):
    def function(scan, w, h):
      cases = [lambda h: jnp.tanh(h * w.sum(1) + w[:, 0]), lambda h: h]
      step = lambda h, n: (lax.switch(n, cases[:: 1 - 2 * flip], h), None)
      return scan(step, h, jnp.arange(7) % 2)[0].sum()

    args = self.normal(_ROWS, 3), self.normal(_ROWS)
    self.check_with_gradients(function, *args)
    gradient = jax.grad(functools.partial(function, util.scan))
    for nest in _nests(gradient, *args):
      for op, path in nest.paths.items():
        if isinstance(op, ir.Accumulate) and ir.loop_axes(op.axes):
          self.assertTrue(
            any(isinstance(x, ir.Conditional) for x in path), nest
          )

  def test_a_rare_change_of_all_of_a_carry_costs_nothing_otherwise(self):
    step = lambda h, n: (lax.cond(n == 2, lambda: 2 * h, lambda: h), None)
    function = lambda scan, h: scan(step, h, jnp.arange(5))[0]
    self.check(function, self.normal(_ROWS))
    for nest in _nests(
      functools.partial(function, util.scan), self.normal(_ROWS)
    ):
      for op, path in nest.paths.items():
        if ir.loop_axes(op.axes) and ir.inner_axes(op.axes):
          self.assertTrue(ir.is_dynamic(ir.serial_axes(path)), nest)

  @backend.cpu_only
  @parameterized.parameters(np.float32, jnp.bfloat16, np.complex64)
  def test_a_donated_table_is_never_copied(self, dtype):
    function = functools.partial(_filled, _cond, util.scan)
    args = self.arguments(dtype)
    (nest,) = _nests(function, *args)
    self.assertNotIn(_ROWS, [loop.axis.size for loop in nest.loops])
    compiled = jax.jit(function, donate_argnums=0).lower(*args).compile()
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, _ROWS)

  def test_the_callers_table_keeps_its_values(self):
    table, places, xs = map(jnp.asarray, self.arguments(np.float32))
    before = np.array(table)
    run = jax.jit(lambda x: (_filled(_add, util.scan, x, places, xs), x + 0))
    self.assert_close((run(table)[1], table), (before, before))


@backend.cpu_only
class ResourcesTest(util.ScanTestCase):
  def test_a_chunked_loss_holds_few_steps_logits(self):
    step = lambda w: lambda t, x: (t + jax.nn.logsumexp(x @ w, -1).sum(), None)
    loss = lambda w, x: util.scan(jax.checkpoint(step(w)), 0.0, x)[0]
    types = (
      jax.ShapeDtypeStruct(x, "f4") for x in [(64, 32_000), (16, 512, 64)]
    )
    for op in jax_ext.explain(jax.value_and_grad(loss), *types).ops:
      megabytes = float(op.details[-1 - ("saved" in str(op))].split()[1])
      self.assertLess(megabytes * 1e6, 3 * 4 * 512 * 32_000)

  def test_xla_dispatches_long_calls_asynchronously(self):
    """Its CPU client does so for programs that count 1,000 operations."""

    def operations(function, *args):
      return jax.jit(function).lower(*args).compile().cost_analysis()["flops"]

    step = lambda h, _: (jnp.tanh(h), None)
    scan = lambda n: lambda h: util.scan(step, h, length=n)[0]
    until = lambda h: util.while_loop(lambda h: h[0] > 0, jnp.tanh, h)
    self.assertGreater(operations(scan(500_000), jnp.ones(4096)), 1000)
    self.assertGreater(operations(until, jnp.ones(4096)), 1000)
    self.assertLess(operations(scan(10), jnp.ones(4096)), 1000)
    params = rnn.init(jax.random.key(0), "gru", 256, 256)
    apply = lambda *a: rnn.apply(*a, implementation="cpu")[0]
    self.assertGreater(
      operations(apply, params, jnp.ones((2, 5000, 256))), 1000
    )


if __name__ == "__main__":
  test_util.main()
