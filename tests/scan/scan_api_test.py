"""Errors, reports, caches and fallbacks of `scan`."""

import contextlib
import gc
import io
import os
import re
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src import native
from jax_ext._src.codegen.cpu import host
from jax_ext._src.scan import programs
from tests.helpers import test_util
from tests.scan import util


def _smooth(w, xs):
  def step(h, x):
    h = jnp.exp(w) * h + jnp.sin(x)
    return h, h

  return jax_ext.scan(step, jnp.zeros(xs.shape[1:]), xs)[1]


def _transforms(h, x):
  return jnp.fft.fft(h + x).real, h  # Refused here.


def _prints(h, x):
  jax.debug.print("{}", x[0])  # Refused here.
  return h + x, h


def _calls_back(h, x):
  return jax.pure_callback(np.add, h, h, x), h  # Refused here.


def _is_tiny(h, x):
  return h + x.astype(jnp.int4).astype(h.dtype), h  # Refused here.


@contextlib.contextmanager
def _compilations():
  events = []

  def listen(event, *_, **__):
    if "backend_compile" in event:
      events.append(event)

  jax.monitoring.register_event_duration_secs_listener(listen)
  try:
    yield events
  finally:
    jax.monitoring.unregister_event_duration_listener(listen)


class ErrorsTest(util.ScanTestCase):
  @parameterized.named_parameters(
    ("no_length", lambda h, x: (h, x), 0.0, None, {}),
    ("two_lengths", lambda h, x: (h, x), 0.0, (np.ones(2), np.ones(3)), {}),
    ("wrong_length", lambda h, x: (h, x), 0.0, np.ones(2), {"length": 3}),
    ("scalar_xs", lambda h, x: (h, x), 0.0, 1.0, {}),
    ("no_pair", lambda h, x: h, 0.0, np.ones(2), {}),
    ("carry_shape", lambda h, x: (jnp.ones(2), x), 0.0, np.ones(2), {}),
    ("carry_dtype", lambda h, x: (x, x), np.int32(0), np.ones(2), {}),
    ("carry_tree", lambda h, x: ([h], x), 0.0, np.ones(2), {}),
    ("not_an_array", lambda h, x: (h, x), "zero", np.ones(2), {}),
    ("not_callable", 3, 0.0, np.ones(2), {}),
    ("unroll", lambda h, x: (h, x), 0.0, np.ones(2), {"unroll": -1}),
    ("branches_on_data", lambda h, x: (h if x else -h, x), 0.0, np.ones(2), {}),
  )
  def test_bad_input_gets_jaxs_own_error(self, step, init, xs, options):
    errors = []
    for scan in (jax_ext.scan, lax.scan):
      with self.assertRaises(Exception) as caught:
        scan(step, init, xs, **options)
      errors.append((type(caught.exception), str(caught.exception)))
    self.assertEqual(*errors)

  def test_bad_options(self):
    step = lambda h, x: (h, x)
    with self.assertRaisesRegex(
      ValueError, r"scan: implementation='gpus' .*'cpu'"
    ):
      jax_ext.scan(step, 0, length=1, implementation="gpus")
    with self.assertRaisesRegex(TypeError, "scan: strict='no'"):
      jax_ext.scan(step, 0, length=1, strict="no")

  @parameterized.parameters(
    (_transforms, "fft"),
    (_prints, "debug_(print|callback)"),
    (_calls_back, "pure_callback"),
    (_is_tiny, "convert_element_type"),
  )
  def test_what_cannot_be_compiled(self, step, name):
    args = step, self.normal(3), self.normal(2, 3)
    with self.assertRaisesRegex(
      jax_ext.FusionError, f"{name} at .*strict=False"
    ) as caught:
      jax.eval_shape(lambda: jax_ext.scan(*args))
    file, line = re.search(r" at (\S+):(\d+) ", str(caught.exception)).groups()
    with open(file) as source:
      self.assertIn("# Refused here.", source.readlines()[int(line) - 1])

    lenient = lambda: jax_ext.scan(*args, strict=False)
    printed = [io.StringIO(), io.StringIO()]
    results = []
    for run, out in zip((lenient, lambda: lax.scan(*args)), printed):
      with contextlib.redirect_stdout(out):
        results.append(jax.block_until_ready(run()))
        jax.effects_barrier()
    self.assert_close(*results)
    self.assertEqual(printed[0].getvalue(), printed[1].getvalue())
    (op,) = jax_ext.explain(lenient).ops
    self.assertEqual(op.implementation, "xla")
    self.assertRegex(op.declined["cpu"], name)
    with self.assertRaisesRegex(
      ValueError, f"implementation='cpu' cannot .*{name}"
    ):
      jax_ext.scan(*args, strict=False, implementation="cpu")

  def test_refs_and_collectives_are_refused(self):
    ref = jax.new_ref(jnp.zeros(()))

    def writes(h, x):
      ref[...] += x
      return h, None

    with self.assertRaisesRegex(jax_ext.FusionError, "scan_api_test.py"):
      jax_ext.scan(writes, 0.0, jnp.ones(3))
    jax_ext.scan(writes, 0.0, jnp.ones(3), strict=False)
    self.assertEqual(ref[...], 3)
    talks = lambda xs: jax_ext.scan(lambda h, x: (lax.psum(x, "i"), h), 0.0, xs)
    with self.assertRaisesRegex(jax_ext.FusionError, "psum"):
      jax.vmap(talks, axis_name="i")(jnp.ones((2, 3)))

  def test_a_step_past_the_limit_is_refused_without_inlining_it_all(self):
    function = jax.jit(jnp.sin)
    for _ in range(40):  # 2**40 equations in all.
      function = jax.jit(lambda x, f=function: f(f(x)))
    with self.assertRaisesRegex(
      jax_ext.FusionError, f"limit of {programs.MAX_EQUATIONS}"
    ):
      jax.eval_shape(
        lambda: jax_ext.scan(lambda h, _: (function(h), None), 1.0, length=2)
      )


