// The Python module jaxlib_ext.rocm._rocm.

#include "jaxlib_ext/gpu/bind_vendor.h"
#include "jaxlib_ext/rocm/miopen_vendor.h"
#include "pybind11/pybind11.h"

PYBIND11_MODULE(_rocm, module) {
  jax_ext::gpu::BindVendor(module.ptr(), "miopen", jax_ext::gpu::LoadMiopen);
}
