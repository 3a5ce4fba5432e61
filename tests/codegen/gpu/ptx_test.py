"""The GPU back end's code, as XLA and ptxas take it with no GPU."""

import concurrent.futures
import contextlib
import functools
import re
from unittest import mock

from absl.testing import parameterized
import jax
from jax import lax
from jax.experimental import io_callback
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import fused
from jax_ext import nn
from jax_ext import prims
from jax_ext import rnn
from jax_ext._src import compat
from jax_ext._src import diagnostics
from jax_ext._src.codegen.gpu import call
from jax_ext._src.codegen.gpu import launch
from jax_ext._src.codegen.gpu import tiling
from tests.codegen import backend
from tests.fused import cases
from tests.helpers import test_util
from tests.helpers.h100 import h100
from tools.benchmarks import control_cases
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


def _adam(weights, means, variances, gradients):
  means = [0.9 * m + 0.1 * g for m, g in zip(means, gradients)]
  variances = [0.99 * v + 0.01 * g * g for v, g in zip(variances, gradients)]
  steps = [m / (jnp.sqrt(v) + 1e-8) for m, v in zip(means, variances)]
  return [w - 1e-3 * x for w, x in zip(weights, steps)], means, variances


def _with_arrays(op, count, implementation=None):
  """Returns a function whose one kernel has `count` arrays, and its operand."""

  def total(xs):
    while len(xs) > 1:
      xs = [
        functools.reduce(lax.add, xs[i : i + 2]) for i in range(0, len(xs), 2)
      ]
    return xs[0]

  def loop(xs):
    step = lambda h, x: (h * total(x), None)
    return jax_ext.scan(step, xs[0][0], xs, implementation=implementation)[0]

  if op == "scan":
    return loop, [_type(3, 1 << 17)] * (count - 2)
  return fused(total, implementation=implementation), [_type(64)] * (count - 1)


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
    self.sample_one_in(2)
    case = scan_cases.CASES[name]
    args = [_type(*shape) for shape in case.shapes]
    function = functools.partial(case.function, scan)
    _, forward = self.compile(function, *args, model="A100")
    self.assertLen(forward, 1)
    _, training = self.compile(_training(function), *args)
    # A third kernel may finish the sums across lanes.
    self.assertBetween(len(training), 2, 3)
    automatic = _training(functools.partial(case.function, jax_ext.scan))
    # What a gradient saves is chosen for the default back end.
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
      self.assert_runs_on("gpu", automatic, *h100.place(args))
    for model, f in ("H100", function), ("A100", _training(function)):
      text = jax.jit(f).lower(*h100.place(args, model)).compile().as_text()
      self.assertNotIn(" while(", text)

  @parameterized.parameters("Newton", "Fractal", "1,024 solves")
  def test_a_thread_takes_a_lane_of_a_while_loop(self, name):
    case = control_cases.cases()[name]
    _, (ptx,) = self.compile(case.ours, *map(jax.typeof, case.args))
    self.assertNotIn(".local", ptx)
    self.assertNotIn("shfl", ptx)

  def test_the_gradient_of_an_ensemble_of_solves(self):
    case = control_cases.cases()["1,024 solves, gradient"]
    _, kernels = self.compile(case.ours, *map(jax.typeof, case.args))
    self.assertLen(kernels, 2)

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

  @parameterized.parameters("lstm", "gru")
  def test_a_small_cells_weights_stay_in_registers(self, cell):
    params = jax.eval_shape(lambda: rnn.init(jax.random.key(0), cell, 64, 64))
    gradient = jax.grad(lambda *args: rnn.apply(*args)[0].sum())
    with jax.default_device(h100.device()):
      _, kernels = self.lower(gradient, params, _type(32, 128, 64))
    self.assertLen(kernels, 2)
    for ptx, blocks, _ in kernels:
      self.assertEqual(blocks, 32)
      self.assertNotIn(".local", ptx)
      self.assertEqual(h100.ptxas(ptx, "sm_90").spilled_bytes, 0)

  def test_a_step_that_divides_has_no_branch(self):
    step = lambda h, x: (jnp.tanh(h) / x + jax.nn.sigmoid(x),) * 2
    _, (ptx,) = self.compile(lambda xs: scan(step, xs[0], xs), _type(99, 64))
    self.assertNotRegex(ptx, r"(div|rcp)\.rn")

  def test_large_products_stay_in_xlas_loop_and_are_hoisted(self):
    def loss(weights, xs):
      def step(h, x):
        return (jnp.tanh(h @ weights[0] + x @ weights[1]),) * 2

      return jax_ext.scan(step, xs[0], xs)[1].sum()

    args = h100.place(([_type(512, 512)] * 2, _type(100, 16, 512)))
    gradient = jax.grad(loss, (0, 1))
    forward, backward = jax_ext.explain(gradient, *args).ops
    self.assertEqual(forward.implementation, "xla")
    self.assertIn("large products", forward.declined["gpu"])
    self.assertIn("1 before the loop, 0 after", str(forward.details))
    self.assertIn("0 before the loop, 1 after", str(backward.details))
    compiled = jax.jit(gradient).lower(*args).compile()
    # A weight's gradient at each step would be 105 MB.
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 25e6)
    with self.assertRaisesRegex(ValueError, "'gpu' cannot run.*large products"):
      step = lambda w: lambda h, _: (h @ w, None)
      jax.jit(lambda w, h: scan(step(w), h, length=9)).lower(
        args[0][0], args[0][1]
      )

  @parameterized.parameters((10, "xla"), (100_000, "gpu"))
  def test_long_rows_get_a_thread_each_only_if_they_are_many(self, rows, name):
    function = lambda xs: jax_ext.scan(
      lambda _, x: (None, x.cumsum()), None, xs
    )
    self.assert_runs_on(name, function, *h100.place([_type(rows, 8192)]))

  @parameterized.parameters(
    (1009 * 3, "XLA spreads"), (10**7, "a thread needs")
  )
  def test_wide_steps_with_no_lanes_are_left_to_xla(self, width, reason):
    step = lambda h, _: (jax.nn.softmax(h), None)
    function = lambda h: jax_ext.scan(step, h, length=9)
    (op,) = jax_ext.explain(function, *h100.place([_type(width)])).ops
    self.assertIn(reason, op.declined["gpu"])


