#ifndef JAXLIB_EXT_CPU_RNN_ARENA_H_
#define JAXLIB_EXT_CPU_RNN_ARENA_H_

#include <cstdint>
#include <optional>
#include <utility>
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
    requests_.emplace_back(array, size_);
    size_ += RoundUp(size, 64 / sizeof(T));
  }

  void Request(Table<T>* table, int64_t rows, int64_t width) {
    table->stride = PaddedStride<T>(width);
    Request(&table->data, rows * table->stride);
  }

  [[nodiscard]] bool Allocate() {
    T* base = static_cast<T*>(scratch_.emplace(size_ * sizeof(T)).data());
    if (base == nullptr) return false;
    for (const auto& [array, offset] : requests_) *array = base + offset;
    return true;
  }

 private:
  std::vector<std::pair<T**, int64_t>> requests_;
  int64_t size_ = 0;
  std::optional<Scratch> scratch_;
};

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_ARENA_H_
