#include <algorithm>
#include <array>
#include <cstdint>

#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/prims/pool.h"
#include "jaxlib_ext/cpu/prims/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/prims/pool_backward.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/prims/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
namespace {

// The sums for this many inputs stay in L2.
constexpr int64_t kBoxElements = 1 << 15;

// Turns offsets into distances, in elements, from a window's first tap.
class Distances {
 public:
  explicit Distances(const PoolShape& s)
      : count_(s.Positions()), scratch_((count_ + 1) * sizeof(int64_t)) {
    int64_t* to = table_;
    if (to == nullptr) return;
    for (int64_t i = 0; i < s.d.taps; ++i) {
      for (int64_t j = 0; j < s.h.taps; ++j) {
        const int64_t row = s.InputRow(0, i * s.d.dilation, j * s.h.dilation);
        for (int64_t k = 0; k < s.w.taps; ++k) {
          *to++ = (row + k * s.w.dilation) * s.channels;
        }
      }
    }
    *to = int64_t{1} << 62;  // Past every array.
  }

  bool ok() const { return table_ != nullptr; }
  int64_t operator[](int64_t offset) const {
    return table_[std::min<uint64_t>(offset, count_)];
  }

 private:
  const uint64_t count_;
  const Scratch scratch_;
  int64_t* const table_ = static_cast<int64_t*>(scratch_.data());
};

template <typename Visit>
HWY_INLINE void VisitOffsets(const PoolShape& s, const void* offsets,
                             const Visit& visit) {
  if (s.OffsetBytes() == 1) return visit(static_cast<const int8_t*>(offsets));
  if (s.OffsetBytes() == 2) return visit(static_cast<const int16_t*>(offsets));
  visit(static_cast<const int32_t*>(offsets));
}

// Calls `body(output, input)` with the indices of each output in `part` and of
// the input that its offset names. The latter may be out of range.
template <typename Offset, typename Body>
HWY_INLINE void ForEachOutput(const PoolShape& s, const RowPart& part,
                              const Offset* offsets, const Distances& distances,
                              const Body& body) {
  const int64_t channels = s.channels, step = s.w.stride * channels;
  const int64_t row = s.OutputRow(part.n, part.z, part.y);
  const int64_t end = (row + part.x.end) * channels;
  int64_t at = (row + part.x.begin) * channels;
  int64_t corner = (s.InputRow(part.n, s.d.Input(part.z), s.h.Input(part.y)) +
                    s.w.Input(part.x.begin)) *
                   channels;
  if (channels == 1) {
    for (; at < end; ++at, corner += step) {
      body(at, corner + distances[offsets[at]]);
    }
  }
  for (; at < end; corner += step) {
    for (int64_t c = 0; c < channels; ++c, ++at) {
      body(at, corner + c + distances[offsets[at]]);
    }
  }
}

// Cuts the input into boxes that are contiguous, and small enough for cache.
class Boxes {
 public:
  explicit Boxes(const PoolShape& s)
      : sizes_{s.batch, s.d.inputs, s.h.inputs, s.w.inputs}, unit_(s.channels) {
    while (axis_ > 0 && unit_ * sizes_[axis_] <= kBoxElements) {
      unit_ *= sizes_[axis_--];
    }
    step_ = std::max<int64_t>(1, kBoxElements / unit_);
  }

  int64_t MaxElements() const { return std::min(step_, sizes_[axis_]) * unit_; }

  int64_t Count() const {
    int64_t count = CeilDiv(sizes_[axis_], step_);
    for (int i = 0; i < axis_; ++i) count *= sizes_[i];
    return count;
  }

  // The box's batch, depth, height and width.
  std::array<Range, 4> operator[](int64_t index) const {
    std::array<Range, 4> box;
    for (int i = 3; i >= 0; --i) {
      const int64_t step = i > axis_ ? sizes_[i] : i == axis_ ? step_ : 1;
      const int64_t parts = CeilDiv(sizes_[i], step);
      const int64_t begin = index % parts * step;
      box[i] = {begin, std::min(begin + step, sizes_[i])};
      index /= parts;
    }
    return box;
  }

