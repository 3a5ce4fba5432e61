#ifndef JAXLIB_EXT_CPU_RNN_ARENA_H_
#define JAXLIB_EXT_CPU_RNN_ARENA_H_

#include <sanitizer/asan_interface.h>

#include <cassert>
#include <cstdint>
#include <optional>
#include <vector>

#include "jaxlib_ext/common/int_math.h"
#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/simd/table.h"

namespace jax_ext::cpu::rnn {

// An odd number of cache lines, so that rows spread over the cache's sets.
template <typename T>
constexpr int64_t PaddedStride(int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(T);
  return (CeilDiv(width, kLine) | 1) * kLine;
}

// Collects requests for arrays, then serves them from one Scratch.
template <typename T>
class Arena {
 public:
  Arena() { requests_.reserve(32); }

  // `*array` must stay where it is until Allocate has set it.
  void Request(T** array, int64_t size) {
    assert(size >= 0 && !scratch_);
    requests_.push_back({array, size_, size});
    size_ += RoundUp(size, kLine) + kGap;
  }

  void Request(Table<T>* table, int64_t rows, int64_t width) {
    table->stride = PaddedStride<T>(width);
    Request(&table->data, rows * table->stride);
  }

  [[nodiscard]] bool Allocate() {
    T* base = static_cast<T*>(scratch_.emplace(size_ * sizeof(T)).data());
    if (base == nullptr) return false;
    assert(reinterpret_cast<uintptr_t>(base) % 64 == 0);
    for (const auto& [array, offset, size] : requests_) {
      *array = base + offset;
      ASAN_POISON_MEMORY_REGION(*array + RoundUp(size, kLine),
                                kGap * sizeof(T));
    }
    return true;
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);
  // AddressSanitizer sees an overrun only if it lands between two arrays.
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kGap = 4 * kLine;
#else
  static constexpr int64_t kGap = 0;
#endif

  struct Place {
    T** array;
    int64_t offset;
    int64_t size;
  };

  std::vector<Place> requests_;
  int64_t size_ = 0;
  std::optional<Scratch> scratch_;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_ARENA_H_
