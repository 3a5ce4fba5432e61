#include "jaxlib_ext/cpu/fused/handler.h"

#include <optional>
#include <string>

#include "jaxlib_ext/cpu/fused/interpreter.h"
#include "jaxlib_ext/cpu/fused/plan.h"
#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/xla_thread_pool.h"

namespace jax_ext::cpu::fused {
namespace {

std::optional<Type> ToType(ffi::DataType dtype) {
  // In the order of Type.
  constexpr ffi::DataType kDataTypes[kNumTypes] = {
      ffi::F32, ffi::F64,  ffi::S32,  ffi::U32, ffi::S64,
      ffi::U64, ffi::PRED, ffi::BF16, ffi::F16};
  for (int i = 0; i < kNumTypes; ++i) {
    if (kDataTypes[i] == dtype) return static_cast<Type>(i);
  }
  return std::nullopt;
}

ffi::Error Handle(ffi::ThreadPool xla_pool, ffi::RemainingArgs inputs,
                  ffi::RemainingRets results, std::string_view plan) {
  std::vector<ffi::AnyBuffer> arrays;
  for (size_t i = 0; i < inputs.size(); ++i) {
    auto input = inputs.get<ffi::AnyBuffer>(i);
    if (input.has_error()) return input.error();
    arrays.push_back(*input);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (result.has_error()) return result.error();
    arrays.push_back(**result);
  }
  XlaThreadPool pool(xla_pool);
  return RunPlan(pool, plan, arrays, inputs.size());
}

}  // namespace

ffi::Error RunPlan(ThreadPool& pool, std::string_view plan,
                   const std::vector<ffi::AnyBuffer>& arrays, int num_inputs) {
  std::vector<Buffer> buffers;
  for (const ffi::AnyBuffer& array : arrays) {
    const std::optional<Type> type = ToType(array.element_type());
    if (!type) {
      return InvalidArgument("fused: buffer ", buffers.size(),
                             " has the unsupported dtype ",
                             array.element_type(), ".");
    }
    const auto shape = array.dimensions();
    buffers.push_back(
        {*type, array.untyped_data(), {shape.begin(), shape.end()}});
  }
  const OpTable& ops = CurrentOps();
  std::vector<Stage> stages;
  const std::string error = Decode(plan, buffers, num_inputs, ops, stages);
  if (!error.empty()) return InvalidArgument("fused: bad plan: ", error, ".");

  for (size_t i = num_inputs; i < arrays.size(); ++i) {
    AdviseHugePages(arrays[i].untyped_data(), arrays[i].size_bytes());
  }
  Team team(pool);
  for (const Stage& stage : stages) {
    if (!Run(stage, ops, team)) return OutOfMemory("fused");
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtFused, Handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("plan"));
JAX_EXT_REGISTER_HANDLER("fused", JaxExtFused);

}  // namespace jax_ext::cpu::fused
