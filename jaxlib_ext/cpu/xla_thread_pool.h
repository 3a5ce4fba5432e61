#ifndef JAXLIB_EXT_CPU_XLA_THREAD_POOL_H_
#define JAXLIB_EXT_CPU_XLA_THREAD_POOL_H_

#include <algorithm>
#include <functional>
#include <utility>

#include "jaxlib_ext/cpu/machine.h"
#include "jaxlib_ext/cpu/parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ext::cpu {

// The pool that XLA lends to a handler, for as long as the handler runs.
class XlaThreadPool final : public ThreadPool {
 public:
  explicit XlaThreadPool(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  // XLA makes a thread per virtual device, even without a core for each.
  int NumThreads() const override {
    static const int cores = AvailableCores();
    return std::min<int64_t>(pool_.num_threads(), cores);
  }

  void Schedule(std::function<void()> task) override {
    pool_.Schedule(std::move(task));
  }

 private:
  xla::ffi::ThreadPool& pool_;
};

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_XLA_THREAD_POOL_H_
