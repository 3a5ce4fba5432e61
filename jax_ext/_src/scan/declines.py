"""Recognises the loops that XLA runs faster."""

from ..codegen import ir
from ..codegen import options as options_lib
from ..codegen import pipeline
from ..codegen.errors import Unsupported
from ..codegen.frontend.loop import Loop
from ..codegen.frontend.loop import LoopOptions
from ..codegen.gpu import plans
from ..codegen.gpu import resident_weights
from ..codegen.passes import cost
from ..codegen.passes import lanes
from ..codegen.passes import matmuls
from ..codegen.primitives import back_ends
from ..codegen.target import GPU
from . import hoisting
from . import programs

# The elements of a matrix whose product with a carry hides the loop's overhead.
_LARGE_WEIGHTS = 1 << 17
# A kernel's call from XLA's loop takes as long as this many instructions.
_CALL_WORK = 2000
# On a GPU, a launch takes about this long, and each step of XLA's loop has this
# many besides reductions.
_LAUNCH_CYCLES = 2500
_LOOP_LAUNCHES = 4
# XLA sends the test of a branch or a `while` loop to the host, which takes as
# long as this many.
_TEST_LAUNCHES = 6
# With this many, a GPU has work to do while a thread waits.
_BUSY_WARPS = 2048


def _is_one_row(op: ir.Op, weights: ir.Access, other: ir.Access) -> bool:
  """Whether it is `[1, K] @ [K, N]`, which the GEMM runs faster than XLA."""
  if op.order is ir.Order.TREE or ir.is_dynamic(op.axes):
    return False
  is_straight = all(weights.stride(x) != 1 for x in op.reduced)
  return is_straight and set(weights.keys()) >= {*ir.inner_axes(other.keys())}


def _reads_large_weights_once(program: ir.Program) -> bool:
  """Whether a product's weights are large, and may hardly be used again."""
  carried = {x for op in program.carries for x in op.writes}
  carried.update(x for op in program.downstream(carried) for x in op.writes)
  for op in program.ops:
    if not isinstance(op, ir.Reduce) or len(op.operands) != 2:
      continue
    for weights, other in op.operands, op.operands[::-1]:
      keys, own = set(weights.keys()), ir.loop_axes(weights.keys())
      is_matrix = not keys.issubset(other.keys())
      if weights.array in carried or (own and other.array not in carried):
        continue
      if _is_one_row(op, weights, other):
        continue
      sharing = ir.loop_axes(op.axes)[len(own) :]
      uses = ir.volume(x for x in sharing if not ir.is_dynamic([x]))
      is_large = ir.volume(ir.inner_axes(keys)) >= _LARGE_WEIGHTS
      if is_matrix and is_large and uses <= matmuls.MAX_TURNED_STEPS:
        return True
  return False


def _work(program: ir.Program) -> float:
  return sum(cost.work(op) for op in program.ops if ir.loop_axes(op.axes))


def slower(loop: Loop, *, is_enclosed: bool) -> str | None:
  """Returns why XLA would run a loop faster, if so.

  Args:
    loop: A loop that can be compiled.
    is_enclosed: Whether it is in the body of one of JAX's loops.
  """
  if not loop.length:
    return None
  flat, _ = programs.flatten(loop)
  program = programs.program(flat, "cpu")
  if _reads_large_weights_once(program):
    return (
      "its large weights may hardly be reused, so XLA's products are as fast"
    )
  is_short = not any(x.axis.repeats for x in program.conditionals)
  if is_enclosed and is_short and _work(program) < _CALL_WORK:
    return (
      "it is short, and a kernel would keep XLA from compiling the loop around "
      "it as one function"
    )
  return None


def _large_matmuls(program: ir.Program) -> set[ir.Array]:
  """Returns the results of the products that are too large for one thread."""
  found, own_lanes = set(), lanes.find(program)
  for op in program.ops:
    if matmuls.is_matmul(op, options_lib.current(GPU)):
      axes = ir.inner_axes(op.axes)
      # A matmul that is only large for its many lanes suits threads well.
      batch = max((x.size for x in axes if x in own_lanes), default=1)
      if ir.volume(axes) >= batch * cost.MIN_MATRIX_SIZE:
        found.add(op.result.array)
  return found


def gpu_hoists(loop: Loop, options: LoopOptions) -> bool:
  """Whether XLA runs a loop's large products around the GPU's kernel."""
  if options.is_hoisted or not loop.length or loop.runs_once:
    return False
  return bool(_large_matmuls(programs.to_run(loop, options, "cuda")))


def on_gpu(loop: Loop, options: LoopOptions) -> str | None:
  """Returns why threads cannot or should not take a loop's lanes."""
  if gpu_hoists(loop, options):
    loop = hoisting.Split(loop, for_kernel=True).rest
    if not loop.carries():
      return "its step has large products, and XLA runs all steps at once"
  if not loop.length:
    return None
  program = programs.to_run(loop, options, "cuda")
  if not program.ops:
    return None
  held = resident_weights.products(program, lanes.find(program))
  held = held if program.carries else []
  if _large_matmuls(program) - {x.op.result.array for x in held}:
    return (
      "its step has large products, of which a block cannot hold the weights"
    )
  cause = f"{tie}, so " if (tie := lanes.tie(program)) else ""
  try:
    pipeline.loop_on_gpu(program)
  except Unsupported as why:
    return f"{cause}{why}"
  nest = pipeline.loop_nests_on_gpu(program)[0]
  launches = _LOOP_LAUNCHES + 1 + sum(bool(op.reduced) for op in program.ops)
  launches += _TEST_LAUNCHES * len(program.conditionals)
  # Where steps have threads of their own, the kernel takes them all at once.
  threaded = (x.axis for x in nest.loops if isinstance(x, ir.ThreadFor))
  launches *= ir.volume(ir.loop_axes(threaded))
  # XLA's kernels gain on idle threads, and on a team's repeated work.
  may_lose = nest.tasks < _BUSY_WARPS or plans.has_teams(nest)
  if not options.implementation and may_lose:
    if (step := plans.cycles(nest)) > _LAUNCH_CYCLES * launches:
      return (
        f"{cause}a step would take about {step:.0f} cycles, and XLA spreads it "
        "over more threads"
      )
  return back_ends.gpu_declines(program, options, is_region=False)
