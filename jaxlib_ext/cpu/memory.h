// Scratch memory, and fewer page faults.

#ifndef JAXLIB_EXT_CPU_MEMORY_H_
#define JAXLIB_EXT_CPU_MEMORY_H_

#include <cstdint>

namespace jax_ext::cpu {

// Asks for huge pages under a buffer that is about to be written. XLA maps
// large buffers afresh for each run, and faulting in small pages can take
// longer than the kernel. JAX_EXT_HUGE_PAGES=0 turns this off.
void AdviseHugePages(void* data, int64_t bytes);

// Uninitialised memory, aligned to a cache line, for the length of one call.
// A bounded amount is kept for later calls, which then fault no pages in.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Null if the memory could not be had.
  void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  int64_t capacity_ = 0;
  int64_t bytes_ = 0;
};

// The most scratch bytes in use at once since the last call of this function.
int64_t TakePeakScratchBytes();

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_MEMORY_H_
