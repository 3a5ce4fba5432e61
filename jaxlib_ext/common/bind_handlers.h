#ifndef JAXLIB_EXT_COMMON_BIND_HANDLERS_H_
#define JAXLIB_EXT_COMMON_BIND_HANDLERS_H_

#include "jaxlib_ext/common/handler.h"
#include "pybind11/pybind11.h"

namespace jax_ext {

// Gives a platform's module the `handlers()` function that jax_ext loads.
inline void BindHandlers(pybind11::module_& module) {
  module.def("handlers", [] {
    pybind11::dict capsules;
    for (const auto& [name, handler] : Handlers()) {
      capsules[name.c_str()] =
          pybind11::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
}

}  // namespace jax_ext

#endif  // JAXLIB_EXT_COMMON_BIND_HANDLERS_H_
