// The loops over a tile that ops.cc instantiates.

#if defined(JAXLIB_EXT_CPU_FUSED_LOOPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_FUSED_LOOPS_INL_H_
#undef JAXLIB_EXT_CPU_FUSED_LOOPS_INL_H_
#else
#define JAXLIB_EXT_CPU_FUSED_LOOPS_INL_H_
#endif

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "hwy/highway.h"
#include "jaxlib_ext/cpu/fused/ops.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using fused::kBlock;
using fused::Operand;

template <typename T>
HWY_INLINE const T* At(Operand operand, int64_t i) {
  return static_cast<const T*>(operand.data) + (i & operand.mask);
}

// Applies F::Apply(d, vectors...) to operands of types In. Lanes are counted
// in T. A cheap F is unrolled; any other leaves time to prefetch.
template <class F, bool kCheap, typename T, typename Out, typename A,
          typename... Rest>
void MapVectors(const Operand* operands, void* result, int64_t n,
                fused::Ahead ahead) {
  constexpr hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  constexpr int64_t kStep =
      kCheap ? HWY_MIN(kBlock, 4 * kLanes) : HWY_MIN(2 * kLanes, 16);
  constexpr int kArity = 1 + sizeof...(Rest);
  const Operand x = operands[0], y = operands[HWY_MIN(1, kArity - 1)],
                z = operands[kArity - 1];
  Out* out = static_cast<Out*>(result);
  for (int64_t i = 0; i < n; i += kStep) {
    if constexpr (!kCheap) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(ahead.address + i * ahead.step), 0, 2);
    }
    const A* a = At<A>(x, i);
    [[maybe_unused]] const T* b = At<T>(y, i);
    [[maybe_unused]] const T* c = At<T>(z, i);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kStep; j += kLanes) {
      const auto first = hn::LoadU(hn::Rebind<A, decltype(d)>(), a + j);
      const hn::Rebind<Out, decltype(d)> to;
      if constexpr (kArity == 1) {
        hn::StoreU(F::Apply(d, first), to, out + i + j);
      } else if constexpr (kArity == 2) {
        hn::StoreU(F::Apply(d, first, hn::LoadU(d, b + j)), to, out + i + j);
      } else {
        hn::StoreU(F::Apply(d, first, hn::LoadU(d, b + j), hn::LoadU(d, c + j)),
                   to, out + i + j);
      }
    }
  }
}

// Applies F::Apply(scalars...), for what has no vector form. memcpy, because
// the result may replace an operand of another type.
template <class F, int kArity, typename T, typename Out>
void MapScalars(const Operand* operands, void* result, int64_t n,
                fused::Ahead) {
  for (int64_t i = 0; i < n; ++i) {
    T x[kArity];
    for (int k = 0; k < kArity; ++k) {
      std::memcpy(&x[k], At<T>(operands[k], i), sizeof(T));
    }
    Out y;
    if constexpr (kArity == 1) y = F::Apply(x[0]);
    if constexpr (kArity == 2) y = F::Apply(x[0], x[1]);
    if constexpr (kArity == 3) y = F::Apply(x[0], x[1], x[2]);
    std::memcpy(static_cast<Out*>(result) + i, &y, sizeof(y));
  }
}

// Reduces with F::Apply, whose neutral element is F::Identity<T>().
template <class F, typename T>
void ReduceRows(const void* in, int64_t rows, int64_t width, void* out) {
  constexpr hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const auto identity = hn::Set(d, F::template Identity<T>());
  for (int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(in) + row * width;
    auto a = identity, b = identity, c = identity, e = identity;
    int64_t i = 0;
    for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
      a = F::Apply(d, a, hn::LoadU(d, x + i));
      b = F::Apply(d, b, hn::LoadU(d, x + i + kLanes));
      c = F::Apply(d, c, hn::LoadU(d, x + i + 2 * kLanes));
      e = F::Apply(d, e, hn::LoadU(d, x + i + 3 * kLanes));
    }
    if (i > 0) a = F::Apply(d, F::Apply(d, a, b), F::Apply(d, c, e));
    for (; i < width; i += kLanes) {
      a = F::Apply(d, a,
                   hn::IfThenElse(hn::FirstN(d, HWY_MIN(width - i, kLanes)),
                                  hn::LoadU(d, x + i), identity));
    }
    // Reversing groups of 2, 4, ... lanes pairs each lane with every other.
    a = F::Apply(d, a, hn::Reverse2(d, a));
    if constexpr (kLanes >= 4) a = F::Apply(d, a, hn::Reverse4(d, a));
    if constexpr (kLanes >= 8) a = F::Apply(d, a, hn::Reverse8(d, a));
    if constexpr (kLanes >= 16) a = F::Apply(d, a, hn::Reverse(d, a));
    static_cast<T*>(out)[row] = hn::GetLane(a);
  }
}

