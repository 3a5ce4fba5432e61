// The arithmetic behind both doubles: an RNN on host memory, in float64.
//
// It does the worst that the vendors' documents allow. Padding of the outputs
// is NaN, padding of the inputs is multiplied by zero, the state is rounded to
// the data's type at every step, and a reserve space serves one backward pass.

#ifndef TESTS_RNN_BACKENDS_DOUBLES_HOST_RNN_H_
#define TESTS_RNN_BACKENDS_DOUBLES_HOST_RNN_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "jaxlib_ext/common/dtype.h"

namespace jax_ext::doubles {

enum class Mode { kRelu, kTanh, kLstm, kGru };

enum class Gate {
  kOnly,
  kInput,
  kForget,
  kOutput,
  kNew,  // The LSTM's and the GRU's candidate.
  kReset,
  kUpdate,
};

enum class Part {
  kInputMatrix,
  kStateMatrix,
  kInputBias,
  kStateBias,
  kProjection
};

// What a vendor's RNN descriptor holds.
struct Model {
  int directions() const { return bidirectional ? 2 : 1; }
  int gates() const {
    return mode == Mode::kLstm ? 4 : mode == Mode::kGru ? 3 : 1;
  }
  bool projects() const { return h_size != hidden_size; }
  int InputSize(int pseudo_layer) const {
    return pseudo_layer < directions() ? input_size : directions() * h_size;
  }

  Mode mode = Mode::kRelu;
  DType dtype = DType::kF32;
  int input_size = 0;
  int hidden_size = 0;
  int h_size = 0;
  int layers = 0;
  bool bidirectional = false;
  bool bias = false;
};

// What a vendor's descriptor of time-major sequences holds.
struct Sequences {
  bool Matches(const Sequences& other) const {
    return dtype == other.dtype && padded == other.padded &&
           steps == other.steps && lengths == other.lengths;
  }
  int batch() const { return lengths.size(); }

  DType dtype = DType::kF32;
  bool padded = false;
  int steps = 0;
  int size = 0;
  std::vector<int> lengths;
};

// What a vendor's tensor descriptor holds.
struct Tensor {
  // Returns false unless the strides are those of a dense array.
  bool Set(DType type, int rank, const int* sizes, const int* strides);
  size_t bytes() const;

  DType dtype = DType::kF32;
  std::vector<int> shape;
};

// Where a part of the weights begins, in elements. Matrices are row-major.
using Layout = std::function<size_t(int pseudo_layer, Part, Gate)>;

// Each pass returns null, or which precondition the caller broke.
class HostRnn {
 public:
  HostRnn(const Model& model, const Sequences& x, Layout layout,
          size_t weight_count);

  size_t weight_bytes() const { return weight_count_ * SizeOf(m_.dtype); }
  size_t workspace_bytes() const;
  size_t reserve_bytes() const;

  // Checks the other descriptors. `c` is null where a call has none.
  const char* Check(const Sequences& y, const Tensor& h, const Tensor* c) const;

  // `reserve` is null in inference.
  const char* Forward(const void* x, const void* h, const void* c,
                      const void* weights, void* y, void* final_h,
                      void* final_c, void* workspace, void* reserve) const;
  const char* BackwardData(const void* y, const void* dy, const void* h,
                           const void* c, const void* dfinal_h,
                           const void* dfinal_c, const void* weights, void* dx,
                           void* dh, void* dc, void* workspace,
                           void* reserve) const;
  // Adds to `dweights`. Needs both spaces as BackwardData left them.
  const char* BackwardWeights(const void* x, const void* h, const void* y,
                              void* dweights, const void* workspace,
                              const void* reserve) const;

 private:
  class Tape;

  size_t rows() const { return static_cast<size_t>(x_.steps) * x_.batch(); }
  size_t y_size() const { return m_.directions() * m_.h_size; }
  size_t states() const { return m_.layers * m_.directions() * x_.batch(); }
  bool IsPadding(size_t row) const {
    return static_cast<int>(row / x_.batch()) >= x_.lengths[row % x_.batch()];
  }
  // Zero, or NaN if some of the padding of `data` is not finite.
  double PaddingTimesZero(const std::vector<double>& data) const;

  Model m_;
  Sequences x_;
  Layout layout_;
  size_t weight_count_;
};

}  // namespace jax_ext::doubles

#endif  // TESTS_RNN_BACKENDS_DOUBLES_HOST_RNN_H_
