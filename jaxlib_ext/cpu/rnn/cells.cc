#include "jaxlib_ext/cpu/rnn/cells.h"

#include <iterator>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/rnn/cells.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/simd/bundle-inl.h"
#include "jaxlib_ext/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

using rnn::BackwardBlock;
using rnn::ForwardBlock;
using rnn::kRecordsAhead;
using rnn::Pass;
using rnn::Record;

// kCount vectors of units. At the end of a row, one vector may be partial.
template <typename T, int kCount, bool kPartial = false>
struct Units {
  using One = hn::ScalableTag<T>;
  using D = bundle::Tag<One, kCount>;
  using V = bundle::Bundle<hn::Vec<One>, kCount>;
  static constexpr int64_t kLanes = hn::MaxLanes(One());
  static constexpr int64_t kSize = kCount * kLanes;

  HWY_INLINE V Get(const T* field) const {
    V value;
    HWY_UNROLL(4)
    for (int i = 0; i < kCount; ++i) {
      const T* from = field + first + i * kLanes;
      value.at[i] =
          kPartial ? hn::LoadN(One(), from, count) : hn::LoadU(One(), from);
    }
    return value;
  }

  HWY_INLINE V Put(T* field, V value) const {
    if constexpr (kPartial) {
      hn::StoreN(value.at[0], One(), field + first, count);
    } else {
      HWY_UNROLL(4)
      for (int i = 0; i < kCount; ++i) {
        hn::StoreU(value.at[i], One(), field + first + i * kLanes);
      }
    }
    return value;
  }

  // `record` may be null.
  HWY_INLINE void Prefetch(const T* record, int64_t field) const {
    const auto address = reinterpret_cast<uintptr_t>(record);
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kSize; i += 64 / sizeof(T)) {
      __builtin_prefetch(reinterpret_cast<const void*>(
          address + (field + first + i) * sizeof(T)));
    }
  }

  // From a row where `gates` gates take turns, a whole vector each.
  HWY_INLINE V Sums(const T* row, int gates, int gate) const {
    V value;
    HWY_UNROLL(4)
    for (int i = 0; i < kCount; ++i) {
      value.at[i] =
          hn::Load(One(), row + gates * (first + i * kLanes) + gate * kLanes);
    }
    return value;
  }

  int64_t first;
  size_t count = kSize;
};

template <Pass kPass, typename T>
struct Forward {
  static constexpr bool kLstm =
      kPass == Pass::kLstm || kPass == Pass::kProjectedLstm;
  static constexpr int kGates = kLstm ? 4
                                : kPass == Pass::kTanh || kPass == Pass::kRelu
                                    ? 1
                                    : 3;
  static constexpr int kStateGates = kPass == Pass::kGruResetGate   ? 2
                                     : kPass == Pass::kGruCandidate ? 1
                                                                    : kGates;

  HWY_INLINE Forward(const ForwardBlock<T>& block, int64_t row)
      : from_input(block.from_input[row]),
        from_state(block.from_state[row]),
        previous(block.previous[row]),
        record(block.records[row]),
        ahead(block.records[row + kRecordsAhead]),
        save(block.save) {}

