// The adapter for cuDNN 9. Devices and copies go through the driver's API,
// which is the same whichever CUDA runtime JAX's plugin brings.

#include "jaxlib_ext/cuda/cudnn_vendor.h"

#include <cuda.h>
#include <cudnn.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "jaxlib_ext/gpu/dynamic_library.h"

namespace jax_ext::gpu {
namespace {

#define DRIVER_FUNCTIONS(X)    \
  X(cuCtxGetDevice)            \
  X(cuCtxPopCurrent)           \
  X(cuCtxPushCurrent)          \
  X(cuDeviceGet)               \
  X(cuDevicePrimaryCtxRelease) \
  X(cuDevicePrimaryCtxRetain)  \
  X(cuGetErrorName)            \
  X(cuMemcpyDtoHAsync)         \
  X(cuMemsetD8Async)           \
  X(cuStreamSynchronize)

#define CUDNN_FUNCTIONS(X)         \
  X(cudnnCreate)                   \
  X(cudnnCreateRNNDataDescriptor)  \
  X(cudnnCreateRNNDescriptor)      \
  X(cudnnCreateTensorDescriptor)   \
  X(cudnnDestroy)                  \
  X(cudnnDestroyRNNDataDescriptor) \
  X(cudnnDestroyRNNDescriptor)     \
  X(cudnnDestroyTensorDescriptor)  \
  X(cudnnGetErrorString)           \
  X(cudnnGetRNNTempSpaceSizes)     \
  X(cudnnGetRNNWeightParams)       \
  X(cudnnGetRNNWeightSpaceSize)    \
  X(cudnnGetTensorSizeInBytes)     \
  X(cudnnGetVersion)               \
  X(cudnnRNNBackwardData_v8)       \
  X(cudnnRNNBackwardWeights_v8)    \
  X(cudnnRNNForward)               \
  X(cudnnSetRNNDataDescriptor)     \
  X(cudnnSetRNNDescriptor_v8)      \
  X(cudnnSetStream)                \
  X(cudnnSetTensorNdDescriptor)

struct Api {
  DRIVER_FUNCTIONS(JAX_EXT_GPU_DECLARE)
  CUDNN_FUNCTIONS(JAX_EXT_GPU_DECLARE)

  Status Load(const LibraryNames& names) {
    DynamicLibrary library;
    JAX_EXT_GPU_TRY(library.Open(names.rnn));
    CUDNN_FUNCTIONS(JAX_EXT_GPU_FIND)
    JAX_EXT_GPU_TRY(library.Open(names.runtime));
    DRIVER_FUNCTIONS(JAX_EXT_GPU_FIND)
    return {};
  }

  Status Check(const std::string& call, cudnnStatus_t status) const {
    if (status == CUDNN_STATUS_SUCCESS) return {};
    const std::string text = call + " returned " + cudnnGetErrorString(status);
    return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED
               ? Status::Unsupported(text)
               : Status::Failed(text);
  }

