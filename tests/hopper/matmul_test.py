"""hopper.matmul's contract, on each back end."""

import dataclasses
import functools
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

import jax_ext
from jax_ext import hopper
from jax_ext import lax_utils
from jax_ext._src.hopper import backend
from jax_ext._src.hopper import matmul as matmul_lib
from jax_ext._src.hopper import reference
from tests.helpers import test_util
from tests.hopper import problems
from tests.hopper.problems import BF16
from tests.hopper.problems import E4M3
from tests.hopper.problems import E5M2
from tests.hopper.problems import F16
from tests.hopper.problems import F32


class _Contract(metaclass=parameterized.TestGeneratorMetaclass):
  """What every back end must do."""

  implementation: str

  def matmul(self, a, b, bias=None, **options):
    return hopper.matmul(
      a, b, bias=bias, implementation=self.implementation, **options
    )

  def checked(self, fn, *args):
    self.assert_runs_on(self.implementation, fn, *args)
    return jax.jit(fn)(*args)

  def assert_exact(self, m, n, k, a_dtype, b_dtype):
    out_dtype = jnp.int32 if jnp.issubdtype(a_dtype, jnp.integer) else F32
    a = problems.integers(self.rng, (m, k), a_dtype)
    b = problems.integers(self.rng, (k, n), b_dtype)
    bias = problems.integers(self.rng, n, out_dtype)
    fn = functools.partial(self.matmul, out_dtype=out_dtype)
    actual = self.checked(fn, a, b, bias)
    self.assertEqual(actual.dtype, out_dtype)
    self.assert_close(actual, problems.result(a, b, bias))

  @parameterized.parameters(
    (63, 8, 15, BF16, BF16),
    (1, 1, 1, F16, F16),
    (129, 257, 65, F16, F16),
    (65, 33, 129, E4M3, E5M2),
    (64, 40, 4096, E4M3, E4M3),
    (31, 40, 1000, jnp.int8, jnp.int8),
    (33, 24, 77, jnp.uint8, jnp.uint8),
    (32, 31, 130, jnp.int8, jnp.uint8),
    (0, 8, 8, BF16, BF16),
    (8, 0, 8, BF16, BF16),
    (8, 8, 0, BF16, BF16),
  )
  def test_exact(self, *problem):
    self.assert_exact(*problem)

  def test_exact_at_random_sizes(self):
    for dtype in (BF16, F16, E5M2, jnp.int8):
      self.assert_exact(*map(int, self.rng.integers(1, 400, 3)), dtype, dtype)

  @parameterized.parameters(*problems.ACTIVATIONS)
  def test_activation(self, name):
    operands = problems.layer(self.rng, 40, 72, 50, BF16)
    fn = functools.partial(self.matmul, activation=name, out_dtype=F32)
    expected = problems.result(*operands, name)
    self.assert_close(self.checked(fn, *operands), expected, atol=1e-5)

  @parameterized.named_parameters(
    ("exact_gelu", functools.partial(jax.nn.gelu, approximate=False)),
    ("leaky_relu", jax.nn.leaky_relu),
    ("squared_relu", lambda x: jnp.maximum(x, 0) ** 2),
  )
  def test_function_as_activation(self, function):
    operands = problems.layer(self.rng, 40, 72, 50, F16)
    fn = functools.partial(self.matmul, activation=function, out_dtype=F32)
    expected = function(problems.result(*operands).astype(F32))
    self.assert_close(
      self.checked(fn, *operands), expected, rtol=1e-5, atol=1e-5
    )

  @parameterized.parameters(
    (BF16, BF16, None, None, BF16),
    (F16, None, "relu", None, F16),
    (E4M3, F32, None, None, BF16),
    (E4M3, None, None, E5M2, E5M2),
    (jnp.int8, None, None, None, jnp.int32),
    (jnp.int8, jnp.int8, None, None, jnp.int32),
    (jnp.int8, F32, None, None, F32),
    (jnp.int8, None, "relu", None, F32),
    (jnp.int8, None, None, BF16, BF16),
  )
  def test_rounds_once(self, dtype, bias_dtype, activation, asked, out_dtype):
    a, b = (problems.integers(self.rng, s, dtype) for s in ((9, 90), (90, 11)))
    bias = bias_dtype and problems.integers(self.rng, 11, bias_dtype)
    fn = functools.partial(self.matmul, activation=activation, out_dtype=asked)
    actual = self.checked(fn, a, b, bias)
    self.assertEqual(actual.dtype, out_dtype)
    expected = problems.result(a, b, bias, activation).astype(out_dtype)
    self.assert_close(actual, expected)

  def test_nan_stays_in_its_row(self):
    a, b, bias = problems.layer(self.rng, 9, 10, 11, BF16)
    a[3, 10] = np.nan
    fn = functools.partial(self.matmul, activation="relu")
    nans = np.isnan(self.checked(fn, a, b, bias))
    self.assert_close(
      nans, np.broadcast_to(np.arange(9)[:, None] == 3, (9, 10))
    )

  def gradients(self, activation):
    def gradients(a, b, bias, cotangent):
      fn = functools.partial(self.matmul, activation=activation)
      return jax.vjp(fn, a, b, bias)[1](cotangent)

    return gradients

  @parameterized.parameters(
    (BF16, None, 2**-8),
    (BF16, "gelu", 2**-8),
    (F16, "relu", 2**-11),
    (E4M3, "silu", 2**-4),
  )
  def test_gradients(self, dtype, activation, tolerance):
    operands = problems.layer(self.rng, 67, 45, 35, dtype)
    cotangent = self.rng.normal(size=(67, 45)).astype(
      F16 if dtype == F16 else BF16
    )
    actual = self.checked(self.gradients(activation), *operands, cotangent)
    expected = problems.gradients(*operands, activation, cotangent)
    for gradient, exact, operand in zip(actual, expected, operands):
      self.assertEqual(gradient.dtype, operand.dtype)
      self.assertLess(problems.relative_error(gradient, exact), tolerance)

  def test_gradient_of_the_bias_of_an_integer_product(self):
    a, b = (problems.integers(self.rng, (8, 8), jnp.int8) for _ in "ab")
    loss = lambda bias: self.matmul(a, b, bias, activation="relu").sum()
    bias = np.full(8, 0.5, F32)
    expected = (problems.result(a, b, bias) > 0).sum(0)
    self.assert_close(self.checked(jax.grad(loss), bias), expected)

  def test_forward_mode(self):
    a, b, t = (problems.integers(self.rng, (8, 8), BF16) for _ in "abt")
    _, tangent = jax.jvp(lambda a: self.matmul(a, b), (a,), (t,))
    self.assert_close(tangent, problems.result(t, b))

  @parameterized.parameters(
    ((0, None, None),), ((None, 0, None),), ((None, None, 0),), ((0, 0, 0),)
  )
  def test_vmap_of_value_and_gradient(self, axes):
    shapes = (5, 7), (7, 6), (6,)
    operands = [
      problems.integers(self.rng, s if axis is None else (3, *s), BF16)
      for s, axis in zip(shapes, axes)
    ]
    ones = np.ones((5, 6), BF16)
    both = lambda *x: (self.matmul(*x), *self.gradients(None)(*x, ones))
    actual = self.checked(jax.vmap(both, axes), *operands)
    for i in range(3):
      a, b, bias = (x if ax is None else x[i] for x, ax in zip(operands, axes))
      self.assert_close(actual[0][i], problems.result(a, b, bias))
      self.assert_close(actual[1][i], problems.result(ones, b.T))
      self.assert_close(actual[2][i], problems.result(a.T, ones))


