"""The RNN's "gpu" back end, on a device or with its kernels on the host."""

import dataclasses
import functools
from unittest import mock

from absl.testing import parameterized
import jax

import jax_ext
from jax_ext import rnn
from jax_ext._src.lax_utils.make_prim import make_prim
from jax_ext._src.rnn import primitive
from jax_ext._src.rnn import reference
from jax_ext._src.rnn.backends import generated
from jax_ext._src.rnn.backends import xla
from tests.codegen import backend
from tests.helpers import test_util
from tests.rnn import contract
from tests.rnn.cases import Case


@functools.cache
def _on_host():
  kernel = dataclasses.replace(
    generated.GPU, platform="cpu", declines_device=None
  )
  return make_prim(
    "rnn",
    reference.rnn,
    kernels=[kernel, xla.KERNEL],
    sharding=primitive._sharding,
  )


class GpuTest(contract.Contract, backend.TestCase):
  implementation = "gpu"
  sampling_step = 3

  def setUp(self):
    super().setUp()
    if backend.NAME != "gpu":
      self.skipTest("It is about the GPU's back end.")
    if backend.ON_HOST:
      self.enter_context(mock.patch.object(primitive, "rnn", _on_host()))

  @parameterized.parameters(
    Case("lstm", 2, hidden_size=128, reset=True),
    Case("gru", 2, hidden_size=127, lengths=True),
    Case("gru_reset_before", 1, hidden_size=101, mask=True),
    Case("lstm", 2, hidden_size=64, proj_size=63),
    Case("lstm", 2, hidden_size=63, dtype="float64"),
    Case("tanh", 2, hidden_size=128, dtype="bfloat16"),
  )
  def test_the_largest_cells(self, case):
    self.sample_one_in(2)
    self.check(case)

  @parameterized.parameters(
    (Case(hidden_size=128), None),
    (Case(hidden_size=129), "128 units, not of 129"),
    (Case(hidden_size=65, dtype="float64"), "64 units, not of 65"),
    (Case(hidden_size=8, proj_size=200), "64 units, not of 200"),
    (Case(steps=3), "below 4 steps"),
    (Case(batch=4096, hidden_size=128), "tensor cores are faster"),
  )
  def test_what_it_takes_by_default(self, case, reason):
    with jax.enable_x64(case.dtype == "float64"):
      args, _ = case.arguments(self.rng)
      (op,) = jax_ext.explain(rnn.apply, *args).ops
    self.assertEqual(op.implementation == "gpu", reason is None)
    self.assertIn(reason or "", op.declined.get("gpu", ""))


if __name__ == "__main__":
  test_util.main()
