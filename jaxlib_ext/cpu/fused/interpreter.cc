#include "jaxlib_ext/cpu/fused/interpreter.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/fused/layout.h"
#include "jaxlib_ext/cpu/fused/worker.h"
#include "jaxlib_ext/cpu/memory.h"

namespace jax_ext::cpu::fused {
namespace {

// Enough work, about 10 microseconds, to be worth handing to another thread.
constexpr int64_t kTaskElements = 16 << 10;
// A wider row does not fit one core's L2, so all threads share it.
constexpr int64_t kLongRow = 128 << 10;
constexpr int64_t kMaxSegments = 128;
// Each part of a group has its own sums, so parts are few and not too short.
constexpr int64_t kMaxSumParts = 32;
constexpr int64_t kMinSumRows = 16;
constexpr int64_t kMaxTasks = 1 << 20;

class Runner {
 public:
  Runner(const Stage& stage, const OpTable& ops, Team& team)
      : stage_(stage), layout_(stage), ops_(ops), team_(team) {
    const bool sums = !layout_.sums.empty();
    groups_ = sums ? stage.groups : 1;
    rows_ = stage.groups * stage.rows_per_group / groups_;
    shares_rows_ = layout_.reductions > 0 && layout_.kept.empty() &&
                   stage.width > kLongRow;
    if (layout_.reductions == 0) strips_ = CeilDiv(stage.width, kTaskElements);
    strip_width_ = std::min(stage.width, RoundUp(CeilDiv(stage.width, strips_),
                                                 layout_.tile_width));
    strips_ = CeilDiv(stage.width, strip_width_);
    parts_ = std::min({rows_ * strip_width_ / kTaskElements,
                       CeilDiv(rows_, layout_.tile_rows), kMaxTasks});
    if (sums) {
      parts_ = std::min(
          {parts_, rows_ / kMinSumRows, kMaxSumParts / (groups_ * strips_)});
    }
    if (parts_ < 1 || shares_rows_) parts_ = 1;
    // Sums of row values alone need no room for columns.
    for (int i : layout_.sums) {
      sum_stride_ =
          std::max(sum_stride_,
                   RoundUp(stage.instructions[i].wide ? strip_width_ : 1, 8));
    }
  }

  bool Run() {
    const int64_t tasks = groups_ * strips_ * parts_;
    const int num_workers = shares_rows_ ? team_.size() + 1
                            : tasks > 1  ? team_.size()
                                         : 1;
    // A task that finishes its own sums can use its worker's memory for them.
    const int64_t sum_sets = shares_rows_ ? 1
                             : parts_ > 1 ? tasks
                                          : num_workers;
    const int64_t tile_bytes = num_workers * layout_.worker_bytes;
    const int64_t segment_bytes =
        shares_rows_ ? (layout_.reductions * kMaxSegments + kBlock) * 8 : 0;
    const Scratch scratch(tile_bytes + segment_bytes + sum_sets * SumBytes());
    char* memory = static_cast<char*>(scratch.data());
    if (memory == nullptr) return false;
    segment_results_ = memory + tile_bytes;
    sum_memory_ = segment_results_ + segment_bytes;
    workers_.reserve(num_workers);
    for (int i = 0; i < num_workers; ++i) {
      workers_.emplace_back(stage_, layout_, ops_,
                            memory + i * layout_.worker_bytes);
    }
    if (shares_rows_) {
      RunLongRows();
    } else {
      RunTasks(tasks);
    }
    return true;
  }

 private:
  int64_t SumBytes() const { return layout_.sums.size() * sum_stride_ * 8; }

  Range Strip(int64_t strip) const {
    return {strip * strip_width_,
            std::min(stage_.width, (strip + 1) * strip_width_)};
  }

  Sums SumSet(int64_t set, Range columns) const {
    return {sum_memory_ + set * SumBytes(), sum_stride_, columns.begin};
  }

  // Adds up `count` consecutive sets of sums, and writes them to the results.
  void Finish(const Sums& sums, int64_t count, int64_t group, Range columns) {
    for (int i : layout_.sums) {
      const Instruction& sum = stage_.instructions[i];
      if (!sum.wide && columns.begin > 0) continue;
      const Moves& moves = ops_.MovesOf(sum.type);
      const int64_t n = sum.wide ? columns.size() : 1;
      char* total = sums.At(layout_.places[i].index, 0);
      for (int64_t set = 1; set < count; ++set) {
        moves.add_sums(total + set * SumBytes(), 1, n, total);
      }
      Scatter(sum, moves.store_sums, total, 8,
              sum.wide ? group * stage_.width + columns.begin : group, n);
    }
  }