 private:
  const std::array<int64_t, 4> sizes_;
  int axis_ = 3;  // Later axes are whole, and earlier ones have size 1.
  int64_t unit_;  // The elements at one position of that axis.
  int64_t step_;
};

// Adds each value to its input's sum, and then writes the box. `sums` has a
// spare element for other boxes' values, which avoids a random branch.
template <typename S, typename Offset>
HWY_NOINLINE void ScatterBox(const PoolShape& s,
                             const std::array<Range, 4>& box,
                             const Distances& distances, const Offset* offsets,
                             const S* values, Computed<S>* sums, S* x) {
  const auto& [batch, depth, height, width] = box;
  const int64_t first =
      (s.InputRow(batch.begin, depth.begin, height.begin) + width.begin) *
      s.channels;
  const uint64_t size =
      batch.size() * depth.size() * height.size() * width.size() * s.channels;
  std::fill_n(sums, size + 1, 0);
  const Range zs = s.d.Outputs(depth), ys = s.h.Outputs(height);
  const Range xs = s.w.Outputs(width);
  for (int64_t n = batch.begin; n < batch.end; ++n) {
    for (int64_t z = zs.begin; z < zs.end; ++z) {
      for (int64_t y = ys.begin; y < ys.end; ++y) {
        ForEachOutput(s, {n, z, y, xs}, offsets, distances,
                      [=](int64_t output, int64_t input) HWY_ATTR {
                        sums[std::min<uint64_t>(input - first, size)] +=
                            hwy::ConvertScalarTo<Computed<S>>(values[output]);
                      });
      }
    }
  }
  WriteAll(sums, size, x + first);
}

// Calls `body(output, tap)` for the windows along `axis` that read `input`.
template <typename Body>
HWY_INLINE void ForEachReader(const PoolAxis& axis, int64_t input,
                              Range outputs, const Body& body) {
  for (int64_t output = outputs.begin; output < outputs.end; ++output) {
    const int64_t distance = input - axis.Input(output);
    if (axis.dilation == 1) {
      body(output, distance);
    } else if (distance % axis.dilation == 0) {
      body(output, distance / axis.dilation);
    }
  }
}

// A vector of channels at a time, each input collects from the windows that
// read it. Needs int8 offsets and a whole vector of channels.
template <typename S>
HWY_NOINLINE void CollectRow(const PoolShape& shape, const RowPart& part,
                             const int8_t* offsets, const S* values, S* x) {
  const PoolShape s = shape;  // A copy, which no store can alias.
  const ComputeTag<S> d;
  const hn::RebindToSigned<decltype(d)> di;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  struct Reader {
    int64_t at;
    int32_t offset;
  };
  Reader rows[128], readers[128];
  int num_rows = 0;
  ForEachReader(s.d, part.z, s.d.Outputs({part.z, part.z + 1}),
                [&](int64_t z, int64_t tap_d) {
                  ForEachReader(s.h, part.y, s.h.Outputs({part.y, part.y + 1}),
                                [&](int64_t y, int64_t tap_h) {
                                  rows[num_rows++] = {
                                      s.OutputRow(part.n, z, y),
                                      int32_t(s.Offset(tap_d, tap_h, 0))};
                                });
                });
  Range xs = s.w.Outputs({part.x.begin, part.x.begin + 1});
  x += (s.InputRow(part.n, part.z, part.y) + part.x.begin) * s.channels;
  for (int64_t column = part.x.begin; column < part.x.end;
       ++column, x += s.channels) {
    // One step moves either end by one window at most.
    xs.end += xs.end < s.w.outputs && s.w.Input(xs.end) <= column;
    xs.begin += s.w.Input(xs.begin, s.w.taps - 1) < column;
    int count = 0;
    for (int i = 0; i < num_rows; ++i) {
      ForEachReader(s.w, column, xs, [&](int64_t output, int64_t tap) {
        readers[count++] = {(rows[i].at + output) * s.channels,
                            int32_t(rows[i].offset + tap)};
      });
    }
    const auto collect = [&](auto vectors, int64_t c) HWY_ATTR {
      constexpr int kVectors = decltype(vectors)::value;
      hn::Vec<decltype(d)> sums[kVectors];
      HWY_UNROLL(4)
      for (auto& sum : sums) sum = hn::Zero(d);
      for (int r = 0; r < count; ++r) {
        const auto own = hn::Set(di, readers[r].offset);
        HWY_UNROLL(4)
        for (int i = 0; i < kVectors; ++i) {
          const int64_t at = readers[r].at + c + i * kLanes;
          const auto chosen =
              hn::RebindMask(d, hn::Eq(Read(di, offsets + at), own));
          sums[i] = hn::Add(sums[i],
                            hn::IfThenElseZero(chosen, Read(d, values + at)));
        }
      }
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) Write(d, sums[i], x + c + i * kLanes);
    };
    int64_t c = 0;
    for (; c + 4 * kLanes <= s.channels; c += 4 * kLanes) {
      collect(std::integral_constant<int, 4>(), c);
    }
    for (; c < s.channels; c += kLanes) {
      collect(std::integral_constant<int, 1>(),
              std::min(c, s.channels - kLanes));
    }
  }
}

