"""The RNN's contract as the vendors' libraries meet it, and more cases."""

import dataclasses
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests.rnn import cases
from tests.rnn import contract
from tests.rnn import oracle
from tests.rnn.cases import Case

# How many times the error of XLA a library may have. It sums in another order,
# and has its own sigmoid and tanh.
_MARGIN = 4
_HALF = ("float16", "bfloat16")


class VendorContract(contract.Contract):
  """One difference: with half x and half weights, the state may be half too."""

  may_decline = True
  gate_tolerance = _MARGIN * contract.Contract.gate_tolerance

  def check(self, case):
    """Allows for the error that XLA has on the same device and case."""
    errors = list(self.errors(case))
    if all(e <= self.tolerance(case, dtype) for _, dtype, e in errors):
      return
    with mock.patch.object(self, "implementation", "xla"):
      yardstick = max(
        e for _, dtype, e in self.errors(case) if dtype.itemsize > 2
      )
    for what, dtype, error in errors:
      allowed = max(self.tolerance(case, dtype), _MARGIN * yardstick)
      self.assertLessEqual(error, allowed, (what, case, f"XLA's: {yardstick}"))

  def tolerance(self, case, dtype):
    if case.dtype in _HALF and case.weight_dtype in (None, case.dtype):
      # The state is rounded at every step, and y between layers.
      return 4 * contract.TOLERANCES[case.dtype]
    return super().tolerance(case, dtype)

  def count_ones(self, count, dtype, weight_dtype):
    x = jnp.ones((1, count, 1), dtype)
    y, final = self.outputs(cases.counter(dtype=weight_dtype), x)
    self.assertEqual((y.dtype, final.dtype), (dtype, jnp.float32))
    return final.item()

  def test_half_types_accumulate_in_float32(self):
    """Only if the weights are float32: a half state sticks at 2^digits."""
    self.may_decline = False
    self.assertEqual(self.count_ones(512, jnp.bfloat16, jnp.float32), 512)
    self.assertIn(self.count_ones(512, jnp.bfloat16, jnp.bfloat16), (256, 512))

  @parameterized.parameters(
    Case("gru", 4, num_layers=3, reverse=True, lengths=True, dropout=0.4),
    Case(num_layers=2, bidirectional=True, dropout=0.3, time_major=True),
    Case("relu", num_layers=2, reverse=True, bias=False),
    Case(dtype="float16", num_layers=2, dropout=0.5),
  )
  def test_what_every_library_takes(self, case):
    self.may_decline = False
    self.check(case)

  @parameterized.parameters(
    Case("lstm", 2, 40, 8, 256),
    Case("gru", 2, 48, 8, 256, lengths=True),
    Case("gru", 3, 64, 8, 64, num_layers=2),
  )
  def test_wide_and_long(self, case):
    self.may_decline = False
    self.check(case)

  @parameterized.parameters(0, 1, 3, 4)
  def test_random_case_that_is_not_declined(self, seed):
    self.may_decline = False
    case = cases.random_case(seed)
    drop = {"mask": False, "reset": False, "proj_size": None}
    small = {"batch": min(case.batch, 5), "steps": min(case.steps, 6)}
    self.check(dataclasses.replace(case, dtype="float32", **drop, **small))

  def test_nan_in_an_empty_row_or_in_padding_reaches_nothing_else(self):
    (params, x, (h, c)), _ = Case(bidirectional=True).arguments(self.rng)
    lengths = np.int32([2, 0, 4])

    def gradient(x, h, dy):
      run = lambda p: self.apply(p, x, (h, c), lengths=lengths)[0]
      return jax.vjp(run, params)[1](dy)

    dy = np.ones((3, 5, 12), np.float32)
    clean = jax.block_until_ready(self.run_jitted(gradient, x, h, dy))
    padding = np.arange(5) >= lengths[:, None]
    x[padding] = dy[padding] = h[:, 1] = np.nan
    self.assert_close(self.run_jitted(gradient, x, h, dy), clean, atol=1e-6)

  def test_per_example_gradients(self):
    (params, x, _), _ = Case("gru", state=False).arguments(self.rng)
    xs, lengths = np.stack([x, -x]), np.int32([[5, 0, 2], [1, 3, 5]])

    def total(apply, params, x, lengths):
      return apply(params, x, lengths=lengths)[0].sum()

    each = jax.grad(lambda *args: total(self.apply, *args))
    got = self.run_jitted(jax.vmap(each, (None, 0, 0)), params, xs, lengths)
    direction = jax.tree.map(lambda w: self.rng.normal(size=w.shape), params)
    for i in range(2):
      exact = lambda p, i=i: total(oracle.apply, p, xs[i], lengths[i])
      want = oracle.derivative(exact, (params,), (direction,))
      along = lambda g, d, i=i: np.vdot(g[i], d)
      slope = sum(jax.tree.leaves(jax.tree.map(along, got, direction)))
      self.assert_close(slope, want, atol=5e-5)
