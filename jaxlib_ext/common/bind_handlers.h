#ifndef JAXLIB_EXT_COMMON_BIND_HANDLERS_H_
#define JAXLIB_EXT_COMMON_BIND_HANDLERS_H_

#include "jaxlib_ext/common/handler.h"
#include "pybind11/pybind11.h"

namespace jax_ext {

// Gives a platform's module the `handlers()` function that jax_ext loads.
inline void BindHandlers(pybind11::module_& module) {
  module.def("handlers", [] {
    const auto capsule = [](XLA_FFI_Handler* handler) {
      return pybind11::capsule(reinterpret_cast<void*>(handler));
    };
    pybind11::dict capsules;
    for (const auto& [name, handler] : Handlers()) {
      capsules[name.c_str()] = capsule(handler);
    }
    for (const auto& [name, handler] : Instantiators()) {
      pybind11::dict stages;
      stages["instantiate"] = capsule(handler);
      stages["execute"] = capsule(Handlers().at(name));
      capsules[name.c_str()] = stages;
    }
    return capsules;
  });
}

}  // namespace jax_ext

#endif  // JAXLIB_EXT_COMMON_BIND_HANDLERS_H_
