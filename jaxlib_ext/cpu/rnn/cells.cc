#include "jaxlib_ext/cpu/rnn/cells.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/rnn/cells.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

using rnn::Block;
using rnn::Pass;
using rnn::Record;

// One vector of units in one record, or fewer at the end of a row.
template <typename T, bool kPartial>
struct Units {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;

  HWY_INLINE V Own(int64_t field) const { return Read(record + field); }
  HWY_INLINE V Linked(int64_t field) const { return Read(link + field); }
  HWY_INLINE V Read(const T* from) const {
    return kPartial ? hn::LoadN(D(), from, count) : hn::LoadU(D(), from);
  }
  HWY_INLINE V Put(int64_t field, V value) const {
    if constexpr (kPartial) {
      hn::StoreN(value, D(), record + field, count);
    } else {
      hn::StoreU(value, D(), record + field);
    }
    return value;
  }

  T* record;
  const T* link;
  size_t count;
};

// An activation is one long chain of dependent instructions. So a cell is cut
// into stages whose activations are independent, and each stage goes through a
// whole row, which lets the processor overlap them.
template <Pass kPass>
struct Forward {
  static constexpr bool kLstm =
      kPass == Pass::kLstm || kPass == Pass::kProjectedLstm;
  static constexpr int kStages = kLstm || kPass == Pass::kGru ? 2 : 1;

  template <int kStage, class U>
  static HWY_INLINE void Run(const Record& r, U u) {
    const typename U::D d;
    if constexpr (kLstm && kStage == 0) {
      const auto i = Sigmoid(d, u.Own(r.gate(0)));
      const auto f = Sigmoid(d, u.Own(r.gate(1)));
      const auto g = Tanh(d, u.Own(r.gate(2)));
      u.Put(r.c, hn::MulAdd(f, u.Linked(r.c), i * g));
      u.Put(r.gate(0), i);
      u.Put(r.gate(1), f);
      u.Put(r.gate(2), g);
    } else if constexpr (kLstm) {
      const auto o = Sigmoid(d, u.Own(r.gate(3)));
      u.Put(kPass == Pass::kLstm ? 0 : r.extra, o * Tanh(d, u.Own(r.c)));
      u.Put(r.gate(3), o);
    } else if constexpr (kPass == Pass::kGru && kStage == 0) {
      const auto reset = u.Put(r.gate(0), Sigmoid(d, u.Own(r.gate(0))));
      u.Put(r.gate(2), hn::MulAdd(reset, u.Own(r.extra), u.Own(r.gate(2))));
    } else if constexpr (kPass == Pass::kGruResetGate) {
      const auto reset = u.Put(r.gate(0), Sigmoid(d, u.Own(r.gate(0))));
      u.Put(r.extra, reset * u.Linked(0));
    } else if constexpr (kPass == Pass::kGru || kPass == Pass::kGruCandidate) {
      const auto z = Sigmoid(d, u.Own(r.gate(1)));
      const auto n = Tanh(d, u.Own(r.gate(2)));
      // Not n + z * (h - n): with z = 1 this keeps h exactly.
      u.Put(0, hn::MulAdd(z, u.Linked(0), hn::NegMulAdd(z, n, n)));
      u.Put(r.gate(1), z);
      u.Put(r.gate(2), n);
    } else if constexpr (kPass == Pass::kTanh) {
      u.Put(0, Tanh(d, u.Own(r.gates)));
    } else {
      const auto sum = u.Own(r.gates);  // NaN stays NaN.
      u.Put(0, hn::IfThenZeroElse(hn::Le(sum, hn::Zero(d)), sum));
    }
  }
};

// The derivatives of the sigmoid and of tanh, given their values.
template <class V>
HWY_INLINE V SigmoidSlope(V y) {
  return y * (hn::Set(hn::DFromV<V>(), 1) - y);
}
template <class V>
HWY_INLINE V TanhSlope(V y) {
  const V one = hn::Set(hn::DFromV<V>(), 1);
  return (one - y) * (one + y);
}

template <Pass kPass>
struct Backward {
  static constexpr int kStages = 1;

