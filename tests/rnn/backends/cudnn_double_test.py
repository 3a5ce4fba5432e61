"""The "cudnn" back end on a host double of cuDNN."""

import functools
import os
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp

from jax_ext._src.rnn.backends import vendor
from tests.helpers import test_util
from tests.rnn.backends import double_suite
from tests.rnn.backends import vendor_contract
from tests.rnn.cases import Case


class CudnnContractTest(double_suite.OnDouble, vendor_contract.VendorContract):
  implementation, vendor = "cudnn", vendor.CUDNN

  def test_a_half_state_sticks(self):
    self.assertEqual(self.count_ones(512, jnp.bfloat16, jnp.bfloat16), 256)

  def test_bfloat16_runs_in_float32_where_the_release_lacks_it(self):
    with self.double.acting_oldest():
      self.assertEqual(self.count_ones(513, jnp.bfloat16, jnp.bfloat16), 513)

  def test_projection_in_float64(self):
    self.may_decline = False
    self.check(Case(proj_size=3, num_layers=2, dtype="float64", dropout=0.2))


class CudnnTest(double_suite.DoubleSuite):
  vendor = vendor.CUDNN

  def descriptor(self, function, *args):
    """Returns the notes on the RNN descriptor that a run makes."""
    compiled = jax.jit(function).lower(*args).compile()
    self.double.reopen()
    jax.block_until_ready(compiled(*args))
    prefix = "cudnnSetRNNDescriptor_v8: "
    return [x[len(prefix) :] for x in self.double.log() if prefix in x]

  @parameterized.parameters(
    (None, None, "tf32"),
    ("high", "highest", "tf32"),
    (jax.lax.DotAlgorithmPreset.TF32_TF32_F32, None, "tf32"),
    ("highest", None, "no tf32"),
    (("default", "highest"), None, "no tf32"),
    (jax.lax.DotAlgorithmPreset.F32_F32_F32, None, "no tf32"),
    (None, "float32", "no tf32"),
  )
  def test_precision_controls_tf32(self, precision, default, expected):
    run = functools.partial(self.apply, precision=precision)
    with jax.default_matmul_precision(default):
      self.assertIn(expected, self.descriptor(run, *self.network()))

  @parameterized.parameters(
    (128, True, None, "small_h", {}),
    (129, True, None, "standard", {}),
    (129, False, None, "small_h", {}),
    (8, False, [1], "standard", {}),
    (8, True, None, "standard", {"bias": False}),
    (8, True, None, "small_h", {"dtype": "bfloat16"}),
  )
  def test_algorithm(self, hidden_size, train, lengths, expected, features):
    loss = functools.partial(self.loss, lengths=lengths)
    args = self.network(batch=1, steps=1, hidden_size=hidden_size, **features)
    notes = self.descriptor(jax.grad(loss) if train else loss, *args)
    self.assertIn(expected, notes)

  def test_full_precision_avoids_the_approximate_tanh(self):
    run = functools.partial(self.apply, precision="highest")
    self.assertIn("standard", self.descriptor(run, *self.network()))

  @parameterized.parameters("standard", "static")
  def test_the_benchmark_can_pick_the_algorithm(self, name):
    with mock.patch.dict(os.environ, JAX_EXT_CUDNN_ALGORITHM=name):
      self.assertIn(name, self.descriptor(self.loss, *self.network()))

  def test_inference_has_no_reserve_space(self):
    problem = double_suite.PROBLEM._replace(training=False)
    self.assertEqual(self.double.module.plan(0, problem.attributes())[2], 0)

  @parameterized.parameters(
    (Case(proj_size=6), "proj_size to be less than hidden_size"),
    (Case(proj_size=7), "proj_size to be less than hidden_size"),
    (Case(batch=1, steps=65536), "CUDNN_STATUS_NOT_SUPPORTED"),
  )
  def test_declines(self, case, reason):
    self.assertIn(reason, self.reason(case))


if __name__ == "__main__":
  test_util.main()