  template <class U>
  HWY_INLINE void Run(const Record& r, U u) const {
    const typename U::D d;
    const auto input = [&](int gate) HWY_ATTR {
      return u.Sums(from_input, kGates, gate);
    };
    const auto state = [&](int gate) HWY_ATTR {
      return u.Sums(from_state, kStateGates, gate);
    };
    const auto sum = [&](int gate)
                         HWY_ATTR { return input(gate) + state(gate); };
    const auto put = [&](int64_t field, typename U::V value) HWY_ATTR {
      if (save) u.Prefetch(ahead, field);
      return u.Put(record + field, value);
    };
    const auto keep = [&](int64_t field, typename U::V value) HWY_ATTR {
      if (save) put(field, value);
      return value;
    };
    // Not n + z * (h - n): with z = 1 this keeps h exactly.
    const auto blend = [&](typename U::V z, typename U::V n) HWY_ATTR {
      put(0, MulAdd(z, u.Get(previous), NegMulAdd(z, n, n)));
    };
    if constexpr (kLstm) {
      // Division is the slowest unit, so a gate and its tanh share one.
      const auto gated = [&](int gate, typename U::V e) HWY_ATTR {
        const auto divisor = SigmoidDivisor(d, sum(gate));
        if (save) put(r.gate(gate), Set(d, 1) / divisor);
        return e / (divisor * (e + Set(d, 2)));
      };
      const auto e = TanhDividend(d, sum(2));
      if (save) put(r.gate(2), e / (e + Set(d, 2)));
      const auto news = gated(0, e);
      const auto f = keep(r.gate(1), Sigmoid(d, sum(1)));
      const auto c = put(r.c, MulAdd(f, u.Get(previous + r.c), news));
      put(kPass == Pass::kLstm ? 0 : r.inner_operand(),
          gated(3, TanhDividend(d, c)));
    } else if constexpr (kPass == Pass::kGru) {
      const auto reset = keep(r.gate(0), Sigmoid(d, sum(0)));
      const auto z = keep(r.gate(1), Sigmoid(d, sum(1)));
      const auto candidate =
          MulAdd(reset, keep(r.candidate_from_h(), state(2)), input(2));
      blend(z, keep(r.gate(2), Tanh(d, candidate)));
    } else if constexpr (kPass == Pass::kGruResetGate) {
      put(r.inner_operand(),
          keep(r.gate(0), Sigmoid(d, sum(0))) * u.Get(previous));
      put(r.gate(1), Sigmoid(d, sum(1)));
    } else if constexpr (kPass == Pass::kGruCandidate) {
      blend(u.Get(record + r.gate(1)),
            keep(r.gate(2), Tanh(d, input(2) + state(0))));
    } else if constexpr (kPass == Pass::kTanh) {
      put(0, Tanh(d, sum(0)));
    } else {
      auto h = sum(0);  // NaN stays NaN.
      for (auto& v : h.at)
        v = hn::IfThenZeroElse(hn::Le(v, hn::Zero(typename U::One())), v);
      put(0, h);
    }
  }

  const T* from_input;
  const T* from_state;
  const T* previous;
  T* record;
  const T* ahead;
  bool save;
};

// The derivatives of the sigmoid and of tanh, given their values.
template <class D, class V>
HWY_INLINE V SigmoidSlope(D d, V y) {
  return y * (Set(d, 1) - y);
}
template <class D, class V>
HWY_INLINE V TanhSlope(D d, V y) {
  return (Set(d, 1) - y) * (Set(d, 1) + y);
}

template <Pass kPass, typename T>
struct Backward {
  HWY_INLINE Backward(const BackwardBlock<T>& block, int64_t row)
      : record(block.records[row]),
        link(block.links[row]),
        saved_record(block.saved[row]),
        ahead(block.saved[row + kRecordsAhead]),
        previous(block.previous[row]),
        previous_ahead(block.previous[row + kRecordsAhead]) {}

  template <class U>
  HWY_INLINE void Run(const Record& r, U u) const {
    const typename U::D d;
    const auto own = [&](int64_t field)
                         HWY_ATTR { return u.Get(record + field); };
    const auto put = [&](int64_t field, typename U::V value)
                         HWY_ATTR { return u.Put(record + field, value); };
    const auto saved = [&](int64_t field) HWY_ATTR {
      u.Prefetch(ahead, field);
      return u.Get(saved_record + field);
    };
    const auto before = [&](int64_t field) HWY_ATTR {
      u.Prefetch(previous_ahead, field);
      return u.Get(previous + field);
    };
    if constexpr (kPass == Pass::kGruResetGate ||
                  kPass == Pass::kProjectedLstm) {
      put(r.inner_operand(), saved(r.inner_operand()));
    }
    if constexpr (kPass == Pass::kGruResetGate) {
      const auto reset = saved(r.gate(0)), inner = own(r.inner);
      put(r.gate(0), inner * before(0) * SigmoidSlope(d, reset));
      put(0, MulAdd(inner, reset, own(0)));
      return;
    }
    const auto dh =
        kPass == Pass::kProjectedLstm ? own(r.inner) : own(r.dy) + u.Get(link);
    if constexpr (kPass == Pass::kLstm || kPass == Pass::kProjectedLstm) {
      const auto i = saved(r.gate(0)), f = saved(r.gate(1));
      const auto g = saved(r.gate(2)), o = saved(r.gate(3));
      const auto squashed = Tanh(d, u.Get(saved_record + r.c));
      const auto dc = MulAdd(dh * o, TanhSlope(d, squashed), u.Get(link + r.c));
      put(r.gate(0), dc * g * SigmoidSlope(d, i));
      put(r.gate(1), dc * before(r.c) * SigmoidSlope(d, f));
      put(r.gate(2), dc * i * TanhSlope(d, g));
      put(r.gate(3), dh * squashed * SigmoidSlope(d, o));
      put(r.c, dc * f);
    } else if constexpr (kPass == Pass::kGru || kPass == Pass::kGruCandidate) {
      const auto z = saved(r.gate(1)), n = saved(r.gate(2));
      const auto dn = put(r.gate(2), NegMulAdd(dh, z, dh) * TanhSlope(d, n));
      put(r.gate(1), dh * (before(0) - n) * SigmoidSlope(d, z));
      put(0, dh * z);
      if constexpr (kPass == Pass::kGru) {
        const auto reset = saved(r.gate(0));
        put(r.gate(0),
            dn * saved(r.candidate_from_h()) * SigmoidSlope(d, reset));
        put(r.candidate_from_h(), dn * reset);
      }
    } else if constexpr (kPass == Pass::kTanh) {
      put(r.gates, dh * TanhSlope(d, saved(0)));
    } else if constexpr (kPass == Pass::kRelu) {
      auto passed = saved(0);
      for (size_t i = 0; i < std::size(passed.at); ++i) {
        const auto on = hn::Gt(passed.at[i], hn::Zero(typename U::One()));
        passed.at[i] = hn::IfThenElseZero(on, dh.at[i]);
      }
      put(r.gates, passed);
    }
  }

