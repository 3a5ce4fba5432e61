// What the forward and the backward pass have in common.

#ifndef JAXLIB_EXT_CPU_RNN_SHARED_H_
#define JAXLIB_EXT_CPU_RNN_SHARED_H_

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/rnn/cells.h"
#include "jaxlib_ext/cpu/rnn/plan.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/rnn/walk.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/simd/rows.h"

namespace jax_ext::cpu::rnn {

// Collects requests for arrays, then serves them from one Scratch.
template <typename T>
class Arena {
 public:
  // `*array` must stay where it is until Allocate has set it.
  void Request(T** array, int64_t size) {
    requests_.emplace_back(array, size_);
    size_ += RoundUp(size, 64 / sizeof(T));
  }

  [[nodiscard]] bool Allocate() {
    T* base = static_cast<T*>(scratch_.emplace(size_ * sizeof(T)).data());
    if (base == nullptr) return false;
    for (const auto& [array, offset] : requests_) *array = base + offset;
    return true;
  }

 private:
  std::vector<std::pair<T**, int64_t>> requests_;
  int64_t size_ = 0;
  std::optional<Scratch> scratch_;
};

// An odd number of cache lines, so that rows spread over the cache's sets.
template <typename T>
constexpr int64_t PaddedStride(int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(T);
  return (CeilDiv(width, kLine) | 1) * kLine;
}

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
  // One run's part of the saved records.
  static SequenceOf Saved(const Problem& problem, Pointer saved, int64_t run) {
    const Shape& s = problem.shape;
    const int64_t width = Record(s).saved_width;
    return {Advance(saved, problem.dtype, run * s.steps * s.batch * width),
            problem.dtype, width, s.batch * width};
  }

  Pointer At(int64_t row, int64_t step) const {
    return Advance(data, dtype, row * row_stride + step * step_stride);
  }
  Pointer At(const Entry& entry) const { return At(entry.row, entry.step); }
  SequenceOf Shifted(int64_t columns) const {
    return {Advance(data, dtype, columns), dtype, row_stride, step_stride};
  }
};
using Source = SequenceOf<const void*>;
using Sink = SequenceOf<void*>;

// Calls `body(i)` for each i below `count`, where each moves `width` elements.
template <typename Body>
void ForEachRow(Team& team, int64_t count, int64_t width, const Body& body) {
  const int64_t tasks = CopyTasks(count * width, team.size());
  team.ParallelFor(tasks, [&](int64_t task, int) {
    const Range part = Part(count, tasks, task);
    for (int64_t i = part.begin; i < part.end; ++i) body(i);
  });
}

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

// Calls `body(share, rows, team)` for each group of batch rows, where `team` is
// who works on it.
template <typename Body>
void ForEachGroup(Team& team, const Plan& plan, const Body& body) {
  team.ParallelFor(plan.shares.size(), [&](int64_t share, int) {
    Team alone;
    const Range rows = plan.shares[share];
    const int64_t groups = CeilDiv(rows.size(), plan.group_rows);
    for (int64_t group = 0; group < groups; ++group) {
      const Range part = Part(rows.size(), groups, group);
      body(share, Range{rows.begin + part.begin, rows.begin + part.end},
           plan.shares.size() == 1 ? team : alone);
    }
  });
}

// Packs those of `matrices` that have room for it.
template <typename T>
void PackAll(Team& team, std::vector<const RightMatrix<T>*> matrices) {
  const auto unpacked = [](const auto* m) { return m->packed == nullptr; };
  matrices.erase(std::remove_if(matrices.begin(), matrices.end(), unpacked),
                 matrices.end());
  int64_t elements = 0;
  for (const RightMatrix<T>* m : matrices) elements += m->PackedSize();
  const int64_t tasks = CopyTasks(elements, team.size());
  const int64_t grain = TileColumns<T>();
  team.ParallelFor(tasks, [&](int64_t task, int) {
    for (const RightMatrix<T>* m : matrices) {
      Pack(*m, Part(m->columns, tasks, task, grain));
    }
  });
}

// A whole product, shared among the team. `a` is given by its data and stride.
template <typename T>
void MultiplyTogether(Team& team, const LeftMatrix<T>& a,
                      const RightMatrix<T>& b, const ResultMatrix<T>& c) {
  const Grid grid =
      MakeGrid(a.rows, b.columns, b.depth, TileColumns<T>(), team.size());
  team.ParallelFor(grid.tasks(), [&](int64_t task, int) {
    const Range rows = Part(a.rows, grid.row_parts, grid.RowPart(task));
    ResultMatrix<T> part = c;
    part.data += rows.begin * c.stride;
    if (c.init) part.init += rows.begin * c.init_stride;
    Multiply<T>({rows.size(), a.data + rows.begin * a.stride, a.stride}, b,
                grid.Columns(task), part);
  });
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
  void Load(const Problem& p, const Entry& entry, T* to) const {
    const int count = layer == 0 ? 1 : p.shape.directions();
    const int64_t width = p.shape.layer_input(layer) / count;
    for (int i = 0; i < count; ++i) {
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

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_SHARED_H_
