// A stack of recurrent layers and the buffers that it is applied to.

#ifndef JAXLIB_EXT_CPU_RNN_PROBLEM_H_
#define JAXLIB_EXT_CPU_RNN_PROBLEM_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "jaxlib_ext/common/dtype.h"

namespace jax_ext::cpu::rnn {

// In the order of GATES in jax_ext/_src/rnn/spec.py.
enum class Cell { kLstm, kGru, kGruResetBefore, kTanh, kRelu };
inline constexpr int kNumCells = 5;

struct Shape {
  Cell cell = Cell::kLstm;
  int64_t batch = 0;
  int64_t steps = 0;
  int64_t input = 0;
  int64_t hidden = 0;
  int64_t projection = 0;  // 0 for none.
  int64_t layers = 1;
  bool bidirectional = false;
  bool reverse = false;  // Of the first direction.
  bool time_major = false;

  bool is_gru() const {
    return cell == Cell::kGru || cell == Cell::kGruResetBefore;
  }
  int gates() const { return cell == Cell::kLstm ? 4 : is_gru() ? 3 : 1; }
  // Whether a step has a second product, which needs the first one's gates.
  bool has_inner_product() const {
    return cell == Cell::kGruResetBefore || projection > 0;
  }
  int directions() const { return bidirectional ? 2 : 1; }
  // The width of h.
  int64_t output() const { return projection > 0 ? projection : hidden; }
  int64_t layer_output() const { return directions() * output(); }
  int64_t layer_input(int64_t layer) const {
    return layer == 0 ? input : layer_output();
  }
  int64_t widest_input() const {
    return std::max(input, layer_input(layers - 1));
  }
  // A pseudo-layer is one direction of one layer.
  int64_t pseudo_layers() const { return layers * directions(); }
  bool is_reverse(int64_t pseudo_layer) const {
    return bidirectional ? pseudo_layer % 2 == 1 : reverse;
  }
  // The position of a step in x, y and the masks.
  int64_t index(int64_t row, int64_t step) const {
    return time_major ? step * batch + row : row * steps + step;
  }
};

// One pseudo-layer's weights or their gradients, as PyTorch lays them out.
// Those that the layer lacks are null.
template <typename Pointer>
struct WeightsOf {
  Pointer ih = nullptr;
  Pointer hh = nullptr;
  Pointer bias_ih = nullptr;
  Pointer bias_hh = nullptr;
  Pointer hr = nullptr;
};
using Weights = WeightsOf<const void*>;
using WeightGradients = WeightsOf<void*>;

// The shapes are those of `Inputs` in jax_ext/_src/rnn/spec.py.
struct Problem {
  Shape shape;
  // Of the arithmetic, the states and the records: kF32 or kF64.
  DType dtype = DType::kF32;
  // No wider than `dtype`. y and the gradients follow x and the weights.
  DType x_dtype = DType::kF32;
  DType weight_dtype = DType::kF32;

  const void* x = nullptr;
  const void* h = nullptr;
  const void* c = nullptr;
  std::vector<Weights> weights;
  // Whether the matrices are laid out as Pack would. Only Forward takes such.
  bool packed = false;

  // Each may be null.
  const int32_t* lengths = nullptr;
  const uint8_t* mask = nullptr;
  const uint8_t* reset = nullptr;
  const uint8_t* keep = nullptr;
  double keep_scale = 1;

  bool InRow(int64_t row, int64_t step) const {
    return lengths == nullptr || step < lengths[row];
  }
  bool IsValid(int64_t row, int64_t step) const {
    return InRow(row, step) && (!mask || mask[shape.index(row, step)]);
  }
  bool HasBoundaryBefore(int64_t row, int64_t step) const {
    return reset && InRow(row, step) && reset[shape.index(row, step)];
  }
  // Dropout's mask on the output of `layer` at one step, or null.
  const uint8_t* Keep(int64_t layer, int64_t row, int64_t step) const {
    if (keep == nullptr || layer + 1 == shape.layers) return nullptr;
    const int64_t position =
        layer * shape.batch * shape.steps + shape.index(row, step);
    return keep + position * shape.layer_output();
  }
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_PROBLEM_H_