class ReportTest(util.ScanTestCase):
  def test_explain_gives_lanes_hoisting_and_what_is_saved(self):
    args = self.normal(8), self.normal(50, 4, 8)
    report = jax_ext.explain(jax.grad(lambda *a: _smooth(*a).sum()), *args)
    forward, backward = report.ops
    self.assertEqual((forward.name, forward.implementation), ("scan", "cpu"))
    self.assertIn("step: 50 steps", str(forward))
    self.assertIn("lanes: 4 x 8", str(forward))
    self.assertIn("hoisted: 1 operation before the loop", str(forward))
    self.assertIn(
      "saved for the gradient: 6400 bytes in float32[50, 4, 8]", str(forward)
    )
    self.assertIn("transpose(jvp(step))", str(backward))

  def test_a_linear_loop_saves_nothing(self):
    gradient = jax.value_and_grad(lambda *a: _smooth(*a).sum(), 1)
    self.assertNotIn(
      "saved", str(jax_ext.explain(gradient, 0.5, self.normal(9)))
    )

  def test_a_loop_left_to_xla_is_reported_under_grad(self):
    loss = lambda h: jax_ext.scan(
      _transforms, h, jnp.ones((2, 3)), strict=False
    )[0][0]
    report = jax_ext.explain(jax.jit(jax.value_and_grad(loss)), jnp.ones(3))
    self.assertEqual([op.implementation for op in report.ops], ["xla", "xla"])

  def test_a_scan_over_large_layers_is_left_to_xla(self):
    run = lambda h, ws: jax_ext.scan(lambda h, w: (h @ w, None), h, ws)
    for rows, size, expected in (
      (4, 512, "xla"),
      (4, 64, "cpu"),
      (1, 512, "cpu"),
    ):
      shapes = (rows, size), (9, size, size)
      types = [jax.ShapeDtypeStruct(shape, "f") for shape in shapes]
      self.assert_runs_on(expected, run, *types)

  def test_explain_names_what_ties_lanes_together(self):
    run = lambda x: jax_ext.while_loop(lambda y: (y > 1).any(), jnp.sqrt, x)
    report = str(jax_ext.explain(run, self.normal(64)))
    self.assertIn("an `any` at each step ties 64 lanes together", report)

  def test_the_switch_prints_each_pass(self):
    printed = io.StringIO()
    with mock.patch.dict(os.environ, JAX_EXT_PRINT_PASSES="1"):
      with contextlib.redirect_stderr(printed):
        jax.jit(lambda *a: _smooth(*a)).lower(self.normal(3), self.normal(5, 3))
    passes = re.findall("^=== After (.*)", printed.getvalue(), re.MULTILINE)
    # JAX 0.10 traces with no mesh and lowers with an empty one. Its caches tell
    # the two apart, so the first passes run twice.
    if jax.__version_info__ < (0, 11):
      passes = list(dict.fromkeys(passes))
    self.assertEqual(
      passes,
      """translate sink_sums unify_axes share_exponentials predicate
      forward_copies matmuls
      partition vectorise group_lanes bufferize use_results chunk schedule share
      prefetch outline allocate entries""".split(),
    )

  def test_code_does_not_grow_with_the_length_or_the_lanes(self):
    def size(steps, lanes):
      xs = jax.ShapeDtypeStruct((steps, lanes), jnp.float32)
      gradient = jax.grad(lambda *a: _smooth(*a).sum(), (0, 1))
      return len(jax.jit(gradient).lower(0.5, xs).as_text())

    self.assertLess(size(10**6 + 1, 10**5 + 1), 2 * size(1001, 1001))


