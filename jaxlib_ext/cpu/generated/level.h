// Whether this machine can run code that LLVM made for a level of x86-64.

#ifndef JAXLIB_EXT_CPU_GENERATED_LEVEL_H_
#define JAXLIB_EXT_CPU_GENERATED_LEVEL_H_

#include <optional>
#include <string_view>

namespace jax_ext::cpu::generated {

// LLVM's x86-64, x86-64-v3 and x86-64-v4.
enum class Level { kSse2, kAvx2, kAvx512 };

// The names are those of InstructionSets().
std::optional<Level> LevelNamed(std::string_view name);
std::string_view NameOf(Level level);

// The best that the CPU and the operating system support in full, and that
// UseInstructionSet has not ruled out.
Level UsableLevel();

}  // namespace jax_ext::cpu::generated

#endif  // JAXLIB_EXT_CPU_GENERATED_LEVEL_H_
