#include <algorithm>
#include <cstdint>

#include "jaxlib_ext/cpu/prims/pool.h"
#include "jaxlib_ext/cpu/prims/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/prims/pool_forward.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/prims/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
namespace {

// Pools arrays of S, a row of outputs at a time. With channels, they are the
// vectors' lanes; without, neighbouring outputs are.
template <typename S>
class Pooler {
 public:
  // Its calls must go in order through the outputs before pixel `end`.
  Pooler(const PoolShape& shape, int64_t end, const void* x, void* values,
         void* offsets)
      : s_(shape),
        x_(static_cast<const S*>(x)),
        x_size_(shape.batch * shape.InputPixels() * shape.channels),
        end_(end * shape.channels),
        values_(static_cast<S*>(values)),
        offsets_(offsets),
        offset_bytes_(shape.OffsetBytes()) {}

  void Pool(const RowPart& part) const {
    const Range taps_d = s_.d.Taps(part.z), taps_h = s_.h.Taps(part.y);
    // Rows of no width have nothing to read.
    const Rows rows{taps_d.size(), s_.w.inputs > 0 ? taps_h.size() : 0,
                    s_.InputRow(part.n, s_.d.Input(part.z, taps_d.begin),
                                s_.h.Input(part.y, taps_h.begin)),
                    s_.Offset(taps_d.begin, taps_h.begin, 0),
                    s_.OutputRow(part.n, part.z, part.y)};
    if (s_.channels > 1) {
      AcrossChannels(rows, part.x);
    } else if (s_.w.stride == 1) {
      AlongRow<1>(rows, part.x);
    } else if (s_.w.stride == 2) {
      AlongRow<2>(rows, part.x);
    } else {
      AlongRow<0>(rows, part.x);
    }
  }

 private:
  using D = ComputeTag<S>;
  using DI = hn::RebindToSigned<D>;
  using V = hn::Vec<D>;
  using VI = hn::Vec<DI>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());

  // The input rows, less padding, that a row of outputs reads.
  struct Rows {
    int64_t depth, height;
    int64_t pixel;   // Of the first.
    int64_t offset;  // Of the first's first tap.
    int64_t output;  // The first pixel of the row of outputs.
  };

  // Calls `body(pixel, offset)` for each row.
  template <typename Body>
  HWY_INLINE void ForEach(const Rows& rows, const Body& body) const {
    const int64_t row_step = s_.h.dilation * s_.w.inputs;
    for (int64_t i = 0; i < rows.depth; ++i) {
      int64_t pixel = rows.pixel + s_.InputRow(0, i * s_.d.dilation, 0);
      int64_t offset = rows.offset + s_.Offset(i, 0, 0);
      for (int64_t j = 0; j < rows.height; ++j) {
        body(pixel, offset);
        pixel += row_step;
        offset += s_.w.taps;
      }
    }
  }

  struct Best {
    HWY_INLINE void Take(hn::Mask<D> better, V v, VI at) {
      value = hn::IfThenElse(better, v, value);
      offset = hn::IfThenElse(hn::RebindMask(DI(), better), at, offset);
    }
    HWY_INLINE hn::Mask<D> BeatenBy(V v) const {
      return hn::Or(hn::Gt(v, value), hn::IsNaN(v));
    }

    V value;
    VI offset;
  };

  // Spare lanes spill onto later outputs, which is faster than masking them.
  HWY_INLINE void Store(const Best& best, int64_t at) const {
    const int64_t count = end_ - at;
    Write(D(), best.value, values_ + at, count);
    if (offsets_ == nullptr) return;
    if (HWY_LIKELY(offset_bytes_ == 1)) {
      Write(DI(), best.offset, static_cast<int8_t*>(offsets_) + at, count);
    } else if (offset_bytes_ == 2) {
      Write(DI(), best.offset, static_cast<int16_t*>(offsets_) + at, count);
    } else {
      Write(DI(), best.offset, static_cast<int32_t*>(offsets_) + at, count);
    }
  }

