"""Runs the functions that become PTX on this machine, once for each thread.

Only the functions that `gpu/call.py` defines are replaced. Each thread has a
stack of its own, and runs until it ends or must wait. A warp goes as far as it
can before the next one starts, so a missing barrier shows. Denormals are kept,
as on a GPU.
"""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import re
from unittest import mock

import llvmlite.binding
import numpy as np

from jax_ext._src.codegen import ir
from jax_ext._src.codegen import target
from jax_ext._src.codegen.cpu import call as cpu_call
from jax_ext._src.codegen.gpu import call
from jax_ext._src.codegen.gpu.launch import ALIGNMENT
from jax_ext._src.codegen.ir import expression
from jax_ext._src.codegen.ir.expression import U64
from jax_ext._src.codegen.llvm import llvm_ir
from jax_ext._src.codegen.llvm import machine
from jax_ext._src.codegen.llvm import team
from jax_ext._src.codegen.llvm.math.expansions import EXPANSIONS
from jax_ext._src.codegen.llvm.memory import Pointer
from jax_ext._src.codegen.primitives import back_ends
from jax_ext._src.scan import primitive as scan_primitive
from tests.codegen import guard_pages

# Item `i` of `n` blocks, warps or lanes is number `(first + i * step) % n`.
ORDERS = {"forward": (0, 1), "backward": (-1, -1), "scattered": (5, 1_000_003)}

_FAULTS = (
  None,
  "a thread waits for one that never comes",
  "an access is less aligned than it says",
)
_STUCK, _MISALIGNED = 1, 2
_fault = ctypes.c_int64()
# Whether buffers start at a page now. JAX caches kernels, so one that checks
# alignments may run again in a later test, whose buffers lie elsewhere.
_aligned = ctypes.c_int64()

# The words at the base of each thread's stack, and the states it can be in.
(
  _STACK,
  _SCHEDULER,
  _INDEX,
  _BLOCK,
  _BUFFERS,
  _SHARED,
  _STATE,
  _MEMBERS,
  _DISTANCE,
  _SENT,
  _RECEIVED,
) = range(11)
_READY, _AT_BARRIER, _EXCHANGING, _SERVED, _DONE = range(5)

_SAVED = "rbp rbx r12 r13 r14 r15".split()
_SWITCH = "; ".join(
  [
    *(f"pushq %{name}" for name in _SAVED),
    "movq %rsp, (%rdi)",
    "movq (%rsi), %rsp",
    *(f"popq %{name}" for name in reversed(_SAVED)),
    "retq",
  ]
)
_PRELUDE = f"""
declare ptr @llvm.stacksave.p0()
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse.stmxcsr(ptr)
define hidden void @switch(ptr %from, ptr %to) naked noinline {{
  call void asm sideeffect "{_SWITCH}", "~{{memory}}"()
  unreachable
}}
"""
# The device's reciprocal flushes denormals, and may round either way. This one
# leans up or down by the operand's last bit.
_PRELUDE += """
define internal float @flushed(float %x) {
  %bits = bitcast float %x to i32
  %exponent = and i32 %bits, u0x7F800000
  %sign = and i32 %bits, u0x80000000
  %is_tiny = icmp eq i32 %exponent, 0
  %kept = select i1 %is_tiny, i32 %sign, i32 %bits
  %result = bitcast i32 %kept to float
  ret float %result
}
define internal float @reciprocal(float %x) noinline {
  %normal = call float @flushed(float %x)
  %bits = bitcast float %normal to i32
  %is_odd = trunc i32 %bits to i1
  %one = select i1 %is_odd, double 1.000000029, double 0.999999971
  %wide = fpext float %normal to double
  %inverse = fdiv double %one, %wide
  %rounded = fptrunc double %inverse to float
  %result = call float @flushed(float %rounded)
  ret float %result
}
"""


