#include "jaxlib_ext/cpu/prims/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/prims/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/prims/softmax.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/prims/elements-inl.h"
#include "jaxlib_ext/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
namespace {

// A chunk of a row is read twice, the second time from L1.
constexpr int64_t kChunk = 2048;
// Columns go in tiles whose statistics stay in L1, and in blocks of as many
// rows as L1 has ways, since the rows may all map to one set.
constexpr int64_t kTileColumns = 1024;
constexpr int64_t kBlockRows = 8;
// The reduced axis is cut into segments, which threads share and which bound
// the rounding error. Their length is fixed, so that the result is too.
constexpr int64_t kRowSegment = 1 << 16;
constexpr int64_t kColumnSegment = 1 << 10;

// Below this, exp leaves the normal numbers.
template <typename T>
constexpr T kExpFloor = sizeof(T) == 4 ? -87 : -708;

// exp(x) for x <= 0 or NaN, but no less than exp(kExpFloor).
template <class D, class V = hn::Vec<D>>
HWY_INLINE V FlooredExp(D d, V x) {
  return NormalExp(d, hn::Max(hn::Set(d, kExpFloor<hn::TFromD<D>>), x));
}

// exp(x - max), which is 1 where both are inf and 0 where both are -inf.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V Weight(D d, V x, V max) {
  max = hn::IfThenZeroElse(hn::Eq(max, MinusInfinity(d)), max);
  const V gap = hn::IfThenZeroElse(hn::Eq(x, max), hn::Sub(x, max));
  return hn::IfThenZeroElse(hn::Lt(gap, hn::Set(d, kExpFloor<hn::TFromD<D>>)),
                            FlooredExp(d, gap));
}

// The statistics of the elements so far. A NaN shows in the sum alone.
struct Running {
  void Add(double other_max, double other_sum) {
    if (other_max > max) {
      if (sum != 0) sum *= std::exp(max - other_max);
      max = other_max;
    } else if (other_max < max) {
      other_sum *= std::exp(other_max - max);
    }
    sum += other_sum;
  }

  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
};

template <typename S, typename T = Computed<S>>
void ReduceRow(const S* x, int64_t length, T* max_out, T* sum_out) {
  const ComputeTag<S> d;
  constexpr int64_t kLanes = hn::MaxLanes(d), kStep = 4 * kLanes;
  Running running;
  for (int64_t done = 0; done < length; done += kChunk, x += kChunk) {
    const int64_t size = std::min(kChunk, length - done);
    const auto rest = [&](int64_t i) HWY_ATTR {
      return hn::IfThenElse(hn::FirstN(d, std::min(size - i, kLanes)),
                            Read(d, x + i, size - i), MinusInfinity(d));
    };
    // x86's maximum returns its second operand if the first is NaN.
    auto top = hn::Set(d, static_cast<T>(running.max)), top2 = top;
    int64_t i = 0;
    for (; i + kStep <= size; i += kStep) {
      top = hn::Max(Read(d, x + i), top);
      top2 = hn::Max(Read(d, x + i + kLanes), top2);
      top = hn::Max(Read(d, x + i + 2 * kLanes), top);
      top2 = hn::Max(Read(d, x + i + 3 * kLanes), top2);
    }
    for (; i < size; i += kLanes) top = hn::Max(rest(i), top);
    top = hn::MaxOfLanes(d, hn::Max(top, top2));

    auto sum = hn::Zero(d);
    i = 0;
    // The floor adds nothing that shows beside the maximum's 1.
    if (std::isfinite(hn::GetLane(top))) {
      const auto weight = [&](int64_t at) HWY_ATTR {
        // Memory works on the next chunk while the core works on this one.
        if (at % (64 / sizeof(S)) == 0) hwy::Prefetch(x + i + at + kChunk);
        return FlooredExp(d, hn::Sub(Read(d, x + i + at), top));
      };
      for (; i + kStep <= size; i += kStep) {
        sum = hn::Add(sum,
                      hn::Add(hn::Add(weight(0), weight(kLanes)),
                              hn::Add(weight(2 * kLanes), weight(3 * kLanes))));
      }
    }
    for (; i < size; i += kLanes) sum = hn::Add(sum, Weight(d, rest(i), top));
    running.Add(hn::GetLane(top), hn::ReduceSum(d, sum));
  }
  *max_out = std::isnan(running.sum) ? running.sum : running.max;
  *sum_out = running.sum;
}

