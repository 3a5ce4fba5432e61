"""The persistent, warp-specialised matmul kernel.

Each block stays resident and takes one output tile after another. A warpgroup,
the producer, fills a ring of shared-memory slots with the copy engine. Two
consumers multiply what is in them, 64 rows each, then apply the epilogue and
copy it out. Per slot, barrier `full` passes from the producer to the consumers
and `empty` passes back. The ring runs on across tiles, so the next tile's
operands arrive during the epilogue.

The copy engine reads zeros beyond an array's edge and drops writes there, so
ragged tiles need no code.
"""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
import numpy as np

from . import tensor_cores
from .plan import BOX_BYTES
from .plan import BOX_ROWS
from .plan import CONSUMERS
from .plan import OUT_SLOTS
from .plan import TilePlan

# Per thread. Three warpgroups start with 168 each, and trade them.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232

# Takes a piece of the sums and of the broadcast bias; returns one output's.
Epilogue = Callable[[jax.Array, jax.Array | None], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Block:
  """What one block's warpgroups see, and what they do."""

  plan: TilePlan
  epilogues: Sequence[Epilogue]
  a: Any
  b: Any
  bias: Any
  outputs: Sequence[Any]
  a_boxes: Any
  b_boxes: Any
  out_boxes: Any
  full: Any
  empty: Any

  def _next(self, slot: jax.Array) -> jax.Array:
    return lax.rem(slot + 1, np.int32(self.plan.stages))

  def _for_each_tile(self, body: Callable[..., jax.Array]) -> None:
    """Runs `slot = body(row, column, slot)` on this block's tiles."""
    plan, first = self.plan, lax.axis_index("cluster")
    block = lax.axis_index("block") if plan.cluster > 1 else 0
    stride = np.int32(plan.clusters)

    def step(i: jax.Array, slot: jax.Array) -> jax.Array:
      return body(*plan.corner(first + i * stride, block), slot)

    count = lax.div(plan.tiles - first + stride - 1, stride)
    lax.fori_loop(np.int32(0), count, step, np.int32(0))

  def _for_each_step(self, body: Callable[..., Any], carry: Any) -> Any:
    return lax.fori_loop(np.int32(0), np.int32(self.plan.steps), body, carry)

  def produce(self) -> None:
    plan = self.plan
    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
    # In a cluster each block loads half of a box of B, and sends it to both.
    sharing = "block" if plan.cluster > 1 else None

    def load_tile(row: Any, column: Any, slot: jax.Array) -> jax.Array:
      def load(step: jax.Array, slot: jax.Array) -> jax.Array:
        plgpu.barrier_wait(self.empty.at[slot])
        k = pl.ds(step * plan.tile_k, plan.tile_k)
        for source, boxes, start, along_k, axes in (
          (self.a, self.a_boxes, row, plan.a_along_k, None),
          (self.b, self.b_boxes, column, plan.b_along_k, sharing),
        ):
          for i in range(boxes.shape[1]):
            mn = pl.ds(start + i * BOX_ROWS, BOX_ROWS)
            plgpu.copy_gmem_to_smem(
              source.at[mn, k] if along_k else source.at[k, mn],
              boxes.at[slot, i],
              self.full.at[slot],
              collective_axes=axes,
            )
        return self._next(slot)

      return self._for_each_step(load, slot)

    self._for_each_tile(load_tile)
    # The other block of a cluster still arrives on these: do not exit before.
    for slot in range(plan.stages):
      plgpu.barrier_wait(self.empty.at[slot])

  def _accumulate(
    self, cores: tensor_cores.TensorCores, slot: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """Returns a tile's sums, and the next slot."""

    def step(index: jax.Array, carry: Any) -> Any:
      state, previous, slot = carry
      plgpu.barrier_wait(self.full.at[slot])
      # One product stays in flight, so a slot is free only a step later.
      state = cores.wait(cores.issue(state, slot), pending=1)
      pl.when(index > 0)(lambda: plgpu.barrier_arrive(self.empty.at[previous]))
      return state, slot, self._next(slot)

    state, last, slot = self._for_each_step(step, (cores.zeros(), slot, slot))
    state = cores.wait(state, pending=0)
    plgpu.barrier_arrive(self.empty.at[last])
    return cores.sums(state), slot

  def _promote(
    self, cores: tensor_cores.TensorCores, slot: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """The same, adding each step's product in full float32."""

    def step(_: jax.Array, carry: Any) -> Any:
      sums, state, slot = carry
      plgpu.barrier_wait(self.full.at[slot])
      state = cores.wait(cores.issue(state, slot, accumulate=False), pending=0)
      plgpu.barrier_arrive(self.empty.at[slot])
      return sums + cores.sums(state), state, self._next(slot)

    zeros = cores.zeros()
    sums, _, slot = self._for_each_step(step, (cores.sums(zeros), zeros, slot))
    return sums, slot

  def _load_bias(self, column: jax.Array) -> jax.Array | None:
    """Returns the bias for one output box.

    It is loaded a box ahead to hide the latency. A tile's worth would spill.
    """
    if self.bias is None:
      return None
    shape = self.out_boxes.shape[2:]
    values = plgpu.load(
      self.bias.at[pl.ds(column, shape[1])],
      layout=plgpu.Layout.WGMMA.reduce(0),
      optimized=False,
    )
    values = lax.broadcast_in_dim(values, shape, [1])
    return plgpu.layout_cast(values, plgpu.Layout.WGMMA)

  def _write(
    self,
    boxes: Any,
    sums: jax.Array,
    next_bias: jax.Array | None,
    row: jax.Array,
    column: jax.Array,
  ) -> None:
    """Applies the epilogues a box at a time, and starts copying them out."""
    width, written = boxes.shape[-1], 0
    # The last tile's copies had a whole main loop to finish in.
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for left in range(0, self.plan.tile_n, width):
      right, bias = left + width, next_bias
      if right < self.plan.tile_n:
        next_bias = self._load_bias(column + right)
      for epilogue, output in zip(self.epilogues, self.outputs):
        box = boxes.at[written % OUT_SLOTS]
        values = epilogue(sums[:, left:right], bias).astype(output.dtype)
        if written >= OUT_SLOTS:
          plgpu.wait_smem_to_gmem(OUT_SLOTS - 1, wait_read_only=True)
        box[...] = values
        plgpu.commit_smem()
        place = pl.ds(row, BOX_ROWS), pl.ds(column + left, width)
        plgpu.copy_smem_to_gmem(box, output.at[place])
        written += 1

  def consume(self, consumer: jax.Array) -> None:
    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
    for slot in range(self.plan.stages):
      plgpu.barrier_arrive(self.empty.at[slot])
    cores = tensor_cores.TensorCores(
      self.plan, self.a_boxes.at[:, pl.ds(consumer, 1)], self.b_boxes
    )
    multiply = self._promote if self.plan.promotes else self._accumulate

    def compute_tile(row: Any, column: Any, slot: jax.Array) -> jax.Array:
      bias = self._load_bias(column)
      sums, slot = multiply(cores, slot)
      row += consumer * BOX_ROWS
      self._write(self.out_boxes.at[consumer], sums, bias, row, column)
      return slot

    self._for_each_tile(compute_tile)
    plgpu.wait_smem_to_gmem(0)


def _scratch(plan: TilePlan, out_dtype: np.dtype) -> dict[str, Any]:
  def boxes(groups: int, count: int, dtype: np.dtype) -> Any:
    # Only 16-bit operands may lie along M or N, and their boxes are square.
    shape = (groups, count, BOX_ROWS, BOX_BYTES // dtype.itemsize)
    return plgpu.SMEM(shape, dtype, transforms=tensor_cores.SWIZZLED)

  b_count = plan.tile_n // BOX_ROWS
  releases: Any = {"num_arrivals": CONSUMERS, "num_barriers": plan.stages}
  return {
    "a_boxes": boxes(plan.stages, CONSUMERS, plan.a_dtype),
    "b_boxes": boxes(plan.stages, b_count, plan.b_dtype),
    "out_boxes": boxes(CONSUMERS, OUT_SLOTS, out_dtype),
    "full": plgpu.Barrier(
      num_arrivals=CONSUMERS + b_count, num_barriers=plan.stages
    ),
    # A producer writes to both blocks of a cluster, so it waits for both.
    "empty": plgpu.ClusterBarrier(collective_axes=("block",), **releases)
    if plan.cluster > 1
    else plgpu.Barrier(**releases),
  }


def launch(
  plan: TilePlan,
  a: jax.Array,
  b: jax.Array,
  bias: jax.Array | None,
  epilogues: Sequence[Epilogue],
  out_dtype: np.dtype,
) -> Sequence[jax.Array]:
  """Returns `epilogue(a @ b, bias)` for each epilogue.

  Args:
    plan: The sizes and the tiling.
    a: Stored as the plan says. Like those of `b` and the outputs, its rows are
      a multiple of 16 bytes.
    b: Stored as the plan says.
    bias: Of 16 or 32 bits, padded to whole tiles.
    epilogues: One for each output.
    out_dtype: The type of every output, of 16 or 32 bits.
  """

  def hopper_matmul(a: Any, b: Any, bias: Any, *outs: Any, **smem: Any) -> None:
    block = _Block(plan, epilogues, a, b, bias, outs, **smem)
    role = lax.axis_index("warpgroup")
    lax.cond(role == CONSUMERS, block.produce, lambda: block.consume(role))

  cluster: dict[str, Any] = {}
  if plan.cluster > 1:
    cluster = {"cluster": (plan.cluster,), "cluster_names": ("block",)}
  return plgpu.kernel(
    hopper_matmul,
    out_type=[jax.ShapeDtypeStruct((plan.m, plan.n), out_dtype)]
    * len(epilogues),
    scratch_types=_scratch(plan, out_dtype),
    grid=(plan.clusters,),
    grid_names=("cluster",),
    num_threads=CONSUMERS + 1,
    thread_name="warpgroup",
    compiler_params=plgpu.CompilerParams(
      lowering_semantics=plgpu.LoweringSemantics.Lane,
      # The hardware's tanh has 11 good bits, as many as a 16-bit result.
      approx_math=out_dtype.itemsize == 2,
    ),
    **cluster,
  )(a, b, bias)
