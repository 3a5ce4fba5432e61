#include "jaxlib_ext/cpu/simd/rows.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/simd/rows.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/load-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

template <typename T>
void WidenRow(const void* from, DType dtype, int64_t count, T* to) {
  WithStoredType<T>(dtype, [&](auto type) HWY_ATTR {
    const auto* stored = static_cast<const decltype(type)*>(from);
    const hn::ScalableTag<T> d;
    const int64_t lanes = hn::Lanes(d);
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) {
      hn::StoreU(LoadWidened(d, stored + i), d, to + i);
    }
    if (i < count) {
      hn::StoreN(LoadWidened(d, stored + i, count - i), d, to + i, count - i);
    }
  });
}

template <typename T>
void Interleave(const void* from, DType dtype, int64_t rows, int64_t count,
                T* to) {
  WithStoredType<T>(dtype, [&](auto type) HWY_ATTR {
    const auto* stored = static_cast<const decltype(type)*>(from);
    const hn::ScalableTag<T> d;
    const int64_t lanes = hn::Lanes(d);
    for (int64_t i = 0; i < count; i += lanes) {
      for (int64_t row = 0; row < rows; ++row, to += lanes) {
        const auto* at = stored + row * count + i;
        hn::StoreU(i + lanes <= count ? LoadWidened(d, at)
                                      : LoadWidened(d, at, count - i),
                   d, to);
      }
    }
  });
}

template <class To, class V>
HWY_INLINE hn::Vec<To> Narrow(To to, V value) {
  using Stored = hn::TFromD<To>;
  if constexpr (std::is_same_v<Stored, hn::TFromV<V>>) {
    return value;
  } else if constexpr (sizeof(Stored) * 2 == sizeof(hn::TFromV<V>)) {
    return hn::DemoteTo(to, value);
  } else {
    return hn::DemoteTo(to, hn::DemoteTo(hn::Rebind<float, To>(), value));
  }
}

template <typename T>
void NarrowRow(const T* from, int64_t count, void* to, DType dtype) {
  WithStoredType<T>(dtype, [&](auto type) HWY_ATTR {
    auto* stored = static_cast<decltype(type)*>(to);
    const hn::ScalableTag<T> d;
    const hn::Rebind<decltype(type), decltype(d)> narrow;
    const int64_t lanes = hn::Lanes(d);
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) {
      hn::StoreU(Narrow(narrow, hn::LoadU(d, from + i)), narrow, stored + i);
    }
    if (i < count) {
      hn::StoreN(Narrow(narrow, hn::LoadN(d, from + i, count - i)), narrow,
                 stored + i, count - i);
    }
  });
}

template <typename T>
void AddRows(const T* from, int64_t rows, int64_t stride, int64_t count,
             T* sum) {
  const hn::ScalableTag<T> d;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  // Two vectors at a time use a whole cache line of each row.
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    auto low = hn::Zero(d), high = hn::Zero(d);
    for (int64_t row = 0; row < rows; ++row) {
      low = hn::Add(low, hn::LoadU(d, from + row * stride + i));
      high = hn::Add(high, hn::LoadU(d, from + row * stride + i + lanes));
    }
    hn::StoreU(hn::Add(low, hn::LoadU(d, sum + i)), d, sum + i);
    hn::StoreU(hn::Add(high, hn::LoadU(d, sum + i + lanes)), d,
               sum + i + lanes);
  }
  for (; i < count; i += lanes) {
    const size_t left = count - i;
    auto total = hn::Zero(d);
    for (int64_t row = 0; row < rows; ++row) {
      total = hn::Add(total, hn::LoadN(d, from + row * stride + i, left));
    }
    hn::StoreN(hn::Add(total, hn::LoadN(d, sum + i, left)), d, sum + i, left);
  }
}

template <typename T>
void ScaleOrDrop(const uint8_t* keep, T scale, int64_t count, T* row) {
  const hn::ScalableTag<T> d;
  const hn::RebindToUnsigned<decltype(d)> words;
  const hn::Rebind<uint8_t, decltype(d)> bytes;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto flags = hn::PromoteTo(words, hn::LoadU(bytes, keep + i));
    const auto dropped = hn::RebindMask(d, hn::Eq(flags, hn::Zero(words)));
    const auto scaled = hn::Mul(hn::LoadU(d, row + i), hn::Set(d, scale));
    hn::StoreU(hn::IfThenZeroElse(dropped, scaled), d, row + i);
  }
  for (; i < count; ++i) row[i] = keep[i] ? row[i] * scale : 0;
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {

template <typename T>
void LoadRow(const void* from, DType dtype, int64_t count, T* to) {
  if (dtype == kDTypeOf<T>) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(WidenRow<T>)(from, dtype, count, to);
  }
}

template <typename T>
void StoreRow(const T* from, int64_t count, void* to, DType dtype) {
  if (dtype == kDTypeOf<T>) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(NarrowRow<T>)(from, count, to, dtype);
  }
}

template <typename T>
void AddRows(const T* from, int64_t rows, int64_t stride, int64_t count,
             T* sum) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(AddRows<T>)(from, rows, stride, count, sum);
}

template <typename T>
void Interleave(const void* from, DType dtype, int64_t rows, int64_t count,
                T* to) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Interleave<T>)(from, dtype, rows, count,
                                                   to);
}

template <typename T>
void ScaleOrDrop(const uint8_t* keep, T scale, int64_t count, T* row) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(ScaleOrDrop<T>)(keep, scale, count, row);
}

template void LoadRow(const void*, DType, int64_t, float*);
template void LoadRow(const void*, DType, int64_t, double*);
template void StoreRow(const float*, int64_t, void*, DType);
template void StoreRow(const double*, int64_t, void*, DType);
template void Interleave(const void*, DType, int64_t, int64_t, float*);
template void Interleave(const void*, DType, int64_t, int64_t, double*);
template void AddRows(const float*, int64_t, int64_t, int64_t, float*);
template void AddRows(const double*, int64_t, int64_t, int64_t, double*);
template void ScaleOrDrop(const uint8_t*, float, int64_t, float*);
template void ScaleOrDrop(const uint8_t*, double, int64_t, double*);

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
