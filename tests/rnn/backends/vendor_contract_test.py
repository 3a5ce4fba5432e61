"""Runs the contract on the real cuDNN or MIOpen, whichever GPU JAX has."""

from jax_ext._src.rnn.backends import vendor
from tests.helpers import test_util
from tests.rnn.backends import vendor_contract


class OnGpu:
  """A mixin, or pytest would collect it too."""

  def setUp(self):
    super().setUp()
    if test_util.platform() != self.vendor.platform:
      self.skipTest(f"runs on {self.vendor.platform}")
    # Or a library that does not load would turn every test into a skip.
    self.assertIsNone(self.vendor.unavailable())


class CudnnTest(OnGpu, vendor_contract.VendorContract):
  implementation, vendor = "cudnn", vendor.CUDNN


class MiopenTest(OnGpu, vendor_contract.VendorContract):
  implementation, vendor = "miopen", vendor.MIOPEN


if __name__ == "__main__":
  test_util.main()
