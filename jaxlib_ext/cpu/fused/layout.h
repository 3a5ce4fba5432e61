// How a stage is cut into tiles, and where each of its values lives.

#ifndef JAXLIB_EXT_CPU_FUSED_LAYOUT_H_
#define JAXLIB_EXT_CPU_FUSED_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "jaxlib_ext/cpu/fused/plan.h"

namespace jax_ext::cpu::fused {

// Half a dozen float tiles fit L1, and a loop over one hides its dispatch.
inline constexpr int64_t kTileElements = 1024;

// A reduction collects a result per tile, and folds them when it has this many.
inline constexpr int64_t kMaxPartials = 256;

struct Place {
  // From the start of a worker's memory.
  int64_t offset = 0;
  // Where a reduction collects its results for single tiles.
  int64_t partials = 0;
  // Its number among the stage's reductions, or among its sums.
  int64_t index = 0;
  // Computed once per worker, and not for each tile.
  bool hoisted = false;
  // One block of equal elements stands for the tile.
  bool repeated = false;
  // A later phase reads it, so it has room for a whole row.
  bool kept = false;
  // A load that may leave the tile in its buffer.
  bool borrows = false;
  // The store whose buffer it may be computed in, or -1.
  int target = -1;
  // The buffer that it prefetches, if any.
  const Buffer* prefetches = nullptr;
};

// A tile is either several whole rows or a piece of one row, and so always a
// contiguous range of positions.
struct Layout {
  explicit Layout(const Stage& stage);

  int64_t tile_rows, tile_width;
  std::vector<Place> places;  // One per instruction.
  std::vector<int> kept;
  std::vector<int> sums;
  // How many elements ahead of a tile to prefetch.
  int64_t lookahead;
  int64_t reductions = 0;
  int64_t worker_bytes = 0;
};

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_LAYOUT_H_
