// A host test double of MIOpen's RNN and of HIP, written against their real
// headers. "Device" memory is host memory.

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#include <miopen/miopen.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/rnn/backends/doubles/host_rnn.h"
#include "tests/rnn/backends/doubles/ledger.h"

namespace {

namespace doubles = ::jax_ext::doubles;
using doubles::Gate;
using doubles::Mode;
using doubles::Part;
using jax_ext::DType;

constexpr auto kInjected = miopenStatusInternalError;
constexpr auto kBadArgument = miopenStatusBadParm;

struct Stream {
  int device = doubles::CurrentDevice();
  hipStream_t stream = nullptr;
};

// MIOpen's handles point to empty structs, which its objects derive from.
template <typename Opaque, typename State>
struct Behind : Opaque, doubles::Object, State {};

template <typename State, typename Opaque>
State* Live(Opaque* handle) {
  auto* object = static_cast<Behind<Opaque, State>*>(handle);
  return doubles::IsLive(object) ? object : nullptr;
}

Stream* Get(miopenHandle_t h) { return Live<Stream>(h); }
doubles::Model* Get(miopenRNNDescriptor_t d) { return Live<doubles::Model>(d); }
doubles::Tensor* Get(miopenTensorDescriptor_t d) {
  return Live<doubles::Tensor>(d);
}
doubles::Sequences* Get(miopenSeqTensorDescriptor_t d) {
  return Live<doubles::Sequences>(d);
}

template <typename State, typename Opaque>
miopenStatus_t Create(const char* function, Opaque** handle) {
  if (doubles::Enter(function)) return kInjected;
  *handle = new Behind<Opaque, State>;
  return miopenStatusSuccess;
}

template <typename State, typename Opaque>
miopenStatus_t Destroy(Opaque* handle) {
  DOUBLE_REQUIRE(Get(handle));
  delete static_cast<Behind<Opaque, State>*>(handle);
  return miopenStatusSuccess;
}

bool Has(miopenDataType_t type) {
  return type == miopenHalf || type == miopenFloat;
}
DType ToDType(miopenDataType_t type) {
  return type == miopenHalf ? DType::kF16 : DType::kF32;
}

// By paramID.
std::vector<Gate> Gates(Mode mode) {
  if (mode == Mode::kLstm) {
    return {Gate::kInput, Gate::kForget, Gate::kOutput, Gate::kNew};
  }
  if (mode == Mode::kGru) return {Gate::kUpdate, Gate::kReset, Gate::kNew};
  return {Gate::kOnly};
}

// Per layer, the input's matrices of both directions and then the state's. The
// biases follow all of those, in the same order.
size_t Offset(const doubles::Model& m, int pseudo_layer, Part part, Gate gate) {
  size_t offset = 0;
  for (const bool biases : {false, true}) {
    for (int first = 0; first < m.layers * m.directions();
         first += m.directions()) {
      for (const bool input : {true, false}) {
        const Part here =
            biases ? (input ? Part::kInputBias : Part::kStateBias)
                   : (input ? Part::kInputMatrix : Part::kStateMatrix);
        const int columns = biases  ? m.bias
                            : input ? m.InputSize(first)
                                    : m.h_size;
        for (int p = first; p < first + m.directions(); ++p) {
          for (const Gate g : Gates(m.mode)) {
            if (p == pseudo_layer && here == part && g == gate) return offset;
            offset += columns * m.hidden_size;
          }
        }
      }
    }
  }
  return offset;
}

// The RNN descriptor has no input size: every call takes it from its data.
doubles::Model WithInput(miopenRNNDescriptor_t rnn, int input_size) {
  doubles::Model model = *Get(rnn);
  model.input_size = input_size;
  return model;
}

size_t WeightCount(const doubles::Model& m) {
  return Offset(m, -1, Part::kInputMatrix, Gate::kOnly);
}

doubles::HostRnn Rnn(miopenRNNDescriptor_t rnn, miopenSeqTensorDescriptor_t x) {
  const doubles::Model m = WithInput(rnn, Get(x)->size);
  return {m, *Get(x),
          [m](int p, Part part, Gate gate) { return Offset(m, p, part, gate); },
          WeightCount(m)};
}

// The preconditions that the three passes share. Even inference needs a
// reserve.
const char* CheckPass(miopenHandle_t handle, miopenRNNDescriptor_t rnn,
                      miopenSeqTensorDescriptor_t x,
                      miopenSeqTensorDescriptor_t y, miopenTensorDescriptor_t h,
                      miopenTensorDescriptor_t c, size_t weight_bytes,
                      size_t workspace_bytes, size_t reserve_bytes) {
  if (!Get(handle) || !Get(rnn) || !Get(x) || !Get(y) || !Get(h) || !Get(c)) {
    return "a handle or descriptor is dead";
  }
  if (Get(handle)->device != doubles::CurrentDevice())
    return "the wrong device";
  if (!Get(handle)->stream) return "XLA does not wait for the null stream";
  const doubles::HostRnn host = Rnn(rnn, x);
  if (weight_bytes < host.weight_bytes()) return "WeightSpace is too small";
  if (workspace_bytes < host.workspace_bytes()) return "too little workspace";
  if (reserve_bytes < host.reserve_bytes()) return "too little reserve";
  return host.Check(*Get(y), *Get(h), Get(c));
}

miopenStatus_t Locate(miopenRNNDescriptor_t rnn, int pseudo_layer,
                      miopenTensorDescriptor_t x, int id, bool bias,
                      miopenTensorDescriptor_t found, size_t* offset) {
  DOUBLE_REQUIRE(Get(rnn) && Get(found) && Get(x) && Get(x)->shape.size() == 2);
  const doubles::Model m = WithInput(rnn, Get(x)->shape[1]);
  DOUBLE_REQUIRE(pseudo_layer >= 0 && pseudo_layer < m.layers * m.directions());
  DOUBLE_REQUIRE(id >= 0 && id < 2 * m.gates() && (m.bias || !bias));
  const bool input = id < m.gates();
  *Get(found) = {m.dtype, {m.hidden_size}};
  Part part = input ? Part::kInputBias : Part::kStateBias;
  if (!bias) {
    Get(found)->shape.push_back(input ? m.InputSize(pseudo_layer) : m.h_size);
    part = input ? Part::kInputMatrix : Part::kStateMatrix;
  }
  *offset = Offset(m, pseudo_layer, part, Gates(m.mode)[id % m.gates()]);
  return miopenStatusSuccess;
}

}  // namespace

