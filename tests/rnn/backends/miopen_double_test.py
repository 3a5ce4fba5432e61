"""The "miopen" back end on a host double of MIOpen."""

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import rnn
from jax_ext._src.rnn.backends import vendor
from tests.helpers import test_util
from tests.rnn.backends import double_suite
from tests.rnn.backends import vendor_contract
from tests.rnn.cases import Case


class MiopenContractTest(double_suite.OnDouble, vendor_contract.VendorContract):
  implementation, vendor = "miopen", vendor.MIOPEN

  def test_a_float16_state_sticks(self):
    self.assertEqual(self.count_ones(3000, jnp.float16, jnp.float16), 2048)

  def test_bfloat16_runs_in_float32(self):
    self.assertEqual(self.count_ones(512, jnp.bfloat16, jnp.bfloat16), 512)


class MiopenTest(double_suite.DoubleSuite):
  vendor = vendor.MIOPEN

  @parameterized.parameters(
    (Case(proj_size=3), "no projection"),
    (Case(dtype="float64"), "only float32 and float16"),
    (Case(batch=256, steps=256), "passes 65535, and it is 65536"),
  )
  def test_declines(self, case, reason):
    with jax.enable_x64(case.dtype == "float64"):
      self.assertIn(reason, self.reason(case))

  # The first is known from the sizes that the library reports, and the second
  # before it is asked.
  @parameterized.parameters((2**11, 512), (2**12, 4))
  def test_scratch_that_overflows_an_int_is_declined(self, batch, features):
    key = jax.random.key(0)
    params = rnn.init(key, "lstm", features, 32, num_layers=4, bias=False)
    x = jax.ShapeDtypeStruct((batch, 1024, features), np.float32)
    with self.assertRaisesRegex(ValueError, r"scratch space would have 2\^31"):
      jax_ext.explain(self.apply, params, x)

  def test_vmap_cannot_merge_its_way_past_the_limit(self):
    params, _ = self.network()
    x = jax.ShapeDtypeStruct((2, 200, 200, 4), np.float32)
    with self.assertRaisesRegex(NotImplementedError, "it is 80000"):
      jax.jit(jax.vmap(self.apply, (None, 0))).lower(params, x)


if __name__ == "__main__":
  test_util.main()
