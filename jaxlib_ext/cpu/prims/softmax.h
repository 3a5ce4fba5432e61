// The maximum along an axis and the sum of exponentials below it, in one pass.

#ifndef JAXLIB_EXT_CPU_PRIMS_SOFTMAX_H_
#define JAXLIB_EXT_CPU_PRIMS_SOFTMAX_H_

#include <cstdint>

#include "jaxlib_ext/common/dtype.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu {

// An array [outer, length, inner], reduced along the middle. Its statistics are
// [outer, inner]: double for kF64, else float.
struct SoftmaxInput {
  const void* x;
  DType dtype;
  int64_t outer;
  int64_t length;
  int64_t inner;
};

// Returns false if there was no memory for scratch space.
[[nodiscard]] bool OnlineSoftmax(Team& team, const SoftmaxInput& input,
                                 void* max, void* sum);

// Writes dx = exp(x - max) * d_sum, and shares d_peak out among the maxima.
void OnlineSoftmaxBackward(Team& team, const SoftmaxInput& input,
                           const void* max, const void* d_peak,
                           const void* d_sum, void* dx);

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_PRIMS_SOFTMAX_H_
