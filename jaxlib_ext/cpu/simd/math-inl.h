// Activation functions on float and double vectors, good to a few ulps.
// NaN gives NaN.

#if defined(JAXLIB_EXT_CPU_SIMD_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_SIMD_MATH_INL_H_
#undef JAXLIB_EXT_CPU_SIMD_MATH_INL_H_
#else
#define JAXLIB_EXT_CPU_SIMD_MATH_INL_H_
#endif

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Limits x to [-limit, limit]. x86's min and max return their second operand
// when either is NaN, so NaN passes through.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V ClampMagnitude(D d, V x, hn::TFromD<D> limit) {
  return hn::Min(hn::Set(d, limit), hn::Max(hn::Set(d, -limit), x));
}

// The Taylor series of (exp(r) - 1 - r) / r^2, from the term of exp's power
// kPower to that of kLast.
template <int kPower, int kLast, class D, class V = hn::Vec<D>>
HWY_INLINE V ExpSeries(D d, V r, double factorial) {
  const V coefficient = hn::Set(d, static_cast<hn::TFromD<D>>(1 / factorial));
  if constexpr (kPower == kLast) {
    return coefficient;
  } else {
    const V rest = ExpSeries<kPower + 1, kLast>(d, r, factorial * (kPower + 1));
    return hn::MulAdd(rest, r, coefficient);
  }
}

// Writes exp(x) as scale * (1 + fraction), with scale a power of two. Needs
// |x| <= 87 for float and 708 for double, so that scale is a normal number.
template <class D, class V = hn::Vec<D>>
HWY_INLINE void ExpParts(D d, V x, V& scale, V& fraction) {
  using T = hn::TFromD<D>;
  constexpr bool kFloat = sizeof(T) == 4;
  // Adding this rounds to an integer, and leaves it in the low bits with the
  // exponent's bias added.
  const V shifter = hn::Set(d, T(kFloat ? 0x1.8p23 + 127 : 0x1.8p52 + 1023));
  const V shifted = hn::MulAdd(x, hn::Set(d, T(1.4426950408889634)), shifter);
  const V n = hn::Sub(shifted, shifter);
  // ln 2 in two parts; the first is short enough that n times it is exact.
  const T ln2_high = kFloat ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  const T ln2_low = kFloat ? 1.4286068203094173e-6 : 1.9082149292705877e-10;
  V r = hn::NegMulAdd(n, hn::Set(d, ln2_high), x);
  r = hn::NegMulAdd(n, hn::Set(d, ln2_low), r);
  // With |r| <= ln(2) / 2, the first term left out is below half an ulp.
  const V series = ExpSeries<2, kFloat ? 7 : 13>(d, r, 2.0);
  fraction = hn::MulAdd(hn::Mul(r, r), series, r);
  const hn::RebindToUnsigned<D> bits;
  scale = hn::BitCast(
      d, hn::ShiftLeft<hwy::MantissaBits<T>()>(hn::BitCast(bits, shifted)));
}

// Exactly 0 far to the left, so that a closed gate lets nothing through.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V Sigmoid(D d, V x) {
  constexpr hn::TFromD<D> kLimit = sizeof(kLimit) == 4 ? 87 : 708;
  V scale, fraction;
  ExpParts(d, ClampMagnitude(d, hn::Neg(x), kLimit), scale, fraction);
  const V one = hn::Set(d, 1);
  const V y = hn::Div(one, hn::MulAdd(scale, fraction, hn::Add(scale, one)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -kLimit)), y);
}

// expm1(2x) / (expm1(2x) + 2), which keeps its relative accuracy near 0.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V Tanh(D d, V x) {
  V scale, fraction;
  // tanh(20) rounds to 1 in double.
  ExpParts(d, ClampMagnitude(d, hn::Add(x, x), 40), scale, fraction);
  const V expm1 = hn::MulAdd(scale, fraction, hn::Sub(scale, hn::Set(d, 1)));
  return hn::Div(expm1, hn::Add(expm1, hn::Set(d, 2)));
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_SIMD_MATH_INL_H_
