"""Runs on a Hopper GPU the configurations that the model runs without one."""

from absl.testing import parameterized
import jax

from tests.helpers import test_util
from tests.wgmma import cases

_CASES = cases.every_form() + cases.SPECIAL + cases.every_shape()


class HardwareTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    if jax.__version_info__ < (0, 11, 2):
      self.skipTest("wgmma needs JAX 0.11.2.")
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
      self.skipTest("Needs a Hopper GPU.")

  @parameterized.named_parameters((str(case), case) for case in _CASES)
  def test_exact(self, case):
    kernel = case.kernel()
    for flag in (True, False):
      arguments, expected = case.example(seed=int(flag), flag=flag)
      self.assert_close(kernel(*arguments), expected)


if __name__ == "__main__":
  test_util.main()
