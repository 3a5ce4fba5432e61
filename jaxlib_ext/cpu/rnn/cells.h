// The elementwise part of each cell. It runs right after the products for the
// same units, and takes all the gates through registers in a single pass.

#ifndef JAXLIB_EXT_CPU_RNN_CELLS_H_
#define JAXLIB_EXT_CPU_RNN_CELLS_H_

#include <cstdint>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/rnn/record.h"

namespace jax_ext::cpu::rnn {

enum class Pass {
  kLstm,
  kProjectedLstm,  // Leaves h in `extra`, and finds its gradient in `inner`.
  kGru,
  // A GRU that resets before the product needs all of r before that product.
  kGruResetGate,
  kGruCandidate,
  kTanh,
  kRelu,
};

// The pass that has a cell's last gate.
inline Pass MainPass(const Shape& shape) {
  switch (shape.cell) {
    case Cell::kLstm:
      return shape.projection > 0 ? Pass::kProjectedLstm : Pass::kLstm;
    case Cell::kGru:
      return Pass::kGru;
    case Cell::kGruResetBefore:
      return Pass::kGruCandidate;
    case Cell::kTanh:
      return Pass::kTanh;
    default:
      return Pass::kRelu;
  }
}

// Some units of the records of one step.
template <typename T>
struct Block {
  const Record* record;
  T* records;
  int64_t stride;
  int64_t rows;
  // For each record, the state that flows into it, or that state's gradient.
  const T* const* links;
  Range units;
};

// Turns the sums in `gates` into activations and the new state.
template <typename T>
void ApplyGates(Pass pass, const Block<T>& block);

// Turns the activations into the gradients of their sums. It leaves in `h` and
// `c` the previous state's gradient, but for the share through the weights.
template <typename T>
void DifferentiateGates(Pass pass, const Block<T>& block);

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_CELLS_H_
