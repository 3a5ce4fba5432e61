// Elementary functions over their whole domain, with IEEE's special cases.
// Results too small to be normal are zero, as they are in XLA.

#if defined(JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
#undef JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
#else
#define JAXLIB_EXT_CPU_FUSED_FUNCTIONS_INL_H_
#endif

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

// Takes exp(x) as 2^(n - 1) * 2 exp(r), so that the power of two is finite
// wherever the result is. At the clamps that power is 0 or infinite. It is 0
// below exp(-86.99) too, a little above the smallest normal float.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V FullExp(D d, V x) {
  constexpr bool kFloat = kIsFloat<D>;
  V scale;
  const V r = ReduceForExp<-1>(
      d, Limit(d, x, kFloat ? -87.3 : -708.4, kFloat ? 89.4 : 710.5), scale);
  return hn::Mul(hn::MulAdd(ExpSlope<2>(d, r), r, hn::Set(d, 2)), scale);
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
  const V near = NormalExpm1(d, x);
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
