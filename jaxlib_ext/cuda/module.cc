// The Python module jaxlib_ext.cuda._cuda.

#include "jaxlib_ext/cuda/cudnn_vendor.h"
#include "jaxlib_ext/gpu/bind_vendor.h"
#include "pybind11/pybind11.h"

PYBIND11_MODULE(_cuda, module) {
  jax_ext::gpu::BindVendor(module.ptr(), "cudnn", jax_ext::gpu::LoadCudnn);
}
