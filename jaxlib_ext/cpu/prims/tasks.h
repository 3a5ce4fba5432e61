#ifndef JAXLIB_EXT_CPU_PRIMS_TASKS_H_
#define JAXLIB_EXT_CPU_PRIMS_TASKS_H_

#include <algorithm>
#include <cstdint>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu {

// A task touches about this many elements: tens of microseconds, which is worth
// waking a thread for and still balances well.
inline constexpr int64_t kTaskElements = 1 << 16;

// Calls `body(range, worker)` in parallel on ranges that cover [0, items),
// where an item touches about `elements` elements.
template <typename Body>
void ParallelRanges(Team& team, int64_t items, int64_t elements,
                    const Body& body) {
  const int64_t grain = std::max(kTaskElements / std::max<int64_t>(elements, 1),
                                 (items >> 30) + 1);
  team.ParallelFor(CeilDiv(items, grain), [&](int64_t task, int worker) {
    body(Range{task * grain, std::min(items, (task + 1) * grain)}, worker);
  });
}

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_PRIMS_TASKS_H_
