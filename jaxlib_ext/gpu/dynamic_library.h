// Calls a C library that is found at run time, and owns its objects.

#ifndef JAXLIB_EXT_GPU_DYNAMIC_LIBRARY_H_
#define JAXLIB_EXT_GPU_DYNAMIC_LIBRARY_H_

#include <string>
#include <vector>

#include "jaxlib_ext/gpu/status.h"

namespace jax_ext::gpu {

// It is never unloaded: vendors' libraries leave threads and exit hooks behind.
class DynamicLibrary {
 public:
  // Prefers a library that is in the process already, as that is JAX's.
  Status Open(const std::vector<std::string>& names);

  template <typename Function>
  Status Find(const char* symbol, Function** function) const {
    void* address = nullptr;
    JAX_EXT_GPU_TRY(FindAddress(symbol, &address));
    *function = reinterpret_cast<Function*>(address);
    return {};
  }

 private:
  Status FindAddress(const char* symbol, void** address) const;

  std::string name_;
  void* handle_ = nullptr;
};

// Given a list macro of function names, these declare a member for each, with
// the type from the vendor's header, and fill it from `library`. The name is
// expanded first, because cuda.h renames functions with macros.
#define JAX_EXT_GPU_DECLARE(name) decltype(&::name) name = nullptr;
#define JAX_EXT_GPU_FIND(name) \
  JAX_EXT_GPU_TRY(library.Find(JAX_EXT_GPU_QUOTE(name), &name));
#define JAX_EXT_GPU_QUOTE(name) #name

// A handle or descriptor, and the function that destroys it.
template <typename Object, typename Result>
class Owned {
 public:
  explicit Owned(Result (*destroy)(Object)) : destroy_(destroy) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (object_) destroy_(object_);
  }

  // Where the function that creates it writes.
  Object* out() { return &object_; }
  operator Object() const { return object_; }

 private:
  Result (*destroy_)(Object);
  Object object_ = nullptr;
};

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_DYNAMIC_LIBRARY_H_
