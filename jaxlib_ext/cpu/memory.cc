#include "jaxlib_ext/cpu/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "jaxlib_ext/common/int_math.h"

namespace jax_ext::cpu {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kHugePage = 2 << 20;

// Calls that need more than this run long enough not to notice their faults.
constexpr int64_t kMaxKeptBytes = 64 << 20;
constexpr size_t kMaxKeptBlocks = 16;

struct Block {
  void* data = nullptr;
  int64_t capacity = 0;
};

class BlockCache {
 public:
  BlockCache() { kept_.reserve(kMaxKeptBlocks + 1); }

  Block Take(int64_t bytes) {
    std::lock_guard<std::mutex> lock(mutex_);
    in_use_ += bytes;
    peak_ = std::max(peak_, in_use_);
    // The newest block is the likeliest to be in cache.
    for (size_t i = kept_.size(); i-- > 0;) {
      if (kept_[i].capacity >= bytes) return Remove(i);
    }
    return {};
  }

  void Return(Block block, int64_t bytes) {
    std::lock_guard<std::mutex> lock(mutex_);
    in_use_ -= bytes;
    if (block.data == nullptr || block.capacity > kMaxKeptBytes) {
      std::free(block.data);
      return;
    }
    kept_.push_back(block);
    kept_bytes_ += block.capacity;
    while (kept_bytes_ > kMaxKeptBytes || kept_.size() > kMaxKeptBlocks) {
      std::free(Remove(0).data);
    }
  }

  int64_t TakePeak() {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(peak_, in_use_);
  }

 private:
  Block Remove(size_t index) {
    const Block block = kept_[index];
    kept_.erase(kept_.begin() + index);
    kept_bytes_ -= block.capacity;
    return block;
  }

  std::mutex mutex_;
  std::vector<Block> kept_;  // Oldest first.
  int64_t kept_bytes_ = 0;
  int64_t in_use_ = 0;
  int64_t peak_ = 0;
};

BlockCache& Cache() {
  static auto* cache = new BlockCache;
  return *cache;
}

}  // namespace

void AdviseHugePages(void* data, int64_t bytes) {
  static const bool enabled = [] {
    const char* setting = std::getenv("JAX_EXT_HUGE_PAGES");
    return setting == nullptr || std::string_view(setting) != "0";
  }();
  const int64_t address = reinterpret_cast<intptr_t>(data);
  const int64_t begin = RoundUp(address, kHugePage);
  const int64_t end = (address + bytes) / kHugePage * kHugePage;
  if (enabled && begin < end) {
    // Only advice: where it fails, small pages work as well.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
}

Scratch::Scratch(int64_t bytes) : bytes_(bytes) {
  Block block = Cache().Take(bytes);
  if (block.data == nullptr) {
    // A huge page also spreads evenly over the cache's sets, which matters as
    // soon as the data would fill L2.
    const int64_t alignment = bytes >= kHugePage / 8 ? kHugePage : kPage;
    block.capacity = RoundUp(std::max<int64_t>(bytes, 1), alignment);
    block.data = std::aligned_alloc(alignment, block.capacity);
    if (block.data == nullptr) return;
    AdviseHugePages(block.data, block.capacity);
  }
  data_ = block.data;
  capacity_ = block.capacity;
  ASAN_POISON_MEMORY_REGION(data_, capacity_);
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
}

Scratch::~Scratch() { Cache().Return({data_, capacity_}, bytes_); }

int64_t TakePeakScratchBytes() { return Cache().TakePeak(); }

}  // namespace jax_ext::cpu
