// The FFI target jax_ext_fused, apart from XLA's binding so that it is
// testable.

#ifndef JAXLIB_EXT_CPU_FUSED_HANDLER_H_
#define JAXLIB_EXT_CPU_FUSED_HANDLER_H_

#include <string_view>
#include <vector>

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu::fused {

// Checks all of `plan` against `arrays`, its inputs and then its results, and
// only then runs it.
ffi::Error RunPlan(ThreadPool& pool, std::string_view plan,
                   const std::vector<ffi::AnyBuffer>& arrays, int num_inputs);

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_HANDLER_H_
