// The geometry of a max-pool.

#ifndef JAXLIB_EXT_CPU_PRIMS_POOL_SHAPE_H_
#define JAXLIB_EXT_CPU_PRIMS_POOL_SHAPE_H_

#include <algorithm>
#include <cstdint>

#include "jaxlib_ext/common/dtype.h"
#include "jaxlib_ext/common/int_math.h"

namespace jax_ext::cpu {

// The i in [0, limit) for which i * step is in [low, high).
inline Range Multiples(int64_t step, int64_t low, int64_t high, int64_t limit) {
  const auto first_from = [&](int64_t bound) -> int64_t {
    if (bound <= 0) return 0;
    return bound > (limit - 1) * step ? limit : CeilDiv(bound, step);
  };
  return {first_from(low), first_from(high)};
}

struct PoolAxis {
  // The input that `tap` of `output` reads. Outside [0, inputs) is padding.
  int64_t Input(int64_t output, int64_t tap = 0) const {
    return output * stride - before + tap * dilation;
  }

  // The taps of `output` that are not padding.
  Range Taps(int64_t output) const {
    return Multiples(dilation, -Input(output), inputs - Input(output), taps);
  }

  // The outputs whose windows overlap a range of inputs.
  Range Outputs(Range range) const {
    return Multiples(stride, range.begin - Input(0, taps - 1),
                     range.end + before, outputs);
  }

  int64_t inputs = 1;
  int64_t outputs = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
};

// Pools [batch, depth, height, width, channels]. Fewer pooled axes leave the
// first at size 1, and channels-first arrays have their channels in the batch.
struct PoolShape {
  int64_t Positions() const { return d.taps * h.taps * w.taps; }
  int64_t InputPixels() const { return d.inputs * h.inputs * w.inputs; }
  int64_t OutputPixels() const { return d.outputs * h.outputs * w.outputs; }

  // An offset is a row-major position in the window, or -1 if it is all
  // padding.
  int64_t Offset(int64_t tap_d, int64_t tap_h, int64_t tap_w) const {
    return (tap_d * h.taps + tap_h) * w.taps + tap_w;
  }
  int OffsetBytes() const {
    return Positions() <= 1 << 7 ? 1 : Positions() <= 1 << 15 ? 2 : 4;
  }

  // The first pixel of a row.
  int64_t InputRow(int64_t n, int64_t z, int64_t y) const {
    return ((n * d.inputs + z) * h.inputs + y) * w.inputs;
  }
  int64_t OutputRow(int64_t n, int64_t z, int64_t y) const {
    return ((n * d.outputs + z) * h.outputs + y) * w.outputs;
  }

  DType dtype = DType::kF32;
  int64_t batch = 1;
  PoolAxis d, h, w;
  int64_t channels = 1;
};

// A stretch of one row of pixels.
struct RowPart {
  int64_t n, z, y;
  Range x;
};

// Calls `body(part)` for the rows that hold a range of the pixels of an array
// [batch, depth, height, width].
template <typename Body>
void ForEachRow(Range pixels, int64_t depth, int64_t height, int64_t width,
                const Body& body) {
  const int64_t row = pixels.begin / width;
  RowPart part{row / height / depth, row / height % depth, row % height,
               Range{pixels.begin % width, 0}};
  for (int64_t left = pixels.size(); left > 0;) {
    part.x.end = std::min(width, part.x.begin + left);
    body(part);
    left -= part.x.size();
    part.x.begin = 0;
    if (++part.y < height) continue;
    part.y = 0;
    if (++part.z < depth) continue;
    part.z = 0;
    ++part.n;
  }
}

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_PRIMS_POOL_SHAPE_H_
