"""Hopper's tensor-core instruction, for GPU kernels. See docs/wgmma.md."""

from ._src.wgmma.accumulator import wgmma_commit
from ._src.wgmma.accumulator import wgmma_fence
from ._src.wgmma.accumulator import wgmma_wait
from ._src.wgmma.accumulator import WGMMAAccumulator
from ._src.wgmma.product import wgmma
from ._src.wgmma.product import wgmma_m64

__all__ = [
  "WGMMAAccumulator",
  "wgmma",
  "wgmma_commit",
  "wgmma_fence",
  "wgmma_m64",
  "wgmma_wait",
]
