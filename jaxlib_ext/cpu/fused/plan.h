// A plan, decoded and checked against the buffers that it will run on.
//
// A plan is text, with statements that end in ";". It lists stages, which run
// in order. A stage loops over axes: first groups, then rows, then columns.
//
//   stage G R O SIZES   G group and R row axes; the other sizes are columns.
//                       Buffer O, unless -1, has each axis's first index.
//   rows                Starts a phase that has one value per row.
//   columns             Starts a phase that sweeps each row's columns.
//
// Every other statement is an instruction, and they are numbered from 0 in each
// stage. A and B are such numbers, N is a buffer's, counting inputs and then
// results, and AXES names the stage's axis for each dimension of that buffer.
//
//   const TYPE BITS     load TYPE N AXES       store TYPE A N AXES
//   iota TYPE AXIS      expand TYPE A          sum TYPE A N AXES
//   OP TYPE A B ...     STREAM TYPE PARAMETER STRIDES N AXES
//
// `expand` repeats a row's value along its columns, reductions do the opposite,
// and `sum` adds up the rows of each group. A STREAM, such as `uniform`, draws
// from the seeds in N, at an index that has one stride per axis.

#ifndef JAXLIB_EXT_CPU_FUSED_PLAN_H_
#define JAXLIB_EXT_CPU_FUSED_PLAN_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "jaxlib_ext/cpu/fused/ops.h"
#include "jaxlib_ext/cpu/fused/types.h"

namespace jax_ext::cpu::fused {

// Maps positions in a row-major loop to offsets in a buffer and to indices.
struct Walk {
  struct Axis {
    int64_t size, stride, index_stride;
  };
  // Innermost first, and merged where the strides allow. Never empty.
  std::vector<Axis> axes;
  uint64_t first_index = 0;

  // Whether position i has offset i.
  bool Dense() const {
    return axes.size() == 1 && (axes[0].stride == 1 || axes[0].size == 1);
  }

  // Cuts n positions from `begin` into runs along axes[0], and calls
  // `visit(positions before the run, offset, index, length)` for each.
  template <typename Visit>
  void ForEachRun(int64_t begin, int64_t n, const Visit& visit) const {
    for (int64_t done = 0; done < n;) {
      int64_t rest = begin + done, offset = 0, length = n - done;
      uint64_t index = first_index;
      for (size_t k = 0; k < axes.size(); ++k) {
        const bool last = k + 1 == axes.size();
        const int64_t at = last ? rest : rest % axes[k].size;
        if (!last) rest /= axes[k].size;
        if (k == 0) length = std::min(length, axes[0].size - at);
        offset += at * axes[k].stride;
        index += static_cast<uint64_t>(at) * axes[k].index_stride;
      }
      visit(done, offset, index, length);
      done += length;
    }
  }
};

enum class Kind {
  kConst,
  kLoad,
  kIota,
  kRandom,
  kExpand,
  kMap,
  kReduce,
  kStore,
  kSum
};

struct Instruction {
  Kind kind;
  Type type;  // Of its value, or of the value that it writes.
  int phase;
  // Whether it belongs to a `columns` phase.
  bool wide;
  // Whether it reads no instruction and is the same in every row.
  bool same_in_all_rows = false;
  int arity = 0;
  std::array<int, 3> operands = {};
  const Op* op = nullptr;
  const Buffer* buffer = nullptr;
  Walk walk;
  uint64_t bits = 0;
  int parameter = 0;
};

struct Phase {
  bool wide;
  int begin, end;  // Its instructions.
};

struct Stage {
  int64_t groups, rows_per_group, width;
  std::vector<Phase> phases;
  std::vector<Instruction> instructions;
};

// Returns what is wrong with the plan or the buffers, or an empty string and
// `stages`, which point into `buffers`. Running those is safe: they stay inside
// the buffers and write every element of every result exactly once.
std::string Decode(std::string_view plan, const std::vector<Buffer>& buffers,
                   int num_inputs, const OpTable& ops,
                   std::vector<Stage>& stages);

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_PLAN_H_
