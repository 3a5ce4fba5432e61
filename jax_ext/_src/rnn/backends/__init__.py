"""The RNN's fast back ends, fastest first."""

from . import cpu

KERNELS = (cpu.KERNEL,)
