#include "jaxlib_ext/cpu/fused/ops.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/fused/ops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/fused/functions-inl.h"
#include "jaxlib_ext/cpu/fused/loops-inl.h"
#include "jaxlib_ext/cpu/prims/philox-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
namespace {

using fused::OpTable;
using fused::Type;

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
UNARY(Widen, hn::PromoteTo(d, a));
UNARY(Narrow, hn::DemoteTo(hn::Rebind<float, D>(), a));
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

#if HWY_TARGET == HWY_SSE2
// Highway's emulation of float16 has no infinities or NaN; the compiler's has.
void LoadF16s(const void* from, void* to, int64_t n) {
  std::copy_n(static_cast<const _Float16*>(from), n, static_cast<float*>(to));
}
void StoreF16s(const void* from, void* to, int64_t n) {
  std::transform(static_cast<const float*>(from),
                 static_cast<const float*>(from) + n,
                 static_cast<_Float16*>(to),
                 [](float x) { return static_cast<_Float16>(x); });
}
SCALAR_OP(RoundF16, (T a), static_cast<float>(static_cast<_Float16>(a)));
constexpr auto kRoundF16 = MapScalars<RoundF16, 1, float, float>;
#else
UNARY(LoadF16, hn::PromoteTo(d, hn::BitCast(Halves<D>(), a)));
UNARY(StoreF16, hn::BitCast(Shorts<D>(), hn::DemoteTo(Halves<D>(), a)));
UNARY(RoundF16, hn::PromoteTo(d, hn::DemoteTo(Halves<D>(), a)));
constexpr auto LoadF16s = ConvertElements<LoadF16, uint16_t, float>;
constexpr auto StoreF16s = ConvertElements<StoreF16, float, uint16_t>;
constexpr auto kRoundF16 = MapVectors<RoundF16, true, float, float, float>;
#endif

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

template <typename T>
void DrawUniform(const uint32_t* seed, uint64_t first, int64_t n, int bits,
                 void* out) {
  FillUniform(seed, first, n, static_cast<T*>(out), bits);
}

template <typename T>
void DrawNormal(const uint32_t* seed, uint64_t first, int64_t n, int,
                void* out) {
  FillNormal(seed, first, n, static_cast<T*>(out));
}

// Where each element takes kWords words, one of them, counted from 1.
template <int kWords>
void DrawWord(const uint32_t* seed, uint64_t first, int64_t n, int word,
              void* out) {
  philox::ForEachTile<kWords>(
      seed, first, n, [&](const uint32_t* words, int64_t done, int64_t size) {
        for (int64_t i = 0; i < size; ++i) {
          static_cast<uint32_t*>(out)[done + i] = words[i * kWords + word - 1];
        }
      });
}

template <typename T>
constexpr Type kTypeOf = std::is_same_v<T, float>      ? Type::kF32
                         : std::is_same_v<T, double>   ? Type::kF64
                         : std::is_same_v<T, int32_t>  ? Type::kI32
                         : std::is_same_v<T, uint32_t> ? Type::kU32
                         : std::is_same_v<T, int64_t>  ? Type::kI64
                                                       : Type::kU64;

// Registers the operations whose operands have one type.
class Registrar {
 public:
  Registrar(OpTable& table, Type type) : table_(table), type_(type) {}

  fused::Op& Map(const char* name, int arity, fused::MapFunction function) {
    return table_.ops[name][static_cast<int>(type_)] = {
               function, nullptr, arity, {type_, type_, type_}, type_};
  }

  template <class F, typename T>
  fused::Op& Unary(const char* name) {
    return Map(name, 1, MapVectors<F, true, T, T, T>);
  }

  template <class F, typename T>
  void Function(const char* name) {
    Map(name, 1, MapVectors<F, false, T, T, T>).prefetches = true;
  }

  template <class F, typename T>
  void Binary(const char* name) {
    Map(name, 2, MapVectors<F, true, T, T, T, T>);
  }

  template <class F, typename T>
  void Comparison(const char* name) {
    Map(name, 2, MapVectors<F, true, T, int32_t, T, T>).result = Type::kBool;
  }

  template <class F, typename T>
  void Reduction(const char* name) {
    fused::Op& op = Map(name, 1, nullptr);
    op.reduce = ReduceRows<F, T>;
  }

