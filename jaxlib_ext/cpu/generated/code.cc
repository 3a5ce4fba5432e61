#include "jaxlib_ext/cpu/generated/code.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstring>

namespace jax_ext::cpu::generated {
namespace {

std::atomic<int64_t> loaded{0};

}  // namespace

int Code::Load(std::string_view bytes) {
  if (bytes.empty()) return 0;
  void* pages = mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return errno;
  data_ = static_cast<char*>(pages);
  size_ = bytes.size();
  ++loaded;
  std::memcpy(data_, bytes.data(), size_);
  return mprotect(data_, size_, PROT_READ | PROT_EXEC) == 0 ? 0 : errno;
}

Code::~Code() {
  if (data_ == nullptr) return;
  munmap(data_, size_);
  --loaded;
}

int64_t LoadedKernels() { return loaded; }

}  // namespace jax_ext::cpu::generated
