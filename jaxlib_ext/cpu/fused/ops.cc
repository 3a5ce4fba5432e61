// The table of operations by name and type, once per instruction set.

#include "jaxlib_ext/cpu/fused/ops.h"

#include <cmath>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/fused/ops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/fused/arithmetic-inl.h"
#include "jaxlib_ext/cpu/fused/loops-inl.h"
#include "jaxlib_ext/cpu/prims/philox-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
namespace {

using fused::OpTable;
using fused::Type;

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
  f32.Unary<RoundF16, float>("round_f16");
  u32.Draw("word_of_2", DrawWord<2>, 2);
  u32.Draw("word_of_4", DrawWord<4>, 4);
  // Vector forms of the common cases, in place of the scalar ones above.
  f32.Function<Erf, float>("erf");
  f32.Function<Erfc, float>("erfc");
  f32.Map("to_f64", 1, MapVectors<ToDouble, true, double, double, float>)
      .result = Type::kF64;
  f64.Map("to_f32", 1, MapVectors<FromDouble, true, double, float, double>)
      .result = Type::kF32;
  i32.Map("to_f32", 1, MapVectors<ToFloat, true, int32_t, float, int32_t>)
      .result = Type::kF32;

  const auto stored_as = [&](Type type, auto load, auto store) {
    table.moves[static_cast<int>(type)] = {load, store, ExpandRows<uint32_t>};
  };
  stored_as(Type::kBool, ConvertElements<LoadBool, uint8_t, int32_t>,
            ConvertElements<StoreBool, int32_t, uint8_t>);
  stored_as(Type::kBF16, ConvertElements<LoadBf16, uint16_t, float>,
            ConvertElements<StoreBf16, float, uint16_t>);
  stored_as(Type::kF16, ConvertElements<LoadF16, uint16_t, float>,
            ConvertElements<StoreF16, float, uint16_t>);
  return table;
}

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
