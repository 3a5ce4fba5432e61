"""The GPU back end's code, as XLA and ptxas take it with no GPU."""

import concurrent.futures
import functools
import re
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import fused
from jax_ext import nn
from jax_ext import prims
from jax_ext._src import compat
from jax_ext._src import diagnostics
from jax_ext._src.codegen.gpu import call
from tests.codegen import backend
from tests.fused import cases
from tests.helpers import test_util
from tests.helpers.h100 import h100
from tools.benchmarks import fused_cases
from tools.benchmarks import scan_cases

_ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_120")

scan = functools.partial(jax_ext.scan, implementation="gpu")


def _type(*shape, dtype=np.float32):
  return jax.ShapeDtypeStruct(shape, dtype)


def _training(function):
  def gradient(*args):
    loss = lambda *args: jnp.square(function(*args)).mean()
    return jax.grad(loss, range(len(args)))(*args)

  return gradient


class Base(test_util.TestCase):
  def setUp(self):
    super().setUp()
    h100.require_compiler(mosaic=False)

  def lower(self, function, *args, model="H100"):
    """Returns the lowered function, and its kernels' PTX and sizes."""
    with mock.patch.object(compat, "ptx_call", wraps=compat.ptx_call) as spy:
      lowered = jax.jit(function).lower(*h100.place(args, model))
    calls = [
      x.args
      for x in spy.call_args_list
      if "ld." in x.args[1] or "st." in x.args[1]
    ]
    self.assertNotEmpty(calls)
    return lowered, [
      (ptx, blocks, threads) for _, ptx, blocks, threads, *_ in calls
    ]

  def compile(self, function, *args, model="H100", may_spill=False):
    """Returns the compiled function and its PTX, which every GPU must take."""
    lowered, kernels = self.lower(function, *args, model=model)
    jobs = [(ptx, name) for ptx, *_ in kernels for name in _ARCHITECTURES]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
      assembled = list(pool.map(h100.ptxas, *zip(*jobs)))
    for (_, name), kernel in zip(jobs, assembled):
      self.assertTrue(
        may_spill or not kernel.spilled_bytes, (name, kernel.ptxas_log)
      )
    for (*_, threads), kernel in zip(
      kernels, assembled[:: len(_ARCHITECTURES)]
    ):
      self.assertLessEqual(threads * kernel.registers, 65_536)
    compiled = lowered.compile()
    self.assertNotIn(" while(", compiled.as_text())
    self.assertEqual(backend.launches(compiled.as_text()), len(kernels))
    return compiled, [ptx for ptx, *_ in kernels]


class ScanTest(Base):
  @parameterized.parameters(*scan_cases.CASES)
  def test_the_benchmarks_loops(self, name):
    case = scan_cases.CASES[name]
    args = [_type(*shape) for shape in case.shapes]
    function = functools.partial(case.function, scan)
    _, forward = self.compile(function, *args, model="A100")
    self.assertLen(forward, 1)
    _, training = self.compile(_training(function), *args)
    # A third kernel may finish the sums across lanes.
    self.assertBetween(len(training), 2, 3)
    automatic = _training(functools.partial(case.function, jax_ext.scan))
    self.assert_runs_on("gpu", automatic, *h100.place(args))
    for model, f in ("H100", function), ("A100", _training(function)):
      text = jax.jit(f).lower(*h100.place(args, model)).compile().as_text()
      self.assertNotIn(" while(", text)

  def test_a_product_that_is_large_only_for_its_batch_gets_threads(self):
    function = functools.partial(scan_cases.CASES["hmm"].function, jax_ext.scan)
    args = h100.place([_type(8, 8), _type(100, 4096, 8)])
    self.assert_runs_on("gpu", _training(function), *args)

  def test_loads_run_several_steps_ahead(self):
    step = lambda h, x: (0.5 * h + x,) * 2
    _, (ptx,) = self.compile(
      lambda xs: scan(step, xs[0] * 0, xs)[1], _type(999, 4096)
    )
    self.assertGreater(ptx.partition("st.global")[0].count("ld.global"), 8)
    self.assertNotIn(".local", ptx)

  def test_large_products_stay_in_xlas_loop_and_are_hoisted(self):
    def loss(weights, xs):
      def step(h, x):
        return (jnp.tanh(h @ weights[0] + x @ weights[1]),) * 2

      return jax_ext.scan(step, xs[0], xs)[1].sum()

    args = h100.place(([_type(256, 256)] * 2, _type(100, 32, 256)))
    gradient = jax.grad(loss, (0, 1))
    forward, backward = jax_ext.explain(gradient, *args).ops
    self.assertEqual(forward.implementation, "xla")
    self.assertIn("large products", forward.declined["gpu"])
    self.assertIn("1 before the loop, 0 after", str(forward.details))
    self.assertIn("0 before the loop, 3 after", str(backward.details))
    compiled = jax.jit(gradient).lower(*args).compile()
    # A weight's gradient at each step would be 26 MB.
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 25e6)
    with self.assertRaisesRegex(ValueError, "'gpu' cannot run.*large products"):
      step = lambda w: lambda h, _: (h @ w, None)
      jax.jit(lambda w, h: scan(step(w), h, length=9)).lower(
        args[0][0], args[0][1]
      )

  @parameterized.parameters((1000, "XLA spreads"), (100_000, "a lane needs"))
  def test_wide_steps_with_no_lanes_are_left_to_xla(self, width, reason):
    step = lambda h, _: (jax.nn.softmax(h), None)
    function = lambda h: jax_ext.scan(step, h, length=9)
    (op,) = jax_ext.explain(function, *h100.place([_type(width)])).ops
    self.assertIn(reason, op.declined["gpu"])


