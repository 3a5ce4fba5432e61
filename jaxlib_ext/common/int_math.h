#ifndef JAXLIB_EXT_COMMON_INT_MATH_H_
#define JAXLIB_EXT_COMMON_INT_MATH_H_

#include <cassert>
#include <cstdint>

namespace jax_ext {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  constexpr int64_t size() const { return end - begin; }
};

// Part `index` of [0, size) cut into `parts` that differ by at most `grain`,
// and that begin at multiples of it.
constexpr Range Part(int64_t size, int64_t parts, int64_t index,
                     int64_t grain = 1) {
  assert(0 <= index && index < parts && grain > 0);
  if (parts == 1) return {0, size};  // Spares small kernels the divisions.
  const int64_t grains = CeilDiv(size, grain);
  const int64_t begin = grains * index / parts * grain;
  const int64_t end = grains * (index + 1) / parts * grain;
  return {begin < size ? begin : size, end < size ? end : size};
}

}  // namespace jax_ext

#endif  // JAXLIB_EXT_COMMON_INT_MATH_H_
