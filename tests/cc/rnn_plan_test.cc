#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/plan.h"
#include "tests/cc/testing.h"

namespace jax_ext::cpu::rnn {
namespace {

constexpr CacheSizes kSmallL2 = {512 << 10, 32 << 20};
constexpr CacheSizes kLargeL2 = {2 << 20, 32 << 20};

WorkPlan PlanOf(const Shape& shape, Job job, int workers,
                const CacheSizes& caches = kSmallL2) {
  return MakePlan({shape}, job, workers, caches);
}

TEST(Plan, KeepsThirtyTwoWorkersBusyOnLargeShapes) {
  for (const Shape& s : std::vector<Shape>{{Cell::kLstm, 16, 200, 256, 256},
                                           {Cell::kGru, 16, 200, 256, 256},
                                           {Cell::kLstm, 64, 50, 512, 512},
                                           {Cell::kGru, 32, 35, 1024, 1024}}) {
    const Problem problem = {s};
    const WorkPlan plan = PlanOf(s, Job::kBackwardWithWeights, 32);
    const int workers = plan.team_size;
    EXPECT_EQ(plan.slices.size() * workers, 32u);
    const int64_t entries = plan.chunk_entries, sums = s.gates() * s.hidden;
    std::vector<int64_t> tasks = {
        ForwardGrids(problem, plan.group_rows, workers).first.tasks(),
        BackwardGrids(problem, plan.group_rows, workers).first.tasks(),
        WeightSumTasks(s, s.input, entries, workers),
        CopyTasks(sums * (s.input + s.hidden), workers)};
    for (int64_t grain : {16, 64}) {  // AVX2 and AVX-512.
      tasks.push_back(MakeGrid(entries, sums, s.input, grain, workers).tasks());
      tasks.push_back(MakeGrid(entries, s.input, sums, grain, workers).tasks());
    }
    for (size_t loop = 0; loop < tasks.size(); ++loop) {
      // The fraction of the workers' turns that have a task.
      EXPECT_TRUE(tasks[loop] >= 0.75 * RoundUp(tasks[loop], workers))
          << tasks[loop] << " tasks in loop " << loop << " for H=" << s.hidden;
    }
  }
}

TEST(Plan, GivesEachWorkerRowsOfALargeBatch) {
  for (const Shape& s :
       std::vector<Shape>{{Cell::kLstm, 512, 128, 64, 64},
                          {Cell::kLstm, 4096, 100, 256, 256}}) {
    EXPECT_EQ(PlanOf(s, Job::kBackwardWithWeights, 32).slices.size(), 32u);
  }
}

TEST(Plan, SlicesHaveEqualWorkWhenLengthsAreSorted) {
  std::vector<int32_t> lengths(64, 10);
  std::fill_n(lengths.begin(), 16, 1000);
  Problem problem;
  problem.shape = {Cell::kLstm, 64, 1000, 64, 64};
  problem.lengths = lengths.data();
  const WorkPlan plan =
      MakePlan(problem, Job::kBackwardWithWeights, 2, kSmallL2);
  EXPECT_EQ(plan.slices.size(), 2u);
  EXPECT_EQ(plan.slices[0].end, 9);
}

TEST(Plan, RunsDirectionsAndLayersOfASmallBatchSideBySide) {
  const Shape both = {Cell::kGru, 1, 200, 64, 64, 0, 1, /*bidirectional=*/true};
  EXPECT_EQ(PlanOf(both, Job::kForward, 2).stations, 2);
  const Shape stack = {Cell::kLstm, 1, 200, 64, 64, 0, /*layers=*/4};
  EXPECT_EQ(PlanOf(stack, Job::kForward, 2).stations, 2);
  EXPECT_EQ(PlanOf(stack, Job::kForward, 8).stations, 4);
}

TEST(Plan, SplitsTheBatchOnceTheWeightsFitL2) {
  const Shape s = {Cell::kLstm, 6, 200, 256, 256};
  EXPECT_EQ(PlanOf(s, Job::kForward, 2, kSmallL2).slices.size(), 1u);
  EXPECT_EQ(PlanOf(s, Job::kForward, 2, kLargeL2).slices.size(), 2u);
}

TEST(Plan, NeverHasMoreWorkersThanItIsGiven) {
  for (int workers = 1; workers <= 70; ++workers) {
    for (int64_t batch : {0, 1, 3, 17, 100, 2000}) {
      for (int64_t hidden : {8, 200, 1024}) {
        for (bool both : {false, true}) {
          const Shape s = {Cell::kLstm, batch, 100, 40, hidden, 0, 3, both};
          for (Job job : {Job::kForward, Job::kBackwardWithWeights}) {
            const WorkPlan plan = PlanOf(s, job, workers);
            const int used =
                plan.slices.size() * plan.stations * plan.team_size;
            EXPECT_TRUE(0 < used && used <= workers)
                << used << " of " << workers;
            EXPECT_EQ(plan.slices.back().end, batch);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace jax_ext::cpu::rnn
