#include "jaxlib_ext/cpu/rnn/plan.h"

#include <algorithm>

#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/simd/gemm.h"

namespace jax_ext::cpu::rnn {
namespace {

// Larger weights come too slowly from any L3 for a few rows to hide it.
constexpr int64_t kMaxNearWeightBytes = 4 << 20;

// With this many rows per step, a core computes for longer than larger weights
// take to stream in. Fewer will do where the alternative streams from L3 too.
constexpr int64_t kRowsToHideStreaming = 24;
constexpr int64_t kRowsToHideL3 = 4;

// Below this many rows, a slice is bound by loading the weights.
constexpr int64_t kRowsToHideL2 = 12;

// The slices' copies of the weights' gradients may take this much memory, or
// half as much as the saved records.
constexpr int64_t kGradientCopyBytes = 8 << 20;

// Enough to make the weights' trip from memory cheap, and few enough for the
// chunk's inputs to stay in L2.
constexpr int64_t kChunkEntries = 256;
// With cached weights, the whole chunk can stay in L2 beside them.
constexpr int64_t kSmallChunkEntries = 128;

// Multiplications worth about a microsecond: what handing out a task costs.
constexpr int64_t kMinTaskWork = 40'000;
// A task this long loses little to the meeting at its end.
constexpr int64_t kAmpleTaskWork = 4 * kMinTaskWork;
// Past this, a worker gets several tasks, so that a slow one can be helped.
constexpr int64_t kLongTaskWork = 12 * kMinTaskWork;
constexpr int64_t kMaxTasksPerWorker = 4;

// A pipeline fills and drains, so each station should get this many chunks, of
// this many steps at least.
constexpr int64_t kChunksPerStation = 4;
constexpr int64_t kMinPipelinedSteps = 4;

// Loading a weight takes as long as multiplying it with this many rows.
constexpr int64_t kRowsPerLoad = 3;

// The size of one pseudo-layer's matrix for an operand of this width.
int64_t WeightBytes(const Problem& problem, int64_t width) {
  const Shape& s = problem.shape;
  return s.gates() * s.hidden * width * SizeOf(problem.dtype);
}

// Matrices up to this size stay in a core's L2, beside a chunk's arrays.
int64_t CachedBytes(const CacheSizes& caches) {
  return caches.l2_bytes * 5 / 8;
}

// In multiplications, with the time of loading counted as some.
int64_t StepWork(const Problem& problem, int64_t rows) {
  const Shape& s = problem.shape;
  return s.gates() * s.hidden * s.output() * std::max(rows, kRowsPerLoad);
}

int64_t MaxGradientCopies(const Problem& problem) {
  const Shape& s = problem.shape;
  const int64_t saved = s.pseudo_layers() * s.batch * s.steps *
                        Record(s).saved_width * SizeOf(problem.dtype);
  return 1 + std::max(kGradientCopyBytes, saved / 2) /
                 WeightBytes(problem, s.widest_input() + s.output());
}

// Returns the largest divisor of `workers` up to `most`, unless that would be
// far below what leaves a few workers idle.
int64_t TeamsAmong(int workers, int64_t most) {
  const int64_t size = CeilDiv(workers, std::clamp<int64_t>(most, 1, workers));
  for (int64_t larger = size; larger < 2 * size; ++larger) {
    if (workers % larger == 0) return workers / larger;
  }
  return workers / size;
}

int64_t NumSlices(const Problem& problem, int workers,
                  const CacheSizes& caches) {
  const Shape& s = problem.shape;
  const int64_t bytes = WeightBytes(problem, s.output());
  if (const int64_t cached = CachedBytes(caches); bytes > cached) {
    if (s.batch >= workers * kRowsToHideStreaming) return workers;
    // Teams that are just large enough to hold the weights in their L2s.
    if (const int64_t teams = workers / CeilDiv(bytes, cached); teams > 0) {
      return TeamsAmong(workers, std::min(teams, s.batch / kRowsToHideL2));
    }
    const bool in_l3 =
        bytes <= std::min(kMaxNearWeightBytes, caches.l3_bytes / 8);
    return in_l3 && s.batch >= workers * kRowsToHideL3 ? workers : 1;
  }
  // With few rows per worker, split each step by units, if it is large enough.
  const int64_t team_size = StepWork(problem, 1) / kMinTaskWork;
  if (s.batch < workers * kRowsPerLoad && team_size > 1) {
    return TeamsAmong(workers, std::max<int64_t>(s.batch / kRowsPerLoad,
                                                 workers / team_size));
  }
  return workers;
}

// Whether a layer's two directions should each get half of the workers.
bool SplitsDirections(const Problem& problem, int workers,
                      const CacheSizes& caches) {
  const Shape& s = problem.shape;
  const int64_t cores =
      CeilDiv(WeightBytes(problem, s.output()), CachedBytes(caches));
  const bool needs_all_caches = cores > workers / 2 && cores <= workers;
  return s.bidirectional && workers % 2 == 0 && !needs_all_caches &&
         s.batch < workers * kRowsToHideL2;
}

// The stations of a stack, for a slice whose steps are too short for its
// workers.
int PipelineStations(const Problem& problem, int64_t rows, int workers) {
  const Shape& s = problem.shape;
  const int64_t team_size =
      std::max<int64_t>(StepWork(problem, rows) / kAmpleTaskWork, 1);
  const int64_t stations =
      std::min({s.layers, workers / team_size,
                s.steps / (kChunksPerStation * kMinPipelinedSteps)});
  return std::max<int64_t>(stations, 1);
}

// Cuts the batch so that the slices have about as many valid steps each.
std::vector<Range> BalancedSlices(const Problem& problem, int64_t count) {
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
  std::vector<Range> slices;
  for (int64_t i = 1, begin = 0; i <= count; ++i) {
    const int64_t goal = Part(before.back(), count, i - 1).end;
    const int64_t end =
        std::lower_bound(before.begin(), before.end(), goal) - before.begin();
    if (end > begin) slices.push_back({begin, end});
    begin = end;
  }
  return slices;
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

// Waking a thread takes tens of microseconds.
bool IsWorthThreads(const Shape& s, int64_t networks) {
  const double weights = 1.0 * s.gates() * s.hidden * (s.input + s.output());
  const double entries = 1.0 * s.batch * s.steps;
  return weights * s.pseudo_layers() * networks *
             std::max<double>(entries, kRowsPerLoad) >=
         32 * kMinTaskWork;
}

WorkPlan MakePlan(const Problem& problem, Job job, int workers,
                  const CacheSizes& caches) {
  const Shape& s = problem.shape;
  const int64_t positions = s.batch * s.steps;
  const bool cached = WeightBytes(problem, std::max(s.input, s.output())) <=
                      CachedBytes(caches);
  WorkPlan plan;
  // Packing on the way is cheap from cache, and needs no memory.
  plan.pack_input_weights = positions > (cached ? 4 : 1) * kSmallChunkEntries;
  plan.pack_recurrent_weights = positions > kSmallChunkEntries || s.steps > 2;
  plan.is_parallel = s.batch > 0 && IsWorthThreads(s) &&
                     (plan.pack_recurrent_weights || problem.packed);
  const bool has_stations = plan.is_parallel && job == Job::kForward;
  if (has_stations && SplitsDirections(problem, workers, caches))
    plan.stations = 2;

  int64_t slices =
      plan.is_parallel
          ? std::min(NumSlices(problem, workers / plan.stations, caches),
                     s.batch)
          : 1;
  if (job == Job::kBackwardWithWeights && slices > MaxGradientCopies(problem)) {
    slices = TeamsAmong(workers, MaxGradientCopies(problem));
  }
  plan.slices = BalancedSlices(problem, slices);
  int64_t largest = 1;
  for (const Range& slice : plan.slices) {
    largest = std::max(largest, slice.size());
  }
  const int each = workers / plan.slices.size();
  if (has_stations && !s.bidirectional) {
    plan.stations = PipelineStations(problem, largest, each);
  }
  plan.team_size = each / plan.stations;

  int64_t entries = cached ? kSmallChunkEntries : kChunkEntries;
  // Cached weights cost little to go through again, so there a chunk can stay
  // small beside the saved records and the gradients.
  if (cached && job == Job::kBackwardWithWeights) {
    entries =
        std::min(entries, std::max({positions / 6, largest, entries / 4}));
  }
  plan.group_rows = std::min(largest, entries);
  const bool pipelined = plan.stations > 1 && !s.bidirectional;
  const int64_t steps =
      s.steps / (pipelined ? kChunksPerStation * plan.stations : 1);
  plan.chunk_entries =
      std::min(entries, plan.group_rows * std::max<int64_t>(steps, 1));
  // Widening at each use pays where the loads are the limit.
  plan.keep_half =
      SizeOf(problem.weight_dtype) == 2 && problem.dtype == DType::kF32 &&
      (plan.group_rows <= kRowsPerLoad ||
       WeightBytes(problem, s.output()) > plan.team_size * CachedBytes(caches));
  plan.short_steps =
      plan.team_size > 1 &&
      StepWork(problem, plan.group_rows) < plan.team_size * 8 * kLongTaskWork;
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
