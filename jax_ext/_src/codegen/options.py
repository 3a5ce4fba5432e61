"""The settings of the passes. Tests override them to reach rare plans."""

from collections.abc import Callable, Iterator
import contextlib
import contextvars
import dataclasses
from typing import Any

from . import cores
from .target import Processor


@dataclasses.dataclass(frozen=True)
class Options:
  """How to compile for a machine. Costs are in vector instructions.

  Attributes:
    cores: How many threads are worth making tasks for.
    min_task_cost: Waking a thread takes about this long.
    min_step_cost: A step waits about this long for its own chain of results,
      however few its lanes, so threads with less to do would gain nothing.
    min_share_cost: Handing work to a thread that is awake pays from this much.
    chunk_bytes: The arrays that a chunk of steps passes on should stay in L1.
    max_chunk: The most steps in a chunk that passes arrays on.
    max_matmul_steps: How often a matmul may add to one float32 sum.
    max_function_size: Code is outlined past this many operations in a body, or
      this many instructions in all copies of one elementary function.
    always_distribute: Whether work leaves its loop even where that costs more.
    always_spread: Whether a GPU gives each lane a team, whatever that costs.
    perturb: Changes the estimate of each way to vectorise an operation.
  """

  target: Processor
  cores: int
  min_task_cost: float = 150_000
  min_step_cost: float = 150
  min_share_cost: float = 10_000
  chunk_bytes: int = 32 << 10
  max_chunk: int = 1024
  max_matmul_steps: int = 4096
  max_function_size: int = 2000
  always_distribute: bool = False
  always_spread: bool = False
  perturb: Callable[[float], float] = float


_overrides = contextvars.ContextVar[dict[str, Any]]("overrides")


def current(target: Processor) -> Options:
  return Options(target, **{"cores": cores.available(), **_overrides.get({})})


@contextlib.contextmanager
def overridden(**changes: Any) -> Iterator[None]:
  """Changes the options of what this thread compiles inside the block."""
  token = _overrides.set({**_overrides.get({}), **changes})
  try:
    yield
  finally:
    _overrides.reset(token)
