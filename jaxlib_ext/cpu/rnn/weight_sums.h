// Sums the gradients of one run's weights over chunks, and then over shares.

#ifndef JAXLIB_EXT_CPU_RNN_WEIGHT_SUMS_H_
#define JAXLIB_EXT_CPU_RNN_WEIGHT_SUMS_H_

#include <algorithm>
#include <array>
#include <vector>

#include "jaxlib_ext/cpu/rnn/workspace.h"
#include "jaxlib_ext/cpu/simd/rows.h"

namespace jax_ext::cpu::rnn {

template <typename T>
class WeightSums {
 public:
  WeightSums(const Problem& problem, const Plan& plan)
      : p_(problem),
        s_(problem.shape),
        r_(s_),
        chunk_entries_(plan.chunk_entries),
        shares_(plan.shares.size()) {}

  void Request(Arena<T>& arena) {
    const int64_t widest = std::max(s_.input, s_.layer_input(s_.layers - 1));
    const std::array<int64_t, kArrays> sizes = Sizes(widest);
    const int64_t widths[] = {widest, s_.output(), HasThird() ? s_.hidden : 0};
    for (Share& share : shares_) {
      for (int i = 0; i < kArrays; ++i) {
        if (!WritesResult(share)) arena.Request(&share.sums[i], sizes[i]);
      }
      for (int i = 0; i < 3; ++i) {
        const RightMatrix<T> largest = {nullptr, p_.dtype, chunk_entries_,
                                        widths[i]};
        arena.Request(&share.packed[i], largest.PackedSize());
      }
    }
  }

  void Begin(int64_t run, const WeightGradients& to) {
    input_ = s_.layer_input(run / s_.directions());
    results_ = {to.ih, to.hh, to.bias_ih, to.bias_hh, to.hr};
    const std::array<int64_t, kArrays> sizes = Sizes(input_);
    for (int i = 0; i < kArrays; ++i) {
      AdviseHugePages(results_[i], sizes[i] * SizeOf(p_.weight_dtype));
      if (WritesResult(shares_[0])) {
        shares_[0].sums[i] = static_cast<T*>(results_[i]);
      }
    }
    for (Share& share : shares_) share.started = false;
  }

  // Adds the first `entries` records and inputs of `work`.
  void Add(Team& team, int64_t index, const Workspace<T>& work,
           int64_t entries) {
    Share& share = shares_[index];
    const auto right = [&](int i, const T* data, int64_t stride,
                           int64_t width) {
      return RightMatrix<T>{data,   p_.dtype, entries,        width,
                            stride, false,    share.packed[i]};
    };
    const int64_t hidden = s_.hidden, sums = s_.gates() * hidden;
    const RightMatrix<T> x = right(0, work.inputs, work.input_stride, input_);
    const RightMatrix<T> h =
        right(1, work.records + r_.previous, work.stride, s_.output());
    const RightMatrix<T> extra =
        right(2, work.records + r_.extra, work.stride, HasThird() ? hidden : 0);
    PackAll<T>(team, {&x, &h, &extra});

    T* const* to = share.sums.data();
    const int64_t main = s_.is_gru() ? 2 * hidden : sums;
    std::vector<Product> products = {
        {r_.gates, sums, &x, to[kIh], to[kBiasIh]},
        {r_.gates, main, &h, to[kHh], to[kBiasHh]}};
    if (s_.is_gru()) {
      const bool after = s_.cell == Cell::kGru;
      products.push_back({after ? r_.extra : r_.gate(2), hidden,
                          after ? &h : &extra, to[kHh] + main * hidden,
                          HasBias() ? to[kBiasHh] + main : nullptr});
    } else if (s_.projection > 0) {
      products.push_back({r_.dy, s_.projection, &extra, to[kHr], nullptr});
    }
    const int64_t tasks =
        MakeGrid(input_ + s_.output(), sums, entries, kTileRows, team.size())
            .column_parts;
    team.ParallelFor(tasks, [&](int64_t task, int) {
      for (const Product& product : products) {
        AddRowsOf(product, Part(product.rows, tasks, task, kTileRows), work,
                  share.started);
      }
    });
    share.started = true;
  }

  // Writes the results, adding the shares in a fixed order.
  void Finish(Team& team) {
    const std::array<int64_t, kArrays> sizes = Sizes(input_);
    const Share& first = shares_[0];
    const int64_t tasks = CopyTasks(sizes[kIh] + sizes[kHh], team.size());
    team.ParallelFor(tasks, [&](int64_t task, int) {
      for (int i = 0; i < kArrays; ++i) {
        const Range part = Part(sizes[i], tasks, task, 64);
        if (part.size() == 0) continue;
        T* total = first.sums[i] + part.begin;
        if (!first.started) std::fill_n(total, part.size(), T(0));
        for (const Share& share : shares_) {
          if (&share == &first || !share.started) continue;
          AddRows(share.sums[i] + part.begin, 1, 0, part.size(), total);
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

  struct Share {
    std::array<T*, kArrays> sums = {};
    T* packed[3] = {};  // A chunk's inputs, previous h and `extra`.
    bool started = false;
  };

  // weights += transpose(field) * right, and bias += the field's sum.
  struct Product {
    int64_t field;
    int64_t rows;
    const RightMatrix<T>* right;
    T* weights;
    T* bias;
  };

  void AddRowsOf(const Product& product, Range rows, const Workspace<T>& work,
                 bool started) const {
    const RightMatrix<T>& right = *product.right;
    const T* field = work.records + product.field + rows.begin;
    T* to = product.weights + rows.begin * right.columns;
    Multiply<T>({rows.size(), field, work.stride, /*transposed=*/true}, right,
                {0, right.columns},
                started ? ResultMatrix<T>::Accumulate(to, right.columns)
                        : ResultMatrix<T>::Overwrite(to, right.columns));
    if (HasBias() && product.bias) {
      T* bias = product.bias + rows.begin;
      if (!started) std::fill_n(bias, rows.size(), T(0));
      AddRows(field, right.depth, work.stride, rows.size(), bias);
    }
  }

  bool HasBias() const { return p_.weights[0].bias_ih != nullptr; }
  bool HasThird() const {
    return s_.projection > 0 || s_.cell == Cell::kGruResetBefore;
  }
  // The first share sums straight into the results, if their dtype allows.
  bool WritesResult(const Share& share) const {
    return &share == shares_.data() && p_.weight_dtype == p_.dtype;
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
  std::vector<Share> shares_;
  int64_t input_ = 0;
  std::array<void*, kArrays> results_ = {};
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_WEIGHT_SUMS_H_