class XlaTest(_Contract, test_util.TestCase):
  implementation = "xla"


class HopperTest(_Contract, test_util.TestCase):
  implementation = "gpu"

  def setUp(self):
    super().setUp()
    problems.require_recent_jax()
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
      self.skipTest("Needs a Hopper GPU.")

  @parameterized.parameters(BF16, E4M3, jnp.int8)
  def test_many_tiles_per_block(self, dtype):
    self.assert_exact(4500, 4100, 700, dtype, dtype)


def _plain_launch(plan, a, b, bias, epilogues, out_dtype):
  """Does what `kernel.launch` promises, after checking what it asks."""
  assert out_dtype.itemsize in (2, 4) and plan.n * out_dtype.itemsize % 16 == 0
  assert all(x.shape[1] * x.dtype.itemsize % 16 == 0 for x in (a, b))
  assert a.dtype.itemsize == 2 or (plan.a_along_k and plan.b_along_k)

  def window(x, along_k, size):
    x = (x if along_k else x.T).astype(plan.sum_dtype)
    x = jnp.pad(x, [(0, size), (0, plan.tile_k)])
    return x[:size, : plan.steps * plan.tile_k]

  sums = window(a, plan.a_along_k, plan.m) @ window(b, plan.b_along_k, plan.n).T
  if bias is not None:
    assert bias.shape == (plan.tile_grid[1] * plan.tile_n,)
    bias = jnp.broadcast_to(bias[: plan.n], sums.shape)
  return [epilogue(sums, bias).astype(out_dtype) for epilogue in epilogues]


class AroundTheKernelTest(_Contract, test_util.TestCase):
  """The "gpu" back end's padding, epilogues and backward pass, on the CPU."""

  implementation = "gpu"

  def setUp(self):
    super().setUp()
    problems.require_recent_jax()
    if test_util.platform() != "cpu":
      self.skipTest("Stands in for a GPU.")
    from jax_ext._src.hopper import kernel

    on_cpu = dataclasses.replace(
      backend.KERNEL, platform="cpu", declines_device=None
    )
    op = lax_utils.make_prim(
      "matmul",
      reference.matmul,
      kernels=[on_cpu],
      sharding=matmul_lib._sharding,
    )
    self.enter_context(mock.patch.object(matmul_lib, "_matmul", op))
    self.enter_context(mock.patch.object(kernel, "launch", _plain_launch))

  def test_splits_rows_and_columns_over_devices(self):
    mesh = test_util.mesh(m=(2, AxisType.Auto), n=(2, AxisType.Auto))
    operands = problems.layer(self.rng, 16, 24, 10, F16)
    cotangent = self.rng.normal(size=(16, 24)).astype(F16)
    specs = P("m"), P(None, "n"), P("n"), P("m", "n")
    placed = [
      jax.device_put(x, NamedSharding(mesh, spec))
      for x, spec in zip([*operands, cotangent], specs)
    ]
    fn = self.gradients("tanh")
    self.assertNotIn("all-gather", test_util.compiled_text(fn, *placed))
    expected = problems.gradients(*operands, "tanh", cotangent)
    for gradient, exact in zip(self.checked(fn, *placed), expected):
      self.assertLess(problems.relative_error(gradient, exact), 2**-10)


