// The adapter for MIOpen, through its sequence-tensor interface.

#include "jaxlib_ext/rocm/miopen_vendor.h"

#include <hip/hip_runtime_api.h>
#include <miopen/miopen.h>

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "jaxlib_ext/gpu/dynamic_library.h"

namespace jax_ext::gpu {
namespace {

#define HIP_FUNCTIONS(X) \
  X(hipGetDevice)        \
  X(hipGetErrorName)     \
  X(hipMemcpyAsync)      \
  X(hipSetDevice)        \
  X(hipStreamSynchronize)

#define MIOPEN_FUNCTIONS(X)              \
  X(miopenCreateRNNDescriptor)           \
  X(miopenCreateSeqTensorDescriptor)     \
  X(miopenCreateTensorDescriptor)        \
  X(miopenCreateWithStream)              \
  X(miopenDestroy)                       \
  X(miopenDestroyRNNDescriptor)          \
  X(miopenDestroySeqTensorDescriptor)    \
  X(miopenDestroyTensorDescriptor)       \
  X(miopenGetErrorString)                \
  X(miopenGetRNNLayerBiasOffset)         \
  X(miopenGetRNNLayerParamOffset)        \
  X(miopenGetRNNParamsSize)              \
  X(miopenGetRNNTempSpaceSizes)          \
  X(miopenGetTensorNumBytes)             \
  X(miopenGetVersion)                    \
  X(miopenRNNBackwardSeqData)            \
  X(miopenRNNBackwardWeightsSeqTensor)   \
  X(miopenRNNForward)                    \
  X(miopenSetRNNDataSeqTensorDescriptor) \
  X(miopenSetRNNDescriptor)              \
  X(miopenSetTensorDescriptor)

struct Api {
  HIP_FUNCTIONS(JAX_EXT_GPU_DECLARE)
  MIOPEN_FUNCTIONS(JAX_EXT_GPU_DECLARE)

  Status Load(const LibraryNames& names) {
    DynamicLibrary library;
    JAX_EXT_GPU_TRY(library.Open(names.rnn));
    MIOPEN_FUNCTIONS(JAX_EXT_GPU_FIND)
    JAX_EXT_GPU_TRY(library.Open(names.runtime));
    HIP_FUNCTIONS(JAX_EXT_GPU_FIND)
    return {};
  }

  Status Check(const std::string& call, miopenStatus_t status) const {
    if (status == miopenStatusSuccess) return {};
    const std::string text = call + " returned " + miopenGetErrorString(status);
    return status == miopenStatusNotImplemented ? Status::Unsupported(text)
                                                : Status::Failed(text);
  }

  Status Check(const std::string& call, hipError_t error) const {
    if (error == hipSuccess) return {};
    return Status::Failed(call + " returned " + hipGetErrorName(error));
  }
};

#define CHECKED(name, ...) api_.Check(#name, api_.name(__VA_ARGS__))
#define CALL(name, ...) JAX_EXT_GPU_TRY(CHECKED(name, __VA_ARGS__))

using TensorDescriptor = Owned<miopenTensorDescriptor_t, miopenStatus_t>;
using SequenceDescriptor = Owned<miopenSeqTensorDescriptor_t, miopenStatus_t>;

// Indexed by Cell.
constexpr miopenRNNMode_t kModes[] = {miopenLSTM, miopenGRU, miopenRNNTANH,
                                      miopenRNNRELU};
// Where PyTorch's gates are among MIOpen's: i, f, o, g and z, r, n.
constexpr int kGates[][4] = {{0, 1, 3, 2}, {1, 0, 2}, {0}, {0}};

// Past this many steps over all rows, some GPUs are reported to add biases
// wrongly.
constexpr int64_t kMaxStepsWithBias = 65535;

// Before ROCm 7.14, MIOpen is reported to index its scratch space with an int.
Status FitsAnInt(double elements) {
  if (elements <= std::numeric_limits<int>::max()) return {};
  return Status::Unsupported(
      "MIOpen's scratch space would have 2^31 elements or more");
}

Status Supports(const RnnProblem& p) {
  if (p.dtype != DType::kF32 && p.dtype != DType::kF16) {
    return Status::Unsupported("MIOpen has only float32 and float16");
  }
  if (p.proj_size) return Status::Unsupported("MIOpen has no projection");
  if (p.has_bias && p.steps * p.batch > kMaxStepsWithBias) {
    return Status::Unsupported(
        "with biases, MIOpen is unreliable once batch * steps passes " +
        std::to_string(kMaxStepsWithBias) + ", and it is " +
        std::to_string(p.steps * p.batch));
  }
  // The sizes that it reports may have overflowed already.
  const int per_unit = p.cell == Cell::kLstm ? 6 : p.cell == Cell::kGru ? 4 : 1;
  return FitsAnInt(1.0 * per_unit * p.pseudo_layers() * p.steps * p.batch *
                   p.hidden_size);
}

class MiopenNetwork : public Network {
 public:
  MiopenNetwork(const Api& api, miopenHandle_t handle, const RnnProblem& p)
      : api_(api), handle_(handle), p_(p) {}

