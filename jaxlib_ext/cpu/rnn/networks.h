// Runs many networks of one shape, as a vmap over weights asks.

#ifndef JAXLIB_EXT_CPU_RNN_NETWORKS_H_
#define JAXLIB_EXT_CPU_RNN_NETWORKS_H_

#include <algorithm>
#include <atomic>
#include <functional>
#include <utility>

#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/rnn/plan.h"

namespace jax_ext::cpu::rnn {

// A pool that reports only some of another's threads.
class PartOfPool final : public ThreadPool {
 public:
  PartOfPool(ThreadPool& whole, int threads)
      : whole_(whole), threads_(threads) {}

  int NumThreads() const override { return threads_; }
  void Schedule(std::function<void()> task) override {
    whole_.Schedule(std::move(task));
  }

 private:
  ThreadPool& whole_;
  const int threads_;
};

// Calls `body(network, threads)` for each, and returns whether all calls
// returned true. Workers take whole networks, and team up on those left over.
template <typename Body>
bool ForEachNetwork(const Shape& shape, int64_t count, ThreadPool& pool,
                    const Body& body) {
  if (count == 1) return body(0, pool);
  const int workers =
      IsWorthThreads(shape, count) ? std::max(pool.NumThreads(), 1) : 1;
  std::atomic<bool> succeeded{true};
  const auto run = [&](Range networks, int threads) {
    const int64_t tasks = std::min<int64_t>(networks.size(), 1 << 16);
    Team(pool, workers).ParallelFor(tasks, [&](int64_t task, int) {
      PartOfPool own(pool, threads);
      const Range part = Part(networks.size(), tasks, task);
      for (int64_t i = part.begin; i < part.end; ++i) {
        if (!body(networks.begin + i, own)) succeeded = false;
      }
    });
  };
  const int64_t left_over = count % workers;
  run({0, count - left_over}, 1);
  if (left_over > 0) run({count - left_over, count}, workers / left_over);
  return succeeded;
}

}  // namespace jax_ext::cpu::rnn

#endif  // JAXLIB_EXT_CPU_RNN_NETWORKS_H_
