// The FFI target that runs every generated kernel. XLA instantiates it once for
// each call in an executable, and frees the loaded kernel with the executable.

#include "jaxlib_ext/common/handler.h"

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "jaxlib_ext/cpu/generated/kernel.h"
#include "jaxlib_ext/cpu/generated/run.h"
#include "jaxlib_ext/cpu/xla_thread_pool.h"

namespace jax_ext::cpu::generated {
namespace {

struct Instance {
  static inline ffi::TypeId id = {};
  Kernel kernel;
};

// XLA may pack narrower elements, and later versions have more types.
bool HasWholeBytes(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::DataType::PRED:
    case ffi::DataType::S8:
    case ffi::DataType::S16:
    case ffi::DataType::S32:
    case ffi::DataType::S64:
    case ffi::DataType::U8:
    case ffi::DataType::U16:
    case ffi::DataType::U32:
    case ffi::DataType::U64:
    case ffi::DataType::F8E3M4:
    case ffi::DataType::F8E4M3:
    case ffi::DataType::F8E4M3B11FNUZ:
    case ffi::DataType::F8E4M3FN:
    case ffi::DataType::F8E4M3FNUZ:
    case ffi::DataType::F8E5M2:
    case ffi::DataType::F8E5M2FNUZ:
    case ffi::DataType::F8E8M0FNU:
    case ffi::DataType::BF16:
    case ffi::DataType::F16:
    case ffi::DataType::F32:
    case ffi::DataType::F64:
    case ffi::DataType::C64:
    case ffi::DataType::C128:
      return true;
    default:
      return false;
  }
}

ffi::Error CheckSize(std::string_view kind, size_t index,
                     const ffi::AnyBuffer& buffer, size_t bytes) {
  if (!HasWholeBytes(buffer.element_type())) {
    return InvalidArgument("generated kernel: ", kind, " ", index,
                           " has a dtype that is not whole bytes.");
  }
  if (buffer.size_bytes() != bytes) {
    return InvalidArgument("generated kernel: ", kind, " ", index, " has ",
                           buffer.size_bytes(), " bytes, but must have ", bytes,
                           ".");
  }
  return ffi::Error::Success();
}

ffi::ErrorOr<std::unique_ptr<Instance>> Instantiate(ffi::RemainingArgs,
                                                    ffi::RemainingRets,
                                                    std::string_view encoded) {
  auto instance = std::make_unique<Instance>();
  const ffi::Error error = Load(encoded, instance->kernel);
  if (error.failure()) return ffi::Unexpected(error);
  return instance;
}

ffi::Error Execute(ffi::ThreadPool xla_pool, Instance* instance,
                   ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view /*encoded*/) {
  const Kernel& kernel = instance->kernel;
  if (operands.size() != kernel.operand_bytes.size() ||
      results.size() != kernel.result_bytes.size()) {
    return InvalidArgument(
        "generated kernel: the call has ", operands.size(), " operands and ",
        results.size(), " results, but must have ", kernel.operand_bytes.size(),
        " and ", kernel.result_bytes.size(), ".");
  }
  std::vector<void*> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    auto operand = operands.get<ffi::AnyBuffer>(i);
    if (operand.has_error()) return operand.error();
    JAX_EXT_RETURN_IF_ERROR(
        CheckSize("operand", i, *operand, kernel.operand_bytes[i]));
    buffers.push_back(operand->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (result.has_error()) return result.error();
    JAX_EXT_RETURN_IF_ERROR(
        CheckSize("result", i, **result, kernel.result_bytes[i]));
    buffers.push_back((*result)->untyped_data());
  }
  XlaThreadPool pool(xla_pool);
  return Run(kernel, buffers.data(), pool);
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("kernel"));

// XLA must know the state's type before the handler, but JAX registers what is
// waiting for its back end in the other order. So the type is registered here,
// when XLA first asks the handler to describe itself.
XLA_FFI_Error* RegisterTypeAndInstantiate(XLA_FFI_CallFrame* frame) {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<Instance>();
  static std::mutex mutex;
  {
    std::lock_guard<std::mutex> lock(mutex);
    if (Instance::id.type_id == 0) {
      XLA_FFI_Error* error = ffi::Ffi::RegisterTypeId(
          frame->api, "jax_ext_generated", &Instance::id, &kInfo);
      if (error != nullptr) return error;
    }
  }
  return kInstantiate(frame);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtGenerated, Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Ctx<ffi::State<Instance>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel"));
JAX_EXT_REGISTER_HANDLER("generated", JaxExtGenerated);
JAX_EXT_REGISTER_INSTANTIATOR("generated", RegisterTypeAndInstantiate);

}  // namespace jax_ext::cpu::generated
