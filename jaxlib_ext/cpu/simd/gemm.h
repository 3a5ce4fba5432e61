// Matrix products on one thread, in float or double: C = init + A * B.
//
// Each element of C is summed in an order that depends on the depth alone, so
// its bits do not change with how a product is cut into tasks, or whether B was
// packed beforehand.

#ifndef JAXLIB_EXT_CPU_SIMD_GEMM_H_
#define JAXLIB_EXT_CPU_SIMD_GEMM_H_

#include <cstdint>

#include "jaxlib_ext/common/dtype.h"
#include "jaxlib_ext/common/int_math.h"

namespace jax_ext::cpu {

// The rows of A that one register tile covers.
inline constexpr int64_t kTileRows = 6;

// The columns that one register tile covers. Ranges of columns begin at
// multiples of this.
template <typename T>
int64_t TileColumns();

// B, which is `depth` by `columns`.
template <typename T>
struct RightMatrix {
  const void* data = nullptr;
  DType dtype = kDTypeOf<T>;  // No wider than T.
  int64_t depth = 0;
  int64_t columns = 0;
  // Between the rows of `data`, which are B's columns if it is `transposed`.
  int64_t stride = 0;
  bool transposed = false;
  // PackedSize() elements, aligned to a cache line, that Pack has filled. If
  // null, Multiply packs as it goes, which is quicker for a single use.
  T* packed = nullptr;

  int64_t PackedSize() const {
    return depth * RoundUp(columns, 64 / sizeof(T));
  }
};

template <typename T>
void Pack(const RightMatrix<T>& b, Range columns);

// A, which is `rows` by B's depth.
template <typename T>
struct LeftMatrix {
  int64_t rows = 0;
  const T* data = nullptr;
  // Between the rows of `data`, which are A's columns if it is `transposed`.
  int64_t stride = 0;
  bool transposed = false;
  // If not null, each row's address, in place of the above.
  const T* const* row_pointers = nullptr;
};

// C, and what the product is added to. Both are given by their column 0.
template <typename T>
struct ResultMatrix {
  T* data;
  int64_t stride;
  const T* init;  // Null for zero.
  int64_t init_stride;

  static ResultMatrix Overwrite(T* data, int64_t stride) {
    return {data, stride, nullptr, 0};
  }
  static ResultMatrix Accumulate(T* data, int64_t stride) {
    return {data, stride, data, stride};
  }
  static ResultMatrix WithBias(T* data, int64_t stride, const T* bias) {
    return {data, stride, bias, 0};
  }
};

// Computes `columns` of C. B's depth must be at least 1.
template <typename T>
void Multiply(const LeftMatrix<T>& a, const RightMatrix<T>& b, Range columns,
              const ResultMatrix<T>& c);

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_SIMD_GEMM_H_
