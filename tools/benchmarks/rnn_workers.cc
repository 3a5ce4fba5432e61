// Simulates the RNN on more workers than this machine has cores.
//
// This file defines Team's functions in place of parallel.cc. They run the
// planner's real tasks on one thread and time each. A replay then hands those
// times out to the workers. It knows nothing of memory bandwidth or of caches
// that cores share, so it is an upper bound.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <vector>

#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/record.h"

namespace jax_ext::cpu {
namespace {

// Assumed: what it takes for a loop's workers to start and to meet again.
constexpr double kMeetingSeconds = 2e-6;
// Each task's cost is its least over this many runs, since machines pause.
constexpr int kRounds = 3;

struct Event {
  enum Kind { kLoopBegins, kTaskEnds, kLoopEnds, kCallEnds } kind;
  int workers;
  double seconds;  // Since the event before.
};

std::vector<Event> events;

void Note(Event::Kind kind, int workers = 0) {
  static auto last = std::chrono::steady_clock::now();
  const auto now = std::chrono::steady_clock::now();
  events.push_back(
      {kind, workers, std::chrono::duration<double>(now - last).count()});
  last = now;
}

// Returns the simulated time up to the end of the task or call at `next`, or a
// negative number at the end of a loop.
double Replay(const Event*& next) {
  for (double seconds = 0;;) {
    const Event& event = *next++;
    if (event.kind == Event::kLoopEnds) return -1;
    seconds += event.seconds;
    if (event.kind != Event::kLoopBegins) return seconds;
    std::vector<double> busy(event.workers);
    for (double task; (task = Replay(next)) >= 0;) {
      *std::min_element(busy.begin(), busy.end()) += task;
    }
    seconds += *std::max_element(busy.begin(), busy.end()) + kMeetingSeconds;
  }
}

template <typename Body>
void RunLoop(int workers, int64_t tasks, const Body& body) {
  Note(Event::kLoopBegins, workers);
  for (int64_t task = 0; task < tasks; ++task) {
    body(task);
    Note(Event::kTaskEnds);
  }
  Note(Event::kLoopEnds);
}

class ImaginaryPool final : public ThreadPool {
 public:
  explicit ImaginaryPool(int threads) : threads_(threads) {}
  int NumThreads() const override { return threads_; }
  void Schedule(std::function<void()> task) override { task(); }

 private:
  const int threads_;
};

// Returns the work that `call` does, and how long the workers would take.
template <typename Call>
std::pair<double, double> Simulate(const Call& call) {
  std::vector<Event> least;
  for (int round = 0; round < kRounds; ++round) {
    Note(Event::kCallEnds);
    events.clear();
    if (!call()) std::puts("Out of memory: the next figure is void.");
    Note(Event::kCallEnds);
    for (size_t i = 0; i < least.size(); ++i) {
      events[i].seconds = std::min(events[i].seconds, least[i].seconds);
    }
    least = events;
  }
  double work = 0;
  for (const Event& event : least) work += event.seconds;
  const Event* next = least.data();
  return {work, Replay(next)};
}

class Arrays {
 public:
  float* Draw(int64_t size) {
    std::vector<float>& array = arrays_.emplace_back(size);
    for (float& value : array) value = uniform_(rng_);
    return array.data();
  }

  template <typename Pointer>
  std::vector<rnn::WeightsOf<Pointer>> Weights(const rnn::Shape& s) {
    std::vector<rnn::WeightsOf<Pointer>> all;
    for (int64_t layer = 0, sums = s.gates() * s.hidden; layer < s.layers;
         ++layer) {
      all.push_back({Draw(sums * s.layer_input(layer)), Draw(sums * s.hidden),
                     Draw(sums), Draw(sums)});
    }
    return all;
  }

 private:
  std::minstd_rand rng_;
  std::uniform_real_distribution<float> uniform_{-0.05, 0.05};
  std::vector<std::vector<float>> arrays_;
};

void Report(const char* name, rnn::Shape s, int workers) {
  s.batch *= workers;
  Arrays arrays;
  const auto sequence = [&] {
    return arrays.Draw(s.batch * s.steps * s.hidden);
  };
  const auto state = [&] { return arrays.Draw(s.layers * s.batch * s.hidden); };
  rnn::Problem problem = {s};
  problem.x = sequence(), problem.h = state(), problem.c = state();
  problem.weights = arrays.Weights<const void*>(s);
  std::vector<float> saved(s.layers * s.batch * s.steps *
                           rnn::Record(s).saved_width);
  const rnn::Results results = {sequence(), state(), state(), saved.data()};
  const rnn::Gradients gradients = {sequence(), state(), state(),
                                    arrays.Weights<void*>(s)};
  ImaginaryPool pool(workers);
  const auto forward =
      Simulate([&] { return Forward(problem, results, pool); });
  const auto backward = Simulate([&] {
    return Backward(problem, saved.data(), {results.y, results.h, results.c},
                    gradients, pool);
  });
  std::printf("| %s | %d | %.0f%% | %.0f%% |\n", name, workers,
              100 * forward.first / forward.second / workers,
              100 * (forward.first + backward.first) /
                  (forward.second + backward.second) / workers);
  std::fflush(stdout);
}

}  // namespace

Team::Team(ThreadPool* pool, int size)
    : pool_(pool), size_(std::max(1, size)) {}
Team::~Team() = default;
void Team::Summon() {}
void Team::Dismiss() {}

void Team::Run(int64_t tasks, const void* context, Function function) {
  RunLoop(size_, tasks, [&](int64_t task) { function(context, task, 0); });
}

void Team::RunPhases(int64_t phases, int64_t tasks, const void* context,
                     Function function) {
  for (int64_t phase = 0; phase < phases; ++phase) {
    RunLoop(size_, tasks,
            [&](int64_t task) { function(context, phase, task); });
  }
}

}  // namespace jax_ext::cpu

int main() {
  using jax_ext::cpu::rnn::Cell;
  std::puts("Simulated use of the workers, with 16 rows each:\n");
  std::puts("| LSTM | Workers | Forward | Training |\n|---|---|---|---|");
  for (int workers : {8, 32, 64}) {
    jax_ext::cpu::Report("speech", {Cell::kLstm, 16, 200, 256, 256, 0, 2},
                         workers);
    jax_ext::cpu::Report("lm", {Cell::kLstm, 16, 50, 512, 512, 0, 2}, workers);
  }
}
