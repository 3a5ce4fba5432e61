#include "jaxlib_ext/gpu/rnn_handlers.h"

#include <memory>

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/gpu/rnn_engine.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_ext::DType);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_ext::gpu::Cell);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jax_ext::gpu::RnnProblem, StructMember<jax_ext::gpu::Cell>("cell"),
    StructMember<jax_ext::DType>("dtype"), StructMember<int64_t>("steps"),
    StructMember<int64_t>("batch"), StructMember<int64_t>("input_size"),
    StructMember<int64_t>("hidden_size"), StructMember<int64_t>("proj_size"),
    StructMember<int64_t>("num_layers"), StructMember<bool>("bidirectional"),
    StructMember<bool>("has_bias"), StructMember<bool>("has_lengths"),
    StructMember<bool>("allow_tf32"), StructMember<bool>("training"));

namespace jax_ext::gpu {
namespace {

using Array = ffi::AnyBuffer;
using Bytes = ffi::BufferR1<ffi::U8>;
using Lengths = ffi::BufferR1<ffi::S32>;
using ffi::Result;

// Checks buffers against a problem, and keeps the first error.
class Checker {
 public:
  Checker(const char* op, const RnnProblem& problem) : op_(op), p_(problem) {}

  void* X(const char* name, const Array& array) {
    return Data(name, array, {p_.steps, p_.batch, p_.input_size});
  }
  void* Y(const char* name, const Array& array) {
    return Data(name, array, {p_.steps, p_.batch, p_.y_size()});
  }
  void* H(const char* name, const Array& array) {
    return Data(name, array, {p_.pseudo_layers(), p_.batch, p_.h_size()});
  }
  void* C(const char* name, const Array& array) {
    const int64_t size = p_.cell == Cell::kLstm ? p_.hidden_size : 0;
    return Data(name, array, {p_.pseudo_layers(), p_.batch, size});
  }
  void* Vector(const char* name, const Array& array, size_t size) {
    return Data(name, array, {static_cast<int64_t>(size)});
  }

  // Returns the buffers that both passes have.
  RnnBuffers Common(const Lengths& lengths, const Array& x, const Array& h,
                    const Array& c, const Array& weights, const Array& y,
                    const Bytes& reserve, const Bytes& workspace) {
    Require(static_cast<int64_t>(lengths.element_count()) == p_.batch,
            "lengths must have one value per row");
    given_ = {weights.size_bytes(), workspace.size_bytes(),
              reserve.size_bytes()};
    return {lengths.typed_data(),
            X("x", x),
            H("h", h),
            C("c", c),
            Vector("weights", weights, weights.element_count()),
            Y("y", y),
            given_.workspace ? workspace.untyped_data() : nullptr,
            given_.reserve ? reserve.untyped_data() : nullptr};
  }

  void Require(bool condition, const char* what) {
    if (!condition) Keep(InvalidArgument(op_, ": ", what, "."));
  }

  // Runs a pass of the engine, unless a check has failed.
  template <typename Pass>
  ffi::Error Run(Pass pass, void* stream, const RnnBuffers& buffers) {
    const std::shared_ptr<RnnEngine> engine = RnnEngine::Installed();
    Require(engine != nullptr, "the vendor's library is not loaded");
    JAX_EXT_RETURN_IF_ERROR(error_);
    const Status status = (*engine.*pass)(stream, p_, given_, buffers);
    if (status.ok()) return ffi::Error::Success();
    return ffi::Error::Internal(StrCat(op_, ": ", status.message, "."));
  }

 private:
  // Null for an empty array.
  void* Data(const char* name, const Array& array,
             std::initializer_list<int64_t> shape) {
    if (ToDType(array.element_type()) != p_.dtype) {
      Keep(InvalidArgument(op_, ": ", name, " is ", array.element_type(),
                           ", which is not the attribute dtype."));
    }
    Keep(CheckBuffer(op_, name, array, array.element_type(), shape));
    return array.element_count() ? array.untyped_data() : nullptr;
  }

  void Keep(ffi::Error error) {
    if (error_.success()) error_ = std::move(error);
  }

  const char* op_;
  const RnnProblem& p_;
  SpaceSizes given_;
  ffi::Error error_;
};

ffi::Error Forward(void* stream, RnnProblem problem, Lengths lengths, Array x,
                   Array h, Array c, Array weights, Result<Array> y,
                   Result<Array> final_h, Result<Array> final_c,
                   Result<Bytes> reserve, Result<Bytes> workspace) {
  Checker check("rnn", problem);
  RnnBuffers buffers =
      check.Common(lengths, x, h, c, weights, *y, *reserve, *workspace);
  buffers.final_h = check.H("the final h", *final_h);
  buffers.final_c = check.C("the final c", *final_c);
  return check.Run(&RnnEngine::Forward, stream, buffers);
}

ffi::Error Backward(void* stream, RnnProblem problem, Lengths lengths, Array x,
                    Array h, Array c, Array weights, Array y, Array dy,
                    Array dfinal_h, Array dfinal_c, Bytes reserve,
                    Result<Array> dx, Result<Array> dh, Result<Array> dc,
                    Result<Array> dweights, Result<Bytes> spent,
                    Result<Bytes> workspace) {
  Checker check("rnn_backward", problem);
  RnnBuffers buffers =
      check.Common(lengths, x, h, c, weights, y, reserve, *workspace);
  check.Require(spent->untyped_data() == reserve.untyped_data(),
                "the reserve result must alias the reserve operand");
  buffers.dy = check.Y("dy", dy);
  buffers.dfinal_h = check.H("the final h's cotangent", dfinal_h);
  buffers.dfinal_c = check.C("the final c's cotangent", dfinal_c);
  buffers.dx = check.X("dx", *dx);
  buffers.dh = check.H("dh", *dh);
  buffers.dc = check.C("dc", *dc);
  if (dweights->element_count()) {
    buffers.dweights =
        check.Vector("dweights", *dweights, weights.element_count());
  }
  return check.Run(&RnnEngine::Backward, stream, buffers);
}

auto BindOperands() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<void*>>()
      .Attrs<RnnProblem>()
      .Arg<Lengths>()
      .Arg<Array>()   // x
      .Arg<Array>()   // h
      .Arg<Array>()   // c
      .Arg<Array>();  // weights
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(VendorRnnForward, Forward,
                              BindOperands()
                                  .Ret<Array>()    // y
                                  .Ret<Array>()    // final_h
                                  .Ret<Array>()    // final_c
                                  .Ret<Bytes>()    // reserve
                                  .Ret<Bytes>());  // workspace

XLA_FFI_DEFINE_HANDLER_SYMBOL(VendorRnnBackward, Backward,
                              BindOperands()
                                  .Arg<Array>()    // y
                                  .Arg<Array>()    // dy
                                  .Arg<Array>()    // dfinal_h
                                  .Arg<Array>()    // dfinal_c
                                  .Arg<Bytes>()    // reserve
                                  .Ret<Array>()    // dx
                                  .Ret<Array>()    // dh
                                  .Ret<Array>()    // dc
                                  .Ret<Array>()    // dweights
                                  .Ret<Bytes>()    // spent
                                  .Ret<Bytes>());  // workspace

}  // namespace jax_ext::gpu
