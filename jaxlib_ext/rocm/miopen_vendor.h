#ifndef JAXLIB_EXT_ROCM_MIOPEN_VENDOR_H_
#define JAXLIB_EXT_ROCM_MIOPEN_VENDOR_H_

#include <memory>

#include "jaxlib_ext/gpu/vendor.h"

namespace jax_ext::gpu {

Status LoadMiopen(const LibraryNames& names, std::unique_ptr<Vendor>* vendor);

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_ROCM_MIOPEN_VENDOR_H_