  T* record;
  const T* link;
  const T* saved_record;
  const T* ahead;
  const T* previous;
  const T* previous_ahead;
};

template <class Step, typename T, class Block>
HWY_FLATTEN void ForEachVector(const Block& block) {
  using Several = Units<T, 4>;
  using Single = Units<T, 1>;
  const Record r = *block.layout;  // A copy, which the stores cannot alias.
  const Range units = block.units;
  for (int64_t row = 0; row < block.rows; ++row) {
    const Step step(block, row);
    int64_t i = units.begin;
    for (; i + Several::kSize <= units.end; i += Several::kSize)
      step.Run(r, Several{i});
    for (; i + Single::kSize <= units.end; i += Single::kSize)
      step.Run(r, Single{i});
    if (const size_t left = units.end - i; left > 0)
      step.Run(r, Units<T, 1, true>{i, left});
  }
}

template <template <Pass, typename> class Step, typename T, class Block>
void RunPass(Pass pass, const Block& block) {
  switch (pass) {
    case Pass::kLstm:
      return ForEachVector<Step<Pass::kLstm, T>, T>(block);
    case Pass::kProjectedLstm:
      return ForEachVector<Step<Pass::kProjectedLstm, T>, T>(block);
    case Pass::kGru:
      return ForEachVector<Step<Pass::kGru, T>, T>(block);
    case Pass::kGruResetGate:
      return ForEachVector<Step<Pass::kGruResetGate, T>, T>(block);
    case Pass::kGruCandidate:
      return ForEachVector<Step<Pass::kGruCandidate, T>, T>(block);
    case Pass::kTanh:
      return ForEachVector<Step<Pass::kTanh, T>, T>(block);
    case Pass::kRelu:
      return ForEachVector<Step<Pass::kRelu, T>, T>(block);
  }
}

template <typename T>
void ApplyGates(Pass pass, const ForwardBlock<T>& block) {
  RunPass<Forward, T>(pass, block);
}

template <typename T>
void DifferentiateGates(Pass pass, const BackwardBlock<T>& block) {
  RunPass<Backward, T>(pass, block);
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu::rnn {

template <typename T>
void ApplyGates(Pass pass, const ForwardBlock<T>& block) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(ApplyGates<T>)(pass, block);
}

template <typename T>
void DifferentiateGates(Pass pass, const BackwardBlock<T>& block) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(DifferentiateGates<T>)(pass, block);
}

template void ApplyGates(Pass, const ForwardBlock<float>&);
template void ApplyGates(Pass, const ForwardBlock<double>&);
template void DifferentiateGates(Pass, const BackwardBlock<float>&);
template void DifferentiateGates(Pass, const BackwardBlock<double>&);

}  // namespace jax_ext::cpu::rnn
#endif  // HWY_ONCE