const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorUnknown ? "hipErrorUnknown" : "hipErrorInvalidValue";
}

hipError_t hipGetDevice(int* device) {
  if (doubles::Enter(__func__)) return hipErrorUnknown;
  *device = doubles::CurrentDevice();
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (doubles::Enter(__func__)) return hipErrorUnknown;
  if (device < 0 || device >= doubles::kDevices) return hipErrorInvalidValue;
  doubles::CurrentDevice() = device;
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* destination, const void* source, size_t bytes,
                          hipMemcpyKind kind, hipStream_t stream) {
  if (doubles::Enter(__func__)) return hipErrorUnknown;
  if (kind != hipMemcpyDeviceToHost || !stream) return hipErrorInvalidValue;
  doubles::EnqueueCopy(stream, destination, source, bytes);
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  if (doubles::Enter(__func__)) return hipErrorUnknown;
  doubles::Synchronize(stream);
  return hipSuccess;
}

const char* miopenGetErrorString(miopenStatus_t status) {
  return status == kInjected ? "miopenStatusInternalError"
                             : "miopenStatusBadParm";
}

miopenStatus_t miopenGetVersion(size_t* major, size_t* minor, size_t* patch) {
  DOUBLE_ENTER();
  *major = 3, *minor = 4, *patch = 0;
  return miopenStatusSuccess;
}

miopenStatus_t miopenCreateWithStream(miopenHandle_t* out, hipStream_t stream) {
  const miopenStatus_t status = Create<Stream>(__func__, out);
  if (status == miopenStatusSuccess) Get(*out)->stream = stream;
  return status;
}
miopenStatus_t miopenCreateRNNDescriptor(miopenRNNDescriptor_t* out) {
  return Create<doubles::Model>(__func__, out);
}
miopenStatus_t miopenCreateSeqTensorDescriptor(
    miopenSeqTensorDescriptor_t* out) {
  return Create<doubles::Sequences>(__func__, out);
}
miopenStatus_t miopenCreateTensorDescriptor(miopenTensorDescriptor_t* out) {
  return Create<doubles::Tensor>(__func__, out);
}

