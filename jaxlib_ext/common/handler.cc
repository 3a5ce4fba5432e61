#include "jaxlib_ext/common/handler.h"

#include <algorithm>

namespace jax_ext {
namespace {

std::string TypeText(ffi::DataType dtype, ffi::Span<const int64_t> shape) {
  std::string text = StrCat(dtype, "[");
  for (size_t i = 0; i < shape.size(); ++i) {
    text += StrCat(i == 0 ? "" : ",", shape[i]);
  }
  return text + "]";
}

}  // namespace

std::map<std::string, XLA_FFI_Handler*>& Handlers() {
  static auto* handlers = new std::map<std::string, XLA_FFI_Handler*>;
  return *handlers;
}

std::map<std::string, XLA_FFI_Handler*>& Instantiators() {
  static auto* handlers = new std::map<std::string, XLA_FFI_Handler*>;
  return *handlers;
}

ffi::Error OutOfMemory(std::string_view op) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                    StrCat(op, ": out of memory for scratch space."));
}

std::optional<DType> ToDType(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::F16:
      return DType::kF16;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    default:
      return std::nullopt;
  }
}

ffi::Error CheckBuffer(std::string_view op, std::string_view name,
                       const ffi::AnyBuffer& buffer, ffi::DataType dtype,
                       ffi::Span<const int64_t> shape) {
  const ffi::Span<const int64_t> actual = buffer.dimensions();
  if (buffer.element_type() == dtype &&
      std::equal(actual.begin(), actual.end(), shape.begin(), shape.end())) {
    return ffi::Error::Success();
  }
  return InvalidArgument(op, ": ", name, " is ",
                         TypeText(buffer.element_type(), actual),
                         ", but must be ", TypeText(dtype, shape), ".");
}

}  // namespace jax_ext
