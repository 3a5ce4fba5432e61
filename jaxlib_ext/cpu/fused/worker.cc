#include "jaxlib_ext/cpu/fused/worker.h"

#include <algorithm>
#include <cstring>

namespace jax_ext::cpu::fused {
namespace {

char* Element(const Buffer& buffer, int64_t offset) {
  return static_cast<char*>(buffer.data) + offset * BufferBytes(buffer.type);
}

}  // namespace

Worker::Worker(const Stage& stage, const Layout& layout, const OpTable& ops,
               char* memory)
    : stage_(stage),
      layout_(layout),
      ops_(ops),
      memory_(memory),
      values_(stage.instructions.size()) {}

// Not in the constructor, so that a worker that gets no task costs nothing.
void Worker::Prepare() {
  prepared_ = true;
  const int64_t rows =
      std::min(layout_.tile_rows, stage_.groups * stage_.rows_per_group);
  for (size_t i = 0; i < values_.size(); ++i) {
    values_[i] = memory_ + layout_.places[i].offset;
    if (layout_.places[i].hoisted) {
      const bool wide = stage_.instructions[i].wide;
      Execute(i, {0, rows, wide ? layout_.tile_width : 1, 0}, {});
    }
  }
}

void Worker::RunRows(const Phase& phase, Range rows, const Sums& sums,
                     bool writes) {
  if (!prepared_) Prepare();
  const Tile tile = {rows.begin, rows.size(), 1, sums.first_column};
  for (int i = phase.begin; i < phase.end; ++i) {
    const Kind kind = stage_.instructions[i].kind;
    if (!layout_.places[i].hoisted &&
        (writes || (kind != Kind::kStore && kind != Kind::kSum))) {
      Execute(i, tile, sums);
    }
  }
}

void Worker::Sweep(const Phase& phase, Range rows, Range columns,
                   const Sums& sums) {
  if (!prepared_) Prepare();
  num_partials_ = 0;
  for (int64_t column = columns.begin; column < columns.end;
       column += layout_.tile_width) {
    const Tile tile = {rows.begin * stage_.width + column, rows.size(),
                       std::min(layout_.tile_width, columns.end - column),
                       column};
    for (int i : layout_.kept) {
      values_[i] = memory_ + layout_.places[i].offset +
                   column * TileBytes(stage_.instructions[i].type);
    }
    for (int i = phase.begin; i < phase.end; ++i) {
      const Place& place = layout_.places[i];
      if (place.hoisted || (place.repeated && column != columns.begin))
        continue;
      Execute(i, tile, sums);
    }
    if (++num_partials_ == kMaxPartials) Fold(phase, /*last=*/false);
  }
  if (layout_.tile_width < stage_.width) Fold(phase, /*last=*/true);
}

void Worker::Fold(const Phase& phase, bool last) {
  for (int i = phase.begin; i < phase.end; ++i) {
    if (stage_.instructions[i].kind != Kind::kReduce) continue;
    char* partials = memory_ + layout_.places[i].partials;
    stage_.instructions[i].op->reduce(partials, 1, num_partials_,
                                      last ? values_[i] : partials);
  }
  num_partials_ = 1;
}

void Worker::AdoptRow(const Worker& other, const Phase& phase) {
  if (!prepared_) Prepare();
  for (int i = phase.begin; i < phase.end; ++i) {
    const Instruction& at = stage_.instructions[i];
    if (at.kind != Kind::kExpand) continue;
    std::memcpy(RowValues(at.operands[0]), other.RowValues(at.operands[0]),
                TileBytes(at.type));
  }
}

void Worker::Execute(int i, const Tile& tile, const Sums& sums) {
  const Instruction& at = stage_.instructions[i];
  const Place& place = layout_.places[i];
  const Moves& moves = ops_.MovesOf(at.type);
  const char* first = values_[at.operands[0]];
  switch (at.kind) {
    case Kind::kMap: {
      Operand operands[3];
      for (int k = 0; k < at.arity; ++k) {
        const int operand = at.operands[k];
        operands[k] = {values_[operand],
                       layout_.places[operand].repeated ? kBlock - 1 : -1};
      }
      if (place.target >= 0) {
        values_[i] =
            tile.size() % kBlock == 0
                ? Element(*stage_.instructions[place.target].buffer, tile.begin)
                : memory_ + place.offset;
      }
      Ahead ahead = {reinterpret_cast<uintptr_t>(memory_), 0};
      if (place.prefetches) {
        ahead.step = BufferBytes(place.prefetches->type);
        ahead.address = reinterpret_cast<uintptr_t>(place.prefetches->data) +
                        (tile.begin + layout_.lookahead) * ahead.step;
      }
      return at.op->map(operands, values_[i], tile.size(), ahead);
    }
    case Kind::kConst:
      return moves.expand(&at.bits, 1, tile.size(), values_[i]);
    case Kind::kLoad:
      return Load(i, tile);
    case Kind::kIota:
      return at.walk.ForEachRun(
          tile.begin, tile.size(),
          [&](int64_t done, int64_t, uint64_t index, int64_t n) {
            moves.count(index, at.walk.axes[0].index_stride, n,
                        values_[i] + done * TileBytes(at.type));
          });
    case Kind::kRandom:
      return Draw(at, tile, values_[i]);
    case Kind::kExpand:
      if (place.repeated) return moves.expand(first, 1, kBlock, values_[i]);
      return moves.expand(first, tile.rows, tile.width, values_[i]);
    case Kind::kReduce:
      return at.op->reduce(
          first, tile.rows, tile.width,
          layout_.tile_width == stage_.width
              ? values_[i]
              : memory_ + place.partials + num_partials_ * TileBytes(at.type));
    case Kind::kStore:
      return Store(at, tile);
    case Kind::kSum:
      return moves.accumulate(
          first, tile.rows, tile.width,
          sums.At(place.index, tile.column - sums.first_column));
  }
}

void Worker::Load(int i, const Tile& tile) {
  const Instruction& load = stage_.instructions[i];
  const Place& place = layout_.places[i];
  const Buffer& buffer = *load.buffer;
  const Moves& moves = ops_.MovesOf(buffer.type);
  const int64_t stride = load.walk.axes[0].stride;
  const int64_t bytes = TileBytes(load.type);
  if (place.borrows) values_[i] = memory_ + place.offset;
  load.walk.ForEachRun(tile.begin, tile.size(),
                       [&](int64_t done, int64_t offset, uint64_t, int64_t n) {
                         char* to = values_[i] + done * bytes;
                         // Loops may read up to a block past the tile.
                         if (place.borrows && n == tile.size() &&
                             offset + n + kBlock <= buffer.size()) {
                           values_[i] = Element(buffer, offset);
                         } else if (stride == 1) {
                           moves.load(Element(buffer, offset), to, n);
                         } else if (stride == 0) {
                           moves.load(Element(buffer, offset), to, 1);
                           moves.expand(to, 1, n, to);
                         } else {
                           for (int64_t k = 0; k < n; ++k) {
                             moves.load(Element(buffer, offset + k * stride),
                                        to + k * bytes, 1);
                           }
                         }
                       });
}

void Worker::Store(const Instruction& store, const Tile& tile) {
  const char* from = values_[store.operands[0]];
  const Buffer& buffer = *store.buffer;
  if (store.walk.Dense() && from == Element(buffer, tile.begin)) return;
  Scatter(store, ops_.MovesOf(buffer.type).store, from, TileBytes(store.type),
          tile.begin, tile.size());
}

void Worker::Draw(const Instruction& random, const Tile& tile, char* out) {
  const Walk::Axis& inner = random.walk.axes[0];
  const bool consecutive = inner.stride == 0 && inner.index_stride == 1;
  random.walk.ForEachRun(
      tile.begin, tile.size(),
      [&](int64_t done, int64_t offset, uint64_t index, int64_t n) {
        const int64_t together = consecutive ? n : 1;
        for (int64_t k = 0; k < n; k += together) {
          random.op->draw(static_cast<const uint32_t*>(random.buffer->data) +
                              offset + k * inner.stride,
                          index + static_cast<uint64_t>(k) * inner.index_stride,
                          together, random.parameter,
                          out + (done + k) * TileBytes(random.type));
        }
      });
}

void Scatter(const Instruction& write, CopyFunction copy, const char* from,
             int64_t bytes, int64_t begin, int64_t count) {
  const int64_t stride = write.walk.axes[0].stride;
  write.walk.ForEachRun(
      begin, count, [&](int64_t done, int64_t offset, uint64_t, int64_t n) {
        const int64_t together = stride == 1 ? n : 1;
        for (int64_t k = 0; k < n; k += together) {
          copy(from + (done + k) * bytes,
               Element(*write.buffer, offset + k * stride), together);
        }
      });
}

}  // namespace jax_ext::cpu::fused