miopenStatus_t miopenDestroy(miopenHandle_t handle) {
  DOUBLE_REQUIRE(Get(handle) &&
                 Get(handle)->device == doubles::CurrentDevice());
  return Destroy<Stream>(handle);
}
miopenStatus_t miopenDestroyRNNDescriptor(miopenRNNDescriptor_t d) {
  return Destroy<doubles::Model>(d);
}
miopenStatus_t miopenDestroySeqTensorDescriptor(miopenSeqTensorDescriptor_t d) {
  return Destroy<doubles::Sequences>(d);
}
miopenStatus_t miopenDestroyTensorDescriptor(miopenTensorDescriptor_t d) {
  return Destroy<doubles::Tensor>(d);
}

miopenStatus_t miopenSetTensorDescriptor(miopenTensorDescriptor_t tensor,
                                         miopenDataType_t type, int rank,
                                         const int* sizes, const int* strides) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(Get(tensor) && Has(type));
  DOUBLE_REQUIRE(Get(tensor)->Set(ToDType(type), rank, sizes, strides));
  return miopenStatusSuccess;
}

miopenStatus_t miopenGetTensorNumBytes(miopenTensorDescriptor_t tensor,
                                       size_t* bytes) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(Get(tensor));
  *bytes = Get(tensor)->bytes();
  return miopenStatusSuccess;
}

miopenStatus_t miopenSetRNNDescriptor(miopenRNNDescriptor_t rnn,
                                      int hidden_size, int layers,
                                      miopenRNNInputMode_t input_mode,
                                      miopenRNNDirectionMode_t direction,
                                      miopenRNNMode_t mode,
                                      miopenRNNBiasMode_t bias, miopenRNNAlgo_t,
                                      miopenDataType_t type) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(Get(rnn) && Has(type) && input_mode == miopenRNNlinear);
  DOUBLE_REQUIRE(hidden_size > 0 && layers > 0);
  *Get(rnn) = {mode == miopenLSTM      ? Mode::kLstm
               : mode == miopenGRU     ? Mode::kGru
               : mode == miopenRNNTANH ? Mode::kTanh
                                       : Mode::kRelu,
               ToDType(type),
               /*input_size=*/0,
               hidden_size,
               hidden_size,
               layers,
               direction == miopenRNNbidirection,
               bias == miopenRNNwithBias};
  return miopenStatusSuccess;
}

// Like the real one, this does not validate the lengths. The passes do.
miopenStatus_t miopenSetRNNDataSeqTensorDescriptor(
    miopenSeqTensorDescriptor_t data, miopenDataType_t type,
    miopenRNNBaseLayout_t layout, int steps, int batch, int size,
    const int* lengths, void* marker) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(Get(data) && Has(type) && lengths && !marker);
  DOUBLE_REQUIRE(std::min({steps, batch, size}) > 0);
  const bool padded = layout == miopenRNNDataSeqMajorPadded;
  DOUBLE_REQUIRE(padded || layout == miopenRNNDataSeqMajorNotPadded);
  *Get(data) = {ToDType(type), padded, steps, size,
                std::vector<int>(lengths, lengths + batch)};
  return miopenStatusSuccess;
}

miopenStatus_t miopenGetRNNParamsSize(miopenHandle_t handle,
                                      miopenRNNDescriptor_t rnn,
                                      miopenTensorDescriptor_t x, size_t* bytes,
                                      miopenDataType_t type) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(Get(handle) && Get(rnn) && Get(x) &&
                 Get(x)->shape.size() == 2);
  DOUBLE_REQUIRE(Get(x)->dtype == Get(rnn)->dtype &&
                 ToDType(type) == Get(rnn)->dtype);
  *bytes =
      WeightCount(WithInput(rnn, Get(x)->shape[1])) * SizeOf(ToDType(type));
  return miopenStatusSuccess;
}

miopenStatus_t miopenGetRNNTempSpaceSizes(miopenHandle_t handle,
                                          miopenRNNDescriptor_t rnn,
                                          miopenSeqTensorDescriptor_t x,
                                          miopenRNNFWDMode_t mode,
                                          size_t* workspace, size_t* reserve) {
  DOUBLE_ENTER();
  DOUBLE_REQUIRE(Get(handle) && Get(rnn) && Get(x));
  *workspace = Rnn(rnn, x).workspace_bytes();
  *reserve = mode == miopenRNNTraining ? Rnn(rnn, x).reserve_bytes() : 0;
  return miopenStatusSuccess;
}

