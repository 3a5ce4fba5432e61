#include "jaxlib_ext/gpu/dynamic_library.h"

#include <dlfcn.h>

namespace jax_ext::gpu {

Status DynamicLibrary::Open(const std::vector<std::string>& names) {
  std::string errors;
  for (const bool loaded_only : {true, false}) {
    for (const std::string& name : names) {
      name_ = name;
      handle_ =
          dlopen(name.c_str(), RTLD_LAZY | (loaded_only ? RTLD_NOLOAD : 0));
      if (handle_) return {};
      if (!loaded_only)
        errors += (errors.empty() ? "" : "; ") + std::string(dlerror());
    }
  }
  return Status::Failed(errors);
}

Status DynamicLibrary::FindAddress(const char* symbol, void** address) const {
  *address = handle_ ? dlsym(handle_, symbol) : nullptr;
  if (*address) return {};
  return Status::Failed(name_ + " has no function " + symbol);
}

}  // namespace jax_ext::gpu
