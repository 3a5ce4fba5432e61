#include "jaxlib_ext/cpu/prims/random.h"

#include <algorithm>

#include "jaxlib_ext/cpu/prims/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/prims/random.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "jaxlib_ext/cpu/prims/elements-inl.h"
#include "jaxlib_ext/cpu/prims/philox-inl.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

template <typename Stored>
void FloatRunOf(const uint32_t* key, uint64_t first, int64_t count, bool normal,
                Stored* out) {
  const auto fill = [&](int64_t done, int64_t size, Computed<Stored>* to) {
    if (normal) return FillNormal(key, first + done, size, to);
    FillUniform(key, first + done, size, to, hwy::MantissaBits<Stored>() + 1);
  };
  if constexpr (sizeof(Stored) > 2) {
    fill(0, count, out);
  } else {
    float tile[philox::kTileWords];
    for (int64_t done = 0; done < count; done += philox::kTileWords) {
      const int64_t size = std::min(philox::kTileWords, count - done);
      fill(done, size, tile);
      WriteAll(tile, size, out + done);
    }
  }
}

void FloatRun(const uint32_t* key, uint64_t first, int64_t count, bool normal,
              DType dtype, void* out) {
  WithStoredType<double>(dtype, [&](auto type) {
    FloatRunOf(key, first, count, normal, static_cast<decltype(type)*>(out));
  });
}

void IntegerRun(const uint32_t* key, uint64_t first, int64_t count,
                uint64_t low, uint64_t span, int bytes, void* out) {
  const auto fill = [&](auto* to) {
    FillIntegers(key, first, count, low, span, to);
  };
  if (bytes == 1) fill(static_cast<uint8_t*>(out));
  if (bytes == 2) fill(static_cast<uint16_t*>(out));
  if (bytes == 4) fill(static_cast<uint32_t*>(out));
  if (bytes == 8) fill(static_cast<uint64_t*>(out));
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {
namespace {

HWY_EXPORT(FloatRun);
HWY_EXPORT(IntegerRun);

// Calls `fill(key, first, count, at)` in parallel for runs of the output that
// start at element `at`, and are consecutive in one stream from `first` on.
template <typename Fill>
void ForEachRun(Team& team, const RandomPart& part, const Fill& fill) {
  int64_t size = 1, run = 1;
  bool consecutive = true;
  for (auto axis = part.axes.rbegin(); axis != part.axes.rend(); ++axis) {
    size *= axis->size;
    if (consecutive) run = size;
    consecutive &= axis->size == axis->whole;
  }
  ParallelRanges(team, part.batch * size, 1, [&](Range range, int) {
    for (int64_t at = range.begin; at < range.end;) {
      uint64_t first = 0, stride = 1;
      int64_t rest = at;
      for (auto axis = part.axes.rbegin(); axis != part.axes.rend(); ++axis) {
        first += (axis->origin + rest % axis->size) * stride;
        rest /= axis->size;
        stride *= axis->whole;
      }
      const int64_t count = std::min(run - at % run, range.end - at);
      fill(part.seeds + 2 * rest, first, count, at);
      at += count;
    }
  });
}

}  // namespace

void RandomFloats(Team& team, const RandomPart& part, bool normal, DType dtype,
                  void* out) {
  const auto run = HWY_DYNAMIC_POINTER(FloatRun);
  ForEachRun(
      team, part,
      [&](const uint32_t* key, uint64_t first, int64_t count, int64_t at) {
        run(key, first, count, normal, dtype, Advance(out, dtype, at));
      });
}

void RandomIntegers(Team& team, const RandomPart& part, uint64_t low,
                    uint64_t span, int bytes, void* out) {
  const auto run = HWY_DYNAMIC_POINTER(IntegerRun);
  ForEachRun(
      team, part,
      [&](const uint32_t* key, uint64_t first, int64_t count, int64_t at) {
        run(key, first, count, low, span, bytes,
            static_cast<char*>(out) + at * bytes);
      });
}

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
