// Sums the gradients of one pseudo-layer's weights over chunks, and then over
// slices.

#ifndef JAXLIB_EXT_CPU_RNN_WEIGHT_SUMS_H_
#define JAXLIB_EXT_CPU_RNN_WEIGHT_SUMS_H_

#include <algorithm>
#include <array>
#include <vector>

#include "jaxlib_ext/cpu/rnn/arena.h"
#include "jaxlib_ext/cpu/rnn/loops.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/simd/rows.h"

namespace jax_ext::cpu::rnn {

template <typename T>
class WeightSums {
 public:
  // What the backward steps leave for each entry of a chunk.
  struct Chunk {
    int64_t entries;
    Table<T> records;
    Table<T> inputs;
    const T* const* previous;
  };

  WeightSums(const Problem& problem, const WorkPlan& plan)
      : p_(problem),
        s_(problem.shape),
        r_(s_),
        chunk_entries_(plan.chunk_entries),
        slices_(plan.slices.size()) {}

  void Request(Arena<T>& arena, int team_size) {
    const std::array<int64_t, kArrays> sizes = Sizes(s_.widest_input());
    const int64_t widths[] = {s_.widest_input(), s_.output(),
                              s_.has_inner_product() ? s_.hidden : 0};
    for (Slice& slice : slices_) {
      for (int i = 0; i < kArrays; ++i) {
        if (!WritesResult(slice)) arena.Request(&slice.sums[i], sizes[i]);
      }
      for (int i = 0; i < 3; ++i) {
        const auto largest = RightMatrix<T>::Straight(
            nullptr, p_.dtype, chunk_entries_, widths[i], 0);
        arena.Request(&slice.packed[i], largest.PackedSize());
      }
      slice.transposed.resize(team_size);
      for (Table<T>& table : slice.transposed) {
        arena.Request(&table, kBlockRows, chunk_entries_);
      }
    }
  }

  void Begin(int64_t pseudo_layer, const WeightGradients& to) {
    input_ = s_.layer_input(pseudo_layer / s_.directions());
    results_ = {to.ih, to.hh, to.bias_ih, to.bias_hh, to.hr};
    const std::array<int64_t, kArrays> sizes = Sizes(input_);
    for (int i = 0; i < kArrays; ++i) {
      AdviseHugePages(results_[i], sizes[i] * SizeOf(p_.weight_dtype));
      if (WritesResult(slices_[0])) {
        slices_[0].sums[i] = static_cast<T*>(results_[i]);
      }
    }
    for (Slice& slice : slices_) slice.started = false;
  }

  void Add(Team& team, int64_t index, const Chunk& chunk) {
    Slice& slice = slices_[index];
    std::vector<const RightMatrix<T>*> to_pack;
    const auto describe = [&](RightMatrix<T>& matrix, Table<T> rows,
                              int64_t width) {
      matrix = RightMatrix<T>::Straight(rows.data, p_.dtype, chunk.entries,
                                        width, rows.stride);
      matrix.packed = slice.packed[to_pack.size()];
      to_pack.push_back(&matrix);
    };
    RightMatrix<T> x, h, inner;
    describe(x, chunk.inputs, input_);
    describe(h, {}, s_.output());
    h.row_pointers = chunk.previous;
    if (s_.has_inner_product()) {
      describe(inner, chunk.records.From(0, r_.inner_operand()), s_.hidden);
    }
    PackAll(team, to_pack);

    const int64_t hidden = s_.hidden, sums = s_.gates() * hidden;
    const int64_t main = s_.is_gru() ? 2 * hidden : sums;
    const auto target = [&](const RightMatrix<T>& right, int weight, int bias,
                            int64_t row) {
      return Target{&right,
                    {slice.sums[weight] + row * right.columns, right.columns},
                    HasBias() ? slice.sums[bias] + row : nullptr};
    };
    std::vector<Field> fields = {
        {r_.gates,
         main,
         {target(x, kIh, kBiasIh, 0), target(h, kHh, kBiasHh, 0)}}};
    if (s_.cell == Cell::kGru) {
      fields.push_back({r_.gate(2), hidden, {target(x, kIh, kBiasIh, main)}});
      fields.push_back(
          {r_.candidate_from_h(), hidden, {target(h, kHh, kBiasHh, main)}});
    } else if (s_.cell == Cell::kGruResetBefore) {
      fields.push_back(
          {r_.gate(2),
           hidden,
           {target(x, kIh, kBiasIh, main), target(inner, kHh, kBiasHh, main)}});
    } else if (s_.projection > 0) {
      fields.push_back(
          {r_.dy, s_.projection, {{&inner, {slice.sums[kHr], hidden}}}});
    }
    const int64_t tasks =
        WeightSumTasks(s_, input_, chunk.entries, team.size());
    team.ParallelFor(tasks, [&](int64_t task, int worker) {
      for (const Field& field : fields) {
        const Range rows = Part(field.width, tasks, task, kTileRows);
        for (int64_t first = rows.begin; first < rows.end;
             first += kBlockRows) {
          AddBlock(chunk, field,
                   {first, std::min(first + kBlockRows, rows.end)},
                   slice.transposed[worker], slice.started);
        }
      }
    });
    slice.started = true;
  }

