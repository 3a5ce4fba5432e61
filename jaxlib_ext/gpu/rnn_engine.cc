#include "jaxlib_ext/gpu/rnn_engine.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

namespace jax_ext::gpu {
namespace {

using std::to_string;

// Never destroyed: the driver may be gone by the time that statics are.
std::shared_ptr<RnnEngine>& InstalledEngine() {
  static auto* engine = new std::shared_ptr<RnnEngine>;
  return *engine;
}

Status Validate(const RnnProblem& p) {
  const bool known = p.cell >= Cell::kLstm && p.cell <= Cell::kRelu &&
                     p.dtype >= DType::kF16 && p.dtype <= DType::kF64;
  const int64_t least =
      std::min({p.steps, p.batch, p.input_size, p.hidden_size, p.num_layers});
  if (!known || least < 1 || p.proj_size < 0 ||
      (p.proj_size && p.cell != Cell::kLstm)) {
    return Status::Failed("the attributes do not describe a network");
  }
  // Both libraries count a tensor's elements in an int.
  const double rows = 1.0 * p.directions() * p.gates() * p.hidden_size;
  const double columns = std::max(1.0 * p.input_size, 2.0 * p.h_size());
  const double largest =
      std::max({std::max(rows, columns) * p.steps * p.batch, rows * columns,
                rows * p.num_layers * p.batch});
  if (largest > std::numeric_limits<int32_t>::max()) {
    return Status::Unsupported("a tensor would have 2^31 elements or more");
  }
  return {};
}

int64_t BlockSize(const RnnProblem& p, const WeightBlock& block) {
  if (block.is_bias()) return p.hidden_size;
  if (block.kind != WeightBlock::kWeightIh) return p.hidden_size * p.h_size();
  const bool first = block.pseudo_layer < p.directions();
  return p.hidden_size * (first ? p.input_size : p.y_size());
}

std::vector<WeightBlock> Blocks(const RnnProblem& p) {
  std::vector<WeightBlock> blocks;
  for (int layer = 0; layer < p.pseudo_layers(); ++layer) {
    for (int gate = 0; gate < p.gates(); ++gate) {
      blocks.push_back({layer, WeightBlock::kWeightIh, gate});
      blocks.push_back({layer, WeightBlock::kWeightHh, gate});
      if (!p.has_bias) continue;
      blocks.push_back({layer, WeightBlock::kBiasIh, gate});
      blocks.push_back({layer, WeightBlock::kBiasHh, gate});
    }
    if (p.proj_size) blocks.push_back({layer, WeightBlock::kWeightHr, 0});
  }
  return blocks;
}

Status MakePlan(const RnnProblem& problem, Network& network, RnnPlan* plan) {
  *plan = {network.sizes(), {}};
  for (const WeightBlock& block : Blocks(problem)) {
    Extent extent;
    JAX_EXT_GPU_TRY(network.Locate(block, &extent));
    plan->blocks.emplace_back(block, extent);
  }
  std::sort(plan->blocks.begin(), plan->blocks.end(),
            [](const auto& a, const auto& b) {
              return a.second.offset < b.second.offset;
            });
  const int64_t limit = plan->sizes.weights / SizeOf(problem.dtype);
  int64_t end = 0;
  for (const auto& [block, extent] : plan->blocks) {
    if (extent.size != BlockSize(problem, block) || extent.offset < end ||
        extent.offset + extent.size > limit) {
      return Status::Failed(
          "the library's weight layout is inconsistent at "
          "element " +
          to_string(extent.offset));
    }
    end = extent.offset + extent.size;
  }
  return {};
}

Status CheckSpace(const char* name, size_t given, size_t needed) {
  if (given >= needed) return {};
  return Status::Failed(std::string(name) + " has " + to_string(given) +
                        " bytes, but this device needs " + to_string(needed));
}

}  // namespace

// One stream's session and networks.
class RnnEngine::Lane {
 public:
  Lane(Vendor& vendor, int device) : vendor_(vendor), device_(device) {}

