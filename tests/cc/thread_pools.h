// Thread pools that behave in each of the ways that XLA's may.

#ifndef TESTS_CC_THREAD_POOLS_H_
#define TESTS_CC_THREAD_POOLS_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::testing {

// Reports `reported` threads and has `actual`. With none, tasks wait until the
// pool is destroyed, long after the call that scheduled them.
class QueuePool final : public cpu::ThreadPool {
 public:
  explicit QueuePool(int threads) : QueuePool(threads, threads) {}
  QueuePool(int reported, int actual) : reported_(reported) {
    for (int i = 0; i < actual; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~QueuePool() override {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      closing_ = true;
    }
    wake_.notify_all();
    threads_.emplace_back([this] { Serve(); });
    for (std::thread& thread : threads_) thread.join();
  }

  int NumThreads() const override { return reported_; }

  void Schedule(std::function<void()> task) override {
    std::lock_guard<std::mutex> lock(mutex_);
    tasks_.push_back(std::move(task));
    wake_.notify_one();
  }

 private:
  void Serve() {
    while (true) {
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  const int reported_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

// Runs each task at once, on the thread that schedules it.
class InlinePool final : public cpu::ThreadPool {
 public:
  int NumThreads() const override { return 4; }
  void Schedule(std::function<void()> task) override { task(); }
};

inline std::vector<std::unique_ptr<cpu::ThreadPool>> AllKindsOfPool() {
  std::vector<std::unique_ptr<cpu::ThreadPool>> pools;
  for (int threads : {0, 1, 2, 7}) {
    pools.push_back(std::make_unique<QueuePool>(threads));
  }
  pools.push_back(std::make_unique<QueuePool>(4, 0));
  pools.push_back(std::make_unique<QueuePool>(4, 1));
  pools.push_back(std::make_unique<InlinePool>());
  return pools;
}

}  // namespace jax_ext::testing

#endif  // TESTS_CC_THREAD_POOLS_H_
