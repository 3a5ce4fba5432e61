// What each operation does to one vector, or to one element if it has no vector
// form. loops-inl.h takes these over a tile.

#if defined(JAXLIB_EXT_CPU_FUSED_ARITHMETIC_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_FUSED_ARITHMETIC_INL_H_
#undef JAXLIB_EXT_CPU_FUSED_ARITHMETIC_INL_H_
#else
#define JAXLIB_EXT_CPU_FUSED_ARITHMETIC_INL_H_
#endif

#include <cmath>
#include <limits>
#include <type_traits>

#include "hwy/highway.h"
#include "jaxlib_ext/cpu/fused/functions-inl.h"
#include "jaxlib_ext/cpu/simd/load-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
namespace {

// Lambdas would not inherit the instruction set.
#define VECTOR_OP(Name, operands, ...)                \
  struct Name {                                       \
    template <class D, class V, class W = hn::Vec<D>> \
    static HWY_INLINE auto Apply operands {           \
      return __VA_ARGS__;                             \
    }                                                 \
  }
#define UNARY(Name, ...) VECTOR_OP(Name, (D d, V a), __VA_ARGS__)
#define BINARY(Name, ...) VECTOR_OP(Name, (D d, V a, V b), __VA_ARGS__)
#define SCALAR_OP(Name, operands, ...) \
  struct Name {                        \
    template <typename T>              \
    static auto Apply operands {       \
      return __VA_ARGS__;              \
    }                                  \
  }

template <class D>
using Bools = hn::Rebind<int32_t, D>;
template <class D>
using Unsigned = hn::RebindToUnsigned<D>;

template <class D>
HWY_INLINE auto ToBools(D d, hn::Mask<D> mask) {
  const auto bits = hn::BitCast(Unsigned<D>(), hn::VecFromMask(d, mask));
  if constexpr (sizeof(hn::TFromD<D>) == 4) {
    return hn::BitCast(Bools<D>(), bits);
  } else {
    return hn::BitCast(Bools<D>(), hn::TruncateTo(Unsigned<Bools<D>>(), bits));
  }
}

template <class D>
HWY_INLINE auto FromBools(D d, hn::Vec<Bools<D>> bools) {
  if constexpr (sizeof(hn::TFromD<D>) == 4) {
    return hn::MaskFromVec(hn::BitCast(d, bools));
  } else {
    return hn::MaskFromVec(
        hn::BitCast(d, hn::PromoteTo(hn::RebindToSigned<D>(), bools)));
  }
}

template <typename T>
using Limits = std::numeric_limits<T>;

struct Add {
  template <typename T>
  static T Identity() {
    return 0;
  }
  template <class D, class V>
  static HWY_INLINE V Apply(D, V a, V b) {
    return hn::Add(a, b);
  }
};

struct Mul {
  template <typename T>
  static T Identity() {
    return 1;
  }
  template <class D, class V>
  static HWY_INLINE V Apply(D, V a, V b) {
    return hn::Mul(a, b);
  }
};

// x86's min and max return their second operand for NaNs and for two zeros.
// The OR of both orders is therefore NaN if either is, and puts -0 below +0.
struct Min {
  template <typename T>
  static T Identity() {
    return hwy::IsFloat<T>() ? Limits<T>::infinity() : Limits<T>::max();
  }
  template <class D, class V>
  static HWY_INLINE V Apply(D, V a, V b) {
    return hn::Or(hn::Min(a, b), hn::Min(b, a));
  }
};

struct Max {
  template <typename T>
  static T Identity() {
    return hwy::IsFloat<T>() ? -Limits<T>::infinity() : Limits<T>::min();
  }
  template <class D, class V>
  static HWY_INLINE V Apply(D d, V a, V b) {
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      return hn::Neg(Min::Apply(d, hn::Neg(a), hn::Neg(b)));
    } else {
      return hn::Max(a, b);
    }
  }
};

// The reduction, without the negations in its loop. Zeros of both signs may
// come out as either.
struct RunningMax : Max {
  template <class D, class V>
  static HWY_INLINE V Apply(D, V a, V b) {
    return hn::Or(hn::Max(a, b), hn::Max(b, a));
  }
};

// Leaves the nearest bfloat16, ties to even, in the upper half of each lane.
template <class D, class V>
HWY_INLINE auto Bf16Bits(D, V a) {
  const Unsigned<D> u;
  const auto bits = hn::BitCast(u, a);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(u, 1));
  return hn::IfThenElse(hn::RebindMask(u, hn::IsNaN(a)), hn::Set(u, 0x7fc00000),
                        hn::Add(hn::Add(bits, odd), hn::Set(u, 0x7fff)));
}

