// The RNN's forward and backward passes. Both return false, with the results
// undefined, if there is not enough memory for their scratch space.

#ifndef JAXLIB_EXT_CPU_RNN_KERNELS_H_
#define JAXLIB_EXT_CPU_RNN_KERNELS_H_

#include <vector>

#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext::cpu::rnn {

struct Results {
  void* y = nullptr;  // May be null.
  void* h = nullptr;
  void* c = nullptr;
  // The records for a backward pass (see record.h), or null to keep none.
  void* saved = nullptr;
};

[[nodiscard]] bool Forward(const Problem& problem, const Results& results,
                           ThreadPool& pool);

// The gradients of the results.
struct Cotangents {
  const void* y = nullptr;  // Null for zeros.
  const void* h = nullptr;
  const void* c = nullptr;
};

struct Gradients {
  void* x = nullptr;  // May be null.
  void* h = nullptr;
  void* c = nullptr;
  std::vector<WeightGradients> weights;  // May be empty.
};

[[nodiscard]] bool Backward(const Problem& problem, const void* saved,
                            const Cotangents& cotangents,
                            const Gradients& gradients, ThreadPool& pool);

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_KERNELS_H_
