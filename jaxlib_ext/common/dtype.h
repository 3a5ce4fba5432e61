// The floating-point element types that kernels read and write.

#ifndef JAXLIB_EXT_COMMON_DTYPE_H_
#define JAXLIB_EXT_COMMON_DTYPE_H_

#include <cstdint>
#include <type_traits>

namespace jax_ext {

enum class DType { kF16, kBF16, kF32, kF64 };

constexpr int64_t SizeOf(DType dtype) {
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 ? 4 : 2;
}

// For float and double.
template <typename T>
inline constexpr DType kDTypeOf =
    std::is_same_v<T, double> ? DType::kF64 : DType::kF32;

// The address `offset` elements of `dtype` after `data`.
inline void* Advance(void* data, DType dtype, int64_t offset) {
  return static_cast<char*>(data) + offset * SizeOf(dtype);
}
inline const void* Advance(const void* data, DType dtype, int64_t offset) {
  return static_cast<const char*>(data) + offset * SizeOf(dtype);
}

}  // namespace jax_ext

#endif  // JAXLIB_EXT_COMMON_DTYPE_H_
