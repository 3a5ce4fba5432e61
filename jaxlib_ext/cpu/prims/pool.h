// Max-pooling that remembers each maximum by its offset in the window.

#ifndef JAXLIB_EXT_CPU_PRIMS_POOL_H_
#define JAXLIB_EXT_CPU_PRIMS_POOL_H_

#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/prims/pool_shape.h"

namespace jax_ext::cpu {

// Picks the last NaN of each window, or else its first maximum. `offsets` has
// shape.OffsetBytes() per value, and may be null.
void MaxPool(Team& team, const PoolShape& shape, const void* x, void* values,
             void* offsets);

// The next two are each other's transpose. They stay within their buffers
// whatever `offsets` holds, and return false if they get no scratch memory.

// Writes the elements of `x` that `offsets` name, or 0 where they name none.
[[nodiscard]] bool MaxPoolTangent(Team& team, const PoolShape& shape,
                                  const void* offsets, const void* x,
                                  void* values);

// Writes to each element of `x` the sum of the `values` whose offsets name it.
[[nodiscard]] bool MaxPoolBackward(Team& team, const PoolShape& shape,
                                   const void* offsets, const void* values,
                                   void* x);

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_PRIMS_POOL_H_