template <typename T>
void CopyElements(const void* from, void* to, int64_t n) {
  std::memcpy(to, from, n * sizeof(T));
}

// Converts with F::Apply(d, vector), where d has 32-bit lanes.
template <class F, typename From, typename To>
void ConvertElements(const void* source, void* target, int64_t n) {
  constexpr hn::ScalableTag<float> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const hn::Rebind<From, decltype(d)> in;
  const hn::Rebind<To, decltype(d)> out;
  const From* from = static_cast<const From*>(source);
  To* to = static_cast<To*>(target);
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kLanes <= n; i += kLanes) {
    hn::StoreU(F::Apply(d, hn::LoadU(in, from + i)), out, to + i);
  }
  if (i == n) return;
  From last[kLanes] = {};
  To converted[kLanes];
  std::memcpy(last, from + i, (n - i) * sizeof(From));
  hn::StoreU(F::Apply(d, hn::LoadU(in, last)), out, converted);
  std::memcpy(to + i, converted, (n - i) * sizeof(To));
}

template <typename T>
void ExpandRows(const void* values, int64_t rows, int64_t width, void* out) {
  constexpr hn::ScalableTag<T> d;
  for (int64_t row = 0; row < rows; ++row) {
    T value;
    std::memcpy(&value, static_cast<const T*>(values) + row, sizeof(T));
    const auto repeated = hn::Set(d, value);
    T* to = static_cast<T*>(out) + row * width;
    for (int64_t i = 0; i < width; i += hn::Lanes(d)) {
      hn::StoreU(repeated, d, to + i);
    }
  }
}

// T is unsigned, so that it wraps. May write a block too many.
template <typename T>
void CountFrom(int64_t first, int64_t step, int64_t n, void* out) {
  constexpr hn::ScalableTag<T> d;
  auto values = hn::Set(d, static_cast<T>(first));
  if (step != 0) values = hn::Iota(d, static_cast<T>(first));
  const auto advance = hn::Set(d, static_cast<T>(step * hn::Lanes(d)));
  for (int64_t i = 0; i < n; i += hn::Lanes(d)) {
    hn::StoreU(values, d, static_cast<T*>(out) + i);
    values = hn::Add(values, advance);
  }
}

// Sums down columns add one row at a time, so float would drift: use double.
template <typename T>
using WideSum = std::conditional_t<hwy::IsFloat<T>(), double, uint64_t>;

template <typename T>
void AccumulateRows(const void* in, int64_t rows, int64_t width, void* out) {
  constexpr hn::ScalableTag<WideSum<T>> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  auto* sums = static_cast<WideSum<T>*>(out);
  for (int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(in) + row * width;
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + kLanes <= width; i += kLanes) {
      const auto next = hn::LoadU(hn::Rebind<T, decltype(d)>(), x + i);
      auto sum = hn::LoadU(d, sums + i);
      if constexpr (sizeof(T) == 8) sum = hn::Add(sum, next);
      if constexpr (sizeof(T) == 4) sum = hn::Add(sum, hn::PromoteTo(d, next));
      hn::StoreU(sum, d, sums + i);
    }
    for (; i < width; ++i) sums[i] += x[i];
  }
}

template <typename T>
void StoreSums(const void* sums, void* out, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    static_cast<T*>(out)[i] =
        static_cast<T>(static_cast<const WideSum<T>*>(sums)[i]);
  }
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_FUSED_LOOPS_INL_H_
