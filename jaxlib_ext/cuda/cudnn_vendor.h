#ifndef JAXLIB_EXT_CUDA_CUDNN_VENDOR_H_
#define JAXLIB_EXT_CUDA_CUDNN_VENDOR_H_

#include <memory>

#include "jaxlib_ext/gpu/vendor.h"

namespace jax_ext::gpu {

Status LoadCudnn(const LibraryNames& names, std::unique_ptr<Vendor>* vendor);

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_CUDA_CUDNN_VENDOR_H_
