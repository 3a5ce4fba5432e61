// Machine code in memory that is never both writable and executable.

#ifndef JAXLIB_EXT_CPU_GENERATED_CODE_H_
#define JAXLIB_EXT_CPU_GENERATED_CODE_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace jax_ext::cpu::generated {

class Code {
 public:
  Code() = default;
  ~Code();
  Code(const Code&) = delete;
  Code& operator=(const Code&) = delete;

  // Copies `bytes` to the start of a page. Returns errno, or 0. Call it once.
  int Load(std::string_view bytes);

  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

// For tests: how many Codes hold a mapping.
int64_t LoadedKernels();

}  // namespace jax_ext::cpu::generated

#endif  // JAXLIB_EXT_CPU_GENERATED_CODE_H_
