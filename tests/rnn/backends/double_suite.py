"""What a back end must do to its library, checked on the library's double."""

import concurrent.futures
import functools
import os
import re
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

import jax_ext
from jax_ext import rnn
from jax_ext._src import diagnostics
from jax_ext._src.check import cases as check_cases
from jax_ext._src.check import compare
from jax_ext._src.rnn.backends import vendor as vendor_lib
from jax_ext._src.rnn.backends import vendor_stack
from tests.helpers import test_util
from tests.rnn import cases
from tests.rnn import oracle
from tests.rnn.backends import double
from tests.rnn.cases import Case

PROBLEM = vendor_lib.Problem(
  cell="gru",
  dtype=np.dtype(np.float32),
  steps=2,
  batch=3,
  input_size=4,
  hidden_size=5,
  proj_size=0,
  num_layers=1,
  bidirectional=False,
  has_bias=True,
  has_lengths=True,
  allow_tf32=False,
  training=True,
)


class OnDouble:
  """A mixin that puts the double of `vendor` behind `rnn.apply`."""

  vendor = None

  def setUp(self):
    super().setUp()
    if self.vendor is None:
      self.skipTest("abstract")
    self.double = double.of(self.vendor)
    self.enter_context(self.double.installed())


class DoubleSuite(OnDouble, test_util.TestCase):
  """It is abstract until `vendor` is set."""

  def apply(self, *args, **options):
    return rnn.apply(*args, implementation=self.vendor.name, **options)

  def loss(self, params, x, lengths=None):
    return self.apply(params, x, lengths=lengths)[0].sum()

  def network(self, **features):
    return Case(state=False, **features).arguments(self.rng)[0][:2]

  def log_of(self, function, *args):
    """Returns what a second call asks of the library."""
    jitted = jax.jit(function)
    jax.block_until_ready(jitted(*args))
    self.double.reset()
    jax.block_until_ready(jitted(*args))
    return "\n".join(self.double.log())

  def allow(self):
    allowed = f"gpu, {self.vendor.name}"
    self.enter_context(mock.patch.dict(os.environ, JAX_EXT_ALLOW=allowed))

  def reason(self, case):
    """Returns why the back end declines `case`."""
    args, options = case.arguments(self.rng)
    with self.assertRaisesRegex(ValueError, "cannot run this call"):
      jax_ext.explain(functools.partial(self.apply, **options), *args)
    self.allow()
    report = jax_ext.explain(functools.partial(rnn.apply, **options), *args)
    self.assertEqual(report.ops[0].implementation, "xla")
    return report.ops[0].declined[self.vendor.name]

  def lower(self, function, *args):
    with self.double.serving(self.vendor.platform):
      traced = jax.jit(lambda *args: function(*args)).trace(*args)
    return traced.lower(lowering_platforms=(self.vendor.platform,)).as_text()

  def test_inference_is_one_call_in_inference_mode(self):
    log = self.log_of(self.apply, *self.network(num_layers=3))
    self.assertEqual(re.findall("RNNForward: (.*)", log), ["inference"])

  def test_training_creates_nothing_and_never_synchronises(self):
    log = self.log_of(jax.grad(self.loss), *self.network(num_layers=2))
    self.assertEqual(re.findall("RNNForward: (.*)", log), ["training"])
    self.assertLen(re.findall("RNNBackward", log), 2)
    self.assertNotRegex(log, "Create|Descriptor|Memcpy|Synchronize")

  def test_lengths_cost_one_synchronisation_per_pass(self):
    args = *self.network(num_layers=2), np.int32([1, 5, 3])
    log = self.log_of(jax.grad(self.loss), *args)
    self.assertEqual(log.count("Synchronize"), 2)
    self.assertNotIn("Create", log)

  def test_frozen_weights_skip_their_pass(self):
    log = self.log_of(jax.grad(self.loss, 1), *self.network())
    self.assertRegex(log, "RNNBackward(Seq)?Data")
    self.assertNotIn("BackwardWeights", log)

  def test_one_executable_takes_other_lengths(self):
    params, x = self.network(bidirectional=True)
    run = jax.jit(lambda lengths: self.apply(params, x, lengths=lengths))
    for lengths in np.int32([[1, 5, 3], [2, 0, 2]]):
      expected = oracle.apply(params, x, lengths=lengths)
      self.assert_close(run(lengths), expected, atol=1e-6)

  def test_threads_share_the_descriptors_safely(self):
    params, x = self.network()
    run = jax.jit(lambda lengths: self.apply(params, x, lengths=lengths)[0])
    lengths = self.rng.integers(0, 6, (64, 3), np.int32)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      results = list(pool.map(lambda n: np.asarray(run(n)), lengths))
    expected = [oracle.apply(params, x, lengths=n)[0] for n in lengths]
    self.assert_close(results, expected, atol=1e-6)

  def test_sharded_batch(self):
    params, x = self.network(batch=8)
    lengths = np.int32([5, 0, 1, 2, 3, 4, 5, 5])
    rows = NamedSharding(test_util.mesh(data=(4, AxisType.Auto)), P("data"))
    step = jax.jit(jax.grad(self.loss, (0, 1)))
    sharded = params, *jax.device_put((x, lengths), rows)
    self.assertNotIn("all-gather", test_util.compiled_text(step, *sharded))
    self.assert_close(step(*sharded), step(params, x, lengths), atol=1e-5)

  def test_the_descriptor_cache_has_a_bound(self):
    def live_after(count):
      for steps in range(1, count):
        problem = PROBLEM._replace(steps=steps).attributes()
        self.double.module.plan(double.PLANNING_DEVICE, problem)
      return self.double.live_objects()

    few, many, more = live_after(5), live_after(100), live_after(300)
    self.assertLess(few, many)
    self.assertEqual(many, more)

  def test_every_failure_while_running_is_an_xla_error(self):
    args = *self.network(), np.int32([1, 5, 3])
    step = jax.jit(jax.grad(self.loss))
    expected = jax.block_until_ready(step(*args))
    self.double.reopen()
    jax.block_until_ready(step(*args))
    calls = self.double.calls()
    self.assertGreater(len(calls), 20)
    for index, name in enumerate(calls):
      self.double.reopen()
      self.double.fail_call(index)
      # A jit that has run before raises XLA's errors as ValueError.
      errors = jax.errors.JaxRuntimeError, ValueError
      with self.assertRaisesRegex(errors, f"INTERNAL: rnn.*: {name} returned"):
        jax.block_until_ready(step(*args))
      self.assert_close(step(*args), expected)  # Nothing half-made was kept.
      self.double.module.close()
      self.assertEqual(self.double.live_objects(), 0, name)

  def test_every_failure_while_planning_is_raised(self):
    plan = lambda: self.double.module.plan(0, PROBLEM.attributes())
    expected, calls = plan(), self.double.calls()
    for index, name in enumerate(calls):
      self.double.reopen()
      self.double.fail_call(index)
      with self.assertRaisesRegex(RuntimeError, f"{name} returned"):
        plan()
      self.assertEqual(plan(), expected)

  def test_a_failure_while_planning_never_passes_as_declined(self):
    self.assertIsNone(self.double.vendor.unavailable())
    self.allow()
    for steps, run in enumerate([self.apply, rnn.apply], 11):
      self.double.reset()
      self.double.fail_call(0)
      with self.assertRaisesRegex(RuntimeError, "returned"):
        run(*self.network(steps=steps))
    self.double.fail_call(len(self.double.calls()))
    device = jax.devices("cpu")[0]
    outcome = compare.compare(check_cases.CASES[0], self.vendor.name, device)
    self.assertEqual(outcome.status, compare.FAILED)

  @parameterized.parameters(
    ("x", np.zeros((2, 3, 5), np.float32), r"x is F32\[2,3,5\], but must be"),
    ("h", np.zeros((1, 3, 5), np.float16), "h is F16"),
    ("weights", np.zeros(7, np.float32), "weights has 28 bytes"),
    ("lengths", np.int32([1]), "one value per row"),
    ("lengths", np.int32([1, 3, 2]), r"length 3 is outside 1\.\.2"),
    ("lengths", np.int32([1, 0, 2]), r"length 0 is outside 1\.\.2"),
  )
  def test_the_handler_checks_its_buffers(self, name, value, message):
    stack = vendor_stack.Stack(self.double.vendor, PROBLEM)
    shapes = (2, 3, 4), (1, 3, 5), (1, 3, 0), stack.plan.weight_bytes // 4
    arrays = [np.zeros(shape, np.float32) for shape in shapes]
    operands = vendor_stack.Operands(np.int32([1, 2, 2]), *arrays)
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, message):
      run = jax.jit(stack.forward)
      jax.block_until_ready(run(operands._replace(**{name: value})))
    self.assertNotIn("RNNForward", str(self.double.log()))

  @parameterized.parameters(
    (Case(mask=True), "no mask"),
    (Case(reset=True), "no reset"),
    (Case("gru_reset_before"), "no cell 'gru_reset_before'"),
  )
  def test_what_no_library_has_runs_through_xla(self, case, reason):
    self.assertIn(reason, self.reason(case))
    args, options = case.arguments(self.rng)
    got = jax.jit(functools.partial(rnn.apply, **options))(*args)
    self.assert_close(got, oracle.apply(*args, **options), atol=1e-6)
    self.assertEqual(self.double.calls(), [])

  def test_a_tensor_too_large_for_the_library_is_declined(self):
    params, _ = self.network(bias=False)
    x = jax.ShapeDtypeStruct((2**15, 2**15, 4), np.float32)
    with self.assertRaisesRegex(ValueError, r"2\^31 elements"):
      jax_ext.explain(self.apply, params, x)

  def test_none_takes_it_where_it_is_faster_or_says_how_to_opt_in(self):
    diagnostics.warn_once.cache_clear()
    name, args = self.vendor.name, self.network(steps=13)
    if self.vendor.automatic:
      params = jax.eval_shape(
        lambda: rnn.init(jax.random.key(0), "gru", 4, 1024)
      )
      x = jax.ShapeDtypeStruct((128, 16, 4), np.float32)
      self.assert_runs_on(name, rnn.apply, params, x)
      short = functools.partial(rnn.apply, lengths=[1] * 128)
      self.assert_runs_on("xla", short, params, x)
      self.assert_runs_on("xla", rnn.apply, *args)
      return
    ways = f"JAX_EXT_ALLOW={name} or pass implementation='{name}' to use it"
    with self.assertWarnsRegex(UserWarning, ways):
      text = self.lower(jax.grad(lambda *a: rnn.apply(*a)[0].sum()), *args)
    self.assertNotIn("jax_ext_", text)
    self.assertEqual(self.double.calls(), [])  # Not even for a handle.

  def test_one_switch_allows_it_for_the_whole_program(self):
    self.allow()
    params, x = self.network()
    gradient = jax.grad(lambda params: rnn.apply(params, x)[0].sum())
    self.assert_runs_on(self.vendor.name, gradient, params)
    self.assert_close(gradient(params), jax.grad(self.loss)(params, x))

  @parameterized.parameters("float16", "bfloat16")
  def test_allowed_it_leaves_a_half_state_to_xla(self, dtype):
    self.allow()
    args = cases.counter(dtype=dtype), np.ones((1, 3000, 1), jnp.dtype(dtype))
    (op,) = jax_ext.explain(rnn.apply, *args).ops
    self.assertIn(f"keep the state in {dtype}", op.declined[self.vendor.name])
    self.assertEqual(rnn.apply(*args)[1], 3000)
    self.assert_runs_on(self.vendor.name, rnn.apply, cases.counter(), args[1])

  def test_allowed_it_leaves_vmap_to_xla(self):
    self.allow()
    params, x = self.network()
    xs = np.stack([x, -x])

    def transformed(implementation):
      y = lambda x: rnn.apply(params, x, implementation=implementation)[0]
      gradient = lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum())
      return gradient(jax.vmap(y)), jax.vmap(gradient(y)), jax.jacrev(y)

    names = "xla", "xla", self.vendor.name
    for name, arg, ours, plain in zip(
      names, (xs, xs, x[:, :2]), transformed(None), transformed("xla")
    ):
      self.assert_runs_on(name, ours, arg)
      for run in ours, jax.jit(ours):
        self.assert_close(run(arg), plain(arg), atol=1e-5)

  @parameterized.parameters(
    ("rnn_libraries", "libabsent.so", "libabsent.so: cannot open"),
    ("runtime_libraries", "libm.so.6", "libm.so.6 has no function"),
  )
  def test_a_library_that_does_not_load(self, field, name, message):
    vendor = mock.patch.dict(vars(self.double.vendor), {field: (name,)})
    with vendor, self.assertWarnsRegex(UserWarning, "LD_LIBRARY_PATH"):
      vars(self.double.vendor).pop("version", None)
      self.assertIn(message, self.double.vendor.unavailable())

  def test_lowering_for_the_gpu(self):
    params, x = self.network(cell="gru", steps=2, hidden_size=5)
    text = self.lower(jax.grad(self.loss), params, x, np.int32([1, 2, 0]))
    forward, backward = re.findall(r"custom_call @jax_ext_.*", text)
    plan = self.double.vendor.plan(PROBLEM._replace(allow_tf32=True))
    spaces = (
      f"tensor<{plan.reserve_bytes}xui8>, tensor<{plan.workspace_bytes}xui8>)"
    )
    self.assertIn(f"@jax_ext_{self.vendor.name}_forward(", forward)
    self.assertIn(f"@jax_ext_{self.vendor.name}_backward(", backward)
    self.assertIn(spaces, forward)
    self.assertIn(spaces, backward)
    self.assertIn("output_tuple_indices = [4], operand_index = 9", backward)
    self.assertNotIn("stablehlo.while", text)

  def test_dropout_lowers_to_one_call_per_layer(self):
    run = functools.partial(self.apply, dropout=0.5, key=jax.random.key(0))
    text = self.lower(run, *self.network(num_layers=3))
    self.assertEqual(text.count(f"@jax_ext_{self.vendor.name}_forward"), 3)
