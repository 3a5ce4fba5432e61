"""Turns LLVM IR into machine code. No other module imports llvmlite."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import dataclasses
import functools
import importlib
import platform
import re
import types
from typing import Any

from ... import diagnostics
from ..target import AVX2
from ..target import AVX512
from ..target import GPU
from ..target import NEON
from ..target import Processor
from ..target import SSE2
from . import cache
from . import elf

_OLDEST_LLVMLITE = (0, 45)
# Raise this with any change of LLVM's options, which the cache cannot see.
_OPTIONS_VERSION = 2
_TRIPLE = "x86_64-unknown-linux-gnu"
_GPU_TRIPLE = "nvptx64-nvidia-cuda"

# LLVM's tuning for x86-64-v4 prefers 256-bit vectors, and we want 512. Kernels
# do not need cx16, movbe or sahf, so level.cc lets a virtual machine hide them.
_FEATURES = "-prefer-256-bit,-cx16,-movbe,-sahf"
# What each level needs beyond the one before it.
_LEVELS = {
  AVX2: "sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2 lzcnt",
  AVX512: "avx512f avx512bw avx512cd avx512dq avx512vl",
}
# We link ELF ourselves, on macOS too. Apple keeps the register x18 for itself.
_ARM_TRIPLE, _ARM_FEATURES = "aarch64-unknown-linux-gnu", "+neon,+reserve-x18"


@dataclasses.dataclass(frozen=True)
class Image:
  """Machine code and its constants, which run at any page's address.

  Attributes:
    target: The instruction set that it needs.
    code: Its bytes.
    entries: Where each function that was asked for starts.
  """

  target: Processor
  code: bytes = dataclasses.field(repr=False)
  entries: tuple[int, ...]


@functools.cache
def _load() -> types.ModuleType | str:
  """Returns llvmlite's binding, or why it cannot be used."""
  oldest = ".".join(map(str, _OLDEST_LLVMLITE))
  fix = f"run `pip install 'llvmlite>={oldest}'`"
  try:
    version = importlib.import_module("llvmlite").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_LLVMLITE:
      return f"llvmlite {version} is too old; {fix}"
    llvm = importlib.import_module("llvmlite.binding")
    # These only add to LLVM's list of targets, as Numba does too. No option is
    # set, since LLVM's options are the whole process's.
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
  except (ImportError, OSError, AttributeError) as error:
    return f"llvmlite did not load ({error}); {fix}"
  return llvm


def _binding() -> Any:
  llvm = _load()
  if isinstance(llvm, str):
    raise ImportError(f"jax_ext: {llvm}.")
  return llvm


def has_llvm() -> bool:
  return not isinstance(_load(), str)


def unavailable() -> str | None:
  """Returns why no code can be generated, warning once, or None."""
  llvm = _load()
  if not isinstance(llvm, str):
    return None
  diagnostics.warn_once(
    f"jax_ext runs loops and regions through XLA, more slowly: {llvm}."
  )
  return llvm


@functools.cache
def host_targets() -> list[Processor]:
  """Returns the instruction sets that this machine runs, best first."""
  if (kind := platform.machine().lower()) != "x86_64":
    return [NEON] * (kind in ("aarch64", "arm64"))
  features, found = _binding().get_host_cpu_features(), [SSE2]
  for target, needed in _LEVELS.items():
    if not all(map(features.get, needed.split())):
      break
    found.insert(0, target)
  return found


def _run_passes(llvm: Any, module: Any, machine: Any, level: int) -> None:
  """Runs -O2 or -O0, leaving vectors and unrolling as the IR has them."""
  with llvm.create_pipeline_tuning_options(speed_level=level) as options:
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_interleaving = False
    options.loop_unrolling = False  # Loops that ask for it still unroll.
    with llvm.create_pass_builder(machine, options) as builder:
      passes = builder.getModulePassManager()
      try:
        passes.run(module, builder)
      finally:
        # llvmlite's `close` leaks, as another base class shadows `_dispose`.
        base: Any = getattr(llvm, "NewPassManager", None)
        if hasattr(base, "_dispose"):
          base._dispose(passes)
          passes.detach()
        passes.close()


def _is_valid(module: Any) -> bool:
  try:
    module.verify()
  except RuntimeError:
    return False
  return True


@contextlib.contextmanager
def _optimise(text: str, target: Processor) -> Iterator[tuple[Any, Any]]:
  """Yields the optimised module and its target machine, then frees them."""
  llvm = _binding()
  triple, features = _TRIPLE, _FEATURES
  model = {"reloc": "pic", "codemodel": "small"}
  if target is GPU or target not in host_targets():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
  if target is NEON:
    triple, features = _ARM_TRIPLE, _ARM_FEATURES
  elif target is GPU:
    triple, features, model = _GPU_TRIPLE, "", {"codemodel": "default"}
  # The global context would keep every type and constant for good.
  with (
    llvm.create_context() as context,
    llvm.Target.from_triple(triple).create_target_machine(
      target.llvm_cpu, features, opt=2, **model
    ) as machine,
    machine.target_data as layout,
  ):
    # LLVM 22's SROA pass can put a shuffle before its operands, and the code
    # generator then aborts the process. Such a module is left unoptimised.
    for level in 2, 0:
      with llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(layout)
        module.verify()
        _run_passes(llvm, module, machine, level)
        if not level or _is_valid(module):
          yield module, machine
          return


def _emitted(
  text: str,
  target: Processor,
  kind: str,
  emit: Callable[[Any, Any], bytes],
  is_kept: bool = True,
) -> bytes:
  """Returns `emit(module, machine)`, perhaps from the persistent cache."""

  def make() -> bytes:
    with _optimise(text, target) as (module, machine):
      return emit(module, machine)

  version = _binding() and importlib.import_module("llvmlite").__version__
  settings = _OPTIONS_VERSION, version, target.llvm_cpu, _FEATURES, kind
  return cache.kept(f"{settings}\n{text}", make) if is_kept else make()


def compile(
  text: str, target: Processor, entries: Sequence[str], *, is_kept: bool = True
) -> Image:
  """Compiles a module. The same arguments give the same bytes in any process.

  Args:
    text: LLVM IR that calls no library, and whose constants are private.
    target: What to compile it for. This machine need not have it.
    entries: The functions to find in the image.
    is_kept: Whether to use JAX's persistent cache, whose settings that fixes.

  Returns:
    The linked image.

  Raises:
    RuntimeError: If the IR is not valid.
    elf.LinkError: If the code cannot stand alone.
  """
  emit = lambda module, machine: machine.emit_object(module)
  obj = _emitted(text, target, "object", emit, is_kept)
  return Image(target, *elf.link(obj, entries))


def optimised(text: str, target: Processor) -> str:
  """Returns the IR after LLVM's passes."""
  with _optimise(text, target) as (module, _):
    return str(module)


def assembly(text: str, target: Processor) -> str:
  """Returns the code that `compile` makes, as text. For a GPU that is PTX."""
  emit = lambda module, machine: machine.emit_assembly(module).encode()
  return _emitted(text, target, "assembly", emit).decode()
