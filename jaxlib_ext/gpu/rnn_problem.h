// One call of a vendor's RNN, in terms that both vendors share.

#ifndef JAXLIB_EXT_GPU_RNN_PROBLEM_H_
#define JAXLIB_EXT_GPU_RNN_PROBLEM_H_

#include <cstdint>
#include <tuple>

#include "jaxlib_ext/common/dtype.h"

namespace jax_ext::gpu {

enum class Cell : int32_t { kLstm, kGru, kTanh, kRelu };

// A stack of layers over time-major data. Every array has the type `dtype`.
struct RnnProblem {
  Cell cell;
  DType dtype;
  int64_t steps;
  int64_t batch;
  int64_t input_size;
  int64_t hidden_size;
  int64_t proj_size;  // Zero for none.
  int64_t num_layers;
  bool bidirectional;
  bool has_bias;
  bool has_lengths;  // Otherwise every row has `steps` steps.
  bool allow_tf32;
  bool training;

  int64_t directions() const { return bidirectional ? 2 : 1; }
  int64_t pseudo_layers() const { return num_layers * directions(); }
  int64_t h_size() const { return proj_size ? proj_size : hidden_size; }
  int64_t y_size() const { return directions() * h_size(); }
  int gates() const {
    return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1;
  }

  auto Tie() const {
    return std::tie(cell, dtype, steps, batch, input_size, hidden_size,
                    proj_size, num_layers, bidirectional, has_bias, has_lengths,
                    allow_tf32, training);
  }
  bool operator==(const RnnProblem& other) const {
    return Tie() == other.Tie();
  }
};

// One gate's rows of one of PyTorch's weights. A projection has only gate 0.
struct WeightBlock {
  enum Kind { kWeightIh, kWeightHh, kBiasIh, kBiasHh, kWeightHr };

  bool is_bias() const { return kind == kBiasIh || kind == kBiasHh; }
  bool is_recurrent() const { return kind == kWeightHh || kind == kBiasHh; }

  int pseudo_layer;  // layer * directions + direction
  Kind kind;
  int gate;  // In PyTorch's order: i, f, g, o, or r, z, n.
};

// A part of the weight space, in elements.
struct Extent {
  int64_t offset = 0;
  int64_t size = 0;
};

// In bytes.
struct SpaceSizes {
  size_t weights = 0;
  size_t workspace = 0;
  size_t reserve = 0;
};

// Device memory. The cell states are null unless the cell is an LSTM.
struct RnnBuffers {
  const int32_t* lengths = nullptr;
  const void* x = nullptr;
  const void* h = nullptr;
  const void* c = nullptr;
  const void* weights = nullptr;
  void* y = nullptr;
  void* workspace = nullptr;
  void* reserve = nullptr;

  // For the forward pass.
  void* final_h = nullptr;
  void* final_c = nullptr;

  // For the backward pass.
  const void* dy = nullptr;
  const void* dfinal_h = nullptr;
  const void* dfinal_c = nullptr;
  void* dx = nullptr;
  void* dh = nullptr;
  void* dc = nullptr;
  void* dweights = nullptr;  // Null if they are not wanted.
};

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_RNN_PROBLEM_H_
