#ifndef JAXLIB_EXT_GPU_STATUS_H_
#define JAXLIB_EXT_GPU_STATUS_H_

#include <string>
#include <utility>

namespace jax_ext::gpu {

// Success, or why not.
struct [[nodiscard]] Status {
  enum Code { kOk, kUnsupported, kFailed };

  // The library cannot run this problem, and never will.
  static Status Unsupported(std::string why) {
    return {kUnsupported, std::move(why)};
  }
  static Status Failed(std::string why) { return {kFailed, std::move(why)}; }

  bool ok() const { return code == kOk; }

  Code code = kOk;
  std::string message;
};

#define JAX_EXT_GPU_TRY(expression)                       \
  do {                                                    \
    ::jax_ext::gpu::Status jax_ext_status = (expression); \
    if (!jax_ext_status.ok()) return jax_ext_status;      \
  } while (false)

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_STATUS_H_
