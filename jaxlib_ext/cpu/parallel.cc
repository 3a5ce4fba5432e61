#include "jaxlib_ext/cpu/parallel.h"

#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <chrono>
#include <mutex>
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

using Clock = std::chrono::steady_clock;

// Whether other threads have lately taken the cores of ours.
class Crowding {
 public:
  bool IsCrowded() const {
    return Clock::now() < until_.load(std::memory_order_relaxed);
  }

  // A thread gave way at `start`, and has only now got its core back.
  void Note(Clock::time_point start, Clock::time_point now) {
    const std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
    if (!lock || start < last_) return;
    const bool again = start - last_ < (waits_ < kWaits ? 1 : 10) * kRecent;
    last_ = now;
    // A single wait proves nothing: an idle machine has those too.
    waits_ = again ? waits_ + 1 : 1;
    if (waits_ < kWaits) return;
    // Finding out costs a time slice, so the longer it lasts the less we ask.
    span_ = waits_ == kWaits ? kShortest : std::min(2 * span_, kLongest);
    last_ += span_;
    until_.store(last_, std::memory_order_relaxed);
  }

 private:
  static constexpr int64_t kWaits = 3;
  static constexpr Clock::duration kRecent = std::chrono::milliseconds(2);
  static constexpr Clock::duration kShortest = std::chrono::milliseconds(8);
  static constexpr Clock::duration kLongest = std::chrono::milliseconds(256);

  std::atomic<Clock::time_point> until_{};
  std::mutex mutex_;
  // When the last wait ended, or the time alone that it began.
  Clock::time_point last_;
  int64_t waits_ = 0;
  Clock::duration span_ = kShortest;
};

Crowding crowding;

void Relax(int spins) {
  if (spins < kSpinsBeforeYield) return _mm_pause();
  const Clock::time_point start = Clock::now();
  std::this_thread::yield();
  if (const auto now = Clock::now(); now - start > kPatience) {
    crowding.Note(start, now);
  }
}

// One worker's unclaimed tasks. Both ends are in one word, so that a claim is
// one compare-and-swap, which is valid whichever loop it lands in.
class alignas(64) TaskQueue {
 public:
  void Assign(Range tasks) {
    word_.store(static_cast<uint64_t>(tasks.end) << 32 | tasks.begin,
                std::memory_order_release);
  }

  // The owner takes from the front and others from the back. Whoever takes the
  // last task counts `open_queues` down.
  std::optional<int64_t> Claim(bool owner, std::atomic<int>& open_queues) {
    uint64_t word = word_.load(std::memory_order_relaxed);
    while (true) {
      const uint32_t begin = word, end = word >> 32;
      if (begin == end) return std::nullopt;
      const uint64_t rest = owner ? word + 1 : word - (uint64_t{1} << 32);
      if (word_.compare_exchange_weak(word, rest, std::memory_order_acquire,
                                      std::memory_order_relaxed)) {
        if (begin + 1 == end)
          open_queues.fetch_sub(1, std::memory_order_relaxed);
        return owner ? begin : end - 1;
      }
    }
  }

 private:
  std::atomic<uint64_t> word_{0};
};

// Far enough from the next for no prefetcher to pair them.
struct alignas(128) Counter {
  std::atomic<int64_t> value{0};
};

// Counts the finished tasks of a phased loop. All workers poll one line, which
// only the last to finish in each group of tasks writes.
class FinishedTasks {
 public:
  explicit FinishedTasks(int64_t tasks)
      : tasks_(tasks), groups_(tasks > kGroup ? CeilDiv(tasks, kGroup) : 0) {}

  void Add(int64_t phase, int64_t task) {
    int64_t count = 1;
    if (!groups_.empty()) {
      count = std::min(kGroup, tasks_ - task / kGroup * kGroup);
      std::atomic<int64_t>& group = groups_[task / kGroup].value;
      const int64_t before = group.fetch_add(1, std::memory_order_acq_rel);
      if (before + 1 < (phase + 1) * count) return;
    }
    total_.value.fetch_add(count, std::memory_order_release);
  }

  bool HasAll(int64_t phase) const {
    return total_.value.load(std::memory_order_acquire) >= (phase + 1) * tasks_;
  }

 private:
  static constexpr int64_t kGroup = 8;

  const int64_t tasks_;
  std::vector<Counter> groups_;
  Counter total_;
};

}  // namespace