  // A task is one part of a group's rows, in one strip of columns.
  void RunTask(int64_t task, int worker_index) {
    Worker& worker = workers_[worker_index];
    const int64_t group = task / parts_ / strips_;
    const Range columns = Strip(task / parts_ % strips_);
    const Range part = Part(rows_, parts_, task % parts_, layout_.tile_rows);
    const Sums sums = SumSet(parts_ > 1 ? task : worker_index, columns);
    std::memset(sums.data, 0, SumBytes());
    for (int64_t row = part.begin; row < part.end; row += layout_.tile_rows) {
      const Range rows = {
          group * rows_ + row,
          group * rows_ + std::min(part.end, row + layout_.tile_rows)};
      for (const Phase& phase : stage_.phases) {
        if (phase.wide) {
          worker.Sweep(phase, rows, columns, sums);
        } else {
          worker.RunRows(phase, rows, sums, /*writes=*/columns.begin == 0);
        }
      }
    }
    if (parts_ == 1) Finish(sums, 1, group, columns);
  }

  void RunTasks(int64_t tasks) {
    const int64_t batches = std::min(tasks, kMaxTasks);
    const int64_t batch = CeilDiv(tasks, batches);
    team_.ParallelFor(batches, [&](int64_t index, int worker) {
      const int64_t end = std::min(tasks, (index + 1) * batch);
      for (int64_t task = index * batch; task < end; ++task) {
        RunTask(task, worker);
      }
    });
    if (parts_ == 1 || layout_.sums.empty()) return;
    team_.ParallelFor(groups_ * strips_, [&](int64_t index, int) {
      const Range columns = Strip(index % strips_);
      Finish(SumSet(index * parts_, columns), parts_, index / strips_, columns);
    });
  }

  // An extra worker, the last, runs the `rows` phases, so that its values stay
  // as they are while the others read them.
  void RunLongRows() {
    const Range all = {0, stage_.width};
    const Sums sums = SumSet(0, all);
    for (int64_t group = 0; group < groups_; ++group) {
      std::memset(sums.data, 0, SumBytes());
      for (int64_t row = group * rows_; row < (group + 1) * rows_; ++row) {
        for (const Phase& phase : stage_.phases) {
          if (phase.wide) {
            SweepTogether(phase, {row, row + 1}, sums);
          } else {
            workers_.back().RunRows(phase, {row, row + 1}, sums, true);
          }
        }
      }
      Finish(sums, 1, group, all);
    }
  }

  void SweepTogether(const Phase& phase, Range row, const Sums& sums) {
    const int64_t segments =
        std::min(kMaxSegments, stage_.width / kTaskElements);
    const auto for_each_reduction = [&](const auto& visit) {
      for (int i = phase.begin; i < phase.end; ++i) {
        const Instruction& at = stage_.instructions[i];
        if (at.kind != Kind::kReduce) continue;
        visit(i, at,
              segment_results_ + layout_.places[i].index * kMaxSegments * 8);
      }
    };
    const Worker& leader = workers_.back();
    team_.ParallelFor(segments, [&](int64_t segment, int worker_index) {
      Worker& worker = workers_[worker_index];
      worker.AdoptRow(leader, phase);
      worker.Sweep(phase, row,
                   Part(stage_.width, segments, segment, layout_.tile_width),
                   sums);
      for_each_reduction([&](int i, const Instruction& at, char* results) {
        const int64_t bytes = TileBytes(at.type);
        std::memcpy(results + segment * bytes, worker.RowValues(i), bytes);
      });
    });
    for_each_reduction([&](int i, const Instruction& at, char* results) {
      at.op->reduce(results, 1, segments, leader.RowValues(i));
    });
  }

  const Stage& stage_;
  const Layout layout_;
  const OpTable& ops_;
  Team& team_;

  // Without sums, all rows form one group.
  int64_t groups_, rows_;
  int64_t parts_, strips_ = 1, strip_width_, sum_stride_ = 0;
  bool shares_rows_;

  std::vector<Worker> workers_;
  char* segment_results_ = nullptr;
  char* sum_memory_ = nullptr;
};

}  // namespace

bool Run(const Stage& stage, const OpTable& ops, Team& team) {
  return Runner(stage, ops, team).Run();
}

}  // namespace jax_ext::cpu::fused
