"""Tests of the rules and descriptors that are plain Python."""

from absl.testing import parameterized
import numpy as np

from jax_ext._src.wgmma import descriptors
from jax_ext._src.wgmma import isa
from tests.helpers import test_util
from tests.wgmma import instruction_model

_INTEGER_WIDTHS = {8, 16, 24, *range(32, 257, 16)}


class RulesTest(test_util.TestCase):
  def test_descriptor_fields(self):
    self.assertEqual(
      descriptors.encode(start=0x400, leading=0x20, stride=0x3FFF0, swizzle=64),
      0x8000_3FFF_0002_0040,
    )

  @parameterized.parameters(8, -16, 1 << 18)
  def test_descriptor_refuses(self, offset):
    with self.assertRaisesRegex(ValueError, f"offset of {offset} bytes"):
      descriptors.encode(start=0, leading=0, stride=offset, swizzle=128)

  @parameterized.parameters(
    (isa.Types("f32", "f16", "f16"), set(range(8, 257, 8))),
    (isa.Types("s32", "u8", "s8"), _INTEGER_WIDTHS),
  )
  def test_any_n_splits_into_legal_widths(self, types, legal):
    for n in range(8, 1024, 8):
      spans = types.split_n(n)
      self.assertEqual([i for span in spans for i in span], list(range(n)))
      self.assertContainsSubset(map(len, spans), legal)
      self.assertEqual(len(spans) == 1, n in legal)

  def test_random_layouts_are_read_back_or_refused(self):
    accepted = 0
    for _ in range(200):
      swizzle = int(self.rng.choice([32, 64, 128]))
      tile = (int(self.rng.choice([8, 16, 24, 64])), swizzle // 2)
      # Every element holds its own address, in a buffer that is then sliced.
      grid = self.rng.integers(1, 4, 2)
      view = np.arange(9 * np.prod(tile), dtype=np.uint16).reshape(3, 3, *tile)
      view = view.transpose(*self.rng.permutation(2), 2, 3)[
        : grid[0], : grid[1]
      ]
      if self.rng.integers(2):
        view = view.transpose(1, 0, 3, 2)
      matrix = descriptors.SharedMatrix.from_memref(
        "b",
        view.shape,
        [s // 2 for s in view.strides],
        0,
        itemsize=2,
        swizzle=swizzle,
      )
      logical = view.transpose(0, 2, 1, 3).reshape(matrix.k.size, -1)
      byte = np.arange(1 << 17)
      chunk = byte // 128 % (swizzle // 16) * 16
      memory = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)[byte ^ chunk]
      for k in range(0, matrix.k.size - 15, 16):
        try:
          descriptor = matrix.descriptor(range(matrix.mn.size), k)
        except ValueError as error:
          self.assertIn("not adjacent", str(error))
          self.assertGreater(tile[0], 8)
          continue
        actual = instruction_model.read_shared(
          memory, descriptor, matrix.mn.size, view.dtype, matrix.transposed
        )
        self.assert_close(actual.T, logical[k : k + 16])
        accepted += 1
    self.assertGreater(accepted, 400)


if __name__ == "__main__":
  test_util.main()
