"""How a loop's lanes become GPU threads, and what those load early."""

from jax import lax

from jax_ext._src.codegen.gpu.barriers import barriers
from jax_ext._src.codegen.gpu.grid import grid
from jax_ext._src.codegen.gpu.lookahead import lookahead
from jax_ext._src.codegen.loops.schedule import schedule
from jax_ext._src.codegen.passes.bufferize import bufferize
from tests.codegen import programs
from tests.codegen.programs import f32
from tests.helpers import test_util


def _product(h, x):
  return lax.mul(h, x), None


class GridTest(programs.PassTestCase):
  def test_each_lane_gets_a_thread(self):
    program = programs.loop(_product, f32(4096), f32(99, 4096))
    self.assert_text(
      program,
      """
      v0[i] = copy in0[i]  # i<4096
      for t<99
        v1[t, i], v2[i] = carry v0[i], v4[t, i]  # i<4096
        v3[t, i] = mul v1[t, i], in1[t, i]  # i<4096
        v4[t, i] = copy v3[t, i]  # i<4096
      out0[i] = copy v2[i]  # i<4096
      """,
    )
    self.assert_text(
      grid(program),
      """
      for i<4096 in tasks of 32
        for i<4096 on 32 threads
          v0[i] = copy in0[i]  # i<4096
          for t<99
            v1[t, i], v2[i] = carry v0[i], v4[t, i]  # i<4096
            v3[t, i] = mul v1[t, i], in1[t, i]  # i<4096
            v4[t, i] = copy v3[t, i]  # i<4096
          out0[i] = copy v2[i]  # i<4096
      """,
    )

  def test_an_axis_that_is_no_lane_stays_within_a_thread(self):
    step = lambda h, x: _product(lax.rev(h, [1]), x)
    self.assert_text(
      grid(programs.loop(step, f32(64, 4), f32(99, 64, 4))),
      """
      for i<64 in tasks of 32
        for i<64 on 32 threads
          v0[i, j] = copy in0[i, j]  # i<64, j<4
          for t<99
            v1[t, i, j], v2[i, j] = carry v0[i, j], v4[t, i, j]  # i<64, j<4
            v3[t, i, j] = mul v1[t, i, -j+3], in1[t, i, j]  # i<64, j<4
            v4[t, i, j] = copy v3[t, i, j]  # i<64, j<4
          out0[i, j] = copy v2[i, j]  # i<64, j<4
      """,
    )

  def test_a_sum_across_lanes_is_shuffled_and_then_ends_in_a_later_stage(self):
    step = lambda h, x: (lax.mul(h, x), lax.reduce_sum(h, [0]))
    self.assert_text(
      grid(programs.loop(step, f32(64), f32(9, 64))),
      """
      for i<64 in tasks of 32
        for i<64 on 32 threads
          v0[i] = copy in0[i]  # i<64
          for t<9
            v1[t, i], v2[i] = carry v0[i], v5[t, i]  # i<64
            v3[t, i] = mul v1[t, i], in1[t, i]  # i<64
            v4_own[t] = reduce(add in any order) v1[t, i]  # i<64 reduced
            v4[t] = allreduce(add in any order) v4_own[t]  # i<64 reduced
            v4_parts[i_warp, t] = copy v4[t]
            v5[t, i] = copy v3[t, i]  # i<64
          out0[i] = copy v2[i]  # i<64
      ---
      for t<9 on 16 threads
        v4[t] = reduce(add in any order) v4_parts[i_warp, t]  # i_warp<2 reduced
        out1[t] = copy v4[t]
      """,
    )


class TeamTest(programs.PassTestCase):
  def test_an_element_of_another_thread_passes_through_shared_memory(self):
    step = lambda h, x: _product(lax.rev(h, [1]), x)
    program = programs.loop(step, f32(3, 64), f32(9, 3, 64))
    (stage,) = grid(program, in_teams=True)
    self.assert_text(
      barriers(bufferize(stage)),
      """
      for i<3 in tasks of 1
        for i<3 on 1 threads
          for j<64 on 64 threads
            v0[i, j] = copy in0[i, j]  # i<3, j<64
            for t<9
              v1[t, i, j] = copy v0[i, j]  # i<3, j<64
              barrier
              v1_team[t, i, j] = copy v1[t, i, j]  # i<3, j<64
              barrier
              v3[t, i, j] = mul v1_team[t, i, -j+63], in1[t, i, j]  # i<3, j<64
              v0[i, j] = copy v3[t, i, j]  # i<3, j<64
            out0[i, j] = copy v0[i, j]  # i<3, j<64
      """,
    )


class LookaheadTest(programs.PassTestCase):
  def nest(self, *args, **kwargs):
    (stage,) = grid(programs.loop(*args, **kwargs))
    return schedule(bufferize(stage), programs.GPU)

  def test_slices_are_loaded_a_batch_early(self):
    nest = self.nest(_product, f32(), f32(99))
    self.assert_text(
      nest,
      """
      v0[] = copy in0[]
      for t<99
        v1[t] = copy v0[]
        v3[t] = mul v1[t], in1[t]
        v0[] = copy v3[t]
      out0[] = copy v0[]
      """,
    )
    self.assert_text(
      lookahead(nest),
      """
      v0[] = copy in0[]
      for a<32 unrolled
        in1_next[a] = copy in1[a]
      for t<99 unrolled
        at steps 0 to 96 of t, every 32
          for a<32 unrolled
            in1_now[a] = copy in1_next[a]
        at steps 0 to 32 of t, every 32
          for a<32 unrolled
            in1_next[a] = copy in1[t+a+32]
        at steps 64 to 64 of t, every 32
          for a<3 unrolled
            in1_next[a] = copy in1[t+a+32]
        v1[t] = copy v0[]
        v3[t] = mul v1[t], in1_now[t]
        v0[] = copy v3[t]
      out0[] = copy v0[]
      """,
    )

  def test_a_reversed_loop_starts_at_the_end(self):
    # A slot is chosen by the number of steps taken, so step 63 has the first.
    self.assert_text(
      lookahead(self.nest(_product, f32(), f32(64), reverse=True)),
      """
      v0[] = copy in0[]
      for a<32 unrolled
        in1_next[a] = copy in1[-a+63]
      for t<64 reversed unrolled
        at steps 0 to 32 of t, every 32
          for a<32 unrolled
            in1_now[a] = copy in1_next[a]
        at steps 0 to 0 of t, every 32
          for a<32 unrolled
            in1_next[a] = copy in1[t-a-32]
        v1[t] = copy v0[]
        v3[t] = mul v1[t], in1_now[t]
        v0[] = copy v3[t]
      out0[] = copy v0[]
      """,
    )

  def test_a_slice_too_large_for_registers_is_not_loaded_early(self):
    step = lambda h, x: _product(lax.rev(h, [0]), x)
    self.assert_unchanged(lookahead, self.nest(step, f32(99), f32(9, 99)))


if __name__ == "__main__":
  test_util.main()
