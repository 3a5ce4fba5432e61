// Elementwise operations on rows of `count` floats or doubles.

#ifndef JAXLIB_EXT_CPU_SIMD_ROWS_H_
#define JAXLIB_EXT_CPU_SIMD_ROWS_H_

#include <cstdint>

#include "jaxlib_ext/common/dtype.h"

namespace jax_ext::cpu {

// Copy from and to elements of `dtype`, which must be no wider than T.
template <typename T>
void LoadRow(const void* from, DType dtype, int64_t count, T* to);
template <typename T>
void StoreRow(const T* from, int64_t count, void* to, DType dtype);

// Copies a vector from each of `rows` dense rows in turn, with zeros past their
// ends, to the columns that RightMatrix::Transposed gives them.
template <typename T>
void Interleave(const void* from, DType dtype, int64_t rows, int64_t count,
                T* to);

// Adds `rows` rows, `stride` apart, to `sum`.
template <typename T>
void AddRows(const T* from, int64_t rows, int64_t stride, int64_t count,
             T* sum);

// row = keep ? row * scale : 0.
template <typename T>
void ScaleOrDrop(const uint8_t* keep, T scale, int64_t count, T* row);

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_SIMD_ROWS_H_
