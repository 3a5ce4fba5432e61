#ifndef JAXLIB_EXT_CPU_RNN_STATES_H_
#define JAXLIB_EXT_CPU_RNN_STATES_H_

#include <algorithm>
#include <cassert>
#include <vector>

#include "jaxlib_ext/cpu/rnn/arena.h"
#include "jaxlib_ext/cpu/rnn/loops.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/rnn/walk.h"

namespace jax_ext::cpu::rnn {

// One pseudo-layer's states, or their gradients, for a group of rows between
// chunks.
template <typename T>
class States {
 public:
  void Request(Arena<T>& arena, const Shape& shape, const WorkPlan& plan) {
    batch_ = shape.batch;
    h_width_ = shape.output();
    width_ = Record(shape).state_width();
    arena.Request(&carried_, plan.group_rows, width_);
    arena.Request(&zeros_, width_);
  }

  // From and to arrays like h and c.
  void Load(int64_t pseudo_layer, Range rows, const void* h, const void* c) {
    pseudo_layer_ = pseudo_layer;
    rows_ = rows;
    std::fill_n(zeros_, width_, T(0));
    ForEachPart(
        static_cast<const T*>(h), static_cast<const T*>(c),
        [](T* own, const T* given, int64_t n) { std::copy_n(given, n, own); });
  }
  void Store(void* h, void* c) const {
    ForEachPart(
        static_cast<T*>(h), static_cast<T*>(c),
        [](const T* own, T* given, int64_t n) { std::copy_n(own, n, given); });
  }

  // The state for kZeroState or kCarriedState.
  const T* Outside(int64_t link, int64_t row) const {
    assert(rows_.begin <= row && row < rows_.end);
    return link == kZeroState ? zeros_ : carried_[row - rows_.begin];
  }

  // Before a chunk's steps: points each entry at its incoming state.
  template <typename Records>
  void Link(const Walk& walk, const Records& records, const T** links) const {
    for (const Entry& entry : walk.entries()) {
      *links++ =
          entry.link < 0 ? Outside(entry.link, entry.row) : records[entry.link];
    }
  }

  // After them: keeps each row's last state for the next chunk.
  template <typename Records>
  void Carry(Team& team, const Walk& walk, const Records& records) {
    ForEachRow(team, rows_.size(), width_, [&](int64_t i) {
      const int64_t link = walk.last_link(rows_.begin + i);
      if (link == kCarriedState) return;
      std::copy_n(link == kZeroState ? zeros_ : records[link], width_,
                  carried_[i]);
    });
  }

 private:
  // Calls `body(own, given, width)` for the h and the c of each row.
  template <typename Pointer, typename Body>
  void ForEachPart(Pointer h, Pointer c, const Body& body) const {
    const int64_t c_width = width_ - h_width_;
    for (int64_t i = 0; i < rows_.size(); ++i) {
      const int64_t at = pseudo_layer_ * batch_ + rows_.begin + i;
      body(carried_[i], h + at * h_width_, h_width_);
      body(carried_[i] + h_width_, c + at * c_width, c_width);
    }
  }

  int64_t batch_ = 0;
  int64_t h_width_ = 0;
  int64_t width_ = 0;
  int64_t pseudo_layer_ = 0;
  Range rows_;
  Table<T> carried_;
  T* zeros_ = nullptr;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_STATES_H_
