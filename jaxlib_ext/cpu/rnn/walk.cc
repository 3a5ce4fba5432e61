#include "jaxlib_ext/cpu/rnn/walk.h"

#include <algorithm>
#include <cassert>

namespace jax_ext::cpu::rnn {

Walk::Walk(const Problem& problem, int64_t pseudo_layer, Purpose purpose,
           Range rows, int64_t capacity)
    : problem_(problem),
      reverse_(problem.shape.is_reverse(pseudo_layer)),
      ascending_(reverse_ == (purpose == kGradients)),
      rows_(rows),
      capacity_(capacity),
      last_(rows.size()) {
  assert(rows.size() <= capacity && rows.end <= problem.shape.batch);
  entries_.reserve(capacity);
}

bool Walk::Next() {
  const int64_t total = problem_.shape.steps;
  if (steps_taken_ == total) return false;
  entries_.clear();
  steps_.clear();
  std::fill(last_.begin(), last_.end(), kCarriedState);
  for (int64_t size = 0;
       steps_taken_ < total && size + rows_.size() <= capacity_;
       ++steps_taken_) {
    const int64_t step = ascending_ ? steps_taken_ : total - 1 - steps_taken_;
    const int64_t first = size;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      int64_t& link = last_[row - rows_.begin];
      // A reverse pseudo-layer ends at step 0 without crossing the boundary
      // before it.
      const bool boundary =
          problem_.HasBoundaryBefore(row, step) && (step > 0 || !reverse_);
      if (boundary && ascending_) link = kZeroState;
      if (problem_.IsValid(row, step)) {
        entries_.push_back({row, step, link});
        link = size++;
      }
      if (boundary && !ascending_) link = kZeroState;
    }
    if (size > first) steps_.push_back({first, size});
  }
  return true;
}

Range Walk::EntriesOfTask(int64_t index, const Grid& grid, int64_t task) const {
  if (index < 0 || index >= static_cast<int64_t>(steps_.size())) return {};
  const Range step = steps_[index];
  if (grid.row_parts == 1) return step;
  const auto first_from = [&](int64_t offset) {
    const auto is_before = [&](const Entry& entry) {
      return entry.row < rows_.begin + offset;
    };
    return std::partition_point(entries_.begin() + step.begin,
                                entries_.begin() + step.end, is_before) -
           entries_.begin();
  };
  const Range part = Part(rows_.size(), grid.row_parts, grid.RowPart(task));
  return {first_from(part.begin), first_from(part.end)};
}

int64_t PreviousStep(const Problem& problem, int64_t pseudo_layer, int64_t row,
                     int64_t step) {
  if (problem.shape.is_reverse(pseudo_layer)) {
    while (++step < problem.shape.steps && problem.InRow(row, step)) {
      if (problem.HasBoundaryBefore(row, step)) return kZeroState;
      if (problem.IsValid(row, step)) return step;
    }
    return kCarriedState;
  }
  while (!problem.HasBoundaryBefore(row, step)) {
    if (--step < 0) return kCarriedState;
    if (problem.IsValid(row, step)) return step;
  }
  return kZeroState;
}

}  // namespace jax_ext::cpu::rnn
