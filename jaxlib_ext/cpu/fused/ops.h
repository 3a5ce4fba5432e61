// The SIMD loops that a plan's instructions call, each over one tile.

#ifndef JAXLIB_EXT_CPU_FUSED_OPS_H_
#define JAXLIB_EXT_CPU_FUSED_OPS_H_

#include <array>
#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "jaxlib_ext/cpu/fused/types.h"

namespace jax_ext::cpu::fused {

// Tiles are padded to a multiple of this many elements, so loops have no tails.
inline constexpr int64_t kBlock = 32;

// Element i is at `data[i & mask]`. A mask of kBlock - 1 repeats one block,
// which is how a scalar meets a tile.
struct Operand {
  const void* data;
  int64_t mask;
};

// Memory that a later tile will read, at `step` bytes per element. Fetching it
// between the steps of a slow loop overlaps the two. It may be out of bounds.
struct Ahead {
  uintptr_t address;
  int64_t step;
};

// Computes n results. May read and write on to the end of the last block. The
// result may replace an operand whose elements have the same size.
using MapFunction = void (*)(const Operand* operands, void* out, int64_t n,
                             Ahead ahead);

// Reduces each row of a [rows, width] tile. May read a block past its end.
using ReduceFunction = void (*)(const void* in, int64_t rows, int64_t width,
                                void* out);

// Writes exactly n elements of the stream of `seed`, from element `first` on.
using DrawFunction = void (*)(const uint32_t* seed, uint64_t first, int64_t n,
                              int parameter, void* out);

// Touches exactly n elements on either side.
using CopyFunction = void (*)(const void* from, void* to, int64_t n);

// An operation on operands of one type.
struct Op {
  MapFunction map = nullptr;
  ReduceFunction reduce = nullptr;
  int arity = 0;
  std::array<Type, 3> operands = {};
  Type result = Type::kF32;
  bool prefetches = false;
  DrawFunction draw = nullptr;
  int max_parameter = 0;
};

// What moves elements of one type.
struct Moves {
  CopyFunction load;   // From a buffer to a tile.
  CopyFunction store;  // From a tile to a buffer.
  // Repeats each of `rows` values `width` times. May write a block too many.
  void (*expand)(const void* values, int64_t rows, int64_t width, void* out);
  // Writes first, first + step, ... for a step of 0 or 1, and may write a block
  // too many. Only for the integer types.
  void (*count)(int64_t first, int64_t step, int64_t n, void* out) = nullptr;
  // Adds the rows of a tile to `width` sums of 8 bytes each, and rounds those
  // sums to a buffer's type. Neither exists for bool or the half types.
  void (*accumulate)(const void* in, int64_t rows, int64_t width,
                     void* sums) = nullptr;
  void (*add_sums)(const void* in, int64_t rows, int64_t width,
                   void* sums) = nullptr;
  CopyFunction store_sums = nullptr;
};

struct OpTable {
  std::unordered_map<std::string_view, std::array<Op, kNumTypes>> ops;
  std::array<Moves, kNumTypes> moves;

  const Moves& MovesOf(Type type) const {
    return moves[static_cast<int>(type)];
  }
};

// The table for the instruction set in use.
const OpTable& CurrentOps();

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_OPS_H_
