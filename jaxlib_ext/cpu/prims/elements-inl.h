// Vector loads and stores of any float type, as the type that it computes in.

#if defined(JAXLIB_EXT_CPU_PRIMS_ELEMENTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_PRIMS_ELEMENTS_INL_H_
#undef JAXLIB_EXT_CPU_PRIMS_ELEMENTS_INL_H_
#else
#define JAXLIB_EXT_CPU_PRIMS_ELEMENTS_INL_H_
#endif

#include <cstdint>
#include <limits>
#include <type_traits>

#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/load-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename Stored>
using Computed = std::conditional_t<sizeof(Stored) == 8, double, float>;

template <typename Stored>
using ComputeTag = hn::ScalableTag<Computed<Stored>>;

template <class D>
HWY_INLINE hn::Vec<D> MinusInfinity(D d) {
  return hn::Set(d, -std::numeric_limits<hn::TFromD<D>>::infinity());
}

// Highway's partial loads and stores of small types are long, and rarely run.
template <class D>
HWY_NOINLINE hn::Vec<D> LoadFew(D d, const hn::TFromD<D>* from, size_t count) {
  return hn::LoadN(d, from, count);
}
template <class D>
HWY_NOINLINE void StoreFew(hn::Vec<D> v, D d, hn::TFromD<D>* to, size_t count) {
  hn::StoreN(v, d, to, count);
}

// Reads a vector, or only `count` elements if that is fewer; the rest are 0.
template <class D, typename Stored>
HWY_INLINE hn::Vec<D> Read(D d, const Stored* from,
                           int64_t count = hn::MaxLanes(D())) {
  const bool whole = count >= static_cast<int64_t>(hn::Lanes(d));
  if constexpr (std::is_same_v<Stored, hn::TFromD<D>>) {
    return HWY_LIKELY(whole) ? hn::LoadU(d, from) : hn::LoadN(d, from, count);
  } else {
    const hn::Rebind<Stored, D> narrow;
    const auto stored = HWY_LIKELY(whole) ? hn::LoadU(narrow, from)
                                          : LoadFew(narrow, from, count);
    if constexpr (std::is_integral_v<Stored>) {
      return hn::PromoteTo(d, stored);
    } else {
      return Widen(d, stored);
    }
  }
}

// Writes a vector, or only `count` elements if that is fewer.
template <class D, typename Stored>
HWY_INLINE void Write(D d, hn::Vec<D> v, Stored* to,
                      int64_t count = hn::MaxLanes(D())) {
  const hn::Rebind<Stored, D> narrow;
  hn::Vec<decltype(narrow)> stored;
  if constexpr (std::is_same_v<Stored, hn::TFromD<D>>) {
    stored = v;
  } else {
    stored = hn::DemoteTo(narrow, v);
  }
  if (HWY_LIKELY(count >= static_cast<int64_t>(hn::Lanes(d)))) {
    hn::StoreU(stored, narrow, to);
  } else {
    StoreFew(stored, narrow, to, count);
  }
}

template <typename Stored>
void WriteAll(const Computed<Stored>* from, int64_t count, Stored* to) {
  const ComputeTag<Stored> d;
  for (int64_t i = 0; i < count; i += hn::Lanes(d)) {
    Write(d, Read(d, from + i, count - i), to + i, count - i);
  }
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_PRIMS_ELEMENTS_INL_H_
