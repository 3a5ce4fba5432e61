"""What training with resets compiles to for an H100, with the defaults."""

from absl.testing import parameterized
import jax

from tests.helpers import test_util
from tests.helpers.h100 import h100
from tools.benchmarks import launches


class LaunchesTest(test_util.TestCase):
  @parameterized.parameters("gru", "lstm")
  def test_two_lean_loops_in_about_the_memory_of_flax(self, cell):
    h100.require_compiler(mosaic=False)
    ours, flax = launches.ours(cell), launches.flax(cell)
    self.assertLen(ours.launches, 2)
    self.assertLessEqual(ours.temporary_bytes, 1.25 * flax.temporary_bytes)
    if cell == "lstm" and jax.__version_info__ < (0, 11):
      self.skipTest("This XLA copies a carry, which is a tenth launch.")
    self.assertLessEqual(sum(ours.launches), 9)


if __name__ == "__main__":
  test_util.main()
