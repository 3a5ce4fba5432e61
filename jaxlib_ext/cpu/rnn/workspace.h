#ifndef JAXLIB_EXT_CPU_RNN_WORKSPACE_H_
#define JAXLIB_EXT_CPU_RNN_WORKSPACE_H_

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/arena.h"
#include "jaxlib_ext/cpu/rnn/cells.h"
#include "jaxlib_ext/cpu/rnn/loops.h"
#include "jaxlib_ext/cpu/rnn/walk.h"

namespace jax_ext::cpu::rnn {

// An odd number of cache lines, so that rows spread over the cache's sets.
template <typename T>
constexpr int64_t PaddedStride(int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(T);
  return (CeilDiv(width, kLine) | 1) * kLine;
}

// One share's records for a chunk, and the states carried between chunks.
template <typename T>
class Workspace {
 public:
  // `slots` is how many runs carry a state at once.
  void Request(Arena<T>& arena, const Shape& shape, const Plan& plan,
               int64_t record_width, int64_t slots) {
    output_ = shape.output();
    state_width_ = Record(shape).state_width();
    state_stride_ = PaddedStride<T>(state_width_);
    group_rows_ = plan.group_rows;
    stride = PaddedStride<T>(record_width);
    input_stride = PaddedStride<T>(
        std::max(shape.input, shape.layer_input(shape.layers - 1)));
    links_.resize(plan.chunk_entries);
    arena.Request(&records, plan.chunk_entries * stride);
    arena.Request(&inputs, plan.chunk_entries * input_stride);
    arena.Request(&carried_, slots * group_rows_ * state_stride_);
    arena.Request(&zeros_, state_width_);
  }

  // Reads a run's state, or its gradient, from arrays like h and c.
  void LoadState(const Shape& shape, int64_t run, Range rows, int64_t slot,
                 const void* h, const void* c) {
    std::fill_n(zeros_, state_width_, T(0));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      ReadState(shape, run, row, h, c, Carried(slot, row - rows.begin));
    }
  }

  void ReadState(const Shape& shape, int64_t run, int64_t row, const void* h,
                 const void* c, T* state) const {
    const int64_t at = run * shape.batch + row, rest = state_width_ - output_;
    std::copy_n(static_cast<const T*>(h) + at * output_, output_, state);
    std::copy_n(static_cast<const T*>(c) + at * rest, rest, state + output_);
  }

  void StoreState(const Shape& shape, int64_t run, Range rows, int64_t slot,
                  void* h, void* c) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const T* state = Carried(slot, row - rows.begin);
      const int64_t at = run * shape.batch + row, rest = state_width_ - output_;
      std::copy_n(state, output_, static_cast<T*>(h) + at * output_);
      std::copy_n(state + output_, rest, static_cast<T*>(c) + at * rest);
    }
  }

  // Before a chunk's steps: points each entry at its incoming state.
  void Link(const Walk& walk, int64_t slot) {
    const T** link = links_.data();
    for (const Entry& entry : walk.entries()) {
      *link++ = Resolve(entry.link, slot, entry.row - walk.rows().begin);
    }
  }

  // After them: keeps each row's last state for the next chunk.
  void Carry(Team& team, const Walk& walk, int64_t slot) {
    ForEachRow(team, walk.rows().size(), state_width_, [&](int64_t i) {
      const int64_t link = walk.last_link(walk.rows().begin + i);
      if (link == kCarriedState) return;
      std::copy_n(Resolve(link, slot, i), state_width_, Carried(slot, i));
    });
  }

  T* record(int64_t entry) const { return records + entry * stride; }
  T* input(int64_t entry) const { return inputs + entry * input_stride; }

  // Operands of products, for some entries.
  LeftMatrix<T> Field(Range entries, int64_t field) const {
    return {entries.size(), record(entries.begin) + field, stride};
  }
  LeftMatrix<T> Linked(Range entries) const {
    return {entries.size(), nullptr, 0, false, links_.data() + entries.begin};
  }
  ResultMatrix<T> AddTo(Range entries, int64_t field) const {
    return ResultMatrix<T>::Accumulate(record(entries.begin) + field, stride);
  }
  ResultMatrix<T> WriteTo(Range entries, int64_t field,
                          const T* bias = nullptr) const {
    return ResultMatrix<T>::WithBias(record(entries.begin) + field, stride,
                                     bias);
  }
  Block<T> Units(const Record& layout, Range entries, Range units) const {
    return {&layout,        record(entries.begin),         stride,
            entries.size(), links_.data() + entries.begin, units};
  }

  T* records = nullptr;
  int64_t stride = 0;
  // A row of the layer's input for each entry.
  T* inputs = nullptr;
  int64_t input_stride = 0;

 private:
  T* Carried(int64_t slot, int64_t i) const {
    return carried_ + (slot * group_rows_ + i) * state_stride_;
  }
  const T* Resolve(int64_t link, int64_t slot, int64_t i) const {
    if (link == kZeroState) return zeros_;
    return link == kCarriedState ? Carried(slot, i) : record(link);
  }

  int64_t output_ = 0;
  int64_t state_width_ = 0;
  int64_t state_stride_ = 0;
  int64_t group_rows_ = 0;
  T* carried_ = nullptr;
  T* zeros_ = nullptr;
  std::vector<const T*> links_;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_WORKSPACE_H_