template <typename S, typename T = Computed<S>>
void ReduceColumns(const S* x, int64_t rows, int64_t stride, int64_t columns,
                   T* max_out, T* sum_out) {
  const ComputeTag<S> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  HWY_ALIGN T maxima[kTileColumns], sums[kTileColumns];
  for (int64_t c = 0; c < columns; c += kLanes) {
    hn::Store(MinusInfinity(d), d, maxima + c);
    hn::Store(hn::Zero(d), d, sums + c);
  }
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    const int64_t block = std::min(kBlockRows, rows - row);
    for (int64_t c = 0; c < columns; c += kLanes) {
      const S* const first = x + row * stride + c;
      const auto old_top = hn::Load(d, maxima + c);
      auto top = old_top, sum = hn::Zero(d);
      for (int64_t r = 0; r < block; ++r) {
        top = hn::Max(Read(d, first + r * stride, columns - c), top);
      }
      for (int64_t r = 0; r < block; ++r) {
        const auto v = Read(d, first + r * stride, columns - c);
        sum = hn::Add(sum, Weight(d, v, top));
      }
      hn::Store(top, d, maxima + c);
      hn::Store(hn::MulAdd(hn::Load(d, sums + c), Weight(d, old_top, top), sum),
                d, sums + c);
    }
  }
  for (int64_t c = 0; c < columns; c += kLanes) {
    const auto sum = hn::Load(d, sums + c);
    Write(d, hn::IfThenElse(hn::IsNaN(sum), sum, hn::Load(d, maxima + c)),
          max_out + c, columns - c);
    Write(d, sum, sum_out + c, columns - c);
  }
}

// Merges statistics [outer, segments, inner] along the middle.
template <typename T>
void MergeSegments(Team& team, const SoftmaxInput& in, int64_t segments,
                   const T* maxima, const T* sums, T* max, T* sum) {
  ParallelRanges(team, in.outer * in.inner, segments, [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      Running running;
      int64_t at = i / in.inner * segments * in.inner + i % in.inner;
      for (int64_t s = 0; s < segments; ++s, at += in.inner) {
        running.Add(maxima[at], sums[at]);
      }
      max[i] = std::isnan(running.sum) ? running.sum : running.max;
      sum[i] = running.sum;
    }
  });
}

template <typename S, typename T = Computed<S>>
void ReduceSegments(Team& team, const SoftmaxInput& in, int64_t segment,
                    int64_t segments, T* maxima, T* sums) {
  const S* const x = static_cast<const S*>(in.x);
  const int64_t tiles = CeilDiv(in.inner, kTileColumns);
  const int64_t elements =
      std::min(segment, in.length) * std::min(kTileColumns, in.inner);
  ParallelRanges(
      team, in.outer * segments * tiles, elements, [&](Range range, int) {
        for (int64_t i = range.begin; i < range.end; ++i) {
          if (in.inner == 1 && segments == 1) {  // Spares short rows divisions.
            ReduceRow(x + i * in.length, in.length, maxima + i, sums + i);
            continue;
          }
          const int64_t slab = i / tiles, column = i % tiles * kTileColumns;
          const int64_t row = slab % segments * segment;
          const int64_t rows = std::min(segment, in.length - row);
          const S* const from =
              x + (slab / segments * in.length + row) * in.inner + column;
          const int64_t at = slab * in.inner + column;
          if (in.inner == 1) {
            ReduceRow(from, rows, maxima + at, sums + at);
          } else {
            ReduceColumns(from, rows, in.inner,
                          std::min(kTileColumns, in.inner - column),
                          maxima + at, sums + at);
          }
        }
      });
}

