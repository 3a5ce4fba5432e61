#include <atomic>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "jaxlib_ext/cpu/machine.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/networks.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "jaxlib_ext/cpu/simd/rows.h"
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
    saved->assign(s.pseudo_layers() * s.steps * s.batch * Record(s).saved_width,
                  NAN);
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

void ExpectClose(const Arrays& actual, const Arrays& expected,
                 double tolerance = 1e-11) {
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t j = 0; j < expected[i].size(); ++j) {
      EXPECT_NEAR(actual[i][j], expected[i][j], tolerance) << "array " << i;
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
           {Cell::kLstm, 1, 90, 20, 70, 0, 3},
           {Cell::kGru, 2, 70, 20, 60, 0, 4, false, /*reverse=*/true},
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
      // Only the order in which slices sum the weights' gradients differs.
      const Arrays first = RunBackward(net, *pool);
      ExpectClose(first, gradients);
      EXPECT_TRUE(RunBackward(net, *pool) == first);
    }
  }
}

// Arrays in another dtype, each in an allocation of its exact size.
class Narrow {
 public:
  // Also rounds `values` to that dtype.
  void* Add(Array& values, DType dtype) {
    std::vector<float> floats(values.begin(), values.end());
    auto& [bytes, type] = arrays_.emplace_back(
        std::vector<char>(values.size() * SizeOf(dtype)), dtype);
    StoreRow(floats.data(), floats.size(), bytes.data(), type);
    values = Widened().back();
    return values.empty() ? nullptr : bytes.data();
  }

  Arrays Widened() const {
    Arrays all;
    for (const auto& [bytes, dtype] : arrays_) {
      std::vector<float> floats(bytes.size() / SizeOf(dtype));
      LoadRow(bytes.data(), dtype, floats.size(), floats.data());
      all.emplace_back(floats.begin(), floats.end());
    }
    return all;
  }

 private:
  std::vector<std::pair<std::vector<char>, DType>> arrays_;
};

// Returns the results and the gradients of x and the states, in float32 from
// weights of `dtype`. Rounds `net` to what they were computed from.
Arrays RunNarrow(Network& net, DType dtype, ThreadPool& pool) {
  Problem p = net.AsProblem();
  p.dtype = p.x_dtype = DType::kF32;
  p.weight_dtype = dtype;
  Narrow given, out;
  const auto add = [&](Array& values) { return given.Add(values, p.dtype); };
  p.x = add(net.operands[0]), p.h = add(net.operands[1]),
  p.c = add(net.operands[2]);
  Array* next = &net.operands[Network::kWeights];
  for (Weights& w : p.weights) {
    for (const void** array : {&w.ih, &w.hh, &w.bias_ih, &w.bias_hh, &w.hr}) {
      *array = given.Add(*next++, dtype);
    }
  }
  const auto result = [&](const Array& like) {
    Array unwritten(like.size(), NAN);
    return out.Add(unwritten, p.dtype);
  };
  const Shape& s = net.shape;
  std::vector<float> saved(s.pseudo_layers() * s.steps * s.batch *
                           Record(s).saved_width);
  Arrays& from = net.cotangents;
  EXPECT_TRUE(Forward(
      p, {result(from[0]), result(from[1]), result(from[2]), saved.data()},
      pool));
  EXPECT_TRUE(Backward(
      p, saved.data(), {add(from[0]), add(from[1]), add(from[2])},
      {result(net.operands[0]), result(from[1]), result(from[2]), {}}, pool));
  return out.Widened();
}

TEST(Rnn, Float32AndHalfWeightsGiveTheSameBitsOnAnyPool) {
  testing::QueuePool alone(0), few(2), many(12);
  for (DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    for (Network& net : LargeNetworks()) {
      const Arrays results = RunNarrow(net, dtype, alone);
      Arrays expected = net.Expected();
      const Arrays gradients = RunBackward(net, alone);
      expected.insert(expected.end(), gradients.begin(), gradients.begin() + 3);
      ExpectClose(results, expected, 2e-5);
      EXPECT_TRUE(RunNarrow(net, dtype, few) == results);
      EXPECT_TRUE(RunNarrow(net, dtype, many) == results);
    }
  }
}

TEST(Rnn, EachNetworkRunsOnceWithItsPartOfTheThreads) {
  testing::QueuePool pool(6);
  const Shape shape = {Cell::kGru, 8, 100, 64, 64};
  for (const auto& [count, last] : {std::pair(1, 6), {2, 3}, {8, 3}, {12, 1}}) {
    std::vector<int> threads(count);
    EXPECT_TRUE(
        ForEachNetwork(shape, count, pool, [&](int64_t i, ThreadPool& own) {
          threads[i] += own.NumThreads();
          return true;
        }));
    for (int i = 0; i < count; ++i)
      EXPECT_EQ(threads[i], i < count / 6 * 6 ? 1 : last);
  }
  EXPECT_TRUE(!ForEachNetwork(shape, 9, pool,
                              [](int64_t i, ThreadPool&) { return i != 4; }));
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

}  // namespace
}  // namespace jax_ext::cpu::rnn
