#ifndef JAXLIB_EXT_GPU_BIND_VENDOR_H_
#define JAXLIB_EXT_GPU_BIND_VENDOR_H_

#include <Python.h>

#include <string>

#include "jaxlib_ext/gpu/vendor.h"

namespace jax_ext::gpu {

// Fills a GPU platform's module. Its FFI targets are `jax_ext_<name>_forward`
// and `jax_ext_<name>_backward`.
void BindVendor(PyObject* module, const std::string& name, VendorLoader load);

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_BIND_VENDOR_H_
