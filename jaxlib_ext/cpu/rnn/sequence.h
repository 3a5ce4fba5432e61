// Views of the arrays that span all steps: x, y and the saved records.

#ifndef JAXLIB_EXT_CPU_RNN_SEQUENCE_H_
#define JAXLIB_EXT_CPU_RNN_SEQUENCE_H_

#include <algorithm>
#include <cstring>
#include <vector>

#include "jaxlib_ext/cpu/rnn/loops.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/rnn/walk.h"
#include "jaxlib_ext/cpu/simd/rows.h"

namespace jax_ext::cpu::rnn {

// An array with a row of elements for each step of each batch row.
template <typename Pointer>
struct SequenceOf {
  Pointer data = nullptr;
  DType dtype = DType::kF32;
  int64_t row_stride = 0;
  int64_t step_stride = 0;

  // Laid out like x.
  static SequenceOf Dense(const Shape& shape, Pointer data, DType dtype,
                          int64_t width) {
    return {data, dtype, shape.index(1, 0) * width, shape.index(0, 1) * width};
  }
  // One pseudo-layer's part of the saved records.
  static SequenceOf Saved(const Problem& problem, Pointer saved,
                          int64_t pseudo_layer) {
    const Shape& s = problem.shape;
    const int64_t width = Record(s).saved_width;
    return {
        Advance(saved, problem.dtype, pseudo_layer * s.steps * s.batch * width),
        problem.dtype, width, s.batch * width};
  }

  Pointer At(int64_t row, int64_t step) const {
    return Advance(data, dtype, row * row_stride + step * step_stride);
  }
  Pointer At(const Entry& entry) const { return At(entry.row, entry.step); }
  // While copying row `i`, prefetch a later row: a walk's rows lie far apart.
  void PrefetchAfter(const std::vector<Entry>& entries, size_t i,
                     int64_t width) const {
    constexpr size_t kRowsAhead = 6;
    constexpr int64_t kMaxBytes = 512;
    if (i + kRowsAhead >= entries.size()) return;
    const char* row = static_cast<const char*>(At(entries[i + kRowsAhead]));
    const int64_t bytes = std::min(width * SizeOf(dtype), kMaxBytes);
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at);
  }
  SequenceOf Shifted(int64_t columns) const {
    return {data ? Advance(data, dtype, columns) : data, dtype, row_stride,
            step_stride};
  }
};
using Source = SequenceOf<const void*>;
using Sink = SequenceOf<void*>;

// Skipped steps have no entries, so nothing else writes their rows.
inline void ZeroSkippedSteps(Team& team, const Problem& problem,
                             const Sink& sink, int64_t width) {
  if (problem.lengths == nullptr && problem.mask == nullptr) return;
  const Shape& s = problem.shape;
  ForEachRow(team, s.batch, s.steps * width, [&](int64_t row) {
    for (int64_t step = 0; step < s.steps; ++step) {
      if (problem.IsValid(row, step)) continue;
      std::memset(sink.At(row, step), 0, width * SizeOf(sink.dtype));
    }
  });
}

// Where a layer's input lies: x, or each direction of the layer below.
struct LayerInput {
  int64_t layer;
  Source parts[2];

  static LayerInput X(const Problem& p) {
    return {0, {Source::Dense(p.shape, p.x, p.x_dtype, p.shape.input)}};
  }
  static LayerInput Saved(const Problem& p, const void* saved, int64_t layer) {
    if (layer == 0) return X(p);
    const int directions = p.shape.directions();
    return {layer,
            {Source::Saved(p, saved, (layer - 1) * directions),
             Source::Saved(p, saved, layer * directions - 1)}};
  }

  template <typename T>
  void Load(const Problem& p, const std::vector<Entry>& entries, int64_t index,
            T* to) const {
    const Entry& entry = entries[index];
    const int count = layer == 0 ? 1 : p.shape.directions();
    const int64_t width = p.shape.layer_input(layer) / count;
    for (int i = 0; i < count; ++i) {
      parts[i].PrefetchAfter(entries, index, width);
      LoadRow(parts[i].At(entry), parts[i].dtype, width, to + i * width);
    }
    if (layer > 0) Drop(p, layer - 1, entry, {0, count * width}, to);
  }

  // Applies dropout to `row`, which is `columns` of the output of `layer`.
  template <typename T>
  static void Drop(const Problem& p, int64_t layer, const Entry& entry,
                   Range columns, T* row) {
    if (const uint8_t* keep = p.Keep(layer, entry.row, entry.step)) {
      ScaleOrDrop<T>(keep + columns.begin, p.keep_scale, columns.size(), row);
    }
  }
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_SEQUENCE_H_
