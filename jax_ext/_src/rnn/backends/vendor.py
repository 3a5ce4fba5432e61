"""A GPU vendor's RNN library, and what it says that a call needs."""

from collections.abc import Callable
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import diagnostics
from ... import native
from ..spec import FLOAT_DTYPES

# In the order of `Cell` in jaxlib_ext/gpu/rnn_problem.h.
CELLS = ("lstm", "gru", "tanh", "relu")


class Problem(NamedTuple):
  """One call of the library: `RnnProblem` in jaxlib_ext/gpu/rnn_problem.h."""

  cell: str
  dtype: np.dtype
  steps: int
  batch: int
  input_size: int
  hidden_size: int
  proj_size: int
  num_layers: int
  bidirectional: bool
  has_bias: bool
  has_lengths: bool
  allow_tf32: bool
  training: bool

  def attributes(self) -> dict[str, Any]:
    return self._asdict() | {
      "cell": np.int32(CELLS.index(self.cell)),
      "dtype": np.int32(FLOAT_DTYPES.index(self.dtype.name)),
    }


class Block(NamedTuple):
  """Where one gate's rows of one weight go in the library's weight space."""

  pseudo_layer: int
  kind: int  # An index into `spec.Weights`.
  gate: int
  offset: int  # In elements.


class MemoryPlan(NamedTuple):
  """The library's answer for a problem. `blocks` ascend by offset."""

  weight_bytes: int
  workspace_bytes: int
  reserve_bytes: int
  blocks: tuple[Block, ...]


def _first_device(platform: str) -> int:
  """Returns the driver's number for this process's first device."""
  return jax.local_devices(backend=platform)[0].local_hardware_id or 0


@dataclasses.dataclass(frozen=True, eq=False)
class Vendor:
  """A library, which is loaded on first use.

  Attributes:
    name: The back end's name.
    platform: The platform of the extension module that has its adapter.
    rnn_libraries: The library's file names, best first.
    runtime_libraries: Those of the library that has devices and streams.
    find_device: Returns the device to ask for sizes, or raises RuntimeError.
    automatic: Whether `implementation=None` may choose it, which it may once
      the contract has passed on hardware.
  """

  name: str
  platform: str
  rnn_libraries: tuple[str, ...]
  runtime_libraries: tuple[str, ...]
  find_device: Callable[[str], int] = _first_device
  automatic: bool = False

  @functools.cached_property
  def version(self) -> str:
    """Loads the library and gives its version, or raises RuntimeError."""
    module = native.module(self.platform)
    return module.open(self.rnn_libraries, self.runtime_libraries)

  def unavailable(self) -> str | None:
    """Returns why `plan` cannot be called, or None."""
    try:
      # First, since starting JAX's plugin is what loads its libraries.
      self.find_device(self.platform)
    except RuntimeError:
      return (
        f"its scratch sizes must be asked of a {self.platform} device, and JAX "
        "has none"
      )
    if reason := native.unavailable(self.platform):
      return reason
    try:
      self.version  # noqa: B018
    except RuntimeError as error:
      reason = (
        f"the library behind {self.name!r} did not load ({error}); install "
        "it, or add its folder to LD_LIBRARY_PATH"
      )
      diagnostics.warn_once(f"rnn computes through XLA: {reason}.")
      return reason
    return None

  def plan(self, problem: Problem) -> MemoryPlan:
    """Asks the library, which may raise NotImplementedError or RuntimeError."""
    return _plan(self, problem)


@functools.lru_cache(maxsize=256)
def _plan(vendor: Vendor, problem: Problem) -> MemoryPlan:
  device = vendor.find_device(vendor.platform)
  module = native.module(vendor.platform)
  *sizes, blocks = module.plan(device, problem.attributes())
  return MemoryPlan._make([*sizes, tuple(map(Block._make, blocks))])


CUDNN = Vendor(
  "cudnn", "cuda", ("libcudnn.so.9",), ("libcuda.so.1",), automatic=True
)
MIOPEN = Vendor(
  "miopen",
  "rocm",
  ("libMIOpen.so.1", "libMIOpen.so"),
  ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"),
)
