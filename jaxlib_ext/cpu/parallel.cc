#include "jaxlib_ext/cpu/parallel.h"

#include <sched.h>
#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "jaxlib_ext/common/int_math.h"

namespace jax_ext::cpu {
namespace {

// A few microseconds: longer than the gap between two steps of a recurrence.
// After that a waiting thread yields, in case another one needs its core.
constexpr int kSpinsBeforeYield = 256;

// Looking at another worker's tasks slows its next claim, so a worker that is
// ahead by less than this only waits.
constexpr int kSpinsBeforeHelping = 48;

// An idle helper goes back to the pool after this long. Waking one costs about
// a tenth of it.
constexpr std::chrono::microseconds kPatience(500);

void Relax(int spins) {
  if (spins < kSpinsBeforeYield) {
    _mm_pause();
  } else {
    std::this_thread::yield();
  }
}

// One worker's unclaimed tasks. Both ends are in one word, so that a claim is
// one compare-and-swap, which is valid whichever loop it lands in.
class alignas(64) Share {
 public:
  void Assign(Range tasks) {
    word_.store(static_cast<uint64_t>(tasks.end) << 32 | tasks.begin,
                std::memory_order_release);
  }

  // The owner takes from the front and others from the back.
  std::optional<int64_t> Claim(bool owner) {
    uint64_t word = word_.load(std::memory_order_relaxed);
    while (true) {
      const uint32_t begin = word, end = word >> 32;
      if (begin == end) return std::nullopt;
      const uint64_t rest = owner ? word + 1 : word - (uint64_t{1} << 32);
      if (word_.compare_exchange_weak(word, rest, std::memory_order_acquire,
                                      std::memory_order_relaxed)) {
        return owner ? begin : end - 1;
      }
    }
  }

 private:
  std::atomic<uint64_t> word_{0};
};

// How far one task of a phased loop has come. The count that others poll is far
// enough from the other for no prefetcher to pair them.
struct Progress {
  alignas(128) std::atomic<int64_t> phases_claimed{0};
  alignas(128) std::atomic<int64_t> phases_done{0};
};

}  // namespace

int AvailableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) {
    return CPU_COUNT(&cores);
  }
  return std::max(1u, std::thread::hardware_concurrency());
}

// Where the caller posts loops and helpers pick them up.
class Team::Board {
 public:
  explicit Board(int size) : shares_(size), recruited_(size) {}

  void Post(int64_t tasks, int workers, const void* context,
            Function function) {
    context_ = context;
    function_ = function;
    posted_tasks_ += tasks;
    for (int w = 0; w < workers; ++w)
      shares_[w].Assign(Part(tasks, workers, w));
    loops_.store(loops_.load(std::memory_order_relaxed) + 1,
                 std::memory_order_release);
  }

  // Returns whether `worker` was absent, and so must be scheduled.
  bool Recruit(int worker) {
    return !recruited_[worker].load(std::memory_order_relaxed) &&
           !recruited_[worker].exchange(true, std::memory_order_acquire);
  }

  void Finish() {
    Work(0);
    for (int spins = 0;
         finished_tasks_.load(std::memory_order_acquire) != posted_tasks_;
         spins += spins < kSpinsBeforeYield) {
      Relax(spins);
    }
  }

  void Close() { closed_.store(true, std::memory_order_relaxed); }

  void Help(int worker) {
    // A pool that runs tasks inline has no thread to give.
    if (std::this_thread::get_id() == caller_) return;
    // The caller's treatment of denormals, so that bits do not depend on who
    // runs a task.
    const unsigned own_mode = _mm_getcsr();
    _mm_setcsr(float_mode_);
    uint64_t seen;
    do {
      seen = loops_.load(std::memory_order_acquire);
      Work(worker);
    } while (AwaitLoop(seen));
    _mm_setcsr(own_mode);
    recruited_[worker].store(false, std::memory_order_release);
  }

