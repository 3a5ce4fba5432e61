// What every XLA FFI handler needs: a name, argument checks and errors.

#ifndef JAXLIB_EXT_COMMON_HANDLER_H_
#define JAXLIB_EXT_COMMON_HANDLER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "jaxlib_ext/common/dtype.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ext {

namespace ffi = ::xla::ffi;

// The handlers linked into this library, by FFI target name.
std::map<std::string, XLA_FFI_Handler*>& Handlers();

// Makes a handler from XLA_FFI_DEFINE_HANDLER_SYMBOL the FFI target
// "jax_ext_<name>". Its library needs `alwayslink = True`.
#define JAX_EXT_REGISTER_HANDLER(name, symbol)            \
  [[maybe_unused]] static const bool symbol##Registered = \
      ::jax_ext::Handlers().emplace("jax_ext_" name, symbol).second

// For the targets that have one, the handler that XLA calls once per executable
// to make their state.
std::map<std::string, XLA_FFI_Handler*>& Instantiators();

#define JAX_EXT_REGISTER_INSTANTIATOR(name, symbol)       \
  [[maybe_unused]] static const bool symbol##Registered = \
      ::jax_ext::Instantiators().emplace("jax_ext_" name, symbol).second

#define JAX_EXT_RETURN_IF_ERROR(expression)            \
  do {                                                 \
    ::xla::ffi::Error jax_ext_error = (expression);    \
    if (jax_ext_error.failure()) return jax_ext_error; \
  } while (false)

template <typename... Parts>
std::string StrCat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
ffi::Error InvalidArgument(const Parts&... parts) {
  return ffi::Error::InvalidArgument(StrCat(parts...));
}

// The error for a kernel that could not get its scratch memory.
ffi::Error OutOfMemory(std::string_view op);

std::optional<DType> ToDType(ffi::DataType dtype);

// Fails, naming `op` and the buffer's `name`, unless it has this type.
ffi::Error CheckBuffer(std::string_view op, std::string_view name,
                       const ffi::AnyBuffer& buffer, ffi::DataType dtype,
                       ffi::Span<const int64_t> shape);
inline ffi::Error CheckBuffer(std::string_view op, std::string_view name,
                              const ffi::AnyBuffer& buffer, ffi::DataType dtype,
                              std::initializer_list<int64_t> shape) {
  return CheckBuffer(op, name, buffer, dtype,
                     ffi::Span<const int64_t>(shape.begin(), shape.size()));
}

}  // namespace jax_ext

#endif  // JAXLIB_EXT_COMMON_HANDLER_H_
