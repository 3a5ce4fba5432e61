// Parallel loops on a borrowed thread pool.
//
// XLA's pool may run a task inline, late or never before the caller is done, so
// nothing here waits for a thread. Workers claim tasks and the caller waits for
// claimed tasks alone: it can always finish a loop by itself.

#ifndef JAXLIB_EXT_CPU_PARALLEL_H_
#define JAXLIB_EXT_CPU_PARALLEL_H_

#include <cstdint>
#include <functional>
#include <memory>

namespace jax_ext::cpu {

class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  // May be 0.
  virtual int NumThreads() const = 0;
  virtual void Schedule(std::function<void()> task) = 0;
};

// The calling thread and helpers from a pool. Helpers stay between loops, so a
// loop costs about a microsecond.
class Team {
 public:
  // The calling thread alone.
  Team() = default;
  explicit Team(ThreadPool& pool) : Team(pool, pool.NumThreads()) {}
  Team(ThreadPool& pool, int size) : Team(&pool, size) {}
  // Another team from the same pool, for a task of `other` to lead. All of them
  // together should have no more workers than the pool has threads.
  Team(const Team& other, int size) : Team(other.pool_, size) {
    shuns_crowds_ = other.shuns_crowds_;
  }
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // The number of workers, at least 1.
  int size() const { return size_; }

  // Calls the helpers now, so that they are awake for the first loop.
  void Summon();

  // Sends the idle helpers back to the pool, where other teams can get them.
  void Dismiss();

  // For loops of microseconds: while other work competes for the cores, the
  // caller runs them alone. Each wait for a helper that has lost its core would
  // cost milliseconds.
  void ShunCrowds() { shuns_crowds_ = true; }

  // Calls `body(task, worker)` for each task in [0, tasks) and returns when all
  // are done. Calls that overlap have distinct workers, below size(). Each
  // worker starts on the same part of every loop, which keeps its cache warm.
  // `tasks` must be below 2^32; `body` must not throw or use this Team.
  template <typename Body>
  void ParallelFor(int64_t tasks, const Body& body) {
    if (size_ == 1 || tasks <= 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    Run(tasks, &body, &Invoke<Body>);
  }

  // Calls `body(phase, task)` for each task of each phase. A phase begins when
  // the one before is done. It is a ParallelFor per phase at a fraction of the
  // cost, since the workers wait for each other and not for the caller.
  template <typename Body>
  void ParallelPhases(int64_t phases, int64_t tasks, const Body& body) {
    if (phases == 1) {
      return ParallelFor(tasks, [&](int64_t task, int) { body(0, task); });
    }
    if (size_ > 1 && tasks > 1) {
      return RunPhases(phases, tasks, &body, &Invoke<Body>);
    }
    for (int64_t phase = 0; phase < phases; ++phase) {
      for (int64_t task = 0; task < tasks; ++task) body(phase, task);
    }
  }

 private:
  using Function = void (*)(const void* context, int64_t, int64_t);
  class Board;

  template <typename Body>
  static void Invoke(const void* body, int64_t first, int64_t second) {
    (*static_cast<const Body*>(body))(first, second);
  }

  Team(ThreadPool* pool, int size);

  int WorkersFor(int64_t tasks) const;
  void Recruit(int workers);
  void Run(int64_t tasks, const void* context, Function function);
  void RunPhases(int64_t phases, int64_t tasks, const void* context,
                 Function function);

  ThreadPool* pool_ = nullptr;
  int size_ = 1;
  bool shuns_crowds_ = false;
  // Shared with helpers, which may start after the Team is gone.
  std::shared_ptr<Board> board_;
};

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_PARALLEL_H_
