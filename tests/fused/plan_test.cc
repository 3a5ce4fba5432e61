// The handler on good plans, bad arguments and seeded mutations of both.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "jaxlib_ext/cpu/fused/handler.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "tests/cc/testing.h"
#include "tests/cc/thread_pools.h"

namespace jax_ext::cpu::fused {
namespace {

struct Array {
  ffi::DataType dtype;
  std::vector<int64_t> shape;
  // Of the exact size, so that the sanitizer sees any overrun.
  std::vector<char> bytes = {};

  float* floats() { return reinterpret_cast<float*>(bytes.data()); }
};

struct Job {
  std::string plan;
  int num_inputs;
  std::vector<Array> arrays;

  void Allocate() {
    for (Array& array : arrays) {
      int64_t size = ffi::ByteWidth(array.dtype);
      for (int64_t dimension : array.shape) size *= dimension;
      array.bytes = std::vector<char>(size, 1);
    }
  }

  ffi::Error Run(ThreadPool& pool) {
    std::vector<XLA_FFI_Buffer> raw;
    for (Array& array : arrays) {
      raw.push_back(
          {XLA_FFI_Buffer_STRUCT_SIZE, nullptr,
           static_cast<XLA_FFI_DataType>(array.dtype), array.bytes.data(),
           static_cast<int64_t>(array.shape.size()), array.shape.data()});
    }
    std::vector<ffi::AnyBuffer> buffers;
    for (const XLA_FFI_Buffer& buffer : raw) buffers.emplace_back(&buffer);
    return RunPlan(pool, plan, buffers, num_inputs);
  }
};

// y = exp(x) / sum(exp(x)), the row sums, and the column sums of y. The second
// sweep keeps exp(x), or computes it again.
Job Softmax(int64_t rows, int64_t width, bool keep) {
  const char* second =
      keep ? "expand f32 2;div f32 1 4;store f32 5 1 0 1;sum f32 5 3 1;"
           : "load f32 0 0 1;exp f32 4;expand f32 2;div f32 5 6;"
             "store f32 7 1 0 1;sum f32 7 3 1;";
  return {StrCat("stage 0 1 -1 ", rows, " ", width,
                 ";columns;load f32 0 0 1;exp f32 0;reduce_sum f32 1;"
                 "rows;store f32 2 2 0;columns;",
                 second),
          1,
          {{ffi::F32, {rows, width}},
           {ffi::F32, {rows, width}},
           {ffi::F32, {rows}},
           {ffi::F32, {width}}}};
}

// Every other kind of instruction, several types, groups and two stages.
Job Mixed(int64_t width) {
  return {StrCat("stage 1 1 3 2 3 ", width,
                 ";rows;const f32 1056964608;load i64 1 1;to_f64 i64 1;"
                 "sum f64 2 6 0;columns;uniform f32 24 0 40 1 2 0;"
                 "load f32 0 1 2;expand f32 0;lt f32 4 6;select f32 7 5 6;"
                 "store f32 8 4 1 0 2;iota i32 2;word_of_4 u32 2 0 0 1 2 0;"
                 "as_i32 u32 11;div i32 12 10;eq i32 13 10;"
                 "store bool 14 5 0 1 2;"
                 "stage 0 0 -1 2;columns;load f64 6 0;reduce_max f64 0;"
                 "rows;store f64 1 7;"),
          4,
          {{ffi::BF16, {3, width}},
           {ffi::S64, {3}},
           {ffi::U32, {2, 2}},
           {ffi::S32, {3}},
           {ffi::F16, {3, 2, width}},
           {ffi::PRED, {2, 3, width}},
           {ffi::F64, {2}},
           {ffi::F64, {}}}};
}

// Checks the results, and returns their bytes.
std::vector<char> CheckSoftmax(ThreadPool& pool, int64_t rows, int64_t width) {
  Job job = Softmax(rows, width, /*keep=*/width < 10000);
  job.Allocate();
  float* x = job.arrays[0].floats();
  for (int64_t i = 0; i < rows * width; ++i) x[i] = i % 13 * 0.25f;
  const ffi::Error error = job.Run(pool);
  EXPECT_TRUE(error.success()) << error.message();
  std::vector<double> columns(width);
  double worst = 0;
  const auto compare = [&](int array, int64_t i, double expected) {
    const double off = std::abs(job.arrays[array].floats()[i] / expected - 1);
    if (!(off <= worst)) worst = off;
  };
  for (int64_t row = 0; row < rows; ++row, x += width) {
    double total = 0;
    for (int64_t i = 0; i < width; ++i) total += std::exp(double{x[i]});
    compare(2, row, total);
    for (int64_t i = 0; i < width; ++i) {
      const double y = std::exp(double{x[i]}) / total;
      compare(1, row * width + i, y);
      columns[i] += y;
    }
  }
  for (int64_t i = 0; i < width; ++i) compare(3, i, columns[i]);
  EXPECT_TRUE(worst < 2e-6) << rows << " x " << width << ": " << worst;
  return job.arrays[3].bytes;
}

TEST(Fused, GivesTheSameBitsOnEveryPool) {
  for (auto [rows, width] : {std::pair{700, 100}, {40, 2049}, {2, 140001}}) {
    std::vector<char> first;
    for (const auto& pool : testing::AllKindsOfPool()) {
      const std::vector<char> sums = CheckSoftmax(*pool, rows, width);
      if (first.empty()) first = sums;
      EXPECT_TRUE(sums == first);
    }
  }
}

TEST(Fused, ReducesAResultWithoutReadingPastIt) {
  testing::InlinePool pool;
  Job job = {
      "stage 0 1 -1 32 3;columns;load f32 0 0 1;neg f32 0;store f32 1 1 0 1;"
      "reduce_min f32 1;rows;store f32 3 2 0;",
      1,
      {{ffi::F32, {32, 3}}, {ffi::F32, {32, 3}}, {ffi::F32, {32}}}};
  job.Allocate();
  for (int i = 0; i < 96; ++i) job.arrays[0].floats()[i] = i;
  EXPECT_TRUE(job.Run(pool).success());
  EXPECT_EQ(job.arrays[2].floats()[31], -95.f);
}

TEST(Fused, StaysInBoundsOnEveryInstructionSet) {
  testing::QueuePool pool(2);
  for (const std::string& name : InstructionSets()) {
    UseInstructionSet(name);
    for (int64_t width : {1, 3, 31, 32, 33, 512, 1023, 1024, 1025, 40000}) {
      CheckSoftmax(pool, 5, width);
      Job job = Mixed(width);
      job.Allocate();
      const ffi::Error error = job.Run(pool);
      EXPECT_TRUE(error.success()) << error.message();
    }
  }
  UseInstructionSet(InstructionSets().front());
}

void ExpectRefused(Job job, const char* reason) {
  testing::InlinePool pool;
  job.Allocate();
  const std::vector<char> before = job.arrays[1].bytes;
  const ffi::Error error = job.Run(pool);
  EXPECT_TRUE(error.failure() &&
              error.message().find(reason) != std::string::npos)
      << reason << " / " << error.message();
  EXPECT_TRUE(job.arrays[1].bytes == before);
}

TEST(Fused, RefusesBadArgumentsBeforeItWrites) {
  const auto with = [](int index, Array array) {
    Job job = Softmax(4, 6, true);
    job.arrays.resize(std::max(4, index + 1));
    job.arrays[index] = array;
    return job;
  };
  ExpectRefused(with(0, {ffi::F32, {4, 5}}), "wrong shape");
  ExpectRefused(with(3, {ffi::F32, {0}}), "wrong shape");
  ExpectRefused(with(3, {ffi::F32, {}}), "result's axes");
  ExpectRefused(with(3, {ffi::BF16, {6}}), "cannot be summed");
  ExpectRefused(with(2, {ffi::F64, {4}}), "wrong dtype");
  ExpectRefused(with(0, {ffi::C64, {4, 6}}), "unsupported dtype");
  ExpectRefused(with(4, {ffi::F32, {1}}), "nothing writes buffer 4");
}

TEST(Fused, RefusesBadPlansBeforeItWrites) {
  const auto with = [](const std::string& from, const char* to) {
    Job job = Softmax(4, 6, true);
    job.plan.replace(job.plan.find(from), from.size(), to);
    return job;
  };
  ExpectRefused(with("exp f32 0", "exp f32 1"), "out of range");
  ExpectRefused(with("exp f32", "exp i32"), "does not take that type");
  ExpectRefused(with("exp f32", "gamma f32"), "operation is unknown");
  ExpectRefused(with("div f32 1 4", "div f32 1 2"), "wrong width");
  ExpectRefused(with("rows;store f32 2 2 0;columns;", ""), "before its phase");
  ExpectRefused(with("store f32 5 1", "store f32 5 0"), "out of range");
  ExpectRefused(with("load f32 0", "load f32 1"), "no earlier stage");
  ExpectRefused(with("4 6", "4 9223372036854775807"), "out of range");
  ExpectRefused(with("3 1;", "3 1"), "does not end");
}

TEST(Fused, SurvivesMutatedPlansAndArguments) {
  std::mt19937 random(5);
  const auto pick = [&](const auto& items) {
    return items[random() % items.size()];
  };
  const std::vector<std::string> extras = {
      ";",          "-1",     "",          "99999999999999999999",
      "4294967296", "rows ;", "columns ;", "normal",
      "fma",        "shl",    "rem",       "reduce_min",
      "to_i32"};
  const std::vector<ffi::DataType> dtypes = {ffi::F32, ffi::F64,  ffi::BF16,
                                             ffi::S32, ffi::PRED, ffi::S8};
  const std::vector<int64_t> widths = {2, 3, 32, 33, 1030};
  testing::InlinePool pool;
  int accepted = 0;
  constexpr int kTrials = 30000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const int64_t width = pick(widths);
    Job job = trial % 2 ? Mixed(width) : Softmax(3, width, trial % 4);
    std::vector<std::string> words(1);
    for (char c : job.plan) {
      if (c == ' ' || c == ';') words.emplace_back(c == ';' ? ";" : "");
      if (c == ';') words.emplace_back();
      if (c != ' ' && c != ';') words.back() += c;
    }
    for (int edits = 1 + random() % 2; edits > 0; --edits) {
      std::string& word = words[random() % words.size()];
      Array& array = job.arrays[random() % job.arrays.size()];
      switch (random() % 10) {
        case 0:
          word = pick(extras);
          break;
        case 1:
          word = pick(words);
          break;
        case 2:
          word += static_cast<char>(random());
          break;
        case 3:
          if (word == ";") word += random() % 2 ? "columns;" : "rows;";
          break;
        case 4:
          array.dtype = pick(dtypes);
          break;
        case 5:
          array.shape.resize(random() % 4, random() % 4);
          break;
        case 6:
          job.num_inputs = random() % (job.arrays.size() + 1);
          break;
        default:
          word = std::to_string(random() % 8);
      }
    }
    job.plan.clear();
    for (const std::string& word : words) job.plan += " " + word;
    job.plan.erase(job.plan.find_last_not_of(' ') + 1);
    job.Allocate();
    const ffi::Error error = job.Run(pool);
    accepted += error.success();
    EXPECT_TRUE(error.success() || error.message().rfind("fused: ", 0) == 0);
    for (int i = 0; i < job.num_inputs; ++i) {
      const std::vector<char>& bytes = job.arrays[i].bytes;
      EXPECT_TRUE(bytes == std::vector<char>(bytes.size(), 1)) << job.plan;
    }
  }
  // Both the checks and the interpreter got their share.
  EXPECT_TRUE(accepted > kTrials / 20 && accepted < kTrials / 2) << accepted;
}

}  // namespace
}  // namespace jax_ext::cpu::fused
