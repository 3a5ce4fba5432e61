// Runs RNNs on a vendor's library, keeping its handles and descriptors.

#ifndef JAXLIB_EXT_GPU_RNN_ENGINE_H_
#define JAXLIB_EXT_GPU_RNN_ENGINE_H_

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "jaxlib_ext/gpu/lru_cache.h"
#include "jaxlib_ext/gpu/rnn_problem.h"
#include "jaxlib_ext/gpu/status.h"
#include "jaxlib_ext/gpu/vendor.h"

namespace jax_ext::gpu {

// What the compiler must know to call a problem.
struct RnnPlan {
  SpaceSizes sizes;
  // By ascending offset, with no overlap. There may be gaps.
  std::vector<std::pair<WeightBlock, Extent>> blocks;
};

// Thread-safe.
class RnnEngine {
 public:
  // Room for XLA's few streams on each of a host's devices.
  static constexpr size_t kMaxSessions = 64;
  // Per session. A model needs one per stack, batch shape and mode.
  static constexpr size_t kMaxNetworks = 64;

  explicit RnnEngine(std::unique_ptr<Vendor> vendor)
      : vendor_(std::move(vendor)) {}

  // The engine that the handlers use, or null. Calls in flight keep theirs.
  static std::shared_ptr<RnnEngine> Installed();
  static void Install(std::shared_ptr<RnnEngine> engine);

  Status Plan(int device, const RnnProblem& problem, RnnPlan* plan);

  // These run on the current device. `given` has the sizes of the buffers.
  Status Forward(void* stream, const RnnProblem& problem,
                 const SpaceSizes& given, const RnnBuffers& buffers);
  Status Backward(void* stream, const RnnProblem& problem,
                  const SpaceSizes& given, const RnnBuffers& buffers);

 private:
  class Lane;
  using Body = std::function<Status(Network&)>;

  Status WithNetwork(void* stream, const RnnProblem& problem, const Body& body);
  Status Run(void* stream, const RnnProblem& problem, const SpaceSizes& given,
             const int32_t* device_lengths, const Body& body);

  const std::unique_ptr<Vendor> vendor_;
  std::mutex mutex_;
  // By device and stream.
  LruCache<std::pair<int, void*>, std::shared_ptr<Lane>> lanes_{kMaxSessions};
};

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_RNN_ENGINE_H_