  Status Describe() {
    JAX_EXT_GPU_TRY(Supports(p_));
    CALL(miopenCreateRNNDescriptor, rnn_.out());
    CALL(miopenSetRNNDescriptor, rnn_, p_.hidden_size, p_.num_layers,
         miopenRNNlinear,
         p_.bidirectional ? miopenRNNbidirection : miopenRNNunidirection,
         kModes[static_cast<int>(p_.cell)],
         p_.has_bias ? miopenRNNwithBias : miopenRNNNoBias, miopenRNNdefault,
         type_);
    JAX_EXT_GPU_TRY(
        DescribeTensor(state_, {p_.pseudo_layers(), p_.batch, p_.hidden_size}));
    JAX_EXT_GPU_TRY(DescribeTensor(step_, {p_.batch, p_.input_size}));
    CALL(miopenCreateSeqTensorDescriptor, x_.out());
    CALL(miopenCreateSeqTensorDescriptor, y_.out());
    JAX_EXT_GPU_TRY(
        SetLengths(std::vector<int32_t>(p_.batch, p_.steps).data()));
    CALL(miopenGetRNNParamsSize, handle_, rnn_, step_, &sizes_.weights, type_);
    // Inference reports no reserve, but refuses to run without training's.
    size_t unused = 0;
    CALL(miopenGetRNNTempSpaceSizes, handle_, rnn_, x_, mode_,
         &sizes_.workspace, &unused);
    CALL(miopenGetRNNTempSpaceSizes, handle_, rnn_, x_, miopenRNNTraining,
         &unused, &sizes_.reserve);
    return FitsAnInt(std::max(sizes_.workspace, sizes_.reserve) /
                     SizeOf(p_.dtype));
  }

  SpaceSizes sizes() const override { return sizes_; }

  Status Locate(const WeightBlock& block, Extent* extent) override {
    const int id = kGates[static_cast<int>(p_.cell)][block.gate] +
                   block.is_recurrent() * p_.gates();
    TensorDescriptor found(api_.miopenDestroyTensorDescriptor);
    CALL(miopenCreateTensorDescriptor, found.out());
    size_t offset = 0, bytes = 0;
    if (block.is_bias()) {
      CALL(miopenGetRNNLayerBiasOffset, rnn_, block.pseudo_layer, step_, id,
           found, &offset);
    } else {
      CALL(miopenGetRNNLayerParamOffset, rnn_, block.pseudo_layer, step_, id,
           found, &offset);
    }
    CALL(miopenGetTensorNumBytes, found, &bytes);
    *extent = {static_cast<int64_t>(offset),
               static_cast<int64_t>(bytes) / SizeOf(p_.dtype)};
    return {};
  }

  Status SetLengths(const int32_t* lengths) override {
    // Full rows need no padding, which spares MIOpen sorting and copying them.
    const miopenRNNBaseLayout_t layout = p_.has_lengths
                                             ? miopenRNNDataSeqMajorPadded
                                             : miopenRNNDataSeqMajorNotPadded;
    CALL(miopenSetRNNDataSeqTensorDescriptor, x_, type_, layout, p_.steps,
         p_.batch, p_.input_size, lengths, /*paddingMarker=*/nullptr);
    return CHECKED(miopenSetRNNDataSeqTensorDescriptor, y_, type_, layout,
                   p_.steps, p_.batch, p_.y_size(), lengths,
                   /*paddingMarker=*/nullptr);
  }

  Status Forward(const RnnBuffers& b) override {
    return CHECKED(miopenRNNForward, handle_, rnn_, mode_, x_, b.x, state_, b.h,
                   b.final_h, state_, b.c, b.final_c, y_, b.y, b.weights,
                   sizes_.weights, b.workspace, sizes_.workspace, b.reserve,
                   sizes_.reserve);
  }