template <typename S>
bool BackwardOf(Team& team, const PoolShape& s, const void* offsets,
                const S* values, S* x) {
  constexpr int64_t kLanes = hn::MaxLanes(ComputeTag<S>());
  // Collecting visits every tap, but a vector at a time; scattering visits one.
  if (s.channels >= kLanes && s.Positions() <= 4 * kLanes) {
    ParallelRanges(
        team, s.batch * s.InputPixels(), s.channels, [&](Range pixels, int) {
          ForEachRow(pixels, s.d.inputs, s.h.inputs, s.w.inputs,
                     [&](const RowPart& part) {
                       CollectRow(s, part, static_cast<const int8_t*>(offsets),
                                  values, x);
                     });
        });
    return true;
  }
  const Distances distances(s);
  const Boxes boxes(s);
  const int64_t per_worker = RoundUp(boxes.MaxElements() + 1, 16);
  const Scratch scratch(team.size() * per_worker * sizeof(Computed<S>));
  auto* const sums = static_cast<Computed<S>*>(scratch.data());
  if (!distances.ok() || sums == nullptr) return false;
  ParallelRanges(team, boxes.Count(), boxes.MaxElements(),
                 [&](Range range, int worker) {
                   for (int64_t i = range.begin; i < range.end; ++i) {
                     VisitOffsets(s, offsets, [&](const auto* typed) {
                       ScatterBox(s, boxes[i], distances, typed, values,
                                  sums + worker * per_worker, x);
                     });
                   }
                 });
  return true;
}

}  // namespace

bool PoolBackward(Team& team, const PoolShape& s, const void* offsets,
                  const void* values, void* x) {
  if (s.batch * s.InputPixels() * s.channels == 0) return true;
  bool ok = false;
  WithStoredType<double>(s.dtype, [&](auto type) {
    using S = decltype(type);
    ok = BackwardOf(team, s, offsets, static_cast<const S*>(values),
                    static_cast<S*>(x));
  });
  return ok;
}

// Only copies, so it needs no vectors and only the elements' size.
#if HWY_TARGET == HWY_STATIC_TARGET
template <typename Bits>
bool PoolTangent(Team& team, const PoolShape& s, const void* offsets,
                 const void* x, void* values) {
  const Distances distances(s);
  if (!distances.ok()) return false;
  const uint64_t size = s.batch * s.InputPixels() * s.channels;
  const auto pick = [=](int64_t output, uint64_t input) {
    static_cast<Bits*>(values)[output] =
        input < size ? static_cast<const Bits*>(x)[input] : 0;
  };
  ParallelRanges(
      team, s.batch * s.OutputPixels(), s.channels, [&](Range pixels, int) {
        ForEachRow(pixels, s.d.outputs, s.h.outputs, s.w.outputs,
                   [&](const RowPart& part) {
                     VisitOffsets(s, offsets, [&](const auto* typed) {
                       ForEachOutput(s, part, typed, distances, pick);
                     });
                   });
      });
  return true;
}
#endif

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {

HWY_EXPORT(PoolBackward);

bool MaxPoolBackward(Team& team, const PoolShape& shape, const void* offsets,
                     const void* values, void* x) {
  return HWY_DYNAMIC_DISPATCH(PoolBackward)(team, shape, offsets, values, x);
}

bool MaxPoolTangent(Team& team, const PoolShape& shape, const void* offsets,
                    const void* x, void* values) {
  const int64_t bytes = SizeOf(shape.dtype);
  const auto run = bytes == 2   ? HWY_STATIC_DISPATCH(PoolTangent<uint16_t>)
                   : bytes == 4 ? HWY_STATIC_DISPATCH(PoolTangent<uint32_t>)
                                : HWY_STATIC_DISPATCH(PoolTangent<uint64_t>);
  return run(team, shape, offsets, x, values);
}

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