  template <int kStage, class U>
  static HWY_INLINE void Run(const Record& r, U u) {
    const typename U::D d;
    if constexpr (kPass == Pass::kGruResetGate) {
      const auto reset = u.Own(r.gate(0)), inner = u.Own(r.inner);
      u.Put(r.gate(0), inner * u.Own(r.previous) * SigmoidSlope(reset));
      u.Put(0, hn::MulAdd(inner, reset, u.Own(0)));
      return;
    }
    const auto dh = kPass == Pass::kProjectedLstm ? u.Own(r.inner)
                                                  : u.Own(r.dy) + u.Linked(0);
    if constexpr (kPass == Pass::kLstm || kPass == Pass::kProjectedLstm) {
      const auto i = u.Own(r.gate(0)), f = u.Own(r.gate(1));
      const auto g = u.Own(r.gate(2)), o = u.Own(r.gate(3));
      const auto squashed = Tanh(d, u.Own(r.c));
      const auto dc = hn::MulAdd(dh * o, TanhSlope(squashed), u.Linked(r.c));
      u.Put(r.gate(0), dc * g * SigmoidSlope(i));
      u.Put(r.gate(1), dc * u.Own(r.previous + r.c) * SigmoidSlope(f));
      u.Put(r.gate(2), dc * i * TanhSlope(g));
      u.Put(r.gate(3), dh * squashed * SigmoidSlope(o));
      u.Put(r.c, dc * f);
    } else if constexpr (kPass == Pass::kGru || kPass == Pass::kGruCandidate) {
      const auto z = u.Own(r.gate(1)), n = u.Own(r.gate(2));
      const auto dn = u.Put(r.gate(2), hn::NegMulAdd(dh, z, dh) * TanhSlope(n));
      u.Put(r.gate(1), dh * (u.Own(r.previous) - n) * SigmoidSlope(z));
      u.Put(0, dh * z);
      if constexpr (kPass == Pass::kGru) {
        const auto reset = u.Own(r.gate(0));
        u.Put(r.gate(0), dn * u.Own(r.extra) * SigmoidSlope(reset));
        u.Put(r.extra, dn * reset);
      }
    } else if constexpr (kPass == Pass::kTanh) {
      u.Put(r.gates, dh * TanhSlope(u.Own(0)));
    } else if constexpr (kPass == Pass::kRelu) {
      u.Put(r.gates, hn::IfThenElseZero(hn::Gt(u.Own(0), hn::Zero(d)), dh));
    }
  }
};

template <class Step, int kStage, typename T>
HWY_INLINE void RunStage(const Record& r, T* record, const T* link,
                         Range units) {
  const int64_t lanes = hn::Lanes(hn::ScalableTag<T>());
  int64_t i = units.begin;
  for (; i + lanes <= units.end; i += lanes) {
    Step::template Run<kStage>(r, Units<T, false>{record + i, link + i, 0});
  }
  if (const size_t left = units.end - i; left > 0) {
    Step::template Run<kStage>(r, Units<T, true>{record + i, link + i, left});
  }
  if constexpr (kStage + 1 < Step::kStages) {
    RunStage<Step, kStage + 1>(r, record, link, units);
  }
}

template <class Step, typename T>
void ForEachVector(const Block<T>& block) {
  const Record r = *block.record;  // A copy, which the stores cannot alias.
  for (int64_t row = 0; row < block.rows; ++row) {
    RunStage<Step, 0>(r, block.records + row * block.stride, block.links[row],
                      block.units);
  }
}

template <template <Pass> class Step, typename T>
void RunPass(Pass pass, const Block<T>& block) {
  switch (pass) {
    case Pass::kLstm:
      return ForEachVector<Step<Pass::kLstm>>(block);
    case Pass::kProjectedLstm:
      return ForEachVector<Step<Pass::kProjectedLstm>>(block);
    case Pass::kGru:
      return ForEachVector<Step<Pass::kGru>>(block);
    case Pass::kGruResetGate:
      return ForEachVector<Step<Pass::kGruResetGate>>(block);
    case Pass::kGruCandidate:
      return ForEachVector<Step<Pass::kGruCandidate>>(block);
    case Pass::kTanh:
      return ForEachVector<Step<Pass::kTanh>>(block);
    case Pass::kRelu:
      return ForEachVector<Step<Pass::kRelu>>(block);
  }
}

template <typename T>
void ApplyGates(Pass pass, const Block<T>& block) {
  RunPass<Forward>(pass, block);
}

template <typename T>
void DifferentiateGates(Pass pass, const Block<T>& block) {
  RunPass<Backward>(pass, block);
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu::rnn {

template <typename T>
void ApplyGates(Pass pass, const Block<T>& block) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(ApplyGates<T>)(pass, block);
}

template <typename T>
void DifferentiateGates(Pass pass, const Block<T>& block) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(DifferentiateGates<T>)(pass, block);
}

template void ApplyGates(Pass, const Block<float>&);
template void ApplyGates(Pass, const Block<double>&);
template void DifferentiateGates(Pass, const Block<float>&);
template void DifferentiateGates(Pass, const Block<double>&);

}  // namespace jax_ext::cpu::rnn
#endif  // HWY_ONCE
