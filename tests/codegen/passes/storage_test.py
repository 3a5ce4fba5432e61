"""The last passes on a nest: its functions, and its arrays' storage."""

from absl.testing import parameterized
from jax import lax

from jax_ext._src.codegen import target
from jax_ext._src.codegen.passes.allocate import allocate
from jax_ext._src.codegen.passes.outline import outline
from tests.codegen import programs
from tests.codegen.programs import f32
from tests.helpers import test_util


def _nest(function, *types):
  return programs.nest(programs.region(function, *types))


class OutlineTest(programs.PassTestCase):
  def chain(self):
    """Returns a nest of 9 operations."""

    def function(x):
      for _ in range(4):
        x = lax.sqrt(lax.abs(x))
      return x

    return _nest(function, f32())

  def test_only_a_body_past_the_limit_is_split(self):
    nest = self.chain()
    roomy = programs.options(max_function_size=9)
    self.assert_unchanged(lambda x: outline(x, roomy), nest)
    self.assert_text(
      outline(nest, programs.options(max_function_size=8)),
      """
      outlined
        v0[] = abs in0[]
        v1[] = sqrt v0[]
      outlined
        v2[] = abs v1[]
        v3[] = sqrt v2[]
      outlined
        v4[] = abs v3[]
        v5[] = sqrt v4[]
      outlined
        v6[] = abs v5[]
        v7[] = sqrt v6[]
      outlined
        out0[] = copy v7[]
      """,
    )

  def test_a_gpu_thread_stays_one_function(self):
    options = programs.options(target=target.GPU, max_function_size=8)
    self.assert_unchanged(lambda x: outline(x, options), self.chain())

  def test_an_expensive_function_is_shared_and_a_cheap_one_is_not(self):
    nest = _nest(lambda x: lax.sin(lax.neg(lax.sin(x))), f32())
    nest = outline(nest, programs.options(max_function_size=10))
    shared = [op.function for op in nest.ops if getattr(op, "outlined", False)]
    self.assertEqual(shared, ["sin", "sin"])


class AllocateTest(programs.PassTestCase):
  def reversal(self, size):
    return _nest(lambda x: lax.rev(lax.exp(x), [0]), f32(size))

  def test_an_array_within_one_trip_is_a_register(self):
    nest = _nest(lax.exp, f32(1024))
    self.assert_text(
      nest,
      """
      for i<1024 in vectors of 8
        v0[i] = exp in0[i]
        out0[i] = copy v0[i]
      """,
    )
    allocation = allocate(nest, target.AVX2)
    (placement,) = allocation.placements.values()
    self.assertEqual(placement.storage.value, "register")
    self.assertEqual(placement.nbytes, target.AVX2.vector_bytes)
    self.assertEqual(allocation.scratch_bytes, 0)

  def test_a_small_array_at_constant_positions_is_on_the_stack(self):
    nest = self.reversal(16)
    self.assert_text(
      nest,
      """
      for i<16 in vectors of 8 unrolled
        v0[i] = exp in0[i]
      for j<16 in vectors of 8 unrolled
        out0[j] = copy v0[-j+15]
      """,
    )
    self.assert_text(
      allocate(nest, target.AVX2),
      """
      0 bytes of scratch
      v0: 64 bytes of stack
      """,
    )

  def test_scratch_is_reused_once_an_array_is_dead(self):
    def function(x):
      for step in lax.exp, lax.sin, lax.cos:
        x = lax.rev(step(x), [0])
      return x

    nest = _nest(function, f32(1024))
    self.assert_text(
      nest,
      """
      for i<1024 in vectors of 8
        v0[i] = exp in0[i]
      for k<1024 in vectors of 8
        v1[k] = sin v0[-k+1023]
      for l<1024 in vectors of 8
        v2[l] = cos v1[-l+1023]
      for j<1024 in vectors of 8
        out0[j] = copy v2[-j+1023]
      """,
    )
    # Each array is padded to an odd number of cache lines.
    self.assert_text(
      allocate(nest, target.AVX2),
      """
      8320 bytes of scratch
      v0: 4096 bytes of scratch at 0
      v1: 4096 bytes of scratch at 4160
      v2: 4096 bytes of scratch at 0
      """,
    )

  @parameterized.parameters((128, 1, True), (64, 2, False))
  def test_a_chunks_array_is_dead_early_only_if_no_step_follows(
    self, rows, steps, is_reused
  ):
    def step(h, x, w):
      first = lax.rev(lax.exp(lax.add(lax.dot(x, w), h)), [0])
      return lax.rev(lax.sin(first), [0]), None

    types = f32(rows, 512), f32(8, rows, 64), f32(64, 512)
    nest = programs.nest(programs.loop(step, *types))
    self.assertIn(f"for t<8 in chunks of {steps}\n  v3[", str(nest))
    placements = allocate(nest, target.AVX2).placements
    offsets = {str(array): x.offset for array, x in placements.items()}
    # The product is v3, and the sine is v6.
    self.assertEqual(offsets["v3"] == offsets["v6"], is_reused)


if __name__ == "__main__":
  test_util.main()
