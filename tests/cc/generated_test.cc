// Loads and runs kernels whose code jumps to the functions here.

#include <xmmintrin.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "jaxlib_ext/cpu/generated/guard_pages.h"
#include "jaxlib_ext/cpu/generated/kernel.h"
#include "jaxlib_ext/cpu/generated/run.h"
#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "tests/cc/kernel_encoding.h"
#include "tests/cc/testing.h"
#include "tests/cc/thread_pools.h"

// Lets an allocation fail as it would without a sanitizer.
extern "C" __attribute__((visibility("default"))) const char*
__asan_default_options() {
  return "allocator_may_return_null=1";
}
extern "C" __attribute__((visibility("default"))) const char*
__tsan_default_options() {
  return "allocator_may_return_null=1";
}

namespace jax_ext::cpu::generated {
namespace {

using testing::Bytes;
using testing::JumpTo;
using testing::NameWord;
using testing::Seal;

constexpr int64_t kTasks = 200;
constexpr int64_t kCopies = 1001;
constexpr unsigned kFlushBits = 0x8040;

// A kernel of one stage, with one result of `tasks` words.
std::string OneStage(Entry function, int64_t tasks, int64_t scratch = 0,
                     std::string_view instruction_set = "SSE2") {
  return Seal(Bytes({NameWord(instruction_set), 0, scratch, 0, 1, 8 * tasks, 1,
                     0, tasks}) +
              JumpTo(function));
}

void StoreFloatMode(void* const* buffers, int64_t task, void*, void*,
                    const cpu::generated::Library*) {
  static_cast<int64_t*>(buffers[0])[task] = _mm_getcsr();
}

// Multiplies by kCopies, in a way that fails if scratch is not private.
void Multiply(void* const* buffers, int64_t task, void* shared, void* scratch,
              const cpu::generated::Library*) {
  auto* copies = static_cast<volatile int64_t*>(scratch);
  std::fill_n(copies, kCopies, static_cast<int64_t*>(buffers[0])[task]);
  int64_t sum = (reinterpret_cast<intptr_t>(shared) |
                 reinterpret_cast<intptr_t>(scratch)) %
                64;
  for (int64_t i = 0; i < kCopies; ++i) sum += copies[i];
  static_cast<int64_t*>(shared)[task] = sum;
}

// Adds the even or the odd products.
void Sum(void* const* buffers, int64_t task, void* shared, void* scratch,
         const cpu::generated::Library*) {
  int64_t& sum = static_cast<int64_t*>(scratch)[kCopies - 1] = 0;
  for (int64_t i = task; i < kTasks; i += 2) {
    sum += static_cast<int64_t*>(shared)[i];
  }
  static_cast<int64_t*>(buffers[1])[task] = sum;
}

std::vector<int64_t> TwoStageWords() {
  const int64_t second = JumpTo(Multiply).size();
  return {NameWord("SSE2"),
          8 * kTasks,
          8 * kCopies,
          1,
          8 * kTasks,
          1,
          16,
          2,
          0,
          kTasks,
          second,
          2};
}

std::string TwoStageCode() { return JumpTo(Multiply) + JumpTo(Sum); }

ffi::Error LoadAndRun(const std::string& encoded, std::vector<void*> buffers,
                      ThreadPool& pool) {
  Kernel kernel;
  JAX_EXT_RETURN_IF_ERROR(Load(encoded, kernel));
  return Run(kernel, buffers.data(), pool);
}

// Such as "r-xp", or empty if nothing is mapped there.
std::string Permissions(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  std::ifstream maps("/proc/self/maps");
  uintptr_t begin, end;
  char dash;
  std::string permissions, rest;
  while (maps >> std::hex >> begin >> dash >> end >> permissions) {
    if (begin <= address && address < end) return permissions;
    std::getline(maps, rest);
  }
  return "";
}

TEST(Generated, ChecksumIsTheStandardOne) {
  EXPECT_EQ(Crc32("123456789"), 0xCBF43926);
}

TEST(Generated, CodeIsReadOnlyAndGoesWithItsKernel) {
  const void* code;
  {
    Kernel kernel;
    EXPECT_TRUE(Load(OneStage(StoreFloatMode, 1), kernel).success());
    code = kernel.code.data();
    EXPECT_EQ(Permissions(code), "r-xp");
    EXPECT_EQ(LoadedKernels(), 1);
  }
  EXPECT_TRUE(Permissions(code) != "r-xp");
  EXPECT_EQ(LoadedKernels(), 0);
}

TEST(Generated, StagesRunInOrderOnAnyPool) {
  const std::string encoded = Seal(Bytes(TwoStageWords()) + TwoStageCode());
  std::vector<int64_t> x(kTasks);
  for (int64_t i = 0; i < kTasks; ++i) x[i] = i;
  for (const char* mode : {"end", "start", "off"}) {
    EXPECT_TRUE(UseGuardPages(mode));
    for (const auto& pool : testing::AllKindsOfPool()) {
      std::vector<int64_t> y(2);
      EXPECT_EQ(LoadAndRun(encoded, {x.data(), y.data()}, *pool).message(), "");
      EXPECT_EQ(y[0], 9900 * kCopies) << mode;
      EXPECT_EQ(y[1], 10000 * kCopies) << mode;
    }
  }
}

TEST(Generated, EveryTaskFlushesDenormalsAndTheCallerDoesNot) {
  for (const auto& pool : testing::AllKindsOfPool()) {
    std::vector<int64_t> modes(100000);
    LoadAndRun(OneStage(StoreFloatMode, modes.size()), {modes.data()}, *pool);
    EXPECT_TRUE(std::all_of(modes.begin(), modes.end(), [](int64_t mode) {
      return (mode & kFlushBits) == kFlushBits;
    }));
    EXPECT_EQ(_mm_getcsr() & kFlushBits, 0u);
  }
}

TEST(Generated, OneTaskWakesNoThread) {
  struct : ThreadPool {
    int NumThreads() const override { return 4; }
    void Schedule(std::function<void()>) override { ++uses; }
    int uses = 0;
  } pool;
  int64_t mode = 0;
  LoadAndRun(OneStage(StoreFloatMode, 1), {&mode}, pool);
  EXPECT_TRUE(mode != 0);
  EXPECT_EQ(pool.uses, 0);
}

TEST(Generated, OnlyWorkersThatCanHaveATaskGetScratch) {
  testing::QueuePool pool(7);
  for (int64_t tasks : {1, 3, 20}) {
    std::vector<int64_t> y(tasks);
    TakePeakScratchBytes();
    LoadAndRun(OneStage(StoreFloatMode, tasks, 8192), {y.data()}, pool);
    EXPECT_EQ(TakePeakScratchBytes(), 8192 * std::min<int64_t>(tasks, 7));
  }
}

TEST(Generated, RunningOutOfMemoryIsAnError) {
  testing::QueuePool pool(2);
  int64_t y[2] = {};
  const std::string encoded = OneStage(StoreFloatMode, 2, int64_t{1} << 47);
  EXPECT_TRUE(LoadAndRun(encoded, {y}, pool).errc() ==
              ffi::ErrorCode::kResourceExhausted);
  EXPECT_EQ(y[0], 0);
}

TEST(Generated, RunsOnlyTheInstructionSetsInUse) {
  testing::InlinePool pool;
  const std::vector<std::string> sets = InstructionSets();
  for (const std::string& present : sets) {
    UseInstructionSet(present);
    for (const char* needed : {"SSE2", "AVX2", "AVX3"}) {
      int64_t y = 0;
      const ffi::Error error =
          LoadAndRun(OneStage(StoreFloatMode, 1, 0, needed), {&y}, pool);
      const bool allowed = std::count(
          std::find(sets.begin(), sets.end(), present), sets.end(), needed);
      EXPECT_EQ(error.success(), allowed) << needed << " on " << present;
      EXPECT_EQ(y != 0, allowed);
    }
  }
  UseInstructionSet(sets[0]);
}

// Loads from an allocation of the exact size, for the sanitizers' sake.
bool Loads(const std::string& encoded, Kernel& kernel) {
  const std::vector<char> exact(encoded.begin(), encoded.end());
  return Load({exact.data(), exact.size()}, kernel).success();
}

TEST(Generated, RefusesEveryTruncationAndFlippedBit) {
  const std::string sound = Seal(Bytes(TwoStageWords()) + TwoStageCode());
  for (size_t i = 0; i < 8 * sound.size(); ++i) {
    std::string flipped = sound;
    flipped[i / 8] ^= 1 << i % 8;
    Kernel kernel;
    EXPECT_TRUE(!Loads(flipped, kernel)) << i;
    EXPECT_TRUE(!Loads(sound.substr(0, i / 8), kernel)) << i;
  }
}

TEST(Generated, WrongFieldsUnderARightChecksumStayInRange) {
  const int64_t values[] = {
      INT64_MIN,        -1,       0, 1, 2, 3, 11, 23, 24, 1 << 30,
      int64_t{1} << 32, INT64_MAX};
  std::mt19937 rng;
  int loaded = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<int64_t> words = TwoStageWords();
    for (int i = 0; i <= trial % 3; ++i) {
      words[rng() % words.size()] = values[rng() % std::size(values)];
    }
    std::string body = Bytes(words) + TwoStageCode();
    if (trial % 4 == 0) body.resize(rng() % body.size());
    Kernel kernel;
    if (!Loads(Seal(body), kernel)) continue;
    ++loaded;
    const size_t fields = 6 + kernel.operand_bytes.size() +
                          kernel.result_bytes.size() + 2 * kernel.stages.size();
    const int64_t code_size = body.size() - 8 * fields;
    EXPECT_TRUE(std::min(kernel.shared_bytes, kernel.scratch_bytes) >= 0);
    for (const StageEntry& stage : kernel.stages) {
      const int64_t at =
          reinterpret_cast<char*>(stage.entry) - kernel.code.data();
      EXPECT_TRUE(at >= 0 && at < code_size) << trial;
      EXPECT_TRUE(stage.tasks >= 0 && stage.tasks <= UINT32_MAX) << trial;
    }
  }
  EXPECT_TRUE(loaded > 500 && loaded < 4500) << loaded;
  EXPECT_EQ(LoadedKernels(), 0);
}

}  // namespace
}  // namespace jax_ext::cpu::generated
