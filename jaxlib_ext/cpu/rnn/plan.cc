#include "jaxlib_ext/cpu/rnn/plan.h"

#include <algorithm>

#include "jaxlib_ext/cpu/simd/gemm.h"

namespace jax_ext::cpu::rnn {
namespace {

// Matrices up to this size stay in any recent core's L2.
constexpr int64_t kCachedWeightBytes = 320 << 10;

// And up to this size in L3.
constexpr int64_t kNearWeightBytes = 4 << 20;

// With this many rows per step, a core computes for longer than larger weights
// take to stream in. Fewer will do where the alternative streams from L3 too.
constexpr int64_t kRowsToHideStreaming = 24;
constexpr int64_t kRowsToHideL3 = 4;

// The most memory for the shares' own copies of the weights' gradients.
constexpr int64_t kMaxGradientCopyBytes = 8 << 20;

// Enough to make the weights' trip from memory cheap, and few enough for the
// chunk's inputs to stay in L2.
constexpr int64_t kChunkEntries = 256;
// With cached weights, the whole chunk can stay in L2 beside them.
constexpr int64_t kSmallChunkEntries = 128;

// Multiplications worth about a microsecond: what handing out a task costs.
constexpr int64_t kMinTaskWork = 40'000;
// Past this, a worker gets several tasks, so that a slow one can be helped.
constexpr int64_t kLongTaskWork = 12 * kMinTaskWork;
constexpr int64_t kMaxTasksPerWorker = 4;

// Loading a weight takes as long as multiplying it with this many rows.
constexpr int64_t kRowsPerLoad = 3;

// The size of one run's matrix for an operand of this width.
int64_t WeightBytes(const Problem& problem, int64_t width) {
  const Shape& s = problem.shape;
  return s.gates() * s.hidden * width * SizeOf(problem.dtype);
}

int64_t NumShares(const Problem& problem, int workers, bool weight_gradients) {
  const Shape& s = problem.shape;
  const int64_t recurrent_bytes = WeightBytes(problem, s.output());
  const int64_t all_bytes = recurrent_bytes + WeightBytes(problem, s.input);
  const double work = static_cast<double>(all_bytes) / SizeOf(problem.dtype) *
                      s.runs() * s.batch * s.steps;
  // Waking a thread takes tens of microseconds.
  if (work < 32 * kMinTaskWork) return 1;
  if (weight_gradients && (workers - 1) * all_bytes > kMaxGradientCopyBytes) {
    return 1;
  }
  if (recurrent_bytes > kCachedWeightBytes) {
    const bool in_l3 = recurrent_bytes <= kNearWeightBytes &&
                       recurrent_bytes > workers * kCachedWeightBytes;
    const int64_t rows = in_l3 ? kRowsToHideL3 : kRowsToHideStreaming;
    return s.batch >= workers * rows ? workers : 1;
  }
  // Rows that share a step share its loads, but only a long step can be split.
  const int64_t step_work =
      recurrent_bytes / SizeOf(problem.dtype) * std::max(s.batch, kRowsPerLoad);
  if (s.batch < workers * kRowsPerLoad && step_work >= workers * kMinTaskWork) {
    return 1;
  }
  return std::min<int64_t>(workers, s.batch);
}

// Cuts the batch so that the shares have about as many valid steps each.
std::vector<Range> BalancedShares(const Problem& problem, int64_t count) {
  const Shape& s = problem.shape;
  if (count == 1) return {{0, s.batch}};
  std::vector<int64_t> before(s.batch + 1, 0);
  for (int64_t row = 0; row < s.batch; ++row) {
    int64_t valid = s.steps;
    if (problem.lengths || problem.mask) {
      for (int64_t t = 0; t < s.steps; ++t) valid -= !problem.IsValid(row, t);
    }
    before[row + 1] = before[row] + valid + 1;
  }
  std::vector<Range> shares;
  for (int64_t i = 1, begin = 0; i <= count; ++i) {
    const int64_t goal = Part(before.back(), count, i - 1).end;
    const int64_t end =
        std::lower_bound(before.begin(), before.end(), goal) - before.begin();
    if (end > begin) shares.push_back({begin, end});
    begin = end;
  }
  return shares;
}

// A step's products have results of these widths, in this order.
StepGrids MakeStepGrids(const Problem& problem, int64_t rows, int64_t first,
                        int64_t second, int workers) {
  const Shape& s = problem.shape;
  // Whole cache lines, so that no two workers write to one.
  const int64_t grain = 64 / SizeOf(problem.dtype);
  return {MakeGrid(rows, first, s.gates() * second, grain, workers),
          s.has_inner_product() ? MakeGrid(rows, second, first, grain, workers)
                                : Grid()};
}

}  // namespace

Plan MakePlan(const Problem& problem, int workers, bool weight_gradients) {
  const Shape& s = problem.shape;
  const int64_t positions = s.batch * s.steps;
  const bool cached =
      WeightBytes(problem, std::max(s.input, s.output())) <= kCachedWeightBytes;
  Plan plan;
  // Packing on the way is cheap from cache, and needs no memory.
  plan.pack_input_weights = positions > (cached ? 4 : 1) * kSmallChunkEntries;
  plan.pack_recurrent_weights = positions > kSmallChunkEntries || s.steps > 2;
  plan.shares = BalancedShares(
      problem, plan.pack_recurrent_weights
                   ? NumShares(problem, workers, weight_gradients)
                   : 1);
  int64_t largest = 1;
  for (const Range& share : plan.shares) {
    largest = std::max(largest, share.size());
  }
  int64_t entries = cached ? kSmallChunkEntries : kChunkEntries;
  // Cached weights cost little to go through again, so there a chunk can stay
  // small beside the saved records and the gradients.
  if (cached && weight_gradients) {
    entries =
        std::min(entries, std::max({positions / 6, largest, entries / 4}));
  }
  plan.group_rows = std::min(largest, entries);
  plan.chunk_entries =
      std::min(entries, plan.group_rows * std::max<int64_t>(s.steps, 1));
  return plan;
}

Grid MakeGrid(int64_t rows, int64_t columns, int64_t depth, int64_t grain,
              int workers) {
  const int64_t work = std::max(rows, kRowsPerLoad) * columns * depth;
  int64_t tasks = std::clamp<int64_t>(work / kMinTaskWork, 1, workers);
  if (workers > 1) {
    tasks *= std::clamp<int64_t>(work / workers / kLongTaskWork, 1,
                                 kMaxTasksPerWorker);
  }
  const int64_t grains = CeilDiv(columns, grain);
  const int64_t most_row_parts = CeilDiv(rows, kTileRows);
  // Rows are cut too only where that evens the parts out by an eighth or more.
  Grid best = {1, 1, columns, grain};
  int64_t best_time = INT64_MAX;
  for (int64_t row_parts = 1; row_parts <= std::min(tasks, most_row_parts);
       row_parts *= 2) {
    const int64_t column_parts = std::min(grains, tasks / row_parts);
    const int64_t time = CeilDiv(row_parts * column_parts, workers) *
                         CeilDiv(grains, column_parts) *
                         CeilDiv(rows, row_parts);
    if (time < best_time - best_time / 8) {
      best = {row_parts, column_parts, columns, grain};
      best_time = time;
    }
  }
  return best;
}

StepGrids ForwardGrids(const Problem& problem, int64_t rows, int workers) {
  const Shape& s = problem.shape;
  return MakeStepGrids(problem, rows, s.hidden, s.output(), workers);
}

StepGrids BackwardGrids(const Problem& problem, int64_t rows, int workers) {
  const Shape& s = problem.shape;
  return MakeStepGrids(problem, rows, s.output(), s.hidden, workers);
}

int64_t MaxTasks(int workers) { return workers * kMaxTasksPerWorker; }

int64_t WeightSumTasks(const Shape& shape, int64_t input, int64_t entries,
                       int workers) {
  // As a single row, so that only the gates' sums are cut.
  const int64_t work = entries * (input + shape.output()) / kRowsPerLoad;
  return MakeGrid(1, shape.gates() * shape.hidden, work, kTileRows, workers)
      .tasks();
}

int64_t CopyTasks(int64_t elements, int workers) {
  // Copying an element takes about as long as eight multiplications.
  return std::clamp<int64_t>(elements * 8 / kMinTaskWork, 1, workers);
}

}  // namespace jax_ext::cpu::rnn
