// Several vectors that act as one. An activation is a long chain of dependent
// instructions, and the processor overlaps such chains well only if they are
// interleaved. Unqualified calls of Highway's names find the operations here.

#if defined(JAXLIB_EXT_CPU_SIMD_BUNDLE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_SIMD_BUNDLE_INL_H_
#undef JAXLIB_EXT_CPU_SIMD_BUNDLE_INL_H_
#else
#define JAXLIB_EXT_CPU_SIMD_BUNDLE_INL_H_
#endif

#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE::bundle {

namespace hn = hwy::HWY_NAMESPACE;

// In the place of a Highway tag.
template <class D, int kCount>
struct Tag {
  using T = hn::TFromD<D>;
};

template <class V, int kCount>
struct Bundle {
  V at[kCount];
};

template <class D, int kCount>
HWY_INLINE Bundle<hn::Vec<D>, kCount> Set(Tag<D, kCount>, hn::TFromD<D> value) {
  Bundle<hn::Vec<D>, kCount> result;
  HWY_UNROLL(4)
  for (auto& vector : result.at) vector = hn::Set(D(), value);
  return result;
}

#define JAX_EXT_EACH(name, operands, expression)           \
  template <class V, int kCount>                           \
  HWY_INLINE Bundle<V, kCount> name operands {             \
    HWY_UNROLL(4)                                          \
    for (int i = 0; i < kCount; ++i) a.at[i] = expression; \
    return a;                                              \
  }
#define JAX_EXT_BINARY(name, function)                           \
  JAX_EXT_EACH(name, (Bundle<V, kCount> a, Bundle<V, kCount> b), \
               hn::function(a.at[i], b.at[i]))
#define JAX_EXT_TERNARY(name)                                                \
  JAX_EXT_EACH(                                                              \
      name, (Bundle<V, kCount> a, Bundle<V, kCount> b, Bundle<V, kCount> c), \
      hn::name(a.at[i], b.at[i], c.at[i]))

JAX_EXT_EACH(IntoExponent, (Bundle<V, kCount> a),
             HWY_NAMESPACE::IntoExponent(a.at[i]))
JAX_EXT_BINARY(operator+, Add)
JAX_EXT_BINARY(operator-, Sub)
JAX_EXT_BINARY(operator*, Mul)
JAX_EXT_BINARY(operator/, Div)
JAX_EXT_BINARY(Min, Min)
JAX_EXT_BINARY(Max, Max)
JAX_EXT_TERNARY(MulAdd)
JAX_EXT_TERNARY(NegMulAdd)

#undef JAX_EXT_EACH
#undef JAX_EXT_BINARY
#undef JAX_EXT_TERNARY

}  // namespace jax_ext::cpu::HWY_NAMESPACE::bundle
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_SIMD_BUNDLE_INL_H_
