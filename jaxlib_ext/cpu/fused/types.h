// The element types of a plan, and the buffers that it runs on.

#ifndef JAXLIB_EXT_CPU_FUSED_TYPES_H_
#define JAXLIB_EXT_CPU_FUSED_TYPES_H_

#include <cstdint>
#include <vector>

namespace jax_ext::cpu::fused {

// The half types exist only in buffers: a tile holds them as float.
enum class Type { kF32, kF64, kI32, kU32, kI64, kU64, kBool, kBF16, kF16 };
inline constexpr int kNumTypes = 9;

constexpr Type InTile(Type type) {
  return type == Type::kBF16 || type == Type::kF16 ? Type::kF32 : type;
}

// A tile holds a bool as a 32-bit mask.
constexpr int64_t TileBytes(Type type) {
  return type == Type::kF64 || type == Type::kI64 || type == Type::kU64 ? 8 : 4;
}

constexpr int64_t BufferBytes(Type type) {
  return type == Type::kBool ? 1 : type != InTile(type) ? 2 : TileBytes(type);
}

// A row-major array.
struct Buffer {
  Type type;
  void* data;
  std::vector<int64_t> shape;

  int64_t size() const {
    int64_t elements = 1;
    for (int64_t dimension : shape) elements *= dimension;
    return elements;
  }
};

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_TYPES_H_