class PrimsTest(Base):
  def lower(self, *args, **kwargs):
    lowered, kernels = super().lower(*args, **kwargs)
    # An op's `save` is also traced for the types of its residuals.
    return lowered, list(dict.fromkeys(kernels))

  def test_streams(self):
    on = dict(shape=(513, 1000), implementation="gpu")
    draw = lambda seed: (
      prims.random(seed, **on),
      prims.random(seed, mode="randn", **on),
      prims.randint(seed, low=3, high=1000, **on),
    )
    _, kernels = self.compile(draw, _type(2, dtype=np.uint32))
    self.assertLen(kernels, 3)

  @parameterized.parameters(
    (lambda x, **on: prims.prepare_softmax_online(x, 3, **on)[1],),
    (lambda x, **on: prims.prepare_softmax_online(x, 0, **on)[1],),
    (lambda x, **on: nn.max_pool(x, (3, 3), 2, "SAME", **on),),
  )
  def test_training(self, function):
    own = functools.partial(function, implementation="gpu")
    _, kernels = self.compile(_training(own), _type(32, 56, 56, 64))
    self.assertGreaterEqual(len(kernels), 2)


class FusedTest(Base):
  @parameterized.parameters(*fused_cases.cases(4096))
  def test_the_benchmarks_regions(self, name):
    self.sample_one_in(2)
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
      return jnp.sqrt(x) + (x * 1e14 - (x * 1e14).max())

    _, ((ptx, *_),) = self.lower(fused(function), _type(8, 100))
    # Without an explicit rounding mode, ptxas could contract them still.
    found = re.findall(r"\b(?:fma|mul|div|sqrt)[.\w]*f32", ptx)
    self.assertCountEqual(set(found), ["mul.rn.f32", "sqrt.rn.f32"])

  @parameterized.parameters(lax.shift_left, lax.shift_right_logical)
  def test_a_shift_reads_all_of_a_wide_count(self, shift):
    with jax.enable_x64():
      x = _type(1, dtype=np.int64)
      _, ((ptx, *_),) = self.lower(fused(shift), x, x)
    self.assertRegex(ptx, r"setp\.\w+\.u64\s+%p\d+, %rd\d+, 6[34];")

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

  @parameterized.parameters(
    (fused(jax.nn.softmax),),
    (nn.softmax,),
    (lambda x: prims.prepare_softmax_online(x, 1),),
  )
  def test_it_is_the_default(self, function):
    self.assert_runs_on("gpu", function, self.x)

  def test_a_large_window_is_declined(self):
    pool = lambda x: nn.max_pool(x.T, (65,), implementation="gpu")
    with self.assertRaisesRegex(ValueError, "65 positions.*limit is 64"):
      jax.jit(pool).lower(self.x)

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