template <class D>
using Halves = hn::Rebind<hwy::float16_t, D>;
template <class D>
using Shorts = hn::Rebind<uint16_t, D>;

BINARY(Sub, hn::Sub(a, b));
BINARY(Div, hn::Div(a, b));
BINARY(And, hn::And(a, b));
BINARY(Or, hn::Or(a, b));
BINARY(Xor, hn::Xor(a, b));
BINARY(Eq, ToBools(d, hn::Eq(a, b)));
BINARY(Ne, ToBools(d, hn::Not(hn::Eq(a, b))));
BINARY(Lt, ToBools(d, hn::Lt(a, b)));
BINARY(Le, ToBools(d, hn::Le(a, b)));
// The shifts take unsigned lanes, and any count.
BINARY(Shl, hn::IfThenElseZero(hn::Lt(b, hn::Set(d, 8 * sizeof(hn::TFromD<D>))),
                               hn::Shl(a, b)));
BINARY(Shr, hn::IfThenElseZero(hn::Lt(b, hn::Set(d, 8 * sizeof(hn::TFromD<D>))),
                               hn::Shr(a, b)));
VECTOR_OP(Select, (D d, V a, W b, W c), hn::IfThenElse(FromBools(d, a), b, c));
VECTOR_OP(Fma, (D, V a, V b, V c), hn::MulAdd(a, b, c));
UNARY(Same, a);
UNARY(Neg, hn::Neg(a));
UNARY(Abs, hn::Abs(a));
UNARY(Sqrt, hn::Sqrt(a));
UNARY(Floor, hn::Floor(a));
UNARY(Ceil, hn::Ceil(a));
UNARY(Rint, hn::Round(a));
UNARY(Exp, FullExp(d, a));
BINARY(ExpOfDifference, FullExp(d, hn::Sub(a, b)));
UNARY(Expm1, FullExpm1(d, a));
UNARY(Log, FullLog(d, a));
UNARY(Log1p, FullLog1p(d, a));
UNARY(TanhOp, hn::CopySign(HWY_NAMESPACE::Tanh(d, a), a));
UNARY(Logistic, Sigmoid(d, a));
UNARY(Erf, FloatErf(d, a));
UNARY(Erfc, FloatErfc(d, a));
UNARY(ToFloat, hn::ConvertTo(hn::RebindToFloat<D>(), a));
UNARY(ToDouble, hn::PromoteTo(d, a));
UNARY(FromDouble, hn::DemoteTo(hn::Rebind<float, D>(), a));
UNARY(RoundBf16, hn::BitCast(d, hn::And(Bf16Bits(d, a),
                                        hn::Set(Unsigned<D>(), 0xffff0000))));
UNARY(LoadBf16,
      hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(Unsigned<D>(), a))));
UNARY(StoreBf16, hn::DemoteTo(Shorts<D>(),
                              hn::BitCast(Bools<D>(),
                                          hn::ShiftRight<16>(Bf16Bits(d, a)))));
UNARY(LoadBool, ToBools(Bools<D>(), hn::Ne(hn::PromoteTo(Bools<D>(), a),
                                           hn::Zero(Bools<D>()))));
UNARY(StoreBool, hn::DemoteTo(hn::Rebind<uint8_t, D>(), hn::Neg(a)));
UNARY(LoadF16, Widen(d, hn::BitCast(Halves<D>(), a)));
UNARY(StoreF16, hn::BitCast(Shorts<D>(), hn::DemoteTo(Halves<D>(), a)));
UNARY(RoundF16, Widen(d, hn::DemoteTo(Halves<D>(), a)));

// XLA's integer division never traps.
template <typename T>
bool Overflows(T a, T b) {
  return std::is_signed_v<T> && a == Limits<T>::min() && b == T(-1);
}
SCALAR_OP(IntDiv, (T a, T b), b == 0 ? T(-1) : Overflows(a, b) ? a : a / b);
SCALAR_OP(IntRem, (T a, T b), b == 0 ? a : Overflows(a, b) ? T{0} : a % b);
SCALAR_OP(ExactFma, (T a, T b, T c), std::fma(a, b, c));

// Floats saturate, and NaN becomes 0. Integers wrap.
template <typename To>
struct Cast {
  template <typename T>
  static To Apply(T a) {
    if constexpr (hwy::IsFloat<T>() && !hwy::IsFloat<To>()) {
      if (a != a) return 0;
      if (a <= static_cast<T>(Limits<To>::min())) return Limits<To>::min();
      if (a >= static_cast<T>(Limits<To>::max())) return Limits<To>::max();
    }
    return static_cast<To>(a);
  }
};

#undef VECTOR_OP
#undef UNARY
#undef BINARY
#undef SCALAR_OP

}  // namespace
}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_FUSED_ARITHMETIC_INL_H_
