// Random arrays, or any box-shaped part of one.

#ifndef JAXLIB_EXT_CPU_PRIMS_RANDOM_H_
#define JAXLIB_EXT_CPU_PRIMS_RANDOM_H_

#include <cstdint>
#include <vector>

#include "jaxlib_ext/common/dtype.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu {

// One axis of the whole array, and the part of it to make.
struct RandomAxis {
  int64_t whole;
  int64_t origin;
  int64_t size;
};

// The same part of one array for each seed.
struct RandomPart {
  const uint32_t* seeds;  // [batch, 2]
  int64_t batch;
  std::vector<RandomAxis> axes;
};

// Each writes [batch, the axes' sizes...] to `out`.
void RandomFloats(Team& team, const RandomPart& part, bool normal, DType dtype,
                  void* out);
// `bytes` is 1, 2, 4 or 8. See FillIntegers for `low` and `span`.
void RandomIntegers(Team& team, const RandomPart& part, uint64_t low,
                    uint64_t span, int bytes, void* out);

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_PRIMS_RANDOM_H_