  Status BackwardData(const RnnBuffers& b) override {
    return CHECKED(miopenRNNBackwardSeqData, handle_, rnn_, y_, b.y, b.dy,
                   state_, b.h, b.dfinal_h, b.dh, state_, b.c, b.dfinal_c, b.dc,
                   x_, b.dx, b.weights, sizes_.weights, b.workspace,
                   sizes_.workspace, b.reserve, sizes_.reserve);
  }

  Status BackwardWeights(const RnnBuffers& b) override {
    return CHECKED(miopenRNNBackwardWeightsSeqTensor, handle_, rnn_, x_, b.x,
                   state_, b.h, y_, b.y, b.dweights, sizes_.weights,
                   b.workspace, sizes_.workspace, b.reserve, sizes_.reserve);
  }

 private:
  Status DescribeTensor(TensorDescriptor& tensor,
                        std::initializer_list<int64_t> sizes) {
    const std::vector<int> shape(sizes.begin(), sizes.end());
    std::vector<int> strides(shape.size(), 1);
    for (size_t i = shape.size() - 1; i > 0; --i) {
      strides[i - 1] = strides[i] * shape[i];
    }
    CALL(miopenCreateTensorDescriptor, tensor.out());
    return CHECKED(miopenSetTensorDescriptor, tensor, type_, shape.size(),
                   shape.data(), strides.data());
  }

  const Api& api_;
  const miopenHandle_t handle_;
  const RnnProblem p_;
  const miopenDataType_t type_ =
      p_.dtype == DType::kF16 ? miopenHalf : miopenFloat;
  const miopenRNNFWDMode_t mode_ =
      p_.training ? miopenRNNTraining : miopenRNNInference;
  Owned<miopenRNNDescriptor_t, miopenStatus_t> rnn_{
      api_.miopenDestroyRNNDescriptor};
  SequenceDescriptor x_{api_.miopenDestroySeqTensorDescriptor};
  SequenceDescriptor y_{api_.miopenDestroySeqTensorDescriptor};
  TensorDescriptor state_{api_.miopenDestroyTensorDescriptor};  // h and c.
  TensorDescriptor step_{api_.miopenDestroyTensorDescriptor};   // One of x's.
  SpaceSizes sizes_;
};

class MiopenSession : public Session {
 public:
  explicit MiopenSession(const Api& api) : api_(api) {}

  Status Start(hipStream_t stream) {
    return CHECKED(miopenCreateWithStream, handle_.out(), stream);
  }

  Status Describe(const RnnProblem& problem,
                  std::unique_ptr<Network>* network) override {
    auto made = std::make_unique<MiopenNetwork>(api_, handle_, problem);
    JAX_EXT_GPU_TRY(made->Describe());
    *network = std::move(made);
    return {};
  }

 private:
  const Api& api_;
  Owned<miopenHandle_t, miopenStatus_t> handle_{api_.miopenDestroy};
};

class Miopen : public Vendor {
 public:
  explicit Miopen(const Api& api) : api_(api) {}

  Status Version(std::string* version) override {
    size_t major = 0, minor = 0, patch = 0;
    CALL(miopenGetVersion, &major, &minor, &patch);
    *version = std::to_string(major) + "." + std::to_string(minor) + "." +
               std::to_string(patch);
    return {};
  }

  Status CurrentDevice(int* device) override {
    return CHECKED(hipGetDevice, device);
  }

  Status OnDevice(int device, const std::function<Status()>& body) override {
    int previous = 0;
    CALL(hipGetDevice, &previous);
    CALL(hipSetDevice, device);
    const Status status = body();
    CALL(hipSetDevice, previous);
    return status;
  }

  Status CopyToHost(void* stream, const void* source, size_t bytes,
                    void* destination) override {
    CALL(hipMemcpyAsync, destination, source, bytes, hipMemcpyDeviceToHost,
         static_cast<hipStream_t>(stream));
    return CHECKED(hipStreamSynchronize, static_cast<hipStream_t>(stream));
  }

  Status NewSession(void* stream, std::unique_ptr<Session>* session) override {
    auto made = std::make_unique<MiopenSession>(api_);
    JAX_EXT_GPU_TRY(made->Start(static_cast<hipStream_t>(stream)));
    *session = std::move(made);
    return {};
  }

 private:
  const Api api_;
};

}  // namespace

Status LoadMiopen(const LibraryNames& names, std::unique_ptr<Vendor>* vendor) {
  Api api;
  JAX_EXT_GPU_TRY(api.Load(names));
  *vendor = std::make_unique<Miopen>(api);
  return {};
}

}  // namespace jax_ext::gpu