  Status Check(const std::string& call, CUresult result) const {
    if (result == CUDA_SUCCESS) return {};
    const char* name = nullptr;
    cuGetErrorName(result, &name);
    return Status::Failed(call + " returned " +
                          (name ? name : std::to_string(result)));
  }
};

#define CHECKED(name, ...) api_.Check(#name, api_.name(__VA_ARGS__))
#define CALL(name, ...) \
  JAX_EXT_GPU_TRY(api_.Check(#name, api_.name(__VA_ARGS__)))

using TensorDescriptor = Owned<cudnnTensorDescriptor_t, cudnnStatus_t>;
using DataDescriptor = Owned<cudnnRNNDataDescriptor_t, cudnnStatus_t>;

// Indexed by DType and by Cell.
constexpr cudnnDataType_t kTypes[] = {CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16,
                                      CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE};
constexpr cudnnRNNMode_t kModes[] = {CUDNN_LSTM, CUDNN_GRU, CUDNN_RNN_TANH,
                                     CUDNN_RNN_RELU};

cudnnMathType_t MathType(const RnnProblem& p) {
  if (SizeOf(p.dtype) == 2) return CUDNN_TENSOR_OP_MATH;
  // The default lets float32 products use TF32.
  return p.dtype == DType::kF32 && !p.allow_tf32 ? CUDNN_FMA_MATH
                                                 : CUDNN_DEFAULT_MATH;
}

// The persistent kernels for small states run a whole sequence in one launch.
// They take no lengths or projection, and a larger state only in inference.
// Their tanh is off by 1e-5, so they serve only calls that accept TF32's error.
cudnnRNNAlgo_t PreferredAlgorithm(const RnnProblem& p) {
  // The benchmark times each.
  if (const char* setting = std::getenv("JAX_EXT_CUDNN_ALGORITHM")) {
    const std::string name = setting;
    if (name == "standard") return CUDNN_RNN_ALGO_STANDARD;
    if (name == "static" && !p.has_lengths) {
      return CUDNN_RNN_ALGO_PERSIST_STATIC;
    }
  }
  const int64_t limit = (p.training ? 128 : 192) * (p.gates() == 1 ? 2 : 1);
  const bool fits = p.hidden_size <= limit && !p.has_lengths && !p.proj_size &&
                    p.dtype != DType::kF64 &&
                    (p.allow_tf32 || SizeOf(p.dtype) == 2);
  return fits ? CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H : CUDNN_RNN_ALGO_STANDARD;
}

class CudnnNetwork : public Network {
 public:
  CudnnNetwork(const Api& api, cudnnHandle_t handle, CUstream stream,
               const RnnProblem& problem)
      : api_(api), handle_(handle), stream_(stream), p_(problem) {}

  Status Describe(cudnnRNNAlgo_t algorithm) {
    // cuDNN spells "no projection" as one of the hidden size.
    if (p_.proj_size >= p_.hidden_size) {
      return Status::Unsupported(
          "cuDNN needs proj_size to be less than hidden_size");
    }
    CALL(cudnnCreateRNNDescriptor, rnn_.out());
    CALL(cudnnSetRNNDescriptor_v8, rnn_, algorithm,
         kModes[static_cast<int>(p_.cell)],
         p_.has_bias ? CUDNN_RNN_DOUBLE_BIAS : CUDNN_RNN_NO_BIAS,
         p_.bidirectional ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL,
         CUDNN_LINEAR_INPUT, type_,
         p_.dtype == DType::kF64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT,
         MathType(p_), p_.input_size, p_.hidden_size, p_.h_size(),
         p_.num_layers, /*dropoutDesc=*/nullptr,
         p_.has_lengths ? CUDNN_RNN_PADDED_IO_ENABLED
                        : CUDNN_RNN_PADDED_IO_DISABLED);
    JAX_EXT_GPU_TRY(DescribeState(h_, p_.h_size()));
    JAX_EXT_GPU_TRY(DescribeState(c_, p_.hidden_size));
    CALL(cudnnCreateRNNDataDescriptor, x_.out());
    CALL(cudnnCreateRNNDataDescriptor, y_.out());
    JAX_EXT_GPU_TRY(
        SetLengths(std::vector<int32_t>(p_.batch, p_.steps).data()));
    CALL(cudnnGetRNNWeightSpaceSize, handle_, rnn_, &sizes_.weights);
    return CHECKED(cudnnGetRNNTempSpaceSizes, handle_, rnn_, mode_, x_,
                   &sizes_.workspace, &sizes_.reserve);
  }

  SpaceSizes sizes() const override { return sizes_; }

  Status Locate(const WeightBlock& block, Extent* extent) override {
    // cuDNN answers with addresses. It only adds to this one.
    constexpr uintptr_t kBase = 1 << 20;
    // The gates are in PyTorch's order, and the projection follows them all.
    const int id = block.kind == WeightBlock::kWeightHr
                       ? 2 * p_.gates()
                       : block.gate + block.is_recurrent() * p_.gates();
    TensorDescriptor matrix(api_.cudnnDestroyTensorDescriptor);
    TensorDescriptor bias(api_.cudnnDestroyTensorDescriptor);
    CALL(cudnnCreateTensorDescriptor, matrix.out());
    CALL(cudnnCreateTensorDescriptor, bias.out());
    void* addresses[2] = {};
    CALL(cudnnGetRNNWeightParams, handle_, rnn_, block.pseudo_layer,
         sizes_.weights, reinterpret_cast<void*>(kBase), id, matrix,
         &addresses[0], bias, &addresses[1]);
    size_t bytes = 0;
    CALL(cudnnGetTensorSizeInBytes, block.is_bias() ? bias : matrix, &bytes);
    const int64_t offset =
        reinterpret_cast<uintptr_t>(addresses[block.is_bias()]) - kBase;
    *extent = {offset / SizeOf(p_.dtype),
               static_cast<int64_t>(bytes) / SizeOf(p_.dtype)};
    return {};
  }

  Status SetLengths(const int32_t* lengths) override {
    // With full rows, the packed layout is the plain one.
    const cudnnRNNDataLayout_t layout =
        p_.has_lengths ? CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED
                       : CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED;
    CALL(cudnnSetRNNDataDescriptor, x_, type_, layout, p_.steps, p_.batch,
         p_.input_size, lengths, /*paddingFill=*/nullptr);
    return CHECKED(cudnnSetRNNDataDescriptor, y_, type_, layout, p_.steps,
                   p_.batch, p_.y_size(), lengths, /*paddingFill=*/nullptr);
  }

  Status Forward(const RnnBuffers& b) override {
    return CHECKED(cudnnRNNForward, handle_, rnn_, mode_, b.lengths, x_, b.x,
                   y_, b.y, h_, b.h, b.final_h, c_, b.c, b.final_c,
                   sizes_.weights, b.weights, sizes_.workspace, b.workspace,
                   sizes_.reserve, b.reserve);
  }

  Status BackwardData(const RnnBuffers& b) override {
    return CHECKED(cudnnRNNBackwardData_v8, handle_, rnn_, b.lengths, y_, b.y,
                   b.dy, x_, b.dx, h_, b.h, b.dfinal_h, b.dh, c_, b.c,
                   b.dfinal_c, b.dc, sizes_.weights, b.weights,
                   sizes_.workspace, b.workspace, sizes_.reserve, b.reserve);
  }

  Status BackwardWeights(const RnnBuffers& b) override {
    // Adding is the only mode that cuDNN has.
    CALL(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(b.dweights), 0,
         sizes_.weights, stream_);
    return CHECKED(cudnnRNNBackwardWeights_v8, handle_, rnn_,
                   CUDNN_WGRAD_MODE_ADD, b.lengths, x_, b.x, h_, b.h, y_, b.y,
                   sizes_.weights, b.dweights, sizes_.workspace, b.workspace,
                   sizes_.reserve, b.reserve);
  }

 private:
  Status DescribeState(TensorDescriptor& state, int size) {
    const int batch = p_.batch;
    const int shape[] = {static_cast<int>(p_.pseudo_layers()), batch, size};
    const int strides[] = {batch * size, size, 1};
    CALL(cudnnCreateTensorDescriptor, state.out());
    return CHECKED(cudnnSetTensorNdDescriptor, state, type_, 3, shape, strides);
  }

  const Api& api_;
  const cudnnHandle_t handle_;
  const CUstream stream_;
  const RnnProblem p_;
  const cudnnDataType_t type_ = kTypes[static_cast<int>(p_.dtype)];
  const cudnnForwardMode_t mode_ =
      p_.training ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE;
  Owned<cudnnRNNDescriptor_t, cudnnStatus_t> rnn_{
      api_.cudnnDestroyRNNDescriptor};
  DataDescriptor x_{api_.cudnnDestroyRNNDataDescriptor};
  DataDescriptor y_{api_.cudnnDestroyRNNDataDescriptor};
  TensorDescriptor h_{api_.cudnnDestroyTensorDescriptor};
  TensorDescriptor c_{api_.cudnnDestroyTensorDescriptor};
  SpaceSizes sizes_;
};

class CudnnSession : public Session {
 public:
  CudnnSession(const Api& api, CUstream stream) : api_(api), stream_(stream) {}

  Status Start() {
    CALL(cudnnCreate, handle_.out());
    return CHECKED(cudnnSetStream, handle_, stream_);
  }

  Status Describe(const RnnProblem& problem,
                  std::unique_ptr<Network>* network) override {
    const cudnnRNNAlgo_t preferred = PreferredAlgorithm(problem);
    const Status status = Describe(problem, preferred, network);
    // What the persistent kernels take, biases for one, varies by release.
    if (status.code == Status::kUnsupported &&
        preferred != CUDNN_RNN_ALGO_STANDARD) {
      return Describe(problem, CUDNN_RNN_ALGO_STANDARD, network);
    }
    return status;
  }

 private:
  Status Describe(const RnnProblem& problem, cudnnRNNAlgo_t algorithm,
                  std::unique_ptr<Network>* network) {
    auto made = std::make_unique<CudnnNetwork>(api_, handle_, stream_, problem);
    JAX_EXT_GPU_TRY(made->Describe(algorithm));
    *network = std::move(made);
    return {};
  }

  const Api& api_;
  const CUstream stream_;
  Owned<cudnnHandle_t, cudnnStatus_t> handle_{api_.cudnnDestroy};
};

class Cudnn : public Vendor {
 public:
  explicit Cudnn(const Api& api) : api_(api) {}

  Status Version(std::string* version) override {
    const size_t number = api_.cudnnGetVersion();
    *version = std::to_string(number / 10000) + "." +
               std::to_string(number / 100 % 100) + "." +
               std::to_string(number % 100);
    return {};
  }

  Status CurrentDevice(int* device) override {
    return CHECKED(cuCtxGetDevice, device);
  }

  Status OnDevice(int ordinal, const std::function<Status()>& body) override {
    CUdevice device;
    CUcontext context;
    CALL(cuDeviceGet, &device, ordinal);
    // XLA runs in the primary context too, and keeps it alive after this.
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    const Status status = InContext(context, body);
    CALL(cuDevicePrimaryCtxRelease, device);
    return status;
  }

  Status CopyToHost(void* stream, const void* source, size_t bytes,
                    void* destination) override {
    CALL(cuMemcpyDtoHAsync, destination, reinterpret_cast<CUdeviceptr>(source),
         bytes, static_cast<CUstream>(stream));
    return CHECKED(cuStreamSynchronize, static_cast<CUstream>(stream));
  }

  Status NewSession(void* stream, std::unique_ptr<Session>* session) override {
    auto made =
        std::make_unique<CudnnSession>(api_, static_cast<CUstream>(stream));
    JAX_EXT_GPU_TRY(made->Start());
    *session = std::move(made);
    return {};
  }

 private:
  Status InContext(CUcontext context, const std::function<Status()>& body) {
    CALL(cuCtxPushCurrent, context);
    const Status status = body();
    CALL(cuCtxPopCurrent, &context);
    return status;
  }

  const Api api_;
};

}  // namespace

Status LoadCudnn(const LibraryNames& names, std::unique_ptr<Vendor>* vendor) {
  Api api;
  JAX_EXT_GPU_TRY(api.Load(names));
  *vendor = std::make_unique<Cudnn>(api);
  return {};
}

}  // namespace jax_ext::gpu
