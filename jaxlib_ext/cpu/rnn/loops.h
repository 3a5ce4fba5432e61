// The parallel loops that both passes are made of.

#ifndef JAXLIB_EXT_CPU_RNN_LOOPS_H_
#define JAXLIB_EXT_CPU_RNN_LOOPS_H_

#include <algorithm>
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

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_LOOPS_H_
