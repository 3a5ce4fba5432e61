#ifndef JAXLIB_EXT_CPU_SIMD_TABLE_H_
#define JAXLIB_EXT_CPU_SIMD_TABLE_H_

#include <cstdint>

namespace jax_ext::cpu {

// A view of rows that are `stride` elements apart.
template <typename T>
struct Table {
  T* operator[](int64_t row) const { return data + row * stride; }
  Table From(int64_t row, int64_t column = 0) const {
    return {(*this)[row] + column, stride};
  }

  T* data = nullptr;
  int64_t stride = 0;
};

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_SIMD_TABLE_H_
