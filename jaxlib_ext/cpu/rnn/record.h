#ifndef JAXLIB_EXT_CPU_RNN_RECORD_H_
#define JAXLIB_EXT_CPU_RNN_RECORD_H_

#include <cstdint>

#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext::cpu::rnn {

// Where each field lies in a record: all that belongs to one step of one batch
// row in one pseudo-layer. A record begins with the state, so a pointer to one
// also serves as the next step's state. The backward pass has records of its
// own.
//
//   field             forward                 backward
//   h                 the new h, at offset 0  gradient of the previous h
//   c                 the new c of an LSTM    gradient of the previous c
//   candidate_from_h  a GRU's W_hn h + b_hn   its gradient
//   inner_operand     r * h, or h before a    a copy
//                     projection
//   gates             activated gates         gradient of their sums
//   dy                                        gradient of the output
//   inner                                     gradient of `inner_operand`
struct Record {
  explicit Record(const Shape& shape)
      : hidden(shape.hidden),
        c(shape.output()),
        state_end(c + (shape.cell == Cell::kLstm ? hidden : 0)),
        gates(state_end +
              (shape.is_gru() || shape.projection > 0 ? hidden : 0)),
        dy(gate(shape.gates())),
        inner(dy + shape.output()),
        inference_width(gate(shape.cell == Cell::kGruResetBefore ? 2 : 0)),
        saved_width(shape.gates() == 1 ? gates : dy),
        backward_width(inner + (shape.has_inner_product() ? hidden : 0)) {}

  int64_t state_width() const { return state_end; }
  // No cell has both of these, so they have one place.
  int64_t candidate_from_h() const { return state_end; }
  int64_t inner_operand() const { return state_end; }

  int64_t gate(int index) const { return gates + index * hidden; }

  int64_t hidden;
  int64_t c;
  int64_t state_end;
  int64_t gates;
  int64_t dy;
  int64_t inner;
  // How much the steps themselves read again.
  int64_t inference_width;
  // How much the forward pass saves, in an array [pseudo-layers, steps, batch,
  // this].
  int64_t saved_width;
  int64_t backward_width;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_RECORD_H_