  ~Lane() {
    // A handle is destroyed on its own device. Should that be lost, the members
    // still free what they hold on the host.
    (void)vendor_.OnDevice(device_, [&] {
      networks_ = Networks(kMaxNetworks);
      session_.reset();
      return Status();
    });
  }

  Status WithNetwork(void* stream, const RnnProblem& problem,
                     const Body& body) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!session_) JAX_EXT_GPU_TRY(vendor_.NewSession(stream, &session_));
    std::unique_ptr<Network>& network = networks_[problem];
    if (!network) JAX_EXT_GPU_TRY(session_->Describe(problem, &network));
    return body(*network);
  }

 private:
  using Networks = LruCache<RnnProblem, std::unique_ptr<Network>>;

  Vendor& vendor_;
  const int device_;
  std::mutex mutex_;
  std::unique_ptr<Session> session_;
  Networks networks_{kMaxNetworks};
};

std::shared_ptr<RnnEngine> RnnEngine::Installed() {
  return std::atomic_load(&InstalledEngine());
}

void RnnEngine::Install(std::shared_ptr<RnnEngine> engine) {
  std::atomic_store(&InstalledEngine(), std::move(engine));
}

Status RnnEngine::WithNetwork(void* stream, const RnnProblem& problem,
                              const Body& body) {
  JAX_EXT_GPU_TRY(Validate(problem));
  int device = 0;
  JAX_EXT_GPU_TRY(vendor_->CurrentDevice(&device));
  std::shared_ptr<Lane> lane;
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::shared_ptr<Lane>& cached = lanes_[{device, stream}];
    if (!cached) cached = std::make_shared<Lane>(*vendor_, device);
    lane = cached;
  }
  return lane->WithNetwork(stream, problem, body);
}

Status RnnEngine::Plan(int device, const RnnProblem& problem, RnnPlan* plan) {
  return vendor_->OnDevice(device, [&] {
    return WithNetwork(/*stream=*/nullptr, problem, [&](Network& network) {
      return MakePlan(problem, network, plan);
    });
  });
}

Status RnnEngine::Run(void* stream, const RnnProblem& problem,
                      const SpaceSizes& given, const int32_t* device_lengths,
                      const Body& body) {
  return WithNetwork(stream, problem, [&](Network& network) {
    const SpaceSizes needed = network.sizes();
    JAX_EXT_GPU_TRY(CheckSpace("weights", given.weights, needed.weights));
    JAX_EXT_GPU_TRY(CheckSpace("workspace", given.workspace, needed.workspace));
    JAX_EXT_GPU_TRY(CheckSpace("reserve", given.reserve, needed.reserve));
    if (problem.has_lengths) {
      // Both libraries want them on the host, which costs a synchronisation.
      std::vector<int32_t> lengths(problem.batch);
      JAX_EXT_GPU_TRY(vendor_->CopyToHost(stream, device_lengths,
                                          lengths.size() * sizeof(int32_t),
                                          lengths.data()));
      for (const int32_t length : lengths) {
        if (length < 1 || length > problem.steps) {
          return Status::Failed("length " + to_string(length) +
                                " is outside 1.." + to_string(problem.steps));
        }
      }
      JAX_EXT_GPU_TRY(network.SetLengths(lengths.data()));
    }
    return body(network);
  });
}

Status RnnEngine::Forward(void* stream, const RnnProblem& problem,
                          const SpaceSizes& given, const RnnBuffers& buffers) {
  return Run(stream, problem, given, buffers.lengths,
             [&](Network& network) { return network.Forward(buffers); });
}

Status RnnEngine::Backward(void* stream, const RnnProblem& problem,
                           const SpaceSizes& given, const RnnBuffers& buffers) {
  if (!problem.training) {
    return Status::Failed("the forward pass ran in inference mode");
  }
  return Run(stream, problem, given, buffers.lengths, [&](Network& network) {
    JAX_EXT_GPU_TRY(network.BackwardData(buffers));
    return buffers.dweights ? network.BackwardWeights(buffers) : Status();
  });
}

}  // namespace jax_ext::gpu
