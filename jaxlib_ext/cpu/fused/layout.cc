#include "jaxlib_ext/cpu/fused/layout.h"

#include <algorithm>

#include "jaxlib_ext/common/int_math.h"

namespace jax_ext::cpu::fused {
namespace {

// Two wider rows would not fit L2 together.
constexpr int64_t kMaxPrefetchedRow = 64 << 10;

// Whether tiles have the same bytes in the buffer as in the cache.
bool Verbatim(const Instruction& access) {
  return access.walk.Dense() &&
         BufferBytes(access.buffer->type) == TileBytes(access.type);
}

}  // namespace

Layout::Layout(const Stage& stage) : places(stage.instructions.size()) {
  const std::vector<Instruction>& code = stage.instructions;
  const int count = code.size();
  tile_rows = std::max<int64_t>(1, kTileElements / stage.width);
  // Whole blocks need no copy on their way to a result.
  if (tile_rows > kBlock) tile_rows -= tile_rows % kBlock;
  tile_width = std::min(
      stage.width,
      RoundUp(CeilDiv(stage.width, CeilDiv(stage.width, kTileElements)),
              kBlock));

  std::vector<int> last_use(count);
  std::vector<bool> only_mapped(count, true), uniform(count), reduced(count);
  for (int i = 0; i < count; ++i) {
    const Instruction& at = code[i];
    last_use[i] = i;
    uniform[i] = !at.wide && at.same_in_all_rows;
    if (at.kind == Kind::kMap && !at.wide) uniform[i] = true;
    for (int k = 0; k < at.arity; ++k) {
      const int operand = at.operands[k];
      last_use[operand] = i;
      if (!uniform[operand]) uniform[i] = false;
      if (at.kind != Kind::kMap) only_mapped[operand] = false;
      if (at.kind == Kind::kReduce) reduced[operand] = true;
      places[operand].kept |= at.wide && at.kind != Kind::kExpand &&
                              code[operand].phase != at.phase;
    }
  }

  // The spare block also keeps tiles from sharing their cache sets.
  const auto allocate = [&](int64_t elements) {
    const int64_t offset = worker_bytes;
    worker_bytes += (RoundUp(elements, kBlock) + kBlock) * 8;
    return offset;
  };
  const int64_t tile = tile_rows * tile_width;
  std::vector<const Buffer*> streams;
  size_t prefetched = 0;
  std::vector<int64_t> free_tiles;
  std::vector<bool> holds_tile(count);
  const auto release = [&](int value, int now) {
    if (holds_tile[value] && last_use[value] == now) {
      holds_tile[value] = false;
      free_tiles.push_back(places[value].offset);
    }
  };

  for (int i = 0; i < count; ++i) {
    const Instruction& at = code[i];
    Place& place = places[i];
    const bool expands = at.kind == Kind::kExpand;
    const bool expands_uniform = expands && uniform[at.operands[0]];
    place.repeated = expands && only_mapped[i] && !place.kept &&
                     (tile_rows == 1 || expands_uniform);
    place.hoisted = uniform[i] ||
                    (tile_width == stage.width && at.same_in_all_rows) ||
                    (expands_uniform && !place.kept);
    place.borrows = at.kind == Kind::kLoad && at.wide && !place.kept &&
                    BufferBytes(at.buffer->type) == TileBytes(at.type) &&
                    at.walk.axes[0].stride == 1 && !place.hoisted;
    if (at.kind == Kind::kLoad && at.wide && at.walk.Dense() &&
        std::count(streams.begin(), streams.end(), at.buffer) == 0) {
      streams.push_back(at.buffer);
    }
    if (at.kind == Kind::kMap && at.wide && at.op->prefetches &&
        prefetched < streams.size()) {
      place.prefetches = streams[prefetched++];
    }

    // Computing in place keeps fewer tiles in L1.
    for (int k = 0; k < at.arity && at.kind == Kind::kMap; ++k) {
      if (TileBytes(code[at.operands[k]].type) == TileBytes(at.type)) {
        release(at.operands[k], i);
      }
    }
    if (at.kind == Kind::kSum) {
      place.index = sums.size();
      sums.push_back(i);
    } else if (at.kind == Kind::kStore) {
      const int value = at.operands[0];
      // A reduction reads past a ragged row, which may be the result's last.
      const bool overread = reduced[value] && stage.width % kBlock != 0;
      if (at.wide && Verbatim(at) && code[value].kind == Kind::kMap &&
          !places[value].kept && !overread) {
        places[value].target = i;
      }
    } else if (at.kind == Kind::kReduce) {
      place.index = reductions++;
      place.offset = allocate(tile_rows);
      place.partials = allocate(kMaxPartials);
    } else if (!at.wide) {
      place.offset = allocate(tile_rows);
    } else if (place.repeated) {
      place.offset = allocate(kBlock);
    } else if (place.kept) {
      place.offset = allocate(
          CeilDiv(tile_rows * stage.width * TileBytes(at.type), 8) + kBlock);
      kept.push_back(i);
    } else if (place.hoisted) {
      place.offset = allocate(tile);
    } else {
      if (free_tiles.empty()) free_tiles.push_back(allocate(tile));
      place.offset = free_tiles.back();
      free_tiles.pop_back();
      holds_tile[i] = true;
    }
    for (int k = 0; k < at.arity; ++k) release(at.operands[k], i);
    release(i, i);
  }
  // After a row's first sweep, it is the next row that is not in cache.
  const bool whole_rows = reductions > 0 && stage.width <= kMaxPrefetchedRow;
  lookahead = whole_rows ? tile_rows * stage.width : tile;
}

}  // namespace jax_ext::cpu::fused