class _Writer:
  """Adds to a function of the scheduler. Every number is a uint64."""

  def __init__(self, module, header):
    self.f = module.function(header, "noinline")

  def number(self, x):
    return self.f.full(x, U64, 1) if isinstance(x, int) else x

  def cast(self, instruction):
    return self.f.vector(U64, 1, f"{instruction} to i64")

  def pointer(self, address):
    return self.f.compute(f"inttoptr {self.number(address)} to ptr")

  def get(self, base, word=0):
    return Pointer(self.f, U64, self.pointer(base + 8 * word)).load(1, 1)

  def set(self, base, word, x):
    Pointer(self.f, U64, self.pointer(base + 8 * word)).store(self.number(x), 1)

  def variable(self, first):
    address = self.cast(f"ptrtoint ptr {self.f.slot('i64')}")
    self.set(address, 0, first)
    return address

  def when(self, condition):
    return self.f.when(condition.name)

  @contextlib.contextmanager
  def each(self, count, order="forward"):
    first, step = (x % count for x in ORDERS[order])
    with self.f.repeat(self.number(count)) as i:
      x = i * step + first
      yield x - expression.apply("quotient", x, count) * count

  @contextlib.contextmanager
  def until_unchanged(self):
    changed, again, done = self.variable(0), *map(self.f.fresh, "ad")
    self.f.emit(f"br label %{again}")
    self.f.start(again)
    self.set(changed, 0, 0)
    yield changed
    self.f.emit(f"br {self.get(changed).ne(0)}, label %{again}, label %{done}")
    self.f.start(done)

  def switch(self, me, save, resume):
    places = (f"ptr {self.pointer(me + 8 * word)}" for word in (save, resume))
    self.f.emit(f"call void @switch({', '.join(places)})")

  def fail(self, fault):
    self.set(self.number(ctypes.addressof(_fault)), 0, fault)


def _thread_side(module, stack_bytes, num_arrays):
  """Adds what a thread calls, and the function at the bottom of its stack."""

  def start(header):
    w = _Writer(module, f"internal {header}")
    top = w.cast(f"ptrtoint ptr {w.f.compute('call ptr @llvm.stacksave.p0()')}")
    return w, top & -stack_bytes

  def wait(w, me, state):
    w.set(me, _STATE, state)
    w.switch(me, _STACK, _SCHEDULER)

  for name, word in ("thread_index", _INDEX), ("block_index", _BLOCK):
    w, me = start(f"i32 @{name}()")
    w.f.emit(f"ret {w.get(me, word).convert(expression.U32)}")
  w, me = start("ptr @shared_memory()")
  w.f.emit(f"ret ptr {w.pointer(w.get(me, _SHARED))}")
  w, me = start("void @barrier()")
  wait(w, me, _AT_BARRIER)
  w.f.emit("ret void")
  w, me = start("i32 @exchange(i32 %members, i32 %x, i32 %distance)")
  for word, name in (
    (_MEMBERS, "members"),
    (_SENT, "x"),
    (_DISTANCE, "distance"),
  ):
    w.set(me, word, w.cast(f"zext i32 %{name}"))
  wait(w, me, _EXCHANGING)
  w.f.emit(f"ret {w.get(me, _RECEIVED).convert(expression.U32)}")

  w, _ = start("void @check_alignment(ptr %address, i64 %bytes)")
  low = llvm_ir.Vector(w.f, U64, 1, "%bytes") - 1
  low *= w.get(w.number(ctypes.addressof(_aligned)))
  with w.when((w.cast("ptrtoint ptr %address") & low).ne(0)):
    w.fail(_MISALIGNED)
  w.f.emit("ret void")

  w, me = start("void @run_thread()")
  arrays = (w.pointer(w.get(w.get(me, _BUFFERS), n)) for n in range(num_arrays))
  w.f.emit(f"call void @thread({', '.join(f'ptr {x}' for x in arrays)})")
  wait(w, me, _DONE)
  w.f.emit("ret void")


