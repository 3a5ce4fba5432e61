"""Kernels for Hopper GPUs, built on jax_ext.wgmma. See docs/wgmma.md."""

from ._src.hopper.matmul import matmul

__all__ = ["matmul"]