class ArgumentsTest(test_util.TestCase):
  def test_runs_the_reference_off_hopper(self):
    a = jax.device_put(np.ones((2, 2), BF16), jax.devices("cpu")[0])
    (op,) = jax_ext.explain(hopper.matmul, a, a).ops
    self.assertEqual((op.name, op.implementation), ("hopper.matmul", "xla"))
    self.assertEqual(op.declined, {"gpu": "it runs on cuda, not on cpu"})
    self.assert_close(hopper.matmul(a, a), np.full((2, 2), 2))
    with self.assertRaisesRegex(ValueError, "it runs on cuda, not on cpu"):
      hopper.matmul(a, a, implementation="gpu")

  @parameterized.product(
    a_dtype=reference.INT8, b_dtype=reference.INT8, depth=(0, 3, 1025, 9000)
  )
  def test_bytes_multiply_exactly_as_floats(self, a_dtype, b_dtype, depth):
    def extreme(dtype, *shape):
      end = max(np.iinfo(dtype).min, np.iinfo(dtype).max, key=abs)
      return (end - np.sign(end) * (self.rng.random(shape) < 0.01)).astype(
        dtype
      )

    a, b = extreme(a_dtype, 3, depth), extreme(b_dtype, depth, 5)
    self.assert_close(reference._by_floats(a, b), np.int64(a) @ np.int64(b))

  def test_names_the_jax_that_the_kernel_needs(self):
    a = np.ones((2, 2), BF16)
    reason = backend.KERNEL.declines(
      a, a, None, activation=None, out_dtype=BF16
    )
    if jax.__version_info__ < (0, 11, 2):
      self.assertIn("needs JAX 0.11.2", reason)
    else:
      self.assertIsNone(reason)

  def test_any_elementwise_activation_runs(self):
    a, b = np.full((2, 1), 3, F32), np.full((1, 2), 9, F32)
    activation = lambda x: jnp.arcsinh(jnp.cbrt(x)) + x % 2
    actual = hopper.matmul(a, b, activation=activation, implementation="xla")
    self.assert_close(actual, np.full((2, 2), np.arcsinh(3) + 1), rtol=1e-6)

  def test_float32_and_unfusable_activations_still_run(self):
    a, b, bias = problems.layer(self.rng, 5, 6, 7, F32)
    with jax.default_matmul_precision("highest"):
      actual = hopper.matmul(a, b, bias=bias, activation=jax.nn.softplus)
    expected = np.logaddexp(0, problems.result(a, b, bias))
    self.assert_close(actual, expected, atol=1e-5)

  @parameterized.parameters(
    ({"a": np.ones((2, 2, 3), BF16)}, r"a has shape \(2, 2, 3\).*vmap"),
    ({"b": np.ones((4, 4), BF16)}, r"b has shape \(4, 4\)"),
    ({"a": np.ones((2, 3), np.int16)}, "a has dtype int16, not one of"),
    ({"b": np.ones((3, 4), F16)}, r"b has dtype float16.*\['bfloat16'\]"),
    ({"bias": np.ones((2, 4), F32)}, r"bias has shape \(2, 4\).*be \(4,\)"),
    ({"bias": np.ones(4, np.complex64)}, "bias has dtype complex64"),
    ({"out_dtype": jnp.int32}, "out_dtype=int32 must be a float type"),
    ({"activation": "swish"}, "activation='swish' is not None.*'silu'"),
    ({"activation": jax.nn.softmax}, "uses .*reduce_max"),
    ({"activation": lambda x: x * np.arange(3.0)}, "closes over an array"),
    ({"activation": lambda x: (x, x)}, "turns shape"),
    ({"implementation": "cpu"}, "implementation='cpu' is not"),
  )
  def test_refuses(self, changes, message):
    arguments = {"a": np.ones((2, 3), BF16), "b": np.ones((3, 4), BF16)}
    with self.assertRaisesRegex((TypeError, ValueError), message):
      hopper.matmul(**arguments | changes)

  def test_refuses_an_activation_with_a_traced_parameter(self):
    a = np.ones((2, 2), BF16)
    fn = lambda slope: hopper.matmul(a, a, activation=lambda x: slope * x)
    with self.assertRaisesRegex(ValueError, "closes over an array"):
      jax.jit(fn)(0.1)


if __name__ == "__main__":
  test_util.main()
