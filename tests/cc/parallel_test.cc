#include "jaxlib_ext/cpu/parallel.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "tests/cc/testing.h"
#include "tests/cc/thread_pools.h"

namespace jax_ext::cpu {
namespace {

TEST(Team, RunsEachTaskOnceAndEachLoopInOrder) {
  for (const auto& pool : testing::AllKindsOfPool()) {
    Team team(*pool);
    std::vector<int> last_loop(40, -1);
    for (int loop = 0; loop < 2000; ++loop) {
      const int tasks = loop % 41;
      std::atomic<int> calls{0};
      team.ParallelFor(tasks, [&](int64_t task, int) {
        last_loop[task] = loop;
        ++calls;
      });
      EXPECT_EQ(calls.load(), tasks);
      for (int task = 0; task < tasks; ++task) EXPECT_EQ(last_loop[task], loop);
    }
  }
}

TEST(Team, EachPhaseSeesAllOfTheOneBefore) {
  for (const auto& pool : testing::AllKindsOfPool()) {
    Team team(*pool);
    for (int tasks : {0, 1, 2, 3, 8, 29}) {
      constexpr int kPhases = 500;
      std::vector<std::vector<int>> calls(kPhases, std::vector<int>(tasks));
      const std::vector<int> once(tasks, 1);
      team.ParallelPhases(kPhases, tasks, [&](int64_t phase, int64_t task) {
        EXPECT_TRUE(phase == 0 || calls[phase - 1] == once);
        ++calls[phase][task];
      });
      for (const std::vector<int>& phase : calls) EXPECT_TRUE(phase == once);
    }
  }
}

TEST(Team, OverlappingTasksHaveDistinctWorkers) {
  testing::QueuePool pool(5);
  Team team(pool);
  std::vector<std::atomic<int>> busy(team.size());
  team.ParallelFor(500, [&](int64_t, int worker) {
    EXPECT_TRUE(busy.at(worker)++ == 0);
    std::this_thread::yield();
    --busy[worker];
  });
}

TEST(Team, RecruitsHelpersAgainAfterTheyLeave) {
  testing::QueuePool pool(2);
  Team team(pool);
  for (int round = 0; round < 3; ++round) {
    std::atomic<bool> helped{false};
    for (int loop = 0; loop < 10000 && !helped; ++loop) {
      team.ParallelFor(2, [&](int64_t, int worker) {
        if (worker == 1) helped = true;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      });
    }
    EXPECT_TRUE(helped.load());
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

TEST(Team, ATaskCanLeadATeamOfItsOwn) {
  for (const auto& pool : testing::AllKindsOfPool()) {
    Team all(*pool);
    std::vector<std::vector<int>> phases(3, std::vector<int>(20));
    all.ParallelFor(phases.size(), [&](int64_t leader, int) {
      Team(all, 3).ParallelPhases(100, 20, [&](int64_t phase, int64_t task) {
        EXPECT_EQ(phases[leader][task]++, phase);
      });
    });
    for (const std::vector<int>& own : phases)
      EXPECT_TRUE(own == std::vector<int>(20, 100));
  }
}

TEST(Team, SharesAPoolWithOtherTeams) {
  testing::QueuePool pool(3);
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&pool] {
      for (int call = 0; call < 200; ++call) {
        std::atomic<int64_t> sum{0};
        Team(pool).ParallelFor(10, [&](int64_t task, int) { sum += task; });
        EXPECT_EQ(sum.load(), 45);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

}  // namespace
}  // namespace jax_ext::cpu