// Where the caller posts loops and helpers pick them up.
class Team::Board {
 public:
  explicit Board(int size) : queues_(size), recruited_(size) {}

  void Post(int64_t tasks, int workers, const void* context,
            Function function) {
    assert(tasks < int64_t{1} << 32 &&
           workers <= static_cast<int>(queues_.size()));
    context_ = context;
    function_ = function;
    posted_tasks_ += tasks;
    open_queues_.fetch_add(workers, std::memory_order_relaxed);
    for (int w = 0; w < workers; ++w) {
      queues_[w].Assign(Part(tasks, workers, w));
    }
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
    const int size = queues_.size();
    int64_t finished = 0;
    for (int i = 0; i < size; ++i) {
      if (i > 0 && open_queues_.load(std::memory_order_relaxed) == 0) break;
      TaskQueue& queue = queues_[(worker + i) % size];
      while (const auto task = queue.Claim(i == 0, open_queues_)) {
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
  std::vector<TaskQueue> queues_;
  std::vector<std::atomic<bool>> recruited_;

  alignas(64) std::atomic<uint64_t> loops_{0};
  std::atomic<bool> closed_{false};
  const void* context_ = nullptr;
  Function function_ = nullptr;
  int64_t posted_tasks_ = 0;

  alignas(64) std::atomic<int> open_queues_{0};
  alignas(64) std::atomic<int64_t> finished_tasks_{0};
};

Team::Team(ThreadPool* pool, int size)
    : pool_(pool), size_(std::max(1, size)) {}

Team::~Team() { Dismiss(); }

void Team::Dismiss() {
  if (board_) std::exchange(board_, nullptr)->Close();
}

int Team::WorkersFor(int64_t tasks) const {
  if (shuns_crowds_ && crowding.IsCrowded()) return 1;
  return std::min<int64_t>(size_, tasks);
}

void Team::Summon() {
  if (const int workers = WorkersFor(size_); workers > 1) {
    if (!board_) board_ = std::make_shared<Board>(size_);
    Recruit(workers);
  }
}

void Team::Recruit(int workers) {
  for (int worker = 1; worker < workers; ++worker) {
    if (board_->Recruit(worker)) {
      pool_->Schedule([board = board_, worker] { board->Help(worker); });
    }
  }
}

void Team::Run(int64_t tasks, const void* context, Function function) {
  const int workers = WorkersFor(tasks);
  if (workers == 1) {
    Dismiss();
    for (int64_t task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  if (!board_) board_ = std::make_shared<Board>(size_);
  board_->Post(tasks, workers, context, function);
  Recruit(workers);
  board_->Finish();
}

void Team::RunPhases(int64_t phases, int64_t tasks, const void* context,
                     Function function) {
  std::vector<Counter> all_claims(tasks);  // The phases claimed of each task.
  FinishedTasks finished(tasks);
  const int workers = WorkersFor(tasks);
  // Any one of these calls can do all the work, and a late one finds none left.
  ParallelFor(workers, [&](int64_t part, int worker) {
    const Range own = Part(tasks, workers, part);
    Counter* const claims = all_claims.data();
    bool helped = false;
    for (int64_t phase = 0; phase < phases; ++phase) {
      const auto try_to_run = [&](int64_t task) {
        std::atomic<int64_t>& claimed = claims[task].value;
        int64_t expected = phase;
        if (claimed.load(std::memory_order_relaxed) != phase ||
            !claimed.compare_exchange_strong(expected, phase + 1,
                                             std::memory_order_relaxed)) {
          return false;
        }
        function(context, phase, task);
        finished.Add(phase, task);
        return true;
      };
      for (int64_t task = own.begin; task < own.end; ++task) try_to_run(task);
      // A worker that needed help in the last phase is probably still away.
      int spins = std::exchange(helped, false) ? kSpinsBeforeHelping : 0;
      // One task at a time, nearest first, so that short waits look at few.
      for (int64_t other = tasks - 1; !finished.HasAll(phase);) {
        if (spins >= kSpinsBeforeHelping && other >= own.size()) {
          helped |= try_to_run((own.begin + other--) % tasks);
        } else if (worker != 0 && spins == kSpinsBeforeYield &&
                   WorkersFor(tasks) == 1) {
          return;
        } else {
          Relax(spins);
          spins += spins < kSpinsBeforeYield;
        }
      }
    }
  });
}

}  // namespace jax_ext::cpu
