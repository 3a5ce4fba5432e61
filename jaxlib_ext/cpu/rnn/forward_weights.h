#ifndef JAXLIB_EXT_CPU_RNN_FORWARD_WEIGHTS_H_
#define JAXLIB_EXT_CPU_RNN_FORWARD_WEIGHTS_H_

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/arena.h"
#include "jaxlib_ext/cpu/rnn/plan.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/simd/rows.h"

namespace jax_ext::cpu::rnn {

// One run's weights, ready for the forward pass. The gates are interleaved a
// vector at a time, so that one product gives all the sums for some units.
template <typename T>
struct ForwardWeights {
  // Adds the matrices that need packing to `to_pack`.
  void Request(Arena<T>& arena, const Problem& p, const Plan& plan, int64_t run,
               std::vector<const RightMatrix<T>*>& to_pack) {
    const Shape& s = p.shape;
    const Weights& given = p.weights[run];
    const auto describe = [&](RightMatrix<T>& matrix, const void* data,
                              int gates, int64_t size, int64_t depth,
                              bool pack) {
      matrix =
          RightMatrix<T>::Transposed(data, p.weight_dtype, gates, size, depth);
      if (!pack) return;
      arena.Request(&matrix.packed, matrix.PackedSize());
      to_pack.push_back(&matrix);
    };
    const bool pack = plan.pack_recurrent_weights;
    const bool resets_before = s.cell == Cell::kGruResetBefore;
    describe(input, given.ih, s.gates(), s.hidden,
             s.layer_input(run / s.directions()), plan.pack_input_weights);
    describe(recurrent, given.hh, s.gates() - resets_before, s.hidden,
             s.output(), pack);
    if (resets_before) {
      describe(inner,
               Advance(given.hh, p.weight_dtype, 2 * s.hidden * s.hidden), 1,
               s.hidden, s.hidden, pack);
    } else if (given.hr) {
      describe(inner, given.hr, 1, s.projection, s.hidden, pack);
    }
    if (given.bias_ih) {
      arena.Request(&input_bias, input.columns);
      arena.Request(&state_bias, input.columns);
    }
  }

  void LoadBiases(const Problem& p, int64_t run) {
    if (input_bias == nullptr) return;
    const auto load = [&](const void* from, T* to) {
      const int64_t hidden = p.shape.hidden, lanes = VectorLanes<T>();
      std::fill_n(to, input.columns, T(0));
      for (int64_t unit = 0; unit < hidden; unit += lanes) {
        for (int gate = 0; gate < input.groups; ++gate, to += lanes) {
          LoadRow(Advance(from, p.weight_dtype, gate * hidden + unit),
                  p.weight_dtype, std::min(lanes, hidden - unit), to);
        }
      }
    };
    load(p.weights[run].bias_ih, input_bias);
    load(p.weights[run].bias_hh, state_bias);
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