miopenStatus_t miopenGetRNNLayerParamOffset(miopenRNNDescriptor_t rnn,
                                            int layer,
                                            miopenTensorDescriptor_t x, int id,
                                            miopenTensorDescriptor_t found,
                                            size_t* offset) {
  DOUBLE_ENTER();
  return Locate(rnn, layer, x, id, /*bias=*/false, found, offset);
}

miopenStatus_t miopenGetRNNLayerBiasOffset(miopenRNNDescriptor_t rnn, int layer,
                                           miopenTensorDescriptor_t x, int id,
                                           miopenTensorDescriptor_t found,
                                           size_t* offset) {
  DOUBLE_ENTER();
  return Locate(rnn, layer, x, id, /*bias=*/true, found, offset);
}

miopenStatus_t miopenRNNForward(
    miopenHandle_t handle, miopenRNNDescriptor_t rnn, miopenRNNFWDMode_t mode,
    miopenSeqTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t h_desc, const void* hx, void* hy,
    miopenTensorDescriptor_t c_desc, const void* cx, void* cy,
    miopenSeqTensorDescriptor_t y_desc, void* y, const void* weights,
    size_t weight_bytes, void* workspace, size_t workspace_bytes, void* reserve,
    size_t reserve_bytes) {
  DOUBLE_ENTER();
  DOUBLE_OBEY(CheckPass(handle, rnn, x_desc, y_desc, h_desc, c_desc,
                        weight_bytes, workspace_bytes, reserve_bytes));
  const bool training = mode == miopenRNNTraining;
  doubles::Note(__func__, training ? "training" : "inference");
  DOUBLE_REQUIRE(reserve);
  DOUBLE_OBEY(Rnn(rnn, x_desc)
                  .Forward(x, hx, cx, weights, y, hy, cy, workspace,
                           training ? reserve : nullptr));
  return miopenStatusSuccess;
}

miopenStatus_t miopenRNNBackwardSeqData(
    miopenHandle_t handle, miopenRNNDescriptor_t rnn,
    miopenSeqTensorDescriptor_t y_desc, const void* y, const void* dy,
    miopenTensorDescriptor_t h_desc, const void* hx, const void* dhy, void* dhx,
    miopenTensorDescriptor_t c_desc, const void* cx, const void* dcy, void* dcx,
    miopenSeqTensorDescriptor_t x_desc, void* dx, const void* weights,
    size_t weight_bytes, void* workspace, size_t workspace_bytes, void* reserve,
    size_t reserve_bytes) {
  DOUBLE_ENTER();
  DOUBLE_OBEY(CheckPass(handle, rnn, x_desc, y_desc, h_desc, c_desc,
                        weight_bytes, workspace_bytes, reserve_bytes));
  DOUBLE_OBEY(Rnn(rnn, x_desc)
                  .BackwardData(y, dy, hx, cx, dhy, dcy, weights, dx, dhx, dcx,
                                workspace, reserve));
  return miopenStatusSuccess;
}

miopenStatus_t miopenRNNBackwardWeightsSeqTensor(
    miopenHandle_t handle, miopenRNNDescriptor_t rnn,
    miopenSeqTensorDescriptor_t x_desc, const void* x,
    miopenTensorDescriptor_t h_desc, const void* hx,
    miopenSeqTensorDescriptor_t y_desc, const void* y, void* dweights,
    size_t weight_bytes, void* workspace, size_t workspace_bytes,
    const void* reserve, size_t reserve_bytes) {
  DOUBLE_ENTER();
  DOUBLE_OBEY(CheckPass(handle, rnn, x_desc, y_desc, h_desc, h_desc,
                        weight_bytes, workspace_bytes, reserve_bytes));
  DOUBLE_REQUIRE(dweights);
  const doubles::HostRnn host = Rnn(rnn, x_desc);
  std::memset(dweights, 0, host.weight_bytes());
  DOUBLE_OBEY(host.BackwardWeights(x, hx, y, dweights, workspace, reserve));
  return miopenStatusSuccess;
}