def _run_warp(w, lane_at, order):
  """Runs a warp's threads until none can go on without another warp."""
  with w.until_unchanged() as changed:
    with w.each(team.WARP, order) as lane:
      with w.when(w.get(me := lane_at(lane), _STATE).eq(_READY)):
        w.switch(me, _SCHEDULER, _STACK)
    with w.each(team.WARP) as lane:
      with w.when(w.get(me := lane_at(lane), _STATE).eq(_EXCHANGING)):
        members, partner = w.get(me, _MEMBERS), lane ^ w.get(me, _DISTANCE)
        met = w.variable(members >> lane & members >> partner & 1)
        with w.each(team.WARP) as other:
          state = w.get(lane_at(other), _STATE)
          there = state.eq(_EXCHANGING) | state.eq(_SERVED)
          there &= w.get(lane_at(other), _MEMBERS).eq(members)
          with w.when((members >> other & 1).ne(0) & ~there):
            w.set(met, 0, 0)
        with w.when(w.get(met).ne(0)):
          w.set(me, _RECEIVED, w.get(lane_at(partner), _SENT))
          w.set(me, _STATE, _SERVED)
    with w.each(team.WARP) as lane:
      with w.when(w.get(me := lane_at(lane), _STATE).eq(_SERVED)):
        w.set(me, _STATE, _READY)
        w.set(changed, 0, 1)


