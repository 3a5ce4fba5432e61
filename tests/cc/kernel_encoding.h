// Encodes generated kernels, without LLVM.

#ifndef TESTS_CC_KERNEL_ENCODING_H_
#define TESTS_CC_KERNEL_ENCODING_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "jaxlib_ext/cpu/generated/kernel.h"

namespace jax_ext::testing {

inline std::string Bytes(const std::vector<int64_t>& words) {
  return {reinterpret_cast<const char*>(words.data()), 8 * words.size()};
}

inline int64_t NameWord(std::string_view name) {
  int64_t word = 0;
  name.copy(reinterpret_cast<char*>(&word), sizeof(word));
  return word;
}

// Puts the version and the checksum in front.
inline std::string Seal(const std::string& body) {
  return Bytes({cpu::generated::kFormatVersion, cpu::generated::Crc32(body)}) +
         body;
}

// Code that jumps to a C++ function, which the sanitizers can see into.
inline std::string JumpTo(cpu::generated::Entry function) {
  // mov rax, function; jmp rax
  return "\x48\xB8" + Bytes({reinterpret_cast<int64_t>(function)}) + "\xFF\xE0";
}

}  // namespace jax_ext::testing

#endif  // TESTS_CC_KERNEL_ENCODING_H_