class CacheTest(util.ScanTestCase):
  def test_a_repeated_eager_call_does_not_compile(self):
    def run(scale):
      table, number = jnp.full(4, scale), jnp.float32(scale)
      inner = jax.jit(lambda h: h * table)

      def loss(xs):
        def step(h, x):
          h = lax.cond(x[0] > 0, inner, lambda h: h + table, h)
          return jax.nn.relu(h * number + x), None

        return util.scan(step, jnp.ones(4), xs)[0].sum()

      return jax.value_and_grad(loss)(jnp.ones((2, 4)))

    run(1.0)
    with _compilations() as events:
      value, gradient = run(2.0)
    self.assertEmpty(events)
    self.assert_close((value, gradient[:, 0]), (84, np.array([4, 1])))

  def test_steps_that_differ_in_a_number_are_not_confused(self):
    run = lambda c: util.scan(lambda h, _: (1 / (h * c), None), 1.0, length=1)[
      0
    ]
    self.assert_close(
      [run(c) for c in (0.0, -0.0, 2.0)], [np.inf, -np.inf, 0.5]
    )

  def test_a_change_in_what_the_step_reads_is_seen(self):
    class Cell:
      w = jnp.array([2.0, 2])

      def __call__(self, h, _):
        return self.w * h, None

    cell, h = Cell(), jnp.array([1.0, 2])
    run = lambda: jax_ext.scan(cell, h, length=1)[0]
    self.assert_close(run(), np.array([2, 4]))
    cell.w = jnp.array([3.0, 3])
    self.assert_close(run(), np.array([3, 6]))

    def loss(w):
      cell.w = w
      return run().sum()

    self.assert_close(jax.grad(loss)(h), h)

  def test_kernels_are_freed_with_their_executables(self):
    def loaded():
      gc.collect()
      return native.module("cpu").loaded_kernels()

    jax.clear_caches()
    before = loaded()
    compiled = (
      jax.jit(lambda *a: _smooth(*a)).lower(0.5, self.normal(5)).compile()
    )
    jax.block_until_ready(compiled(0.5, self.normal(5)))
    self.assertEqual(loaded(), before + 1)
    del compiled
    self.assertEqual(loaded(), before)
    jax.block_until_ready(_smooth(0.5, self.normal(5)))
    self.assertEqual(loaded(), before + 1)
    jax.clear_caches()
    self.assertEqual(loaded(), before)

  def test_without_the_generator_xla_gives_the_same(self):
    args = self.normal(3) - 2, self.normal(30, 3)
    gradient = lambda: jax.jit(
      jax.grad(lambda *a: (_smooth(*a) ** 2).sum(), (0, 1))
    )
    expected = gradient()(*args)
    with mock.patch.object(host, "unavailable", lambda: "it is away"):
      text = gradient().lower(*args).compile().as_text()
      self.assertNotIn("jax_ext_generated", text)
      self.assertLessEqual(text.count(" while("), 2)  # No second forward loop.
      self.assert_near(gradient()(*args), expected, 1e-5)


if __name__ == "__main__":
  test_util.main()
