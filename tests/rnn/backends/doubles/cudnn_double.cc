// A host test double of cuDNN 9's RNN, written against its real header.
// "Device" memory is host memory.

#pragma GCC visibility push(default)
#include <cudnn.h>
#pragma GCC visibility pop

#include <algorithm>
#include <climits>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "jaxlib_ext/common/int_math.h"
#include "tests/rnn/backends/doubles/host_rnn.h"
#include "tests/rnn/backends/doubles/ledger.h"

namespace doubles = ::jax_ext::doubles;
using doubles::Gate;
using doubles::IsLive;
using doubles::Mode;
using doubles::Part;
using jax_ext::DType;

struct cudnnContext : doubles::Object {
  int device = doubles::CurrentDevice();
  cudaStream_t stream = nullptr;
};
struct cudnnTensorStruct : doubles::Object, doubles::Tensor {};
struct cudnnRNNDataStruct : doubles::Object, doubles::Sequences {};
struct cudnnRNNStruct : doubles::Object, doubles::Model {
  bool padded_io = false;
  bool persistent = false;
};

namespace {

constexpr auto kInjected = CUDNN_STATUS_EXECUTION_FAILED;
constexpr auto kBadArgument = CUDNN_STATUS_BAD_PARAM;

// The two releases that the double has been compared with.
constexpr size_t kOldest = 91200, kNewest = 92900;
size_t version = kNewest;

bool Lacks(cudnnDataType_t type) {
  return type == CUDNN_DATA_BFLOAT16 && version == kOldest;
}

std::optional<DType> ToDType(cudnnDataType_t type) {
  if (type == CUDNN_DATA_HALF) return DType::kF16;
  if (type == CUDNN_DATA_BFLOAT16) return DType::kBF16;
  if (type == CUDNN_DATA_FLOAT) return DType::kF32;
  if (type == CUDNN_DATA_DOUBLE) return DType::kF64;
  return std::nullopt;
}

// By linLayerID.
std::vector<Gate> Gates(Mode mode) {
  if (mode == Mode::kLstm) {
    return {Gate::kInput, Gate::kForget, Gate::kNew, Gate::kOutput};
  }
  if (mode == Mode::kGru) return {Gate::kReset, Gate::kUpdate, Gate::kNew};
  return {Gate::kOnly};
}

// All the matrices by pseudo-layer, then all the biases. The real layout is not
// documented, so the gaps here catch a caller that assumes a dense one.
size_t Offset(const doubles::Model& m, int pseudo_layer, Part part, Gate gate) {
  size_t offset = 0;
  const std::vector<std::vector<Part>> groups = {
      {Part::kInputMatrix, Part::kStateMatrix, Part::kProjection},
      {Part::kInputBias, Part::kStateBias}};
  for (const std::vector<Part>& group : groups) {
    for (int p = 0; p < m.layers * m.directions(); ++p) {
      for (const Part here : group) {
        const bool projection = here == Part::kProjection;
        size_t columns = m.bias;
        if (here == Part::kInputMatrix) columns = m.InputSize(p);
        if (here == Part::kStateMatrix) columns = m.h_size;
        if (projection) columns = m.projects() * m.h_size;
        for (const Gate g : Gates(projection ? Mode::kTanh : m.mode)) {
          if (p == pseudo_layer && here == part && g == gate) return offset;
          offset += columns * m.hidden_size;
        }
      }
      offset = jax_ext::RoundUp(offset, 4);
    }
  }
  return offset;
}

size_t WeightCount(const doubles::Model& m) {
  return Offset(m, -1, Part::kInputMatrix, Gate::kOnly);
}

doubles::HostRnn Rnn(const doubles::Model& m, const doubles::Sequences& x) {
  return {m, x,
          [m](int p, Part part, Gate gate) { return Offset(m, p, part, gate); },
          WeightCount(m)};
}

// The preconditions that the three passes share.
const char* CheckPass(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                      const int32_t* device_lengths, cudnnRNNDataDescriptor_t x,
                      cudnnRNNDataDescriptor_t y, cudnnTensorDescriptor_t h,
                      cudnnTensorDescriptor_t c, size_t weight_bytes,
                      size_t workspace_bytes) {
  if (!IsLive(handle) || !IsLive(rnn) || !IsLive(x) || !IsLive(y) ||
      !IsLive(h) || (c && !IsLive(c))) {
    return "a handle or descriptor is dead";
  }
  if (handle->device != doubles::CurrentDevice()) return "the wrong device";
  if (!handle->stream) return "XLA does not wait for the default stream";
  if (x->padded && !rnn->padded_io) return "padding is not enabled";
  if (x->padded && rnn->persistent) return "persistent kernels with lengths";
  if (!device_lengths ||
      !std::equal(x->lengths.begin(), x->lengths.end(), device_lengths)) {
    return "devSeqLengths differs from the descriptor's";
  }
  const doubles::HostRnn host = Rnn(*rnn, *x);
  if (weight_bytes < host.weight_bytes()) return "too few weights";
  if (workspace_bytes < host.workspace_bytes()) return "too little workspace";
  return host.Check(*y, *h, rnn->mode == Mode::kLstm ? c : nullptr);
}

template <typename T>
cudnnStatus_t Create(const char* function, T** object) {
  if (doubles::Enter(function)) return kInjected;
  *object = new T;
  return CUDNN_STATUS_SUCCESS;
}

template <typename T>
cudnnStatus_t Destroy(T* object) {
  DOUBLE_REQUIRE(IsLive(object));
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void DoubleActOldest(
    bool oldest) {
  version = oldest ? kOldest : kNewest;
}

size_t cudnnGetVersion() { return version; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  if (status == kInjected) return "CUDNN_STATUS_EXECUTION_FAILED";
  return status == kBadArgument ? "CUDNN_STATUS_BAD_PARAM"
                                : "CUDNN_STATUS_NOT_SUPPORTED";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* out) { return Create(__func__, out); }
cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* out) {
  return Create(__func__, out);
}
cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t* out) {
  return Create(__func__, out);
}
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* out) {
  return Create(__func__, out);
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  DOUBLE_REQUIRE(IsLive(handle) && handle->device == doubles::CurrentDevice());
  return Destroy(handle);
}
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t d) {
  return Destroy(d);
}
cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t d) {
  return Destroy(d);
}
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t d) {
  return Destroy(d);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(handle));
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor,
                                         cudnnDataType_t type, int rank,
                                         const int* sizes, const int* strides) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(tensor) && ToDType(type) && rank >= 3);
  if (std::accumulate(sizes, sizes + rank, 1.0, std::multiplies()) > INT_MAX) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  DOUBLE_REQUIRE(tensor->Set(*ToDType(type), rank, sizes, strides));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorSizeInBytes(cudnnTensorDescriptor_t tensor,
                                        size_t* bytes) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(tensor) && !tensor->shape.empty());
  *bytes = tensor->bytes();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(
    cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t mode,
    cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction,
    cudnnRNNInputMode_t input_mode, cudnnDataType_t type,
    cudnnDataType_t math_precision, cudnnMathType_t math, int32_t input_size,
    int32_t hidden_size, int32_t proj_size, int32_t layers,
    cudnnDropoutDescriptor_t dropout, uint32_t flags) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(rnn) && ToDType(type));
  DOUBLE_REQUIRE(std::min({input_size, hidden_size, proj_size, layers}) > 0);
  DOUBLE_REQUIRE(input_mode == CUDNN_LINEAR_INPUT && !dropout);
  DOUBLE_REQUIRE(bias == CUDNN_RNN_NO_BIAS || bias == CUDNN_RNN_DOUBLE_BIAS);
  DOUBLE_REQUIRE(math_precision ==
                 (type == CUDNN_DATA_DOUBLE ? type : CUDNN_DATA_FLOAT));
  const bool persistent = algorithm != CUDNN_RNN_ALGO_STANDARD;
  if (Lacks(type) || proj_size > hidden_size ||
      (persistent &&
       (type == CUDNN_DATA_DOUBLE || bias == CUDNN_RNN_NO_BIAS)) ||
      (proj_size < hidden_size && (persistent || mode != CUDNN_LSTM))) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  const bool tf32 = type == CUDNN_DATA_FLOAT && math != CUDNN_FMA_MATH;
  doubles::Note(__func__, tf32 ? "tf32" : "no tf32");
  doubles::Note(__func__, !persistent ? "standard"
                          : algorithm == CUDNN_RNN_ALGO_PERSIST_STATIC
                              ? "static"
                              : "small_h");
  static_cast<doubles::Model&>(*rnn) = {mode == CUDNN_LSTM       ? Mode::kLstm
                                        : mode == CUDNN_GRU      ? Mode::kGru
                                        : mode == CUDNN_RNN_TANH ? Mode::kTanh
                                                                 : Mode::kRelu,
                                        *ToDType(type),
                                        input_size,
                                        hidden_size,
                                        proj_size,
                                        layers,
                                        direction == CUDNN_BIDIRECTIONAL,
                                        bias == CUDNN_RNN_DOUBLE_BIAS};
  rnn->padded_io = flags & CUDNN_RNN_PADDED_IO_ENABLED;
  rnn->persistent = persistent;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data,
                                        cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int steps,
                                        int batch, int size, const int* lengths,
                                        void* fill) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(data) && ToDType(type) && lengths && !fill);
  DOUBLE_REQUIRE(std::min({steps, batch, size}) > 0);
  DOUBLE_REQUIRE(layout != CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED);
  if (steps > 65535 || Lacks(type)) return CUDNN_STATUS_NOT_SUPPORTED;
  if (layout == CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED) {
    DOUBLE_REQUIRE(std::is_sorted(lengths, lengths + batch, std::greater()) &&
                   lengths[batch - 1] > 0);
  }
  DOUBLE_REQUIRE(std::all_of(lengths, lengths + batch, [&](int length) {
    return length >= 0 && length <= steps;
  }));
  static_cast<doubles::Sequences&>(*data) = {
      *ToDType(type), layout == CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, steps,
      size, std::vector<int>(lengths, lengths + batch)};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle,
                                         cudnnRNNDescriptor_t rnn,
                                         size_t* bytes) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(handle) && IsLive(rnn));
  *bytes = WeightCount(*rnn) * SizeOf(rnn->dtype);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle,
                                        cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode,
                                        cudnnRNNDataDescriptor_t x,
                                        size_t* workspace, size_t* reserve) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(handle) && IsLive(rnn) && IsLive(x));
  *workspace = Rnn(*rnn, *x).workspace_bytes();
  *reserve =
      mode == CUDNN_FWD_MODE_TRAINING ? Rnn(*rnn, *x).reserve_bytes() : 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(
    cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t pseudo_layer,
    size_t bytes, const void* weights, int32_t id,
    cudnnTensorDescriptor_t matrix, void** matrix_address,
    cudnnTensorDescriptor_t bias, void** bias_address) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(IsLive(handle) && IsLive(rnn) && IsLive(matrix) &&
                 IsLive(bias));
  DOUBLE_REQUIRE(bytes >= WeightCount(*rnn) * SizeOf(rnn->dtype));
  DOUBLE_REQUIRE(pseudo_layer >= 0 &&
                 pseudo_layer < rnn->layers * rnn->directions());
  DOUBLE_REQUIRE(id >= 0 && id < 2 * rnn->gates() + rnn->projects());
  const auto report = [&](Part part, Gate gate, int rows, int columns,
                          doubles::Tensor& tensor, void** address) {
    tensor = {rnn->dtype, {1, rows, columns}};
    *address = Advance(const_cast<void*>(weights), rnn->dtype,
                       Offset(*rnn, pseudo_layer, part, gate));
  };
  bias->shape.clear();
  *bias_address = nullptr;
  if (id == 2 * rnn->gates()) {
    report(Part::kProjection, Gate::kOnly, rnn->h_size, rnn->hidden_size,
           *matrix, matrix_address);
    return CUDNN_STATUS_SUCCESS;
  }
  const Gate gate = Gates(rnn->mode)[id % rnn->gates()];
  const bool input = id < rnn->gates();
  report(input ? Part::kInputMatrix : Part::kStateMatrix, gate,
         rnn->hidden_size, input ? rnn->InputSize(pseudo_layer) : rnn->h_size,
         *matrix, matrix_address);
  if (rnn->bias) {
    report(input ? Part::kInputBias : Part::kStateBias, gate, rnn->hidden_size,
           1, *bias, bias_address);
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRNNForward(
    cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t mode,
    const int32_t* lengths, cudnnRNNDataDescriptor_t x_desc, const void* x,
    cudnnRNNDataDescriptor_t y_desc, void* y, cudnnTensorDescriptor_t h_desc,
    const void* hx, void* hy, cudnnTensorDescriptor_t c_desc, const void* cx,
    void* cy, size_t weight_bytes, const void* weights, size_t workspace_bytes,
    void* workspace, size_t reserve_bytes, void* reserve) {
  DOUBLE_ENTER();
  DOUBLE_OBEY(CheckPass(handle, rnn, lengths, x_desc, y_desc, h_desc, c_desc,
                        weight_bytes, workspace_bytes));
  const doubles::HostRnn host = Rnn(*rnn, *x_desc);
  const bool training = mode == CUDNN_FWD_MODE_TRAINING;
  doubles::Note(__func__, training ? "training" : "inference");
  DOUBLE_REQUIRE(!training ||
                 (reserve && reserve_bytes >= host.reserve_bytes()));
  DOUBLE_OBEY(host.Forward(x, hx, cx, weights, y, hy, cy, workspace,
                           training ? reserve : nullptr));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRNNBackwardData_v8(
    cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, const int32_t* lengths,
    cudnnRNNDataDescriptor_t y_desc, const void* y, const void* dy,
    cudnnRNNDataDescriptor_t x_desc, void* dx, cudnnTensorDescriptor_t h_desc,
    const void* hx, const void* dhy, void* dhx, cudnnTensorDescriptor_t c_desc,
    const void* cx, const void* dcy, void* dcx, size_t weight_bytes,
    const void* weights, size_t workspace_bytes, void* workspace,
    size_t reserve_bytes, void* reserve) {
  DOUBLE_ENTER();
  DOUBLE_OBEY(CheckPass(handle, rnn, lengths, x_desc, y_desc, h_desc, c_desc,
                        weight_bytes, workspace_bytes));
  const doubles::HostRnn host = Rnn(*rnn, *x_desc);
  DOUBLE_REQUIRE(reserve_bytes >= host.reserve_bytes());
  DOUBLE_OBEY(host.BackwardData(y, dy, hx, cx, dhy, dcy, weights, dx, dhx, dcx,
                                workspace, reserve));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRNNBackwardWeights_v8(
    cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, cudnnWgradMode_t mode,
    const int32_t* lengths, cudnnRNNDataDescriptor_t x_desc, const void* x,
    cudnnTensorDescriptor_t h_desc, const void* hx,
    cudnnRNNDataDescriptor_t y_desc, const void* y, size_t weight_bytes,
    void* dweights, size_t workspace_bytes, void* workspace,
    size_t reserve_bytes, void* reserve) {
  DOUBLE_ENTER();
  if (mode != CUDNN_WGRAD_MODE_ADD) return CUDNN_STATUS_NOT_SUPPORTED;
  DOUBLE_OBEY(CheckPass(handle, rnn, lengths, x_desc, y_desc, h_desc, nullptr,
                        weight_bytes, workspace_bytes));
  const doubles::HostRnn host = Rnn(*rnn, *x_desc);
  DOUBLE_REQUIRE(reserve_bytes >= host.reserve_bytes());
  DOUBLE_OBEY(host.BackwardWeights(x, hx, y, dweights, workspace, reserve));
  std::memset(reserve, 0xff, reserve_bytes);
  return CUDNN_STATUS_SUCCESS;
}
