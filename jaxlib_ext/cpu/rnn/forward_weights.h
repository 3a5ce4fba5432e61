#ifndef JAXLIB_EXT_CPU_RNN_FORWARD_WEIGHTS_H_
#define JAXLIB_EXT_CPU_RNN_FORWARD_WEIGHTS_H_

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/arena.h"
#include "jaxlib_ext/cpu/rnn/plan.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/simd/rows.h"

namespace jax_ext::cpu::rnn {

// One pseudo-layer's weights, ready for the forward pass. The gates are
// interleaved a vector at a time, so that one product gives all the sums for
// some units.
template <typename T>
struct ForwardWeights {
  // Adds the matrices that need packing to `to_pack`.
  void Request(Arena<T>& arena, const Problem& p, const WorkPlan& plan,
               int64_t pseudo_layer,
               std::vector<const RightMatrix<T>*>& to_pack) {
    const Shape& s = p.shape;
    const Weights& given = p.weights[pseudo_layer];
    const auto describe = [&](RightMatrix<T>& matrix, const void* data,
                              int gates, int64_t size, int64_t depth,
                              bool pack) {
      matrix =
          RightMatrix<T>::Transposed(data, p.weight_dtype, gates, size, depth);
      if (p.packed) {
        matrix.packed = static_cast<T*>(const_cast<void*>(data));
        matrix.packed_half = p.weight_dtype != p.dtype;
      } else if (pack) {
        matrix.packed_half = plan.keep_half;
        arena.Request(&matrix.packed, matrix.PackedSize());
        to_pack.push_back(&matrix);
      }
    };
    const bool pack = plan.pack_recurrent_weights;
    const bool resets_before = s.cell == Cell::kGruResetBefore;
    describe(input, given.ih, s.gates(), s.hidden,
             s.layer_input(pseudo_layer / s.directions()),
             plan.pack_input_weights);
    describe(recurrent, given.hh, s.gates() - resets_before, s.hidden,
             s.output(), pack);
    if (resets_before) {
      const int64_t rows = p.packed ? recurrent.columns : 2 * s.hidden;
      describe(inner, Advance(given.hh, p.weight_dtype, rows * s.hidden), 1,
               s.hidden, s.hidden, pack);
    } else if (given.hr) {
      describe(inner, given.hr, 1, s.projection, s.hidden, pack);
    }
    if (given.bias_ih) {
      arena.Request(&input_bias, input.columns);
      arena.Request(&state_bias, input.columns);
    }
  }

  void LoadBiases(const Problem& p, int64_t pseudo_layer) {
    if (input_bias == nullptr) return;
    const Weights& given = p.weights[pseudo_layer];
    const int64_t gates = input.groups, hidden = p.shape.hidden;
    Interleave(given.bias_ih, p.weight_dtype, gates, hidden, input_bias);
    Interleave(given.bias_hh, p.weight_dtype, gates, hidden, state_bias);
    // Only a GRU multiplies a recurrent bias by a gate.
    if (p.shape.cell != Cell::kGru) {
      AddRows(state_bias, 1, 0, input.columns, input_bias);
      state_bias = nullptr;
    }
  }

  RightMatrix<T> input;
  RightMatrix<T> recurrent;
  // The projection, or the candidate's part of a GRU that resets before it.
  RightMatrix<T> inner;
  // Each may be null.
  T* input_bias = nullptr;
  T* state_bias = nullptr;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_FORWARD_WEIGHTS_H_
