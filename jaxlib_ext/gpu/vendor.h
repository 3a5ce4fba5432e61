// What an adapter for a vendor's library provides.

#ifndef JAXLIB_EXT_GPU_VENDOR_H_
#define JAXLIB_EXT_GPU_VENDOR_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "jaxlib_ext/gpu/rnn_problem.h"
#include "jaxlib_ext/gpu/status.h"

namespace jax_ext::gpu {

// The descriptors of one problem. The passes only enqueue work.
class Network {
 public:
  virtual ~Network() = default;

  // Enough for any lengths.
  virtual SpaceSizes sizes() const = 0;
  virtual Status Locate(const WeightBlock& block, Extent* extent) = 0;
  // `lengths` is on the host, with a value in 1..steps for each row.
  virtual Status SetLengths(const int32_t* lengths) = 0;

  virtual Status Forward(const RnnBuffers& buffers) = 0;
  virtual Status BackwardData(const RnnBuffers& buffers) = 0;
  // Must follow BackwardData. Overwrites `dweights`.
  virtual Status BackwardWeights(const RnnBuffers& buffers) = 0;
};

// A library handle, bound to one stream. It must outlive its networks, and only
// one thread at a time may use it or them.
class Session {
 public:
  virtual ~Session() = default;
  virtual Status Describe(const RnnProblem& problem,
                          std::unique_ptr<Network>* network) = 0;
};

// The loaded libraries, which must outlive their sessions. Thread-safe.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual Status Version(std::string* version) = 0;
  virtual Status CurrentDevice(int* device) = 0;
  // Makes `device` current on this thread for the length of `body`.
  virtual Status OnDevice(int device, const std::function<Status()>& body) = 0;
  // Waits for everything on `stream`.
  virtual Status CopyToHost(void* stream, const void* source, size_t bytes,
                            void* destination) = 0;
  // On the current device.
  virtual Status NewSession(void* stream,
                            std::unique_ptr<Session>* session) = 0;
};

// File names for dlopen, best first.
struct LibraryNames {
  std::vector<std::string> rnn;
  std::vector<std::string> runtime;
};

using VendorLoader = Status (*)(const LibraryNames&, std::unique_ptr<Vendor>*);

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_VENDOR_H_
