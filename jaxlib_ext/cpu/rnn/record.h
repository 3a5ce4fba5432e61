#ifndef JAXLIB_EXT_CPU_RNN_RECORD_H_
#define JAXLIB_EXT_CPU_RNN_RECORD_H_

#include <cstdint>

#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext::cpu::rnn {

// Where each field lies in a record: all that belongs to one step of one batch
// row in one run. A record begins with the state, so a pointer to one also
// serves as the next step's state.
//
//   field     forward                   after the backward step
//   h         the new h, at offset 0    gradient of the previous h
//   c         the new c of an LSTM      gradient of the previous c
//   gates     activated gates           gradient of their sums
//   extra     GRU: W_hn h + b_hn        its gradient
//             reset before: r * h       unchanged
//             projection: its input     unchanged
//
// The backward pass also has `previous` (the state before the step), `dy` and
// `inner` (the gradient of `extra` where that stays unchanged).
struct Record {
  explicit Record(const Shape& shape)
      : hidden(shape.hidden),
        c(shape.output()),
        gates(c + (shape.cell == Cell::kLstm ? hidden : 0)),
        extra(gates + shape.gates() * hidden),
        forward_width(extra +
                      (shape.is_gru() || shape.projection > 0 ? hidden : 0)),
        saved_width(shape.gates() == 1 ? gates : forward_width),
        previous(forward_width),
        dy(previous + state_width()),
        inner(dy + shape.output()),
        backward_width(
            inner + (shape.cell == Cell::kGruResetBefore || shape.projection > 0
                         ? hidden
                         : 0)) {}

  int64_t state_width() const { return gates; }
  int64_t gate(int index) const { return gates + index * hidden; }

  int64_t hidden;
  int64_t c;
  int64_t gates;
  int64_t extra;
  int64_t forward_width;
  // How much the forward pass saves, in an array [runs, steps, batch, this].
  int64_t saved_width;
  int64_t previous;
  int64_t dy;
  int64_t inner;
  int64_t backward_width;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_RECORD_H_