template <typename S, typename T = Computed<S>>
bool ForwardOf(Team& team, const SoftmaxInput& in, T* max, T* sum) {
  const int64_t segment = in.inner == 1 ? kRowSegment : kColumnSegment;
  const int64_t segments = CeilDiv(in.length, segment);
  if (segments == 1) {
    ReduceSegments<S>(team, in, segment, 1, max, sum);
    return true;
  }
  const int64_t count = in.outer * segments * in.inner;
  const Scratch scratch(2 * count * sizeof(T));
  T* const maxima = static_cast<T*>(scratch.data());
  if (maxima == nullptr) return false;
  ReduceSegments<S>(team, in, segment, segments, maxima, maxima + count);
  MergeSegments(team, in, segments, maxima, maxima + count, max, sum);
  return true;
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V Gradient(D d, V x, V max, V per_tie, V d_sum) {
  return hn::MulAdd(Weight(d, x, max), d_sum,
                    hn::IfThenElseZero(hn::Eq(x, max), per_tie));
}

template <typename S, typename T = Computed<S>>
void BackwardRow(const S* x, int64_t length, T max, T d_peak, T d_sum, S* dx) {
  const ComputeTag<S> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const auto top = hn::Set(d, max);
  int64_t ties = 0, i = 0;
  for (; i + kLanes <= length; i += kLanes) {
    ties += hn::CountTrue(d, hn::Eq(Read(d, x + i), top));
  }
  ties += hn::CountTrue(d, hn::And(hn::FirstN(d, length - i),
                                   hn::Eq(Read(d, x + i, length - i), top)));
  const auto per_tie = hn::Set(d, d_peak / ties), scale = hn::Set(d, d_sum);
  for (i = 0; i < length; i += kLanes) {
    const auto v = Read(d, x + i, length - i);
    Write(d, Gradient(d, v, top, per_tie, scale), dx + i, length - i);
  }
}

template <typename S, typename T = Computed<S>>
void BackwardColumns(const S* x, int64_t rows, int64_t stride, int64_t columns,
                     const T* max, const T* d_peak, const T* d_sum, S* dx) {
  const ComputeTag<S> d;
  const hn::RebindToSigned<decltype(d)> di;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  HWY_ALIGN hn::TFromD<decltype(di)> ties[kTileColumns];
  HWY_ALIGN T per_tie[kTileColumns];
  std::fill_n(ties, RoundUp(columns, kLanes), 0);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const auto tie = hn::Eq(Read(d, x + row * stride + c, columns - c),
                              Read(d, max + c, columns - c));
      const auto minus_one = hn::BitCast(di, hn::VecFromMask(d, tie));
      hn::Store(hn::Sub(hn::Load(di, ties + c), minus_one), di, ties + c);
    }
  }
  for (int64_t c = 0; c < columns; c += kLanes) {
    hn::Store(hn::Div(Read(d, d_peak + c, columns - c),
                      hn::ConvertTo(d, hn::Load(di, ties + c))),
              d, per_tie + c);
  }
  for (int64_t row = 0; row < rows; ++row, x += stride, dx += stride) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const int64_t n = columns - c;
      Write(d,
            Gradient(d, Read(d, x + c, n), Read(d, max + c, n),
                     hn::Load(d, per_tie + c), Read(d, d_sum + c, n)),
            dx + c, n);
    }
  }
}

template <typename S, typename T = Computed<S>>
void BackwardOf(Team& team, const SoftmaxInput& in, const T* max,
                const T* d_peak, const T* d_sum, S* dx) {
  const S* const x = static_cast<const S*>(in.x);
  const int64_t tiles = CeilDiv(in.inner, kTileColumns);
  const int64_t elements = in.length * std::min(kTileColumns, in.inner);
  ParallelRanges(team, in.outer * tiles, elements, [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t column = i % tiles * kTileColumns;
      const int64_t at = i / tiles * in.inner + column;
      const int64_t first = i / tiles * in.length * in.inner + column;
      if (in.inner == 1) {
        BackwardRow(x + first, in.length, max[at], d_peak[at], d_sum[at],
                    dx + first);
      } else {
        BackwardColumns(x + first, in.length, in.inner,
                        std::min(kTileColumns, in.inner - column), max + at,
                        d_peak + at, d_sum + at, dx + first);
      }
    }
  });
}

}  // namespace

bool SoftmaxForward(Team& team, const SoftmaxInput& in, void* max, void* sum) {
  bool ok = false;
  WithStoredType<double>(in.dtype, [&](auto type) {
    using T = Computed<decltype(type)>;
    ok = ForwardOf<decltype(type)>(team, in, static_cast<T*>(max),
                                   static_cast<T*>(sum));
  });
  return ok;
}

void SoftmaxBackward(Team& team, const SoftmaxInput& in, const void* max,
                     const void* d_peak, const void* d_sum, void* dx) {
  WithStoredType<double>(in.dtype, [&](auto type) {
    using T = const Computed<decltype(type)>;
    BackwardOf(team, in, static_cast<T*>(max), static_cast<T*>(d_peak),
               static_cast<T*>(d_sum), static_cast<decltype(type)*>(dx));
  });
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {

HWY_EXPORT(SoftmaxForward);
HWY_EXPORT(SoftmaxBackward);

bool OnlineSoftmax(Team& team, const SoftmaxInput& input, void* max,
                   void* sum) {
  return HWY_DYNAMIC_DISPATCH(SoftmaxForward)(team, input, max, sum);
}

void OnlineSoftmaxBackward(Team& team, const SoftmaxInput& input,
                           const void* max, const void* d_peak,
                           const void* d_sum, void* dx) {
  HWY_DYNAMIC_DISPATCH(SoftmaxBackward)(team, input, max, d_peak, d_sum, dx);
}

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
