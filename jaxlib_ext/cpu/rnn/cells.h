// The elementwise part of each cell. It runs right after the products for the
// same units, and takes all the gates through registers in a single pass.

#ifndef JAXLIB_EXT_CPU_RNN_CELLS_H_
#define JAXLIB_EXT_CPU_RNN_CELLS_H_

#include <cstdint>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/simd/table.h"

namespace jax_ext::cpu::rnn {

enum class Pass {
  kLstm,
  kProjectedLstm,  // Leaves h in `inner_operand`, and finds its gradient in
                   // `inner`.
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

// The arrays of pointers to records go on for this many more, to prefetch.
inline constexpr int64_t kRecordsAhead = 6;

// Some units of some entries of one step.
template <typename T>
struct ForwardBlock {
  const Record* layout;
  int64_t rows;
  Range units;
  // The gates' sums, with the columns of RightMatrix::Transposed: from the
  // input, and from the pass's recurrent product.
  Table<T> from_input;
  Table<T> from_state;
  const T* const* previous;
  T* const* records;
  bool save;  // Whether to write more than Record::inference_width.
};

// Turns the sums into activations and the new state.
template <typename T>
void ApplyGates(Pass pass, const ForwardBlock<T>& block);

template <typename T>
struct BackwardBlock {
  const Record* layout;
  int64_t rows;
  Range units;
  Table<T> records;
  // For each entry, the gradient that flows into its state, its saved record,
  // and the state before it.
  const T* const* links;
  const T* const* saved;
  const T* const* previous;
};

// Writes the gradients of the gates' sums. It leaves in `h` and `c` the
// previous state's gradient, but for the term through the weights.
template <typename T>
void DifferentiateGates(Pass pass, const BackwardBlock<T>& block);

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_CELLS_H_