  // Writes the results, adding the slices in a fixed order.
  void Finish(Team& team) {
    const std::array<int64_t, kArrays> sizes = Sizes(input_);
    const Slice& first = slices_[0];
    const int64_t tasks = CopyTasks(sizes[kIh] + sizes[kHh], team.size());
    team.ParallelFor(tasks, [&](int64_t task, int) {
      for (int i = 0; i < kArrays; ++i) {
        const Range part = Part(sizes[i], tasks, task, 64);
        if (part.size() == 0) continue;
        T* total = first.sums[i] + part.begin;
        if (!first.started) std::fill_n(total, part.size(), T(0));
        for (const Slice& slice : slices_) {
          if (&slice == &first || !slice.started) continue;
          AddRows(slice.sums[i] + part.begin, 1, 0, part.size(), total);
        }
        if (!WritesResult(first)) {
          StoreRow(total, part.size(),
                   Advance(results_[i], p_.weight_dtype, part.begin),
                   p_.weight_dtype);
        }
      }
    });
  }

 private:
  enum { kIh, kHh, kBiasIh, kBiasHh, kHr, kArrays };

  // The rows of a weight's gradient whose operand is transposed at a time.
  static constexpr int64_t kBlockRows = 16 * kTileRows;

  struct Slice {
    std::array<T*, kArrays> sums = {};
    T* packed[3] = {};  // A chunk's inputs, previous h and inner operands.
    std::vector<Table<T>> transposed;  // By worker.
    bool started = false;
  };

  // weights += transpose(field) * right, and bias += the field's sum.
  struct Target {
    const RightMatrix<T>* right = nullptr;
    Table<T> weights;
    T* bias = nullptr;
  };
  struct Field {
    int64_t offset;
    int64_t width;
    Target targets[2];
  };

  static void AddBlock(const Chunk& chunk, const Field& field, Range rows,
                       Table<T> transposed, bool started) {
    const Table<T> from = chunk.records.From(0, field.offset + rows.begin);
    Transpose(from.data, from.stride, chunk.entries, rows.size(),
              transposed.data, transposed.stride);
    T total[kBlockRows] = {};
    if (field.targets[0].bias) {
      AddRows(from.data, chunk.entries, from.stride, rows.size(), total);
    }
    for (const Target& target : field.targets) {
      if (target.right == nullptr) continue;
      const Table<T> to = target.weights.From(rows.begin);
      Multiply(LeftMatrix<T>::Dense(rows.size(), transposed), *target.right,
               {0, target.right->columns},
               started ? ResultMatrix<T>::Accumulate(to)
                       : ResultMatrix<T>::Overwrite(to));
      if (target.bias == nullptr) continue;
      if (!started) std::fill_n(target.bias + rows.begin, rows.size(), T(0));
      AddRows(total, 1, 0, rows.size(), target.bias + rows.begin);
    }
  }

  bool HasBias() const { return p_.weights[0].bias_ih != nullptr; }

  // The first slice sums straight into the results, if their dtype allows.
  bool WritesResult(const Slice& slice) const {
    return &slice == slices_.data() && p_.weight_dtype == p_.dtype;
  }
  std::array<int64_t, kArrays> Sizes(int64_t input) const {
    const int64_t sums = s_.gates() * s_.hidden, bias = HasBias() ? sums : 0;
    return {sums * input, sums * s_.output(), bias, bias,
            s_.projection * s_.hidden};
  }

  const Problem& p_;
  const Shape& s_;
  const Record r_;
  const int64_t chunk_entries_;
  std::vector<Slice> slices_;
  int64_t input_ = 0;
  std::array<void*, kArrays> results_ = {};
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_WEIGHT_SUMS_H_
