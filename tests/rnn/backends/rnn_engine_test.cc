// The engine's caches and locks, with more streams than XLA's CPU client has.

#include "jaxlib_ext/gpu/rnn_engine.h"

#include <atomic>
#include <thread>
#include <vector>

#include "tests/cc/testing.h"

namespace jax_ext::gpu {
namespace {

constexpr RnnProblem kProblem = {Cell::kTanh,
                                 DType::kF32,
                                 /*steps=*/9,
                                 /*batch=*/1,
                                 /*input_size=*/2,
                                 /*hidden_size=*/2,
                                 /*proj_size=*/0,
                                 /*num_layers=*/1,
                                 /*bidirectional=*/false,
                                 /*has_bias=*/false,
                                 /*has_lengths=*/true,
                                 /*allow_tf32=*/false,
                                 /*training=*/false};
constexpr SpaceSizes kSizes = {32, 0, 0};

thread_local int current_device = 0;
std::atomic<int> live_sessions;
std::atomic<int> misplaced_sessions;
int64_t recurrent_offset = 4;

// Fails if another thread sets lengths between one's SetLengths and its pass.
class FakeNetwork : public Network {
 public:
  SpaceSizes sizes() const override { return kSizes; }
  Status Locate(const WeightBlock& block, Extent* extent) override {
    *extent = {block.is_recurrent() ? recurrent_offset : 0, 4};
    return {};
  }
  Status SetLengths(const int32_t* lengths) override {
    length_ = *lengths;
    std::this_thread::yield();
    return {};
  }
  Status Forward(const RnnBuffers& buffers) override {
    return *buffers.lengths == length_ ? Status() : Status::Failed("a race");
  }
  Status BackwardData(const RnnBuffers&) override { return {}; }
  Status BackwardWeights(const RnnBuffers&) override { return {}; }

 private:
  int32_t length_ = 0;
};

class FakeSession : public Session {
 public:
  FakeSession() { ++live_sessions; }
  ~FakeSession() override {
    --live_sessions;
    misplaced_sessions += device_ != current_device;
  }
  Status Describe(const RnnProblem&, std::unique_ptr<Network>* out) override {
    *out = std::make_unique<FakeNetwork>();
    return {};
  }

 private:
  const int device_ = current_device;
};

class FakeVendor : public Vendor {
 public:
  Status Version(std::string*) override { return {}; }
  Status CurrentDevice(int* device) override {
    *device = current_device;
    return {};
  }
  Status OnDevice(int device, const std::function<Status()>& body) override {
    const int previous = std::exchange(current_device, device);
    const Status status = body();
    current_device = previous;
    return status;
  }
  Status CopyToHost(void*, const void* source, size_t, void* out) override {
    *static_cast<int32_t*>(out) = *static_cast<const int32_t*>(source);
    return {};
  }
  Status NewSession(void*, std::unique_ptr<Session>* out) override {
    *out = std::make_unique<FakeSession>();
    return {};
  }
};

TEST(RnnEngine, SessionsAreBoundedAndDieOnTheirDevice) {
  static char streams[3 * RnnEngine::kMaxSessions];
  std::atomic<int> failures = 0;
  {
    RnnEngine engine(std::make_unique<FakeVendor>());
    std::vector<std::thread> threads;
    for (int32_t length = 1; length <= 4; ++length) {
      threads.emplace_back([&, length] {
        current_device = length % 2;
        for (char& stream : streams) {
          for (char* used : {&stream, &streams[0]}) {
            failures += !engine.Forward(used, kProblem, kSizes, {&length}).ok();
          }
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(live_sessions.load(), int{RnnEngine::kMaxSessions});
  }
  EXPECT_EQ(failures.load(), 0);
  EXPECT_EQ(live_sessions.load(), 0);
  EXPECT_EQ(misplaced_sessions.load(), 0);
}

TEST(RnnEngine, RefusesWeightsThatOverlapOrOverflow) {
  RnnEngine engine(std::make_unique<FakeVendor>());
  RnnPlan plan;
  for (const int64_t offset : {-4, 3, 5, 4}) {
    recurrent_offset = offset;
    EXPECT_EQ(engine.Plan(0, kProblem, &plan).ok(), offset == 4) << offset;
  }
}

TEST(RnnEngine, RefusesABackwardPassAfterInference) {
  RnnEngine engine(std::make_unique<FakeVendor>());
  const int32_t length = 1;
  EXPECT_TRUE(!engine.Backward(nullptr, kProblem, kSizes, {&length}).ok());
}

}  // namespace
}  // namespace jax_ext::gpu
