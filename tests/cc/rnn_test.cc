#include <atomic>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/plan.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "tests/cc/rnn_network.h"
#include "tests/cc/testing.h"
#include "tests/cc/thread_pools.h"

namespace jax_ext::cpu::rnn {
namespace {

// NaN shows any element that a kernel fails to write.
Arrays Unwritten(Arrays like) {
  for (Array& array : like) std::fill(array.begin(), array.end(), NAN);
  return like;
}

Arrays RunForward(const Network& net, ThreadPool& pool,
                  Array* saved = nullptr) {
  Arrays out = Unwritten(net.cotangents);
  const Shape& s = net.shape;
  if (saved)
    saved->assign(s.runs() * s.steps * s.batch * Record(s).saved_width, NAN);
  EXPECT_TRUE(Forward(net.AsProblem(),
                      {out[0].data(), out[1].data(), out[2].data(),
                       saved ? saved->data() : nullptr},
                      pool));
  return out;
}

Arrays RunBackward(const Network& net, ThreadPool& pool) {
  Array saved;
  RunForward(net, pool, &saved);
  Arrays g = Unwritten(net.operands);
  const Arrays& from = net.cotangents;
  EXPECT_TRUE(Backward(
      net.AsProblem(), saved.data(),
      {from[0].data(), from[1].data(), from[2].data()},
      {g[0].data(), g[1].data(), g[2].data(), net.WeightsIn<void*>(g)}, pool));
  return g;
}

double Dot(const Arrays& a, const Arrays& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    sum = std::inner_product(a[i].begin(), a[i].end(), b[i].begin(), sum);
  }
  return sum;
}

void ExpectClose(const Arrays& actual, const Arrays& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t j = 0; j < expected[i].size(); ++j) {
      EXPECT_NEAR(actual[i][j], expected[i][j], 1e-11) << "array " << i;
    }
  }
}

Shape RandomShape(std::mt19937& rng, int index) {
  Shape s;
  s.cell = static_cast<Cell>(index % kNumCells);
  s.batch = rng() % 9;
  s.steps = rng() % 12;
  s.input = 1 + rng() % 11;
  s.hidden = 1 + rng() % 19;
  s.projection = s.cell == Cell::kLstm && rng() % 2 ? 1 + rng() % 11 : 0;
  s.layers = 1 + rng() % 3;
  s.bidirectional = rng() % 2;
  s.reverse = !s.bidirectional && rng() % 2;
  s.time_major = rng() % 2;
  return s;
}

TEST(Rnn, MatchesPlainLoopsAndTheirDifferences) {
  std::mt19937 rng(0);
  testing::QueuePool pool(2);
  for (const std::string& name : InstructionSets()) {
    EXPECT_TRUE(UseInstructionSet(name));
    for (int i = 0; i < 100; ++i) {
      const Network net(RandomShape(rng, i), /*skips=*/i % 3 != 0, rng);
      ExpectClose(RunForward(net, pool), net.Expected());

      const Arrays direction = Network(net.shape, false, rng).operands;
      const auto loss_at = [&](double step) {
        Network moved = net;
        for (size_t a = 0; a < direction.size(); ++a) {
          for (size_t j = 0; j < direction[a].size(); ++j) {
            moved.operands[a][j] += step * direction[a][j];
          }
        }
        return Dot(moved.Expected(), net.cotangents);
      };
      const double slope = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7;
      EXPECT_NEAR(Dot(RunBackward(net, pool), direction), slope,
                  1e-6 * (1 + std::abs(slope)))
          << name << " case " << i;
    }
  }
  UseInstructionSet(InstructionSets()[0]);
}

// Large enough to be divided in each of the ways that there are.
std::vector<Network> LargeNetworks() {
  std::mt19937 rng(1);
  std::vector<Network> networks;
  for (const Shape& shape : std::vector<Shape>{
           {Cell::kLstm, 23, 30, 9, 33, 0, 2, /*bidirectional=*/true},
           {Cell::kRelu, 700, 3, 20, 30, 0, 2},
           {Cell::kLstm, 3, 7, 40, 210, 190, 2},
           {Cell::kGru, 2, 9, 50, 200, 0, 1, /*bidirectional=*/true},
           {Cell::kGruResetBefore, 30, 10, 5, 130, 0, 1},
           {Cell::kTanh, 100, 1, 70, 300, 0, 1},
           {Cell::kGru, 9, 6, 10, 200, 0, 2},
           {Cell::kLstm, 1, 1, 530, 260, 0, 1},
       }) {
    networks.emplace_back(shape, /*skips=*/true, rng);
  }
  return networks;
}

