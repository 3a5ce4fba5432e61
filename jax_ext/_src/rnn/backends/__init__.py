"""The RNN's back ends, fastest first."""

from . import cpu
from . import generated
from . import gpu
from . import vendor
from . import xla

KERNELS = (
  cpu.KERNEL,
  generated.CPU,
  generated.GPU,
  gpu.kernel(vendor.CUDNN),
  gpu.kernel(vendor.MIOPEN),
  xla.KERNEL,
)