class FusedTest(Base):
  @parameterized.parameters(*fused_cases.cases(4096))
  def test_the_benchmarks_regions(self, name):
    case = fused_cases.cases(4096, "gpu")[name]
    compiled, _ = self.compile(case.ours, *case.types)
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 10e6)

  @parameterized.parameters(1, 33, 768, 16_384, 50_257)
  def test_masked_softmax_with_dropout_at_any_width(self, width):
    def function(x, mask, seed):
      y = jax.nn.softmax(jnp.where(mask, x.astype("float32"), -np.inf))
      return jnp.where(prims.random(seed, x.shape) < 0.1, 0, y).astype(x.dtype)

    x = _type(512, width, dtype=jnp.bfloat16)
    args = x, x.update(dtype=bool), cases.SEED
    compiled, kernels = self.compile(fused(function), *args, model="A100")
    self.assertLen(kernels, 1)
    self.assertNotRegex(compiled.as_text(), r" (fusion|copy)\(")
    self.assertEqual(compiled.memory_analysis().temp_size_in_bytes, 0)

  @parameterized.parameters(np.float32, jnp.bfloat16)
  def test_a_row_is_read_once_16_bytes_at_a_time(self, dtype):
    region = fused(lambda x: jax.nn.softmax(x.astype("float32")).astype(dtype))
    _, ((ptx, _, threads),) = self.lower(
      region, _type(512, 16_384, dtype=dtype)
    )
    accesses = re.findall(r"\b(ld|st)\.global(\S*)", ptx)
    count = 16_384 * np.dtype(dtype).itemsize // 16 // threads
    self.assertEqual(
      [kind for kind, _ in accesses], ["ld"] * count + ["st"] * count
    )
    for _, form in accesses:
      self.assertRegex(form, r"v4\.[bfu]32|v2\.[bu]64")

  def test_weight_gradients_gather_in_registers(self):
    x, w = _type(40_960, 1024), _type(1024)
    compiled, (main, _) = self.compile(fused(cases.layer_norm_vjp), x, w, w, x)
    self.assertNotIn(".local", main)
    self.assertLess(
      compiled.memory_analysis().temp_size_in_bytes, x.size * 4 // 32
    )

  def test_a_long_row_spreads_over_the_device(self):
    _, ((_, blocks, _), _) = self.lower(fused(jnp.max), _type(4096, 4096))
    self.assertGreater(blocks, 256)

  def test_every_operation_rounds_as_it_should(self):
    def function(x):
      return jnp.sqrt(x) / x + (x * 1e14 - (x * 1e14).max())

    _, ((ptx, *_),) = self.lower(fused(function), _type(8, 100))
    # Without an explicit rounding mode, ptxas could contract them still.
    found = re.findall(r"\b(?:fma|mul|div|sqrt)[.\w]*f32", ptx)
    self.assertCountEqual(
      set(found), ["mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"]
    )

  def test_every_operation_and_dtype(self):
    def function(arrays, seed):
      results = [cases.exact_operations(x, x + 1) for x in arrays]
      results += [f[0](x) for f in cases.FUNCTIONS for x in arrays[:2]]
      results += [(x.max(-1), x.prod(-1), x.argmin(-1)) for x in arrays]
      results += [prims.fma(x, x, x) for x in arrays[:4]]
      normal = prims.random(seed, (9, 200), "randn", "float64")
      return results, normal, prims.randint(seed, (9, 200), 0, 7, "int64")

    with jax.enable_x64():
      dtypes = "float32 float64 bfloat16 float16 int8 uint32 int64".split()
      arrays = [_type(9, 200, dtype=jnp.dtype(t)) for t in dtypes]
      self.compile(fused(function), arrays, cases.SEED, may_spill=True)

  def test_a_donated_argument_is_overwritten(self):
    case = fused_cases.cases(1024)["AdamW, donated"]
    step = jax.jit(case.ours, donate_argnums=(0, 1, 2))
    compiled = step.lower(*h100.place(case.types)).compile()
    self.assertEqual(compiled.memory_analysis().temp_size_in_bytes, 0)


class ChoiceTest(Base):
  def setUp(self):
    super().setUp()
    diagnostics.warn_once.cache_clear()
    (self.x,) = h100.place([_type(8, 100)])

  def test_a_region_opts_in_but_nn_waits_to_be_asked(self):
    self.assert_runs_on("gpu", fused(jax.nn.softmax), self.x)
    self.assert_runs_on(
      "gpu", lambda x: nn.softmax(x, implementation="gpu"), self.x
    )
    with self.assertWarnsRegex(UserWarning, "pass implementation='gpu'"):
      self.assert_runs_on("xla", nn.softmax, self.x)

  def test_older_gpus_warn_and_use_xla(self):
    (x,) = h100.place([_type(8, 100)], model="V100")
    (op,) = jax_ext.explain(fused(jnp.exp), x).ops
    self.assertIn(
      "compute capability 7.5 or later, not 7.0", op.declined["gpu"]
    )
    with self.assertWarnsRegex(UserWarning, "XLA runs regions on cuda"):
      jax.jit(fused(jnp.exp)).lower(x)

  def test_a_jax_that_lacks_the_call_is_declined(self):
    # A CPU's XLA knows no such target.
    reason = call.declines_device(jax.devices("cpu")[0])
    self.assertRegex(
      reason, f"{re.escape(compat.PTX_CALL)}, which JAX .* refuses"
    )

  def test_more_blocks_than_a_gpu_takes_are_refused(self):
    step = lambda h, _: (h + 1, None)
    function = lambda h: scan(step, h, length=3)[0]
    with self.assertRaisesRegex(ValueError, r"needs \d+ blocks"):
      jax.jit(function).lower(*h100.place([_type(2**20, 2**20, dtype=np.int8)]))


if __name__ == "__main__":
  test_util.main()
