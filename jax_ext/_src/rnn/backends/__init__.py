"""The RNN's fast back ends, fastest first."""

from . import cpu
from . import gpu
from . import vendor

KERNELS = (cpu.KERNEL, gpu.kernel(vendor.CUDNN), gpu.kernel(vendor.MIOPEN))
