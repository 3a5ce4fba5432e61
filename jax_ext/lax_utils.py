"""The kit that jax_ext's primitives are built with. See docs/kit.md."""

from ._src.lax_utils.dtypes import argnum_weak_type
from ._src.lax_utils.dtypes import dtype_to_string
from ._src.lax_utils.dtypes import input_dtype
from ._src.lax_utils.dtypes import int_dtype_for_dim
from ._src.lax_utils.dtypes import int_dtype_for_shape
from ._src.lax_utils.kernels import Kernel
from ._src.lax_utils.kernels import KernelContext
from ._src.lax_utils.make_prim import make_prim
from ._src.lax_utils.standard import standard_abstract_eval
from ._src.lax_utils.standard import standard_multi_result_abstract_eval
from ._src.lax_utils.standard import standard_primitive

__all__ = [
  "Kernel",
  "KernelContext",
  "argnum_weak_type",
  "dtype_to_string",
  "input_dtype",
  "int_dtype_for_dim",
  "int_dtype_for_shape",
  "make_prim",
  "standard_abstract_eval",
  "standard_multi_result_abstract_eval",
  "standard_primitive",
]