  // Pools kVectors vectors of channels, from `channel` on.
  template <int kVectors>
  HWY_INLINE void Channels(const Rows& rows, int64_t x, Range taps,
                           int64_t channel) const {
    const bool empty = rows.depth * rows.height * taps.size() == 0;
    Best best[kVectors];
    HWY_UNROLL(4)
    for (Best& b : best) {
      b = {MinusInfinity(D()),
           hn::Set(DI(), empty ? -1 : rows.offset + taps.begin)};
    }
    const int64_t first = s_.w.Input(x, taps.begin);
    const int64_t step = s_.w.dilation * s_.channels;
    ForEach(rows, [&](int64_t pixel, int64_t offset) HWY_ATTR {
      int64_t at = (pixel + first) * s_.channels + channel;
      VI position = hn::Set(DI(), offset + taps.begin);
      for (int64_t tap = taps.begin; tap < taps.end; ++tap, at += step) {
        HWY_UNROLL(4)
        for (int i = 0; i < kVectors; ++i) {
          // Spare lanes are dropped, so only the array's end matters.
          const V v = Read(D(), x_ + at + i * kLanes,
                           kVectors == 1 ? x_size_ - at : kLanes);
          best[i].Take(best[i].BeatenBy(v), v, position);
        }
        position = hn::Add(position, hn::Set(DI(), 1));
      }
    });
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) {
      Store(best[i], (rows.output + x) * s_.channels + channel + i * kLanes);
    }
  }

  HWY_NOINLINE void AcrossChannels(const Rows& rows, Range xs) const {
    // Enough independent chains to hide the latency of compare and select.
    constexpr int kVectors = 4;
    for (int64_t x = xs.begin; x < xs.end; ++x) {
      const Range taps = s_.w.Taps(x);
      int64_t c = 0;
      for (; c + kVectors * kLanes <= s_.channels; c += kVectors * kLanes) {
        Channels<kVectors>(rows, x, taps, c);
      }
      for (; c < s_.channels; c += kLanes) {
        Channels<1>(rows, x, taps, c);
      }
    }
  }

  // Lane i is x_[at + i * stride], or any element where that is outside x_.
  HWY_NOINLINE V Gather(int64_t at, int64_t count) const {
    HWY_ALIGN S lanes[kLanes] = {};
    for (int64_t i = 0; i < count; ++i, at += s_.w.stride) {
      lanes[i] = x_[std::clamp<int64_t>(at, 0, x_size_ - 1)];
    }
    return Read(D(), lanes);
  }

  // Pools `count` outputs from `x` on. kStride is 0 for any stride. Unless
  // kInside, lanes may fall on padding, and loads outside the array.
  template <int kStride, bool kInside>
  HWY_INLINE void Outputs(const Rows& rows, int64_t x, int64_t count) const {
    const DI di;
    const int64_t left = s_.w.Input(x);
    const VI columns = hn::Mul(hn::Iota(di, 0), hn::Set(di, s_.w.stride));
    Best best{MinusInfinity(D()), hn::Set(di, kInside ? rows.offset : -1)};
    ForEach(rows, [&](int64_t pixel, int64_t offset) HWY_ATTR {
      VI position = hn::Set(di, offset);
      int64_t column = left;
      for (int64_t tap = 0; tap < s_.w.taps; ++tap, column += s_.w.dilation) {
        const int64_t at = pixel + column;
        V v;
        if (kStride == 0 ||
            (!kInside && (at < 0 || at + kStride * kLanes > x_size_))) {
          v = Gather(at, count);
        } else if (kStride == 1) {
          v = Read(D(), x_ + at);
        } else {
          v = hn::ConcatEven(D(), Read(D(), x_ + at + kLanes),
                             Read(D(), x_ + at));
        }
        auto better = best.BeatenBy(v);
        if constexpr (!kInside) {
          const VI own = hn::Add(columns, hn::Set(di, column));
          const auto real = hn::AndNot(hn::IsNegative(own),
                                       hn::Lt(own, hn::Set(di, s_.w.inputs)));
          // The first real tap counts even if it is -inf.
          best.offset =
              hn::IfThenElse(hn::And(real, hn::IsNegative(best.offset)),
                             position, best.offset);
          better = hn::And(better, hn::RebindMask(D(), real));
        }
        best.Take(better, v, position);
        position = hn::Add(position, hn::Set(di, 1));
      }
    });
    Store(best, rows.output + x);
  }

  template <int kStride>
  HWY_NOINLINE void AlongRow(const Rows& rows, Range xs) const {
    const bool any_rows = rows.depth > 0 && rows.height > 0;
    const int64_t last_row =
        rows.pixel + s_.InputRow(0, (rows.depth - 1) * s_.d.dilation,
                                 (rows.height - 1) * s_.h.dilation);
    for (int64_t next = xs.begin; next < xs.end; next += kLanes) {
      // The last vector overlaps the one before, to stay inside the row.
      const int64_t x = std::max(xs.begin, std::min(next, xs.end - kLanes));
      const int64_t count = std::min(kLanes, xs.end - x);
      const int64_t right = s_.w.Input(x, s_.w.taps - 1);
      if (any_rows && s_.w.Input(x) >= 0 &&
          right + (count - 1) * s_.w.stride < s_.w.inputs &&
          last_row + right + kStride * kLanes <= x_size_) {
        Outputs<kStride, true>(rows, x, count);
      } else {
        Outputs<kStride, false>(rows, x, count);
      }
    }
  }

  const PoolShape s_;
  const S* const x_;
  const int64_t x_size_;
  const int64_t end_;
  S* const values_;
  void* const offsets_;
  const int offset_bytes_;
};

}  // namespace

void PoolPixels(const PoolShape& shape, Range pixels, const void* x,
                void* values, void* offsets) {
  WithStoredType<double>(shape.dtype, [&](auto type) {
    const Pooler<decltype(type)> pooler(shape, pixels.end, x, values, offsets);
    ForEachRow(pixels, shape.d.outputs, shape.h.outputs, shape.w.outputs,
               [&](const RowPart& part) { pooler.Pool(part); });
  });
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {

HWY_EXPORT(PoolPixels);

void MaxPool(Team& team, const PoolShape& shape, const void* x, void* values,
             void* offsets) {
  if (shape.channels == 0) return;
  const auto pool = HWY_DYNAMIC_POINTER(PoolPixels);
  ParallelRanges(team, shape.batch * shape.OutputPixels(),
                 shape.channels * shape.Positions(), [&](Range pixels, int) {
                   pool(shape, pixels, x, values, offsets);
                 });
}

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
