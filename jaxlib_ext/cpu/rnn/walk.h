// Turns lengths, masks and resets into plain lists of the steps to compute, so
// that the arithmetic knows nothing of them and skipped steps cost nothing.

#ifndef JAXLIB_EXT_CPU_RNN_WALK_H_
#define JAXLIB_EXT_CPU_RNN_WALK_H_

#include <cstdint>
#include <vector>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/rnn/plan.h"
#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext::cpu::rnn {

// Where a state comes from, when that is not an entry or a step.
inline constexpr int64_t kZeroState = -1;
inline constexpr int64_t kCarriedState = -2;

// One valid step of one batch row.
struct Entry {
  int64_t row;
  int64_t step;
  // The entry of this chunk that hands it its state, or one of the above.
  int64_t link;
};

// Goes through time for some batch rows, a chunk of entries at a time.
class Walk {
 public:
  enum Purpose { kStates, kGradients };

  // `capacity` is the most entries in a chunk, and at least `rows.size()`.
  // Gradients flow against the direction of the pseudo-layer.
  Walk(const Problem& problem, int64_t pseudo_layer, Purpose purpose,
       Range rows, int64_t capacity);

  // Moves to the next chunk, or returns false. A chunk may have no entries.
  bool Next();

  Range rows() const { return rows_; }
  // By time, then by row.
  const std::vector<Entry>& entries() const { return entries_; }
  // The entries of each time step that has any.
  const std::vector<Range>& steps() const { return steps_; }
  // The link to a row's state at the end of the chunk.
  int64_t last_link(int64_t row) const { return last_[row - rows_.begin]; }

  // The entries of a step whose rows belong to a task. There are none for an
  // index outside steps().
  Range EntriesOfTask(int64_t index, const Grid& grid, int64_t task) const;

 private:
  const Problem& problem_;
  const bool reverse_;
  const bool ascending_;
  const Range rows_;
  const int64_t capacity_;
  int64_t steps_taken_ = 0;
  std::vector<Entry> entries_;
  std::vector<Range> steps_;
  std::vector<int64_t> last_;
};

// The step that handed its state to `step` in the forward pass, or kZeroState,
// or kCarriedState for the initial state.
int64_t PreviousStep(const Problem& problem, int64_t pseudo_layer, int64_t row,
                     int64_t step);

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_WALK_H_
