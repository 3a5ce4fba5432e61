#include "jaxlib_ext/cpu/memory.h"

#include <cstdint>
#include <cstring>

#include "tests/cc/testing.h"

// Lets the allocation below fail as it would without a sanitizer.
extern "C" __attribute__((visibility("default"))) const char*
__asan_default_options() {
  return "allocator_may_return_null=1";
}
extern "C" __attribute__((visibility("default"))) const char*
__tsan_default_options() {
  return "allocator_may_return_null=1";
}

namespace jax_ext::cpu {
namespace {

TEST(Scratch, IsAlignedDistinctAndCounted) {
  TakePeakScratchBytes();
  const Scratch small(100), large(5 << 20);
  for (const Scratch* scratch : {&small, &large}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(scratch->data()) % 64, 0u);
  }
  std::memset(small.data(), 1, 100);
  std::memset(large.data(), 2, 5 << 20);
  EXPECT_EQ(static_cast<char*>(small.data())[99], 1);
  EXPECT_EQ(TakePeakScratchBytes(), 100 + (5 << 20));
}

TEST(Scratch, IsReused) {
  const void* first = Scratch(1 << 20).data();
  EXPECT_TRUE(Scratch(1 << 20).data() == first);
}

TEST(Scratch, IsNullWhenMemoryRunsOut) {
  EXPECT_TRUE(Scratch(int64_t{1} << 60).data() == nullptr);
}

}  // namespace
}  // namespace jax_ext::cpu
