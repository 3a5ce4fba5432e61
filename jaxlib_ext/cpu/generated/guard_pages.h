// For tests: catches generated code that leaves its buffers, which sanitizers
// cannot see.

#ifndef JAXLIB_EXT_CPU_GENERATED_GUARD_PAGES_H_
#define JAXLIB_EXT_CPU_GENERATED_GUARD_PAGES_H_

#include <string_view>

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/cpu/generated/kernel.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu::generated {

// Which side of each block touches a page that faults.
enum class GuardPages { kOff, kEnd, kStart };

GuardPages CurrentGuardPages();

// Takes "off", "end" or "start", and returns false for anything else.
bool UseGuardPages(std::string_view mode);

// Runs the stages on a copy of each block, in a mapping of its own. Operands
// are read-only. The other blocks start as all ones, which is NaN in float32
// and float64, and scratch is so again before each task.
//
// Shared and scratch memory stay aligned, so up to 63 bytes may follow them.
// A write there, or anywhere else beside a block, is returned as an error.
ffi::Error RunStagesGuarded(GuardPages mode, const Kernel& kernel,
                            void* const* buffers, Team& team, int workers);

}  // namespace jax_ext::cpu::generated

#endif  // JAXLIB_EXT_CPU_GENERATED_GUARD_PAGES_H_