  template <typename T, typename To>
  void Conversion(const char* name) {
    Map(name, 1, MapScalars<Cast<To>, 1, T, To>).result = kTypeOf<To>;
  }

  void Draw(const char* name, fused::DrawFunction function, int max_parameter) {
    fused::Op& op = Map(name, 0, nullptr);
    op.draw = function;
    op.max_parameter = max_parameter;
  }

 private:
  OpTable& table_;
  Type type_;
};

// What depends on the size of the elements alone. Bits is unsigned.
template <typename Bits>
void RegisterBitwise(OpTable& table, Type type) {
  Registrar r(table, type);
  r.Binary<And, Bits>("and");
  r.Binary<Or, Bits>("or");
  r.Binary<Xor, Bits>("xor");
  r.Map("select", 3, MapVectors<Select, true, Bits, Bits, int32_t, Bits, Bits>)
      .operands[0] = Type::kBool;
  table.moves[static_cast<int>(type)] = {CopyElements<Bits>, CopyElements<Bits>,
                                         ExpandRows<Bits>};
}

template <typename T>
void RegisterNumber(OpTable& table) {
  using Bits = hwy::MakeUnsigned<T>;
  // Sums and products of integers have the same bits with or without a sign.
  using Ring = std::conditional_t<hwy::IsFloat<T>(), T, Bits>;
  RegisterBitwise<Bits>(table, kTypeOf<T>);
  Registrar r(table, kTypeOf<T>);
  r.Binary<Add, Ring>("add");
  r.Binary<Sub, Ring>("sub");
  r.Binary<Mul, Ring>("mul");
  r.Binary<Min, T>("min");
  r.Binary<Max, T>("max");
  r.Comparison<Eq, Ring>("eq");
  r.Comparison<Ne, Ring>("ne");
  r.Comparison<Lt, T>("lt");
  r.Comparison<Le, T>("le");
  r.Reduction<Add, Ring>("reduce_sum");
  r.Reduction<Mul, Ring>("reduce_prod");
  r.Reduction<Min, T>("reduce_min");
  r.Reduction<RunningMax, T>("reduce_max");
  r.Conversion<T, float>("to_f32");
  r.Conversion<T, double>("to_f64");
  r.Conversion<T, int32_t>("to_i32");
  r.Conversion<T, uint32_t>("to_u32");
  r.Conversion<T, int64_t>("to_i64");
  r.Conversion<T, uint64_t>("to_u64");
  if constexpr (sizeof(T) == 4) {
    r.Unary<Same, Bits>("as_f32").result = Type::kF32;
    r.Unary<Same, Bits>("as_i32").result = Type::kI32;
    r.Unary<Same, Bits>("as_u32").result = Type::kU32;
  } else {
    r.Unary<Same, Bits>("as_f64").result = Type::kF64;
    r.Unary<Same, Bits>("as_i64").result = Type::kI64;
    r.Unary<Same, Bits>("as_u64").result = Type::kU64;
  }
  fused::Moves& moves = table.moves[static_cast<int>(kTypeOf<T>)];
  moves.accumulate = AccumulateRows<Ring>;
  moves.add_sums = AccumulateRows<WideSum<T>>;
  moves.store_sums = StoreSums<Ring>;
}

template <typename T>
void RegisterInteger(OpTable& table) {
  using Bits = hwy::MakeUnsigned<T>;
  RegisterNumber<T>(table);
  Registrar r(table, kTypeOf<T>);
  r.Binary<Shl, Bits>("shl");
  r.Binary<Shr, Bits>("shr");
  r.Map("div", 2, MapScalars<IntDiv, 2, T, T>);
  r.Map("rem", 2, MapScalars<IntRem, 2, T, T>);
  table.moves[static_cast<int>(kTypeOf<T>)].count = CountFrom<Bits>;
}

template <typename T, T (*kFunction)(T)>
struct Libm1 {
  static T Apply(T a) { return kFunction(a); }
};
template <typename T, T (*kFunction)(T, T)>
struct Libm2 {
  static T Apply(T a, T b) { return kFunction(a, b); }
};

template <typename T>
void RegisterFloat(OpTable& table) {
  RegisterNumber<T>(table);
  Registrar r(table, kTypeOf<T>);
  r.Binary<Div, T>("div");
  r.Unary<Neg, T>("neg");
  r.Unary<Abs, T>("abs");
  r.Function<Sqrt, T>("sqrt");
  r.Function<Floor, T>("floor");
  r.Function<Ceil, T>("ceil");
  r.Function<Rint, T>("rint");
  r.Function<Exp, T>("exp");
  r.Map("exp_sub", 2, MapVectors<ExpOfDifference, false, T, T, T, T>)
      .prefetches = true;
  r.Function<Expm1, T>("expm1");
  r.Function<Log, T>("log");
  r.Function<Log1p, T>("log1p");
  r.Function<TanhOp, T>("tanh");
  r.Function<Logistic, T>("logistic");
  r.Map("fma", 3,
        HWY_NATIVE_FMA ? MapVectors<Fma, true, T, T, T, T, T>
                       : MapScalars<ExactFma, 3, T, T>);
  r.Draw("uniform", DrawUniform<T>, Limits<T>::digits);
  r.Draw("normal", DrawNormal<T>, 1);
#define LIBM(name, function, arity) \
  r.Map(name, arity, MapScalars<Libm##arity<T, std::function>, arity, T, T>)
  LIBM("sin", sin, 1);
  LIBM("cos", cos, 1);
  LIBM("tan", tan, 1);
  LIBM("asin", asin, 1);
  LIBM("acos", acos, 1);
  LIBM("atan", atan, 1);
  LIBM("sinh", sinh, 1);
  LIBM("cosh", cosh, 1);
  LIBM("asinh", asinh, 1);
  LIBM("acosh", acosh, 1);
  LIBM("atanh", atanh, 1);
  LIBM("exp2", exp2, 1);
  LIBM("cbrt", cbrt, 1);
  LIBM("erf", erf, 1);
  LIBM("erfc", erfc, 1);
  LIBM("atan2", atan2, 2);
  LIBM("pow", pow, 2);
  LIBM("rem", fmod, 2);
#undef LIBM
}

OpTable MakeTable() {
  OpTable table;
  RegisterFloat<float>(table);
  RegisterFloat<double>(table);
  RegisterInteger<int32_t>(table);
  RegisterInteger<uint32_t>(table);
  RegisterInteger<int64_t>(table);
  RegisterInteger<uint64_t>(table);
  RegisterBitwise<uint32_t>(table, Type::kBool);

  Registrar f32(table, Type::kF32), f64(table, Type::kF64),
      i32(table, Type::kI32), u32(table, Type::kU32);
  f32.Unary<RoundBf16, float>("round_bf16");
  f32.Map("round_f16", 1, kRoundF16);
  u32.Draw("word_of_2", DrawWord<2>, 2);
  u32.Draw("word_of_4", DrawWord<4>, 4);
  // Vector forms of the common cases, in place of the scalar ones above.
  f32.Function<Erf, float>("erf");
  f32.Function<Erfc, float>("erfc");
  f32.Map("to_f64", 1, MapVectors<Widen, true, double, double, float>).result =
      Type::kF64;
  f64.Map("to_f32", 1, MapVectors<Narrow, true, double, float, double>).result =
      Type::kF32;
  i32.Map("to_f32", 1, MapVectors<ToFloat, true, int32_t, float, int32_t>)
      .result = Type::kF32;

  const auto stored_as = [&](Type type, auto load, auto store) {
    table.moves[static_cast<int>(type)] = {load, store, ExpandRows<uint32_t>};
  };
  stored_as(Type::kBool, ConvertElements<LoadBool, uint8_t, int32_t>,
            ConvertElements<StoreBool, int32_t, uint8_t>);
  stored_as(Type::kBF16, ConvertElements<LoadBf16, uint16_t, float>,
            ConvertElements<StoreBf16, float, uint16_t>);
  stored_as(Type::kF16, LoadF16s, StoreF16s);
  return table;
}

#undef VECTOR_OP
#undef UNARY
#undef BINARY
#undef SCALAR_OP

}  // namespace

const OpTable* FusedOps() {
  static const auto* table = new OpTable(MakeTable());
  return table;
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {

HWY_EXPORT(FusedOps);

const fused::OpTable& fused::CurrentOps() {
  return *HWY_DYNAMIC_DISPATCH(FusedOps)();
}

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
