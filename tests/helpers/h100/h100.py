"""Compiles JAX functions for an H100, with no GPU or driver.

XLA takes a description of the device in place of the device, and runs its whole
pipeline, through ptxas. Nothing compiled here can be run.
"""

import dataclasses
import functools
import importlib.util
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import jax
from jax.experimental import topologies

from tests.helpers import test_util

_DESCRIPTION = """
gpu_device_info {{
  threads_per_block_limit: 1024
  threads_per_warp: 32
  threads_per_core_limit: 2048
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  core_count: 132
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  device_memory_size: 84978434048
  clock_rate_ghz: 1.98
  cuda_compute_capability {{ {capability} }}
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 12 }}
device_description_str: "{name}"
"""
_CAPABILITIES = {
  "H100": "major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES",
  "A100": "major: 8 minor: 0",
  "V100": "major: 7 minor: 0",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
  """What the compiler made of one kernel."""

  ptx: str
  ptxas_log: str
  sass: str | None

  @property
  def registers(self):
    return int(re.search(r"Used (\d+) registers", self.ptxas_log)[1])

  @property
  def spilled_bytes(self):
    counts = re.findall(r"(\d+) bytes spill", self.ptxas_log)
    assert counts, self.ptxas_log
    return sum(map(int, counts))

  @property
  def messages(self):
    """The codes of ptxas's numbered messages, such as "C7510"."""
    return set(re.findall(r"\bC7\d{3}\b", self.ptxas_log))


@dataclasses.dataclass(frozen=True)
class Compiled:
  """A compiled function, and its distinct Mosaic GPU kernels in any order."""

  hlo: str
  temporary_bytes: int
  kernels: tuple[Kernel, ...]


def require_compiler(mosaic=True):
  """Skips the calling test unless it can compile for an H100."""
  if mosaic and jax.__version_info__ < (0, 11, 2):
    raise unittest.SkipTest("Mosaic GPU kernels need JAX 0.11.2.")
  # Bazel always provides the packages, so there their absence must fail.
  if "TEST_SRCDIR" not in os.environ and not all(
    map(importlib.util.find_spec, ("jax_cuda13_plugin", "nvidia"))
  ):
    raise unittest.SkipTest(
      "Needs the packages of third_party/pypi/jax_newest_cuda_compiler.in."
    )


@functools.cache
def device(model="H100"):
  """Returns a device to compile for: one of `_CAPABILITIES`."""
  require_compiler(mosaic=False)
  description = _DESCRIPTION.format(
    name=f"NVIDIA {model}", capability=_CAPABILITIES[model]
  )
  return topologies.get_topology_desc(
    platform="cuda", target_config=description, topology="1x1x1"
  ).devices[0]


def place(args, model="H100"):
  """Returns the types of a pytree of arrays, placed on the device.

  `jax.jit(fn).lower` and `jax_ext.explain` take these as arguments.
  """
  sharding = jax.sharding.make_single_device_sharding(device(model))
  return jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args
  )


def _read_kernels(folder):
  return [
    Kernel(
      *(
        ptx.with_suffix(s).read_text() for s in (".ptx", ".ptxas", ".sass_ctrl")
      )
    )
    for ptx in sorted(pathlib.Path(folder).glob("*.ptx"))
  ]


def compile(fn, *args):
  """Compiles `fn` for arguments with the shapes and dtypes of `args`."""
  lowered = jax.jit(fn).lower(*place(args))
  with (
    tempfile.TemporaryDirectory() as folder,
    mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
  ):
    compiled = lowered.compile()
    kernels = _read_kernels(folder)
  hlo = compiled.as_text()
  hashes = set(re.findall(r'kernel_hash = "((?:[^"\\]|\\.)*)"', hlo))
  assert len(kernels) == len(hashes), (
    f"Got {len(kernels)} of {len(hashes)} kernels. Mosaic GPU dumps a kernel "
    "once per process: keep the result of compiling it the first time."
  )
  memory = compiled.memory_analysis()
  return Compiled(hlo, memory.temp_size_in_bytes, tuple(kernels))


def assemble(fn, *args):
  """Returns the one kernel of `fn` without its SASS, in a third of the time."""
  lowered = jax.jit(fn).lower(*place(args))
  # A dump to a folder always disassembles. One to the standard output does not.
  dumps = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
  sys.stdout.flush()
  with tempfile.TemporaryFile("w+") as file, mock.patch.dict(os.environ, dumps):
    stdout = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
      lowered.compile()
    finally:
      os.dup2(stdout, 1)
      os.close(stdout)
    file.seek(0)
    text = file.read()
  assert text.count(".entry") == 1, f"Expected one new kernel, but got: {text}"
  end = text.index("\nptxas")
  return Kernel(text[:end], text[end:], None)


def ptxas(ptx, architecture):
  """Assembles PTX, which XLA passes to the driver unread."""
  roots = importlib.util.find_spec("nvidia").submodule_search_locations
  (program, *_) = (
    x for root in roots for x in pathlib.Path(root).glob("*/bin/ptxas")
  )
  with tempfile.TemporaryDirectory() as folder:
    pathlib.Path(folder, "kernel.ptx").write_text(ptx)
    command = [program, "-v", "-arch", architecture, "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
  assert done.returncode == 0, done.stderr
  return Kernel(ptx, done.stderr, None)


class TestCase(test_util.TestCase):
  """Skips its tests where there is no compiler."""

  def setUp(self):
    super().setUp()
    require_compiler()
