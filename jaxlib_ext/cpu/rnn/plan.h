// How the work is divided among threads. It depends on the problem, the caches
// and the number of workers, never on timing, so equal calls give equal bits.

#ifndef JAXLIB_EXT_CPU_RNN_PLAN_H_
#define JAXLIB_EXT_CPU_RNN_PLAN_H_

#include <cstdint>
#include <vector>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/machine.h"
#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext::cpu::rnn {

// The workers number at most `slices.size() * stations * team_size`.
struct WorkPlan {
  // Parts of the batch that go through all of time with no synchronisation.
  std::vector<Range> slices;
  // How many pseudo-layers of a slice go side by side: a layer's two
  // directions, or parts of a stack, each a chunk behind the one below.
  // Backward it is 1.
  int stations = 1;
  // The workers that split each step of one station.
  int team_size = 1;
  // A slice is walked in groups of at most this many rows.
  int64_t group_rows;
  // The most entries in a chunk. The products that do not depend on the state
  // are done for a chunk at a time.
  int64_t chunk_entries;
  // Whether the weights are used often enough to be packed beforehand.
  bool pack_input_weights;
  bool pack_recurrent_weights;
  // Whether half-precision weights stay so when they are packed.
  bool keep_half;
  // Whether the call is long enough to wake helpers for.
  bool is_parallel;
  // Whether workers meet every few microseconds.
  bool short_steps;
};

enum class Job {
  kForward,
  kBackward,
  // Then each slice needs its own copy of the weights' gradients.
  kBackwardWithWeights,
};

bool IsWorthThreads(const Shape& shape, int64_t networks = 1);

WorkPlan MakePlan(const Problem& problem, Job job, int workers,
                  const CacheSizes& caches = MachineCaches());

// A product's result, cut into one rectangle per task.
struct Grid {
  int64_t row_parts = 0;
  int64_t column_parts = 0;
  int64_t columns = 0;
  int64_t grain = 1;

  int64_t tasks() const { return row_parts * column_parts; }
  int64_t RowPart(int64_t task) const { return task % row_parts; }
  int64_t ColumnPart(int64_t task) const { return task / row_parts; }
  Range Columns(int64_t task) const {
    return Part(columns, column_parts, ColumnPart(task), grain);
  }
};

// Cuts by columns first, at multiples of `grain`, so that each worker reads its
// own part of the weights. `depth` is the multiplications per element.
Grid MakeGrid(int64_t rows, int64_t columns, int64_t depth, int64_t grain,
              int workers);

// The tasks of a step of about `rows` rows. The second grid has none unless the
// cell has an inner product.
struct StepGrids {
  Grid first;
  Grid second;
};
StepGrids ForwardGrids(const Problem& problem, int64_t rows, int workers);
StepGrids BackwardGrids(const Problem& problem, int64_t rows, int workers);

// The most parts that a grid has.
int64_t MaxTasks(int workers);

// The number of tasks for the weights' gradients over a chunk.
int64_t WeightSumTasks(const Shape& shape, int64_t input, int64_t entries,
                       int workers);

// The number of tasks for copying about `elements` elements.
int64_t CopyTasks(int64_t elements, int workers);

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_PLAN_H_
