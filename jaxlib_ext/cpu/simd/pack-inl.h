// Packs a GEMM's right matrix into strips. A strip is one vector of columns for
// each step of the depth, in a row; columns past the matrix are zero.

#if defined(JAXLIB_EXT_CPU_SIMD_PACK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_SIMD_PACK_INL_H_
#undef JAXLIB_EXT_CPU_SIMD_PACK_INL_H_
#else
#define JAXLIB_EXT_CPU_SIMD_PACK_INL_H_
#endif

#include <algorithm>

#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/simd/load-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

// Loads kBlock elements from each of the rows 0, kBlock, 2 * kBlock, ...
template <int kBlock, class D>
HWY_INLINE hn::Vec<D> LoadBlocks(D d, const hn::TFromD<D>* from,
                                 int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == kBlock) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    const auto* upper = from + hn::MaxLanes(half) * stride;
    return hn::Combine(d, LoadBlocks<kBlock>(half, upper, stride),
                       LoadBlocks<kBlock>(half, from, stride));
  }
}

// Transposes a vector's worth of rows, for the depth of one 128-bit block. The
// loads cross the blocks, so only cheap shuffles within blocks remain.
template <class D, typename Stored>
HWY_INLINE void TransposeBlock(D d, const Stored* from, int64_t stride,
                               hn::TFromD<D>* to, int64_t to_stride) {
  constexpr int kBlock = 16 / sizeof(hn::TFromD<D>);
  using Bits = hwy::MakeUnsigned<Stored>;
  const hn::Rebind<Stored, D> stored;
  hn::Vec<D> v[kBlock];
#pragma GCC unroll 4
  for (int i = 0; i < kBlock; ++i) {
    const Bits* row = reinterpret_cast<const Bits*>(from + i * stride);
    const auto bits = LoadBlocks<kBlock>(hn::Rebind<Bits, D>(), row, stride);
    v[i] = Widen(d, hn::BitCast(stored, bits));
  }
  if constexpr (kBlock == 2) {
    hn::Store(hn::InterleaveLower(d, v[0], v[1]), d, to);
    hn::Store(hn::InterleaveUpper(d, v[0], v[1]), d, to + to_stride);
  } else {
    const auto even_low = hn::InterleaveLower(d, v[0], v[2]);
    const auto even_high = hn::InterleaveUpper(d, v[0], v[2]);
    const auto odd_low = hn::InterleaveLower(d, v[1], v[3]);
    const auto odd_high = hn::InterleaveUpper(d, v[1], v[3]);
    hn::Store(hn::InterleaveLower(d, even_low, odd_low), d, to);
    hn::Store(hn::InterleaveUpper(d, even_low, odd_low), d, to + to_stride);
    hn::Store(hn::InterleaveLower(d, even_high, odd_high), d,
              to + 2 * to_stride);
    hn::Store(hn::InterleaveUpper(d, even_high, odd_high), d,
              to + 3 * to_stride);
  }
}

// Writes element k of up to a vector's worth of rows as the vector at
// `to + k * to_stride`, for each k below `length`.
template <typename T, typename Stored>
void TransposeRows(const Stored* from, int64_t stride, int64_t rows,
                   int64_t length, T* to, int64_t to_stride) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  constexpr int64_t kBlock = 16 / sizeof(T);
  int64_t k = 0;
  for (; rows >= kLanes && k + kBlock <= length; k += kBlock) {
    // The rows are too short for the hardware to prefetch. Fetch the next ones
    // as fast as these are read, taking turns among them.
    constexpr int64_t kLine = 64 / sizeof(Stored);
    constexpr int64_t kTurn = std::max<int64_t>(1, kLanes * kBlock / kLine);
    const int64_t row = kLanes + k / kBlock * kTurn % kLanes;
#pragma GCC unroll 4
    for (int64_t i = row; i < row + kTurn; ++i) {
      __builtin_prefetch(from + i * stride + k);
    }
    TransposeBlock(d, from + k, stride, to + k * to_stride, to_stride);
  }
  for (; k < length; ++k) {
    HWY_ALIGN Stored column[kLanes] = {};
    for (int64_t i = 0; i < std::min(rows, kLanes); ++i) {
      column[i] = from[i * stride + k];
    }
    hn::Store(LoadWidened(d, column), d, to + k * to_stride);
  }
}

template <typename T, typename Stored>
void PackTransposed(const Stored* from, int64_t stride, int64_t depth,
                    int64_t columns, T* to) {
  constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<T>());
  for (int64_t first = 0; first < columns; first += kLanes) {
    TransposeRows(from + first * stride, stride, columns - first, depth,
                  to + first * depth, kLanes);
  }
}

template <typename T, typename Stored>
void PackStraight(const Stored* from, int64_t stride, int64_t depth,
                  int64_t columns, T* to) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  // Few enough rows at once for the prefetcher to follow each.
  constexpr int64_t kRows = 8;
  for (int64_t top = 0; top < depth; top += kRows) {
    const int64_t bottom = std::min(top + kRows, depth);
    for (int64_t first = 0; first < columns; first += kLanes) {
      T* strip = to + first * depth;
      const int64_t left = columns - first;
      for (int64_t k = top; k < bottom; ++k) {
        const Stored* row = from + k * stride + first;
        hn::Store(
            left >= kLanes ? LoadWidened(d, row) : LoadWidened(d, row, left), d,
            strip + k * kLanes);
      }
    }
  }
}

// Writes the strips for a block of B one after another.
template <typename T>
void PackBlock(const RightMatrix<T>& b, Range depth, Range columns, T* to) {
  WithStoredType<T>(b.dtype, [&](auto type) HWY_ATTR {
    const auto* data = static_cast<const decltype(type)*>(b.data);
    if (b.transposed) {
      PackTransposed(data + columns.begin * b.stride + depth.begin, b.stride,
                     depth.size(), columns.size(), to);
    } else {
      PackStraight(data + depth.begin * b.stride + columns.begin, b.stride,
                   depth.size(), columns.size(), to);
    }
  });
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_SIMD_PACK_INL_H_
