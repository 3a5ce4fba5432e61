"""What training with resets compiles to for an H100, with the defaults."""

from absl.testing import parameterized

from tests.helpers import test_util
from tests.helpers.h100 import h100
from tools.benchmarks import launches


class LaunchesTest(test_util.TestCase):
  @parameterized.parameters("gru", "lstm")
  def test_two_lean_loops_in_about_the_memory_of_flax(self, cell):
    h100.require_compiler(mosaic=False)
    ours, flax = launches.ours(cell), launches.flax(cell)
    self.assertLen(ours.launches, 2)
    self.assertLessEqual(sum(ours.launches), 9)
    self.assertLessEqual(ours.temporary_bytes, 1.25 * flax.temporary_bytes)


if __name__ == "__main__":
  test_util.main()
