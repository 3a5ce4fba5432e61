// Elementary functions over their whole domain, with IEEE's special cases.
// Results too small to be normal are zero, as they are in XLA.

#if defined(JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
#undef JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
#else
#define JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
#endif

#include <cstddef>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

// Coefficients go from the constant term up.
template <class D, class V, size_t kCount>
HWY_INLINE V Polynomial(D d, V x, const float (&coefficients)[kCount]) {
  V sum = hn::Set(d, coefficients[kCount - 1]);
#pragma GCC unroll 16
  for (size_t i = 2; i <= kCount; ++i) {
    sum = hn::MulAdd(sum, x, hn::Set(d, coefficients[kCount - i]));
  }
  return sum;
}

// Takes exp(x) as 2^(n - 1) * 2 exp(r), so that the power of two is finite
// wherever the result is. At the clamps that power is 0 or infinite. It is 0
// below exp(-86.99) too, a little above the smallest normal float.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V FullExp(D d, V x) {
  using T = hn::TFromD<D>;
  constexpr bool kFloat = sizeof(T) == 4;
  x = hn::Min(hn::Set(d, T(kFloat ? 89.4 : 710.5)),
              hn::Max(hn::Set(d, T(kFloat ? -87.3 : -708.4)), x));
  const V shifter = hn::Set(d, T(kFloat ? 0x1.8p23 + 126 : 0x1.8p52 + 1022));
  const V shifted = hn::MulAdd(x, hn::Set(d, T(1.4426950408889634)), shifter);
  const V n = hn::Sub(shifted, shifter);
  V r = hn::NegMulAdd(n, hn::Set(d, T(kFloat ? 0x1.62e4p-1 : 0x1.62e42feep-1)),
                      x);
  r = hn::NegMulAdd(
      n, hn::Set(d, T(kFloat ? 1.4286068203094173e-6 : 1.9082149292705877e-10)),
      r);
  const V two = hn::Set(d, 2);
  V series;
  if constexpr (kFloat) {
    // A least-squares fit of 2 (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2.
    series = Polynomial(
        d, r, {1.f, 0.33333155f, 0.08333389f, 0.016726261f, 0.0027787665f});
  } else {
    series = ExpSeries<2, 13>(d, r, 1.0);
  }
  const hn::RebindToUnsigned<D> bits;
  const V scale = hn::BitCast(
      d, hn::ShiftLeft<hwy::MantissaBits<T>()>(hn::BitCast(bits, shifted)));
  return hn::Mul(hn::MulAdd(hn::MulAdd(series, r, two), r, two), scale);
}

// Gives `y`, a logarithm of `x`, its values at 0, below it, infinity and NaN.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V WithLogEdges(D d, V x, V y) {
  y = hn::IfThenElse(hn::Lt(x, hn::Inf(d)), y, x);
  y = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::NaN(d), y);
  return hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(hn::Inf(d)), y);
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V FullLog(D d, V x) {
  return WithLogEdges(d, x, hn::Log(d, x));
}

// log(u) * x / (u - 1) cancels the rounding error of u = 1 + x.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V FullLog1p(D d, V x) {
  const V one = hn::Set(d, 1);
  const V u = hn::Add(x, one);
  const V y = hn::Mul(hn::Log(d, u), hn::Div(x, hn::Sub(u, one)));
  return hn::IfThenElse(hn::Eq(u, one), x, WithLogEdges(d, u, y));
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V FullExpm1(D d, V x) {
  const V one = hn::Set(d, 1);
  V scale, fraction;
  ExpParts(d, x, scale, fraction);
  const V near = hn::MulAdd(scale, fraction, hn::Sub(scale, one));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), one), hn::CopySign(near, x),
                        hn::Sub(FullExp(d, x), one));
}

// erf(x) for float |x| <= 1, from a least-squares fit of erf(x) / x.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V SmallErf(D d, V x) {
  return hn::Mul(x, Polynomial(d, hn::Mul(x, x),
                               {1.128379166f, -0.3761262557f, 0.1128358225f,
                                -0.0268536911f, 5.188098889e-3f,
                                -8.00818932e-4f, 7.847259114e-5f}));
}

// erfc(|x|) for float, from a fit of erfc(x) exp(x^2) / t in t = 2 / (2 + x).
template <class D, class V = hn::Vec<D>>
HWY_INLINE V ErfcOfMagnitude(D d, V x) {
  const V two = hn::Set(d, 2);
  x = hn::Min(hn::Set(d, 10), hn::Abs(x));
  const V t = hn::Div(two, hn::Add(two, x));
  const V fit = Polynomial(d, hn::Sub(t, hn::Set(d, 0.5f)),
                           {0.5107913723f, 0.6871608406f, 0.5589391318f,
                            0.1457495975f, -0.1718708351f, -0.1031458774f,
                            0.09547263314f, 0.04902980467f, -0.06013317159f});
  // x^2 = high^2 + rest with high^2 exact: exp would magnify its rounding.
  const V high =
      hn::And(x, hn::BitCast(d, hn::Set(hn::RebindToUnsigned<D>(), ~0xfffu)));
  const V rest = hn::Mul(hn::Sub(high, x), hn::Add(high, x));
  const V correction =
      Polynomial(d, rest, {1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24});
  return hn::Mul(FullExp(d, hn::Neg(hn::Mul(high, high))),
                 hn::Mul(hn::Mul(t, fit), correction));
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V FloatErf(D d, V x) {
  const V one = hn::Set(d, 1);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), one), SmallErf(d, x),
                        hn::CopySign(hn::Sub(one, ErfcOfMagnitude(d, x)), x));
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V FloatErfc(D d, V x) {
  const V tail = ErfcOfMagnitude(d, x);
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::Sub(hn::Set(d, 2), tail),
                        tail);
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
