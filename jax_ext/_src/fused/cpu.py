"""Writes a kernel as the text that jaxlib_ext/cpu/fused/plan.h describes."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

import jax

from .. import native
from ..lax_utils import kernels
from .graph import TYPE_NAMES
from .launch import Launch
from .stage import Instruction
from .stage import Stage

# Half of a small L2 cache may hold the values that one sweep leaves the next.
_KEPT_BYTES = 256 << 10


def _with_exp_sub(stage: Stage) -> Stage:
  """Makes `exp(a - b)` one loop, as it is the heart of every softmax."""

  def merged(at: Instruction) -> Instruction:
    if at.op != "exp" or not at.wide:
      return at
    inner = stage.instructions[at.args[0]]
    if inner.op != "sub":
      return at
    return dataclasses.replace(at, op="exp_sub", args=inner.args)

  # A sweep leaves out the subtraction if nothing else reads it.
  code = list(map(merged, stage.instructions))
  return dataclasses.replace(stage, instructions=code)


def _statements(
  stage: Stage, buffers: Mapping[Any, int], origin: int
) -> list[Sequence[Any]]:
  rows = stage.first_column - stage.first_row
  statements: list[Sequence[Any]] = [
    ("stage", stage.first_row, rows, origin, *stage.sizes)
  ]
  count = 0
  # The statement of each instruction, and of its expansion in this phase.
  numbers: dict[int, int] = {}
  expanded: dict[int, int] = {}

  def emit(*words: Any) -> int:
    nonlocal count
    statements.append(words)
    count += 1
    return count - 1

  def type_of(i: int) -> str:
    return TYPE_NAMES[stage.instructions[i].dtype]

  def operand(i: int, wide: bool) -> int:
    if stage.instructions[i].wide == wide:
      return numbers[i]
    if i not in expanded:
      expanded[i] = emit("expand", type_of(i), numbers[i])
    return expanded[i]

  def access(n: int) -> tuple[int, ...]:
    return buffers[stage.inputs[n].source], *stage.inputs[n].axes

  def instruction(i: int, wide: bool) -> int:
    at = stage.instructions[i]
    if at.args:
      args = [operand(arg, wide) for arg in at.args]
      return emit(at.op, type_of(at.args[-1]), *args)
    if at.op == "load":
      return emit("load", type_of(i), *access(at.detail))
    if at.op == "iota":
      return emit("iota", type_of(i), at.detail)
    if at.op == "const":
      bits = int.from_bytes(at.detail, "little")
      mask = bits * 0xFFFFFFFF if type_of(i) == "bool" else bits
      return emit("const", type_of(i), mask)
    seeds, stream, strides = at.detail
    strides = strides if wide else strides[: stage.first_column]
    return emit(
      stream.name, type_of(i), stream.parameter, *strides, *access(seeds)
    )

  widest = max(max(at.dtype.itemsize, 4) for at in stage.instructions)
  for phase in stage.phases(_KEPT_BYTES // (stage.width * widest)):
    statements.append(["columns" if phase.wide else "rows"])
    expanded.clear()
    pending = [stage.outputs[n] for n in phase.outputs]
    for i in [*phase.instructions, None]:
      if i is not None:
        numbers[i] = instruction(i, phase.wide)
      # Writing a value at once frees its tile.
      for out in [out for out in pending if i in (out.value, None)]:
        pending.remove(out)
        value = operand(out.value, phase.wide)
        op = "sum" if out.summed else "store"
        emit(op, type_of(out.value), value, buffers[out.root], *out.axes)
  return statements


def _run(launch: Launch) -> Sequence[jax.Array]:
  arrays, results = list(launch.arrays.values()), launch.result_types()
  origin = -1
  if launch.origin is not None:
    origin = len(arrays)
    arrays.append(launch.origin)
  buffers = {source: i for i, source in enumerate(launch.arrays)}
  buffers.update({root: len(arrays) + i for i, root in enumerate(results)})
  text = "".join(
    " ".join(map(str, statement)) + ";"
    for stage in launch.kernel.stages
    for statement in _statements(_with_exp_sub(stage), buffers, origin)
  )
  call = jax.ffi.ffi_call("jax_ext_fused", list(results.values()))
  return call(*arrays, plan=text)


KERNEL = kernels.Kernel(
  "cpu", "cpu", _run, declines=lambda plan: native.unavailable("cpu")
)
