// The parallel loops that both passes are made of.

#ifndef JAXLIB_EXT_CPU_RNN_LOOPS_H_
#define JAXLIB_EXT_CPU_RNN_LOOPS_H_

#include <algorithm>
#include <memory>
#include <vector>

#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/rnn/plan.h"
#include "jaxlib_ext/cpu/simd/gemm.h"

namespace jax_ext::cpu::rnn {

// Calls `body(i)` for each i below `count`, where each moves `width` elements.
template <typename Body>
void ForEachRow(Team& team, int64_t count, int64_t width, const Body& body) {
  const int64_t tasks = CopyTasks(count * width, team.size());
  team.ParallelFor(tasks, [&](int64_t task, int) {
    const Range part = Part(count, tasks, task);
    for (int64_t i = part.begin; i < part.end; ++i) body(i);
  });
}

// The workers of one slice.
class Crew {
 public:
  Crew(Team& all, const WorkPlan& plan)
      : all_(all),
        all_lead_(!IsNested(plan) && plan.stations > 1),
        all_step_(plan.slices.size() == 1 && plan.stations == 1),
        leaders_(all, plan.stations) {
    for (int station = 0; station < plan.stations && !all_step_; ++station) {
      teams_.push_back(std::make_unique<Team>(all, plan.team_size));
    }
  }

  // Whether the plan has teams within teams. If not, the pass's own team does
  // the work, since its helpers are awake already.
  static bool IsNested(const WorkPlan& plan) {
    return (plan.slices.size() > 1) + (plan.stations > 1) +
               (plan.team_size > 1) >
           1;
  }

  // Who runs the stations side by side.
  Team& leaders() { return all_lead_ ? all_ : leaders_; }
  // Who splits the steps of a station.
  Team& team(int64_t station = 0) {
    return all_step_ ? all_ : *teams_[station];
  }

 private:
  Team& all_;
  const bool all_lead_;
  const bool all_step_;
  Team leaders_;
  std::vector<std::unique_ptr<Team>> teams_;
};

// Calls `body(slice, rows, crew)` for each group of batch rows.
template <typename Body>
void ForEachGroup(Team& team, const WorkPlan& plan, const Body& body) {
  if (Crew::IsNested(plan)) team.Dismiss();
  team.ParallelFor(plan.slices.size(), [&](int64_t slice, int) {
    Crew crew(team, plan);
    const Range rows = plan.slices[slice];
    const int64_t groups = CeilDiv(rows.size(), plan.group_rows);
    for (int64_t group = 0; group < groups; ++group) {
      const Range part = Part(rows.size(), groups, group);
      body(slice, Range{rows.begin + part.begin, rows.begin + part.end}, crew);
    }
  });
}

template <typename T>
void PackAll(Team& team, const std::vector<const RightMatrix<T>*>& matrices) {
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

// c = bias + a * b for the first `rows` rows, shared among the team.
template <typename T>
void MultiplyTogether(Team& team, int64_t rows, Table<T> a,
                      const RightMatrix<T>& b, Table<T> c,
                      const T* bias = nullptr) {
  const Grid grid =
      MakeGrid(rows, b.columns, b.depth, TileColumns<T>(), team.size());
  team.ParallelFor(grid.tasks(), [&](int64_t task, int) {
    const Range part = Part(rows, grid.row_parts, grid.RowPart(task));
    Multiply(LeftMatrix<T>::Dense(part.size(), a.From(part.begin)), b,
             grid.Columns(task),
             ResultMatrix<T>::Overwrite(c.From(part.begin), bias));
  });
}

// Where a step is shared, other cores have just written parts of its operand.
// Asking for all the lines at once takes one trip between cores, and not many.
template <typename T>
void Fetch(const Grid& grid, const LeftMatrix<T>& a, int64_t depth) {
  constexpr int64_t kLine = 64 / sizeof(T), kMaxLines = 64;
  if (grid.column_parts == 1) return;
  for (int64_t row = 0, lines = 0; row < a.rows; ++row) {
    for (int64_t k = 0; k < depth; k += kLine) {
      if (++lines > kMaxLines) return;
      __builtin_prefetch(a.row(row) + k);
    }
  }
}

// Goes through `steps` steps. In each it calls `first(step, task)` for the
// tasks of the first grid, and then `second` for those of the second.
template <typename First, typename Second>
void ForEachStep(Team& team, int64_t steps, const StepGrids& grids,
                 const First& first, const Second& second) {
  const int64_t first_tasks = grids.first.tasks();
  const int64_t second_tasks = grids.second.tasks();
  if (second_tasks == 0) return team.ParallelPhases(steps, first_tasks, first);
  team.ParallelPhases(2 * steps, std::max(first_tasks, second_tasks),
                      [&](int64_t phase, int64_t task) {
                        if (phase % 2 == 0) {
                          if (task < first_tasks) first(phase / 2, task);
                        } else if (task < second_tasks) {
                          second(phase / 2, task);
                        }
                      });
}

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_LOOPS_H_