def _scheduler(module, launch, stack_bytes, order, first_block):
  """Adds the entry point, which runs the blocks one after the other."""
  parameters = (
    "ptr %buffers, i64 %task, ptr %shared, ptr %scratch, ptr %library"
  )
  w = _Writer(module, f"void @main({parameters})")
  f, shared = w.f, w.cast("ptrtoint ptr %shared")
  stacks = (w.cast("ptrtoint ptr %scratch") + stack_bytes) & -stack_bytes
  before, plain = f.slot("i32"), w.pointer(w.variable(0x1F80))
  f.emit(f"call void @llvm.x86.sse.stmxcsr(ptr {before})")
  f.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {plain})")
  with w.each(launch.blocks - first_block, order) as number:
    block = number + first_block
    with w.each(launch.shared_bytes // 8) as word:
      w.set(shared, word, -1)
    with w.each(launch.threads) as index:
      me = stacks + index * stack_bytes
      # What `@switch` pops: the saved registers, and where to return to.
      w.set(me + stack_bytes, -2, w.cast("ptrtoint ptr @run_thread"))
      w.set(me, _STACK, me + stack_bytes - 8 * (2 + len(_SAVED)))
      w.set(me, _BUFFERS, w.cast("ptrtoint ptr %buffers"))
      for word, x in (_INDEX, index), (_BLOCK, block), (_SHARED, shared):
        w.set(me, word, x)
      w.set(me, _STATE, _READY)
    with w.until_unchanged() as changed:
      with w.each(launch.threads // team.WARP, order) as warp:
        first = stacks + warp * (team.WARP * stack_bytes)
        _run_warp(w, lambda lane: first + lane * stack_bytes, order)
      states = w.variable(0)
      with w.each(launch.threads) as index:
        state = w.get(me := stacks + index * stack_bytes, _STATE)
        w.set(states, 0, w.get(states) | 1 << state)
        w.set(me, _STATE, _READY)
      w.set(changed, 0, w.get(states).eq(1 << _AT_BARRIER).convert(U64))
      with w.when(w.get(changed).eq(0) & w.get(states).ne(1 << _DONE)):
        w.fail(_STUCK)
  f.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {before})")
  f.emit("ret void")


def _without_alignments(text, check):
  """The host's buffers may lie anywhere, so claims are checked and dropped."""

  def access(match):
    line, pointer, size = match.groups()
    test = f"  call void @check_alignment(ptr {pointer}, i64 {size})\n"
    return f"{test * check}{line}ptr {pointer}, align 1"

  text = re.sub(rf" align {ALIGNMENT} %array", " %array", text)
  claim = r"^(  (?:%\w+ = load|store) .*, )ptr (%v\w+|%array\w+), align (\d+)$"
  return re.sub(claim, access, text, flags=re.MULTILINE)


@functools.lru_cache(maxsize=64)
def _image(launch, num_arrays, order, check_alignment, first_block=0):
  llvmlite.binding.initialize_native_asmparser()
  slots = sum(map(int, re.findall(r"alloca \[(\d+) x i8", launch.text)))
  stack_bytes = ir.next_power_of_two(slots + len(launch.text) // 8 + 8192)
  module = llvm_ir.Module(target.AVX2, EXPANSIONS)
  _thread_side(module, stack_bytes, num_arrays)
  _scheduler(module, launch, stack_bytes, order, first_block)
  text = _without_alignments(launch.text, check_alignment)
  image = machine.compile(f"{text}{_PRELUDE}{module}", target.AVX2, ["main"])
  return image, (launch.threads + 1) * stack_bytes


def run(launch, operands, result_types, *, order, guard):
  """Does what `call.launch_on_device` does."""
  key = launch._replace(operands=(), results=(), aliases=None)
  count = len(operands) + len(result_types)
  # Only then does every buffer start at a page.
  image, scratch_bytes = _image(key, count, order, guard == "start")
  return cpu_call.call(
    image,
    [cpu_call.StageEntry("main", 1)],
    operands,
    result_types,
    shared_bytes=launch.shared_bytes,
    scratch_bytes=scratch_bytes,
    aliases=launch.aliases,
  )


def run_last_blocks(launch, count, arrays):
  """Runs some blocks on NumPy's arrays, which XLA would read in full."""
  key = launch._replace(operands=(), results=(), aliases=None)
  image, size = _image(key, len(arrays), "forward", True, launch.blocks - count)
  access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
  code = np.frombuffer(mmap.mmap(-1, len(image.code), prot=access), np.uint8)
  code[:] = np.frombuffer(image.code, np.uint8)
  buffers = np.array([x.ctypes.data for x in arrays], np.uint64)
  shared, scratch = (np.empty(n, np.uint8) for n in (launch.shared_bytes, size))
  main = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 5)(
    code.ctypes.data + image.entries[0]
  )
  _fault.value, _aligned.value = 0, 1
  main(buffers.ctypes.data, 0, shared.ctypes.data, scratch.ctypes.data, 0)
  assert not _fault.value, _FAULTS[_fault.value]


def _on_cpu(kernels):
  (gpu,) = (kernel for kernel in kernels if kernel.name == "gpu")
  changes = dict(platform="cpu", declines_device=None)
  return (dataclasses.replace(gpu, **changes),)


@contextlib.contextmanager
def gpu_on_host(order="forward", guard="end"):
  """Makes "gpu" the CPU's only back end. Wait for results inside.

  Yields:
    The list of the launches that have been lowered.

  Raises:
    AssertionError: A kernel broke one of the rules in `_FAULTS`.
  """
  launches = []

  def launch_on_device(launch, operands, result_types, name):
    del name
    launches.append(launch)
    return run(launch, operands, result_types, order=order, guard=guard)

  with contextlib.ExitStack() as stack:
    stack.enter_context(
      mock.patch.object(back_ends, "KERNELS", _on_cpu(back_ends.KERNELS))
    )
    stack.enter_context(
      mock.patch.object(call, "launch_on_device", launch_on_device)
    )
    stack.enter_context(mock.patch.object(scan_primitive, "_NO_HOISTING", ()))
    stack.enter_context(guard_pages.guard_pages(guard))
    _fault.value, _aligned.value = 0, guard == "start"
    yield launches
  assert not _fault.value, _FAULTS[_fault.value]
