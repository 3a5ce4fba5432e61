// A host test double of the little of the CUDA driver that the adapter uses.

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <cstring>
#include <list>
#include <vector>

#include "tests/rnn/backends/doubles/ledger.h"

namespace doubles = ::jax_ext::doubles;

struct CUctx_st {
  int device;
};

namespace {

constexpr auto kInjected = CUDA_ERROR_UNKNOWN;
constexpr auto kBadArgument = CUDA_ERROR_INVALID_VALUE;

CUctx_st contexts[doubles::kDevices] = {{0}, {1}};
thread_local std::vector<int> devices_below;
thread_local std::list<doubles::Object> references;

}  // namespace

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name =
      result == kInjected ? "CUDA_ERROR_UNKNOWN" : "CUDA_ERROR_INVALID_VALUE";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(ordinal >= 0 && ordinal < doubles::kDevices);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  DOUBLE_ENTER();
  *device = doubles::CurrentDevice();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  DOUBLE_ENTER();
  references.emplace_back();
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

// This and the pop take effect even when they fail: no caller could do more.
CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  DOUBLE_REQUIRE(!references.empty());
  references.pop_back();
  DOUBLE_ENTER();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  DOUBLE_ENTER();
  devices_below.push_back(doubles::CurrentDevice());
  doubles::CurrentDevice() = context->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  DOUBLE_REQUIRE(!devices_below.empty());
  *context = &contexts[doubles::CurrentDevice()];
  doubles::CurrentDevice() = devices_below.back();
  devices_below.pop_back();
  DOUBLE_ENTER();
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr source, size_t bytes,
                           CUstream stream) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(stream);
  doubles::EnqueueCopy(stream, destination, reinterpret_cast<void*>(source),
                       bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char value, size_t bytes,
                         CUstream stream) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(stream);
  std::memset(reinterpret_cast<void*>(data), value, bytes);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  DOUBLE_ENTER();
  doubles::Synchronize(stream);
  return CUDA_SUCCESS;
}