TEST(Rnn, GivesTheSameResultsOnEveryKindOfPool) {
  testing::QueuePool alone(0);
  auto pools = testing::AllKindsOfPool();
  pools.push_back(std::make_unique<testing::QueuePool>(32));
  for (const Network& net : LargeNetworks()) {
    const Arrays results = RunForward(net, alone);
    ExpectClose(results, net.Expected());
    const Arrays gradients = RunBackward(net, alone);
    for (const auto& pool : pools) {
      EXPECT_TRUE(RunForward(net, *pool) == results);
      // Only the order in which shares sum the weights' gradients differs.
      const Arrays first = RunBackward(net, *pool);
      ExpectClose(first, gradients);
      EXPECT_TRUE(RunBackward(net, *pool) == first);
    }
  }
}

TEST(Rnn, ConcurrentCallsShareAPool) {
  testing::QueuePool pool(3);
  const std::vector<Network> networks = LargeNetworks();
  std::vector<std::thread> callers;
  for (const Network& net : networks) {
    callers.emplace_back([&, expected = RunBackward(net, pool)] {
      for (int i = 0; i < 3; ++i)
        EXPECT_TRUE(RunBackward(net, pool) == expected);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(Rnn, FinishesBesideBusyThreads) {
  testing::QueuePool pool(2 * AvailableCores());
  std::mt19937 rng(2);
  const Network net({Cell::kLstm, 1, 200, 8, 256}, /*skips=*/false, rng);
  const Arrays expected = RunBackward(net, pool);
  std::atomic<bool> done{false};
  std::vector<std::thread> neighbours(AvailableCores());
  for (std::thread& neighbour : neighbours) {
    neighbour = std::thread([&done] {
      while (!done) continue;
    });
  }
  EXPECT_TRUE(RunBackward(net, pool) == expected);
  done = true;
  for (std::thread& neighbour : neighbours) neighbour.join();
}

TEST(Plan, KeepsThirtyTwoWorkersBusyOnLargeShapes) {
  constexpr int kWorkers = 32;
  for (const Shape& s : std::vector<Shape>{{Cell::kLstm, 16, 200, 256, 256},
                                           {Cell::kGru, 16, 200, 256, 256},
                                           {Cell::kLstm, 64, 50, 512, 512},
                                           {Cell::kGru, 32, 35, 1024, 1024}}) {
    const Problem problem = {s};
    const Plan plan = MakePlan(problem, kWorkers, /*weight_gradients=*/true);
    EXPECT_EQ(plan.shares.size(), 1u);
    const int64_t entries = plan.chunk_entries, sums = s.gates() * s.hidden;
    std::vector<int64_t> tasks = {
        ForwardGrids(problem, plan.group_rows, kWorkers).first.tasks(),
        BackwardGrids(problem, plan.group_rows, kWorkers).first.tasks(),
        WeightSumTasks(s, s.input, entries, kWorkers),
        CopyTasks(sums * (s.input + s.hidden), kWorkers)};
    for (int64_t grain : {16, 64}) {  // AVX2 and AVX-512.
      tasks.push_back(
          MakeGrid(entries, sums, s.input, grain, kWorkers).tasks());
      tasks.push_back(
          MakeGrid(entries, s.input, sums, grain, kWorkers).tasks());
    }
    for (size_t loop = 0; loop < tasks.size(); ++loop) {
      // The share of the workers' turns that have a task.
      EXPECT_TRUE(tasks[loop] >= 0.75 * RoundUp(tasks[loop], kWorkers))
          << tasks[loop] << " tasks in loop " << loop << " for H=" << s.hidden;
    }
  }
}

TEST(Plan, GivesEachWorkerRowsOfALargeBatch) {
  const Problem problem = {{Cell::kLstm, 512, 128, 64, 64}};
  EXPECT_EQ(MakePlan(problem, 32, /*weight_gradients=*/true).shares.size(),
            32u);
}

TEST(Plan, SharesHaveEqualWorkWhenLengthsAreSorted) {
  std::vector<int32_t> lengths(64, 10);
  std::fill_n(lengths.begin(), 16, 1000);
  Problem problem;
  problem.shape = {Cell::kLstm, 64, 1000, 64, 64};
  problem.lengths = lengths.data();
  const Plan plan = MakePlan(problem, 2, /*weight_gradients=*/true);
  EXPECT_EQ(plan.shares.size(), 2u);
  EXPECT_EQ(plan.shares[0].end, 9);
}

}  // namespace
}  // namespace jax_ext::cpu::rnn
