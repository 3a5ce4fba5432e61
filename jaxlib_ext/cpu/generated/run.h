// Runs a generated kernel on plain pointers.

#ifndef JAXLIB_EXT_CPU_GENERATED_RUN_H_
#define JAXLIB_EXT_CPU_GENERATED_RUN_H_

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/cpu/generated/kernel.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu::generated {

// `buffers` holds the operands and then the results, of the kernel's sizes.
// Fails, with nothing written, if the machine lacks instructions or memory.
ffi::Error Run(const Kernel& kernel, void* const* buffers, ThreadPool& pool);

}  // namespace jax_ext::cpu::generated

#endif  // JAXLIB_EXT_CPU_GENERATED_RUN_H_
