// The primitives' kernels against plain loops, on every instruction set and
// kind of thread pool. Buffers have no slack, so the sanitizers see any
// overrun.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "jaxlib_ext/cpu/prims/pool.h"
#include "jaxlib_ext/cpu/prims/random.h"
#include "jaxlib_ext/cpu/prims/softmax.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "tests/cc/testing.h"
#include "tests/cc/thread_pools.h"

namespace jax_ext::cpu {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

template <typename Body>
void OnEachInstructionSet(const Body& body) {
  testing::QueuePool pool(3);
  for (const std::string& name : InstructionSets()) {
    EXPECT_TRUE(UseInstructionSet(name));
    Team team(pool);
    body(team);
  }
}

std::vector<float> SmallIntegers(std::mt19937& rng, int64_t size) {
  std::vector<float> values(size);
  for (float& value : values) value = static_cast<int>(rng() % 7) - 3;
  return values;
}

PoolAxis Axis(int64_t inputs, int64_t taps, int64_t stride, int64_t dilation,
              int64_t padding) {
  const int64_t room = inputs + 2 * padding - (taps - 1) * dilation - 1;
  return {inputs, room < 0 ? 0 : room / stride + 1, taps, stride, dilation,
          padding};
}

struct Pooled {
  std::vector<float> values;
  std::vector<int8_t> offsets;
  std::vector<int64_t> sources;
};

void PoolOne(const PoolShape& s, const std::vector<float>& x, int64_t n,
             int64_t z, int64_t y, int64_t column, int64_t c, Pooled& out) {
  float best = -kInf;
  int64_t offset = -1, source = -1;
  for (int64_t k = 0; k < s.Positions(); ++k) {
    int64_t at = n, rest = k, below = s.Positions();
    bool real = true;
    for (const auto& [a, o] : {std::pair(s.d, z), {s.h, y}, {s.w, column}}) {
      below /= a.taps;
      const int64_t input = o * a.stride - a.before + rest / below * a.dilation;
      rest %= below;
      real &= input >= 0 && input < a.inputs;
      at = at * a.inputs + input;
    }
    at = at * s.channels + c;
    if (real && (offset < 0 || x[at] > best)) {
      best = x[at];
      offset = k;
      source = at;
    }
  }
  out.values.push_back(best);
  out.offsets.push_back(offset);
  out.sources.push_back(source);
}

void CheckPool(Team& team, const PoolShape& s, std::mt19937& rng) {
  std::vector<float> x =
      SmallIntegers(rng, s.batch * s.InputPixels() * s.channels);
  std::replace(x.begin(), x.end(), -3.0f, -kInf);
  const int64_t outputs = s.batch * s.OutputPixels() * s.channels;
  Pooled expected;
  for (int64_t i = 0; i < outputs; ++i) {
    const int64_t pixel = i / s.channels, row = pixel / s.w.outputs;
    PoolOne(s, x, row / s.h.outputs / s.d.outputs,
            row / s.h.outputs % s.d.outputs, row % s.h.outputs,
            pixel % s.w.outputs, i % s.channels, expected);
  }
  std::vector<float> values(outputs, 99);
  std::vector<int8_t> offsets(outputs, 99);
  MaxPool(team, s, x.data(), values.data(), offsets.data());
  EXPECT_TRUE(values == expected.values);
  EXPECT_TRUE(offsets == expected.offsets);

  const std::vector<float> dy = SmallIntegers(rng, outputs);
  std::vector<float> dx(x.size(), 99), sums(x.size(), 0);
  for (int64_t i = 0; i < outputs; ++i) {
    if (expected.sources[i] >= 0) sums[expected.sources[i]] += dy[i];
    if (expected.sources[i] < 0) expected.values[i] = 0;
  }
  EXPECT_TRUE(MaxPoolBackward(team, s, offsets.data(), dy.data(), dx.data()));
  EXPECT_TRUE(dx == sums);
  EXPECT_TRUE(MaxPoolTangent(team, s, offsets.data(), x.data(), values.data()));
  EXPECT_TRUE(values == expected.values);

  // Offsets that no forward pass gives must not lead outside the buffers.
  for (int8_t& offset : offsets) offset = rng() % (s.Positions() + 4) - 2;
  EXPECT_TRUE(MaxPoolBackward(team, s, offsets.data(), dy.data(), dx.data()));
  EXPECT_TRUE(MaxPoolTangent(team, s, offsets.data(), x.data(), values.data()));
}

TEST(Pool, RandomShapes) {
  OnEachInstructionSet([](Team& team) {
    std::mt19937 rng(0);
    const auto axis = [&](int64_t most) {
      const int64_t inputs = rng() % most, taps = 1 + rng() % 4;
      const int64_t stride = 1 + rng() % 3, dilation = 1 + rng() % 2;
      return Axis(inputs, taps, stride, dilation, rng() % 4);
    };
    constexpr int64_t kChannels[] = {1, 1, 1, 3, 8, 17, 70};
    for (int i = 0; i < 420; ++i) {
      PoolShape s;
      s.batch = 1 + rng() % 2;
      s.channels = kChannels[i % 7];
      s.w = axis(s.channels == 1 ? 70 : 9);
      if (i % 3 > 0) s.h = axis(7);
      if (i % 3 > 1) s.d = axis(5);
      CheckPool(team, s, rng);
    }
  });
}

TEST(Pool, SplitsAlongEachAxisOnAnyPool) {
  std::mt19937 rng(0);
  const PoolAxis one, small = Axis(3, 2, 1, 1, 0), mid = Axis(41, 3, 2, 1, 1);
  const PoolAxis large = Axis(40000, 3, 2, 2, 1);
  const PoolShape shapes[] = {
      {DType::kF32, 50, one, mid, mid, 1},
      {DType::kF32, 1, mid, mid, mid, 1},
      {DType::kF32, 1, one, large, small, 1},
      {DType::kF32, 1, one, small, large, 1},
      {DType::kF32, 2, one, mid, mid, 33},
      {DType::kF32, 1, one, one, large, 3},
      {DType::kF32, 1, one, one, Axis(41, 33, 4, 1, 2), 1001}};
  testing::QueuePool threads(3);
  for (const PoolShape& shape : shapes) {
    Team team(threads);
    CheckPool(team, shape, rng);
  }
  for (const auto& pool : testing::AllKindsOfPool()) {
    Team team(*pool);
    CheckPool(team, shapes[0], rng);
  }
}

TEST(Softmax, MatchesDoubles) {
  OnEachInstructionSet([](Team& team) {
    std::mt19937 rng(0);
    for (const auto& [length, inner] : {std::pair<int64_t, int64_t>(1, 1),
                                        {33, 1},
                                        {70001, 1},
                                        {1030, 3},
                                        {41, 1027}}) {
      const std::vector<float> x = SmallIntegers(rng, 2 * length * inner);
      const SoftmaxInput in{x.data(), DType::kF32, 2, length, inner};
      std::vector<float> max(2 * inner), sum(2 * inner), dx(x.size());
      const std::vector<float> ones(2 * inner, 1);
      EXPECT_TRUE(OnlineSoftmax(team, in, max.data(), sum.data()));
      OnlineSoftmaxBackward(team, in, max.data(), ones.data(), ones.data(),
                            dx.data());
      for (int64_t i = 0; i < 2 * inner; ++i) {
        const int64_t first = i / inner * length * inner + i % inner;
        double top = -kInf, total = 0, gradient = 0;
        for (int64_t j = 0; j < length; ++j) {
          top = std::max<double>(top, x[first + j * inner]);
          total += std::exp(x[first + j * inner] - double{max[i]});
          gradient += dx[first + j * inner];
        }
        EXPECT_EQ(max[i], top);
        EXPECT_NEAR(sum[i], total, 2e-6 * total);
        EXPECT_NEAR(gradient, total + 1, 2e-6 * total);
      }
    }
  });
}

TEST(Random, KnownAnswer) {
  OnEachInstructionSet([](Team& team) {
    const uint32_t seed[2] = {0, 0};
    std::vector<uint32_t> words(2);
    RandomIntegers(team, {seed, 1, {{2, 0, 2}}}, 0, 0xffffffff, 4,
                   words.data());
    EXPECT_EQ(words[0], 0xe169c58du);
    EXPECT_EQ(words[1], 0x9b00dbd8u);
  });
}

TEST(Random, APartEqualsTheWhole) {
  OnEachInstructionSet([](Team& team) {
    constexpr int64_t kRows = 41, kColumns = 2051;
    const uint32_t seed[2] = {5, 6};
    const auto check = [&](int64_t bytes, const auto& fill) {
      std::vector<char> whole(kRows * kColumns * bytes);
      fill({seed, 1, {{kRows, 0, kRows}, {kColumns, 0, kColumns}}},
           whole.data());
      for (int64_t width : {1, 31, 2047}) {
        std::vector<char> part(7 * width * bytes);
        fill({seed, 1, {{kRows, 30, 7}, {kColumns, 3, width}}}, part.data());
        for (int64_t row = 0; row < 7; ++row) {
          EXPECT_TRUE(
              std::equal(part.begin() + row * width * bytes,
                         part.begin() + (row + 1) * width * bytes,
                         whole.begin() + ((30 + row) * kColumns + 3) * bytes));
        }
      }
    };
    for (DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
      for (bool normal : {false, true}) {
        check(SizeOf(dtype), [&](const RandomPart& part, void* out) {
          RandomFloats(team, part, normal, dtype, out);
        });
      }
    }
    for (int bytes : {1, 2, 4, 8}) {
      check(bytes, [&](const RandomPart& part, void* out) {
        RandomIntegers(team, part, 3, 200, bytes, out);
      });
    }
  });
}

}  // namespace
}  // namespace jax_ext::cpu