class LimitsTest(Base):
  def setUp(self):
    super().setUp()
    diagnostics.warn_once.cache_clear()

  def assert_left_to_xla(self, reason, function, *args):
    args = h100.place(args)
    (op,) = jax_ext.explain(function, *args).ops
    self.assertEqual(op.implementation, "xla")
    self.assertRegex(op.declined["gpu"], reason)
    with (
      self.assertWarnsRegex(UserWarning, f"XLA runs regions.*{reason}")
      if op.name == "fused"
      else contextlib.nullcontext()
    ):
      self.assertNotIn(
        compat.PTX_CALL, jax.jit(function).lower(*args).as_text()
      )

  def assert_raises(self, reason, function, *args):
    with self.assertRaisesRegex(ValueError, f"'gpu' cannot run.*{reason}"):
      jax.jit(function).lower(*h100.place(args))

  @parameterized.product(op=("fused", "scan"), count=(544, 545))
  def test_ptxas_takes_a_kernel_of_many_arrays(self, op, count):
    _, ((ptx, *_),) = self.lower(*_with_arrays(op, count))
    self.assertLen(re.findall(r"\.param \.[ub]64", ptx), count)
    self.assertEqual(".version 8.1" in ptx, count > 544)
    for architecture in "sm_75", "sm_120":
      self.assertIn("Used", h100.ptxas(ptx, architecture).ptxas_log)

  def test_the_limits_are_those_of_ptxas(self):
    def empty_kernel(count):
      parameters = ", ".join(["ptr"] * count)
      text = f"define internal void @thread({parameters}) {{ ret void }}"
      return call._ptx("empty", text, count, 1)[1]

    for architecture in _ARCHITECTURES:
      h100.ptxas(empty_kernel(launch.MAX_ARRAYS), architecture)
    for ptx in (
      empty_kernel(launch.MAX_ARRAYS + 1),
      empty_kernel(545).replace(".version 8.1", ".version 8.0"),
    ):
      with self.assertRaisesRegex(AssertionError, "parameter"):
        h100.ptxas(ptx, "sm_75")

  def test_a_region_of_more_arrays_is_declined(self):
    function, xs = _with_arrays("fused", 4095)
    self.assert_runs_on("gpu", function, h100.place(xs))
    reason = "needs 4096 arrays, and a GPU takes 4095"
    self.assert_left_to_xla(reason, *_with_arrays("fused", 4096))
    self.assert_raises(reason, *_with_arrays("fused", 4096, "gpu"))

  def test_a_loop_has_the_same_limit(self):
    self.enter_context(mock.patch.object(launch, "MAX_ARRAYS", 20))
    function, xs = _with_arrays("scan", 20)
    self.assert_runs_on("gpu", function, h100.place(xs))
    self.assert_left_to_xla("needs 21 arrays", *_with_arrays("scan", 21))
    self.assert_raises("needs 21 arrays", *_with_arrays("scan", 21, "gpu"))

  def test_adam_over_100_leaves_is_one_kernel(self):
    leaves = [_type(8 + n % 7, 16) for n in range(100)]
    lowered, ((ptx, *_),) = self.lower(fused(_adam), *[leaves] * 4)
    self.assertEqual(h100.ptxas(ptx, "sm_90").spilled_bytes, 0)
    self.assertEqual(backend.launches(lowered.compile().as_text()), 1)

  def test_adam_over_1000_leaves_is_left_to_xla(self):
    leaves = [_type(8 + n % 7, 16) for n in range(1000)]
    self.assert_left_to_xla("needs 7000 arrays", fused(_adam), *[leaves] * 4)

  @parameterized.parameters("fused", "scan")
  def test_an_old_driver_costs_only_the_kernels_of_many_arrays(self, op):
    def before_cuda_12_1(name, ptx, *args):
      if ".version 8.1" in ptx:
        raise jax.errors.JaxRuntimeError("CUDA_ERROR_UNSUPPORTED_PTX_VERSION")
      return real(name, ptx, *args)

    real = compat.ptx_call
    call._probe_error.cache_clear()
    self.addCleanup(call._probe_error.cache_clear)
    self.enter_context(mock.patch.object(compat, "ptx_call", before_cuda_12_1))
    self.enter_context(mock.patch.object(call, "_local_gpu", h100.device))
    self.enter_context(mock.patch.object(call, "_MAX_NARROW_ARRAYS", 10))
    function, xs = _with_arrays(op, 10)
    self.assert_runs_on("gpu", function, h100.place(xs))
    self.assert_left_to_xla(
      "11 arrays needs a driver for CUDA 12.1.*UNSUPPORTED_PTX",
      *_with_arrays(op, 11),
    )

  def test_a_region_of_too_many_blocks_is_declined(self):
    self.enter_context(mock.patch.object(launch, "MAX_BLOCKS", 2))
    function = lambda xs: [jnp.exp(x) for x in xs]
    xs = [_type(1000 + n) for n in range(3)]
    self.assert_left_to_xla("needs 3 blocks", fused(function), xs)
    self.assert_raises(
      "needs 3 blocks", fused(function, implementation="gpu"), xs
    )

  def assert_local_bytes(self, low, high, function, *args):
    _, ((ptx, *_), *_) = self.lower(function, *args)
    (size,) = re.findall(r"__local_depot\d+\[(\d+)\]", ptx)
    self.assertBetween(int(size), low, high)

  def test_a_loop_has_much_local_memory_only_when_asked(self):
    def loop(width, implementation=None):
      step = lambda h, _: (h[:, ::-1] * h.sum(1, keepdims=True), None)
      run = functools.partial(jax_ext.scan, implementation=implementation)
      return lambda h: run(step, h, length=9)[0], _type(1 << 17, width)

    self.assert_local_bytes(4096, 4096, *loop(512))
    self.assert_left_to_xla("above 4096.*implementation='gpu'", *loop(513))
    self.assert_local_bytes(16_000, 16_384, *loop(2000, "gpu"))
    self.assert_raises("may have 16384", *loop(2100, "gpu"))

  def test_a_region_has_much_local_memory_only_when_asked(self):
    # The same size of team for any number of operands.
    self.enter_context(mock.patch.object(tiling, "_LARGEST_TEAM", 512))

    def region(count, implementation=None):
      function = lambda xs: [jax.nn.softmax(x).sum(0) for x in xs]
      xs = [_type(256, 1 << 18)] * count
      return fused(function, implementation=implementation), xs

    self.assert_local_bytes(4096, 4096, *region(2))
    self.assert_left_to_xla("above 4096.*implementation='gpu'", *region(3))
    self.assert_local_bytes(16_384, 16_384, *region(8, "gpu"))
    self.assert_raises("may have 16384", *region(9, "gpu"))


class ProbeTest(test_util.TestCase):
  """The CPU stands in for a device that is present."""

  def probe(self, launch):
    def ptx_call(name, ptx, blocks, threads, count, result_types, aliases):
      return lambda x: io_callback(launch, result_types, x)

    call._probe_error.cache_clear()
    self.addCleanup(call._probe_error.cache_clear)
    with mock.patch.object(compat, "ptx_call", ptx_call):
      return [call.declines_device(jax.devices("cpu")[0]) for _ in range(2)]

  def test_runs_once_even_inside_a_trace(self):
    launch, reasons = mock.Mock(side_effect=lambda x: [x]), []
    jax.make_jaxpr(lambda: reasons.extend(self.probe(lambda x: launch(x))))()
    self.assertEqual(reasons, [None, None])
    launch.assert_called_once()

  def test_a_driver_that_fails_at_the_launch_is_declined(self):
    def launch(_):
      raise RuntimeError("CUDA_ERROR_JIT_COMPILER_NOT_FOUND")

    self.assertIn("or the driver refuses", self.probe(launch)[0])


if __name__ == "__main__":
  test_util.main()
