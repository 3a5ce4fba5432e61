// One thread's state while it runs a stage's instructions on tiles.

#ifndef JAXLIB_EXT_CPU_FUSED_WORKER_H_
#define JAXLIB_EXT_CPU_FUSED_WORKER_H_

#include <cstdint>
#include <vector>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/fused/layout.h"
#include "jaxlib_ext/cpu/fused/ops.h"
#include "jaxlib_ext/cpu/fused/plan.h"

namespace jax_ext::cpu::fused {

// Running sums over rows, 8 bytes each: `stride` of them per `sum` instruction,
// from column `first_column` on.
struct Sums {
  char* data = nullptr;
  int64_t stride = 0;
  int64_t first_column = 0;

  char* At(int64_t index, int64_t offset) const {
    return data + (index * stride + offset) * 8;
  }
};

// Copies `count` elements of `bytes` each to the buffer of a store or a sum,
// from position `begin` of its walk on.
void Scatter(const Instruction& write, CopyFunction copy, const char* from,
             int64_t bytes, int64_t begin, int64_t count);

class alignas(64) Worker {
 public:
  // `memory` has `layout.worker_bytes`.
  Worker(const Stage& stage, const Layout& layout, const OpTable& ops,
         char* memory);

  // Runs a `rows` phase on at most a tile's rows. Of the workers that repeat
  // it for different columns, only one `writes`.
  void RunRows(const Phase& phase, Range rows, const Sums& sums, bool writes);

  // Runs a `columns` phase. Its reductions cover just these columns, which
  // must begin at a multiple of the tile's width.
  void Sweep(const Phase& phase, Range rows, Range columns, const Sums& sums);

  // Copies what `phase` needs of the values that `other` has for its one row.
  void AdoptRow(const Worker& other, const Phase& phase);

  // The values of an instruction that has one per row.
  char* RowValues(int instruction) const {
    return memory_ + layout_.places[instruction].offset;
  }

 private:
  // The part of the loop that instructions run on.
  struct Tile {
    int64_t begin;  // The position of its first element.
    int64_t rows, width, column;
    int64_t size() const { return rows * width; }
  };

  void Prepare();
  void Execute(int i, const Tile& tile, const Sums& sums);
  void Load(int i, const Tile& tile);
  void Store(const Instruction& store, const Tile& tile);
  void Draw(const Instruction& random, const Tile& tile, char* out);
  void Fold(const Phase& phase, bool last);

  const Stage& stage_;
  const Layout& layout_;
  const OpTable& ops_;
  char* const memory_;
  // Where each instruction's value is, for the current tile.
  std::vector<char*> values_;
  int64_t num_partials_ = 0;
  bool prepared_ = false;
};

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_WORKER_H_