 private:
  // Reads the loop only while holding a claim, which keeps the caller waiting.
  void Work(int worker) {
    const int size = shares_.size();
    int64_t finished = 0;
    for (int i = 0; i < size; ++i) {
      Share& share = shares_[(worker + i) % size];
      while (const std::optional<int64_t> task = share.Claim(i == 0)) {
        function_(context_, *task, worker);
        ++finished;
      }
    }
    if (finished > 0) {
      finished_tasks_.fetch_add(finished, std::memory_order_release);
    }
  }

  // Returns whether a loop after `seen` was posted in time.
  bool AwaitLoop(uint64_t seen) {
    using Clock = std::chrono::steady_clock;
    Clock::time_point deadline;
    for (int spins = 0; loops_.load(std::memory_order_relaxed) == seen;
         ++spins) {
      if (closed_.load(std::memory_order_relaxed)) return false;
      if (spins == kSpinsBeforeYield) deadline = Clock::now() + kPatience;
      if (spins > kSpinsBeforeYield && Clock::now() > deadline) return false;
      Relax(spins);
    }
    return true;
  }

  const std::thread::id caller_ = std::this_thread::get_id();
  const unsigned float_mode_ = _mm_getcsr();
  std::vector<Share> shares_;
  std::vector<std::atomic<bool>> recruited_;

  alignas(64) std::atomic<uint64_t> loops_{0};
  std::atomic<bool> closed_{false};
  const void* context_ = nullptr;
  Function function_ = nullptr;
  int64_t posted_tasks_ = 0;

  alignas(64) std::atomic<int64_t> finished_tasks_{0};
};

Team::Team(ThreadPool& pool)
    : pool_(&pool), size_(std::max(1, pool.NumThreads())) {
  if (size_ > 1) board_ = std::make_shared<Board>(size_);
}

Team::~Team() {
  if (board_) board_->Close();
}

void Team::Run(int64_t tasks, const void* context, Function function) {
  const int workers = std::min<int64_t>(size_, tasks);
  board_->Post(tasks, workers, context, function);
  for (int worker = 1; worker < workers; ++worker) {
    if (board_->Recruit(worker)) {
      pool_->Schedule([board = board_, worker] { board->Help(worker); });
    }
  }
  board_->Finish();
}

void Team::RunPhases(int64_t phases, int64_t tasks, const void* context,
                     Function function) {
  std::vector<Progress> all(tasks);
  const int workers = std::min<int64_t>(size_, tasks);
  // Any one of these calls can do all the work, and a late one finds none left.
  ParallelFor(workers, [&](int64_t share, int) {
    const Range own = Part(tasks, workers, share);
    Progress* const progress = all.data();
    bool helped = false;
    for (int64_t phase = 0; phase < phases; ++phase) {
      const auto try_to_run = [&](int64_t task) {
        std::atomic<int64_t>& claimed = progress[task].phases_claimed;
        int64_t expected = phase;
        if (claimed.load(std::memory_order_relaxed) != phase ||
            !claimed.compare_exchange_strong(expected, phase + 1,
                                             std::memory_order_relaxed)) {
          return false;
        }
        function(context, phase, task);
        progress[task].phases_done.store(phase + 1, std::memory_order_release);
        return true;
      };
      for (int64_t task = own.begin; task < own.end; ++task) try_to_run(task);
      // A worker that needed help in the last phase is probably still away.
      int spins = std::exchange(helped, false) ? kSpinsBeforeHelping : 0;
      for (int64_t task = 0; task < tasks; ++task) {
        while (progress[task].phases_done.load(std::memory_order_acquire) <=
               phase) {
          if (spins == kSpinsBeforeHelping) {
            for (int64_t i = tasks - 1; i >= own.size(); --i) {
              helped |= try_to_run((own.begin + i) % tasks);
            }
          } else {
            Relax(spins);
          }
          spins += spins < kSpinsBeforeYield;
        }
      }
    }
  });
}

}  // namespace jax_ext::cpu
