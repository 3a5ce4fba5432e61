// Which of Highway's targets the kernels run on.

#ifndef JAXLIB_EXT_CPU_SIMD_INSTRUCTION_SETS_H_
#define JAXLIB_EXT_CPU_SIMD_INSTRUCTION_SETS_H_

#include <string>
#include <vector>

namespace jax_ext::cpu {

// Those that this machine has, best first, of "AVX3" (AVX-512), "AVX2", "SSE2".
std::vector<std::string> InstructionSets();

std::string CurrentInstructionSet();

// For tests, while no kernel runs. Returns false if the machine lacks `name`.
bool UseInstructionSet(const std::string& name);

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_SIMD_INSTRUCTION_SETS_H_
