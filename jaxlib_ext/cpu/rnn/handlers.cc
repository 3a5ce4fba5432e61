// The FFI targets jax_ext_rnn_forward and jax_ext_rnn_backward. Their caller is
// jax_ext/_src/rnn/backends/cpu.py, which leaves absent arrays out.

#include <optional>
#include <string_view>
#include <vector>

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/xla_thread_pool.h"

namespace jax_ext::cpu::rnn {
namespace {

constexpr std::string_view kOp = "rnn";

struct Options {
  int32_t cell;
  int64_t layers;
  bool bidirectional, reverse, time_major;
  bool has_bias, has_projection, has_lengths, has_mask, has_reset, has_keep;
  double keep_scale;
};

// Hands out a call's buffers in order, each checked against the type that the
// kernel will assume. After the first error it hands out null.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs args, ffi::RemainingRets results) {
    for (size_t i = 0; i < args.size(); ++i) Add(args.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < results.size(); ++i) {
      auto result = results.get<ffi::AnyBuffer>(i);
      Add(result ? ffi::ErrorOr<ffi::AnyBuffer>(**result)
                 : ffi::Unexpected(result.error()));
    }
    num_args_ = args.size();
  }

  // The buffer `offset` places on, if it exists and has this rank.
  const ffi::AnyBuffer* Peek(size_t offset, size_t rank) const {
    const size_t at = next_ + offset;
    const bool fits = at < all_.size() && all_[at].dimensions().size() == rank;
    return fits ? &all_[at] : nullptr;
  }

  void* Take(std::string_view name, ffi::DataType dtype,
             std::initializer_list<int64_t> shape) {
    if (error_.success() && next_ == all_.size()) {
      error_ = InvalidArgument(kOp, ": the buffer for ", name, " is missing.");
    }
    if (error_.success()) {
      error_ = CheckBuffer(kOp, name, all_[next_], dtype, shape);
    }
    return error_.success() ? all_[next_++].untyped_data() : nullptr;
  }

  // The operands end here, so nothing taken later may be one.
  void EndOperands() { Expect(num_args_, "operands"); }
  ffi::Error End() {
    Expect(all_.size(), "results");
    return error_;
  }
  size_t left() const { return all_.size() - next_; }

 private:
  void Add(const ffi::ErrorOr<ffi::AnyBuffer>& buffer) {
    if (buffer) {
      all_.push_back(*buffer);
    } else {
      error_ = buffer.error();
    }
  }
  void Expect(size_t position, std::string_view what) {
    if (error_.success() && next_ != position) {
      error_ = InvalidArgument(kOp, ": the number of ", what,
                               " does not match the attributes.");
    }
  }

  std::vector<ffi::AnyBuffer> all_;
  size_t num_args_ = 0;
  size_t next_ = 0;
  ffi::Error error_;
};

// Reads the sizes from the first buffers, and checks all against them.
class Call {
 public:
  Call(const Options& options, ffi::RemainingArgs args,
       ffi::RemainingRets results)
      : o_(options), buffers_(args, results) {}

  ffi::Error ReadInputs() {
    JAX_EXT_RETURN_IF_ERROR(ReadShape());
    const Shape& s = problem.shape;
    const auto flags = [&](bool given, std::string_view name) {
      void* data =
          given ? buffers_.Take(name, ffi::PRED, {outer_, inner_}) : nullptr;
      return static_cast<const uint8_t*>(data);
    };
    problem.x = TakeX("x");
    problem.h = TakeH("h");
    problem.c = TakeC("c");
    if (o_.has_lengths) {
      problem.lengths =
          static_cast<int32_t*>(buffers_.Take("lengths", ffi::S32, {s.batch}));
    }
    problem.mask = flags(o_.has_mask, "mask");
    problem.reset = flags(o_.has_reset, "reset");
    if (o_.has_keep) {
      problem.keep = static_cast<uint8_t*>(buffers_.Take(
          "keep", ffi::PRED, {s.layers - 1, outer_, inner_, s.layer_output()}));
    }
    problem.keep_scale = o_.keep_scale;
    problem.weights = TakeWeights<const void*>();
    return ffi::Error::Success();
  }

  void* TakeX(std::string_view name) {
    return buffers_.Take(name, x_dtype_, {outer_, inner_, problem.shape.input});
  }
  void* TakeY(std::string_view name) {
    return buffers_.Take(name, x_dtype_,
                         {outer_, inner_, problem.shape.layer_output()});
  }
  void* TakeH(std::string_view name) {
    const Shape& s = problem.shape;
    return buffers_.Take(name, dtype_, {s.runs(), s.batch, s.output()});
  }
  void* TakeC(std::string_view name) {
    const Shape& s = problem.shape;
    if (s.cell != Cell::kLstm) return nullptr;
    return buffers_.Take(name, dtype_, {s.runs(), s.batch, s.hidden});
  }
  void* TakeSaved() {
    const Shape& s = problem.shape;
    return buffers_.Take("the saved records", dtype_,
                         {s.runs(), s.steps, s.batch, Record(s).saved_width});
  }

  template <typename Pointer>
  std::vector<WeightsOf<Pointer>> TakeWeights() {
    const Shape& s = problem.shape;
    const int64_t sums = s.gates() * s.hidden;
    std::vector<WeightsOf<Pointer>> all(s.runs());
    for (int64_t run = 0; run < s.runs(); ++run) {
      WeightsOf<Pointer>& w = all[run];
      const int64_t input = s.layer_input(run / s.directions());
      w.ih = buffers_.Take("weight_ih", weight_dtype_, {sums, input});
      w.hh = buffers_.Take("weight_hh", weight_dtype_, {sums, s.output()});
      if (o_.has_bias) {
        w.bias_ih = buffers_.Take("bias_ih", weight_dtype_, {sums});
        w.bias_hh = buffers_.Take("bias_hh", weight_dtype_, {sums});
      }
      if (o_.has_projection) {
        w.hr =
            buffers_.Take("weight_hr", weight_dtype_, {s.output(), s.hidden});
      }
    }
    return all;
  }

  Buffers& buffers() { return buffers_; }

  Problem problem;

 private:
  ffi::Error ReadShape() {
    if (o_.cell < 0 || o_.cell >= kNumCells) {
      return InvalidArgument(kOp, ": cell=", o_.cell, " is unknown.");
    }
    Shape& s = problem.shape;
    s.cell = static_cast<Cell>(o_.cell);
    const bool lstm = s.cell == Cell::kLstm;
    const ffi::AnyBuffer* x = buffers_.Peek(0, 3);
    const ffi::AnyBuffer* h = buffers_.Peek(1, 3);
    const ffi::AnyBuffer* weight = buffers_.Peek(
        2 + lstm + o_.has_lengths + o_.has_mask + o_.has_reset + o_.has_keep,
        2);
    if (!x || !h || !weight) {
      return InvalidArgument(kOp,
                             ": x, h and weight_ih must have ranks 3, 3 "
                             "and 2.");
    }
    outer_ = x->dimensions()[0];
    inner_ = x->dimensions()[1];
    s.batch = o_.time_major ? inner_ : outer_;
    s.steps = o_.time_major ? outer_ : inner_;
    s.input = x->dimensions()[2];
    s.hidden = weight->dimensions()[0] / s.gates();
    s.projection = o_.has_projection ? h->dimensions()[2] : 0;
    s.layers = o_.layers;
    s.bidirectional = o_.bidirectional;
    s.reverse = o_.reverse;
    s.time_major = o_.time_major;
    if (s.input < 1 || s.hidden < 1 || s.layers < 1 ||
        s.layers > static_cast<int64_t>(buffers_.left()) ||
        (o_.has_projection && (!lstm || s.projection < 1))) {
      return InvalidArgument(kOp, ": no network has input_size=", s.input,
                             ", hidden_size=", s.hidden,
                             ", proj_size=", s.projection, " and ", s.layers,
                             " layers with this cell and these buffers.");
    }

    dtype_ = h->element_type();
    x_dtype_ = x->element_type();
    weight_dtype_ = weight->element_type();
    const auto state = ToDType(dtype_), data = ToDType(x_dtype_),
               weights = ToDType(weight_dtype_);
    if (!state || !data || !weights ||
        SizeOf(*state) <
            std::max({int64_t{4}, SizeOf(*data), SizeOf(*weights)})) {
      return InvalidArgument(kOp, ": cannot compute in h's dtype ", dtype_,
                             " on x of ", x_dtype_, " and weights of ",
                             weight_dtype_, ".");
    }
    problem.dtype = *state;
    problem.x_dtype = *data;
    problem.weight_dtype = *weights;
    return ffi::Error::Success();
  }

  const Options& o_;
  Buffers buffers_;
  int64_t outer_ = 0, inner_ = 0;  // The first two axes of x.
  ffi::DataType dtype_ = ffi::F32, x_dtype_ = ffi::F32,
                weight_dtype_ = ffi::F32;
};

ffi::Error RunForward(ffi::ThreadPool threads, ffi::RemainingArgs args,
                      ffi::RemainingRets rets, Options options) {
  Call call(options, args, rets);
  JAX_EXT_RETURN_IF_ERROR(call.ReadInputs());
  call.buffers().EndOperands();
  Results results = {call.TakeY("y"), call.TakeH("the final h"),
                     call.TakeC("the final c")};
  if (call.buffers().left() > 0) results.saved = call.TakeSaved();
  JAX_EXT_RETURN_IF_ERROR(call.buffers().End());
  XlaThreadPool pool(threads);
  return Forward(call.problem, results, pool) ? ffi::Error::Success()
                                              : OutOfMemory(kOp);
}

ffi::Error RunBackward(ffi::ThreadPool threads, ffi::RemainingArgs args,
                       ffi::RemainingRets rets, Options options, bool want_x,
                       bool want_weights) {
  Call call(options, args, rets);
  JAX_EXT_RETURN_IF_ERROR(call.ReadInputs());
  const void* saved = call.TakeSaved();
  const Cotangents cotangents = {call.TakeY("y's cotangent"),
                                 call.TakeH("h's cotangent"),
                                 call.TakeC("c's cotangent")};
  call.buffers().EndOperands();
  Gradients gradients;
  if (want_x) gradients.x = call.TakeX("x's gradient");
  gradients.h = call.TakeH("h's gradient");
  gradients.c = call.TakeC("c's gradient");
  if (want_weights) gradients.weights = call.TakeWeights<void*>();
  JAX_EXT_RETURN_IF_ERROR(call.buffers().End());
  XlaThreadPool pool(threads);
  return Backward(call.problem, saved, cotangents, gradients, pool)
             ? ffi::Error::Success()
             : OutOfMemory(kOp);
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<Options>("options");
}

}  // namespace
}  // namespace jax_ext::cpu::rnn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jax_ext::cpu::rnn::Options, StructMember<int32_t>("cell"),
    StructMember<int64_t>("layers"), StructMember<bool>("bidirectional"),
    StructMember<bool>("reverse"), StructMember<bool>("time_major"),
    StructMember<bool>("has_bias"), StructMember<bool>("has_projection"),
    StructMember<bool>("has_lengths"), StructMember<bool>("has_mask"),
    StructMember<bool>("has_reset"), StructMember<bool>("has_keep"),
    StructMember<double>("keep_scale"));

namespace jax_ext::cpu::rnn {

XLA_FFI_DEFINE_HANDLER_SYMBOL(kRnnForward, RunForward, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    kRnnBackward, RunBackward,
    Binding().Attr<bool>("want_x").Attr<bool>("want_weights"));
JAX_EXT_REGISTER_HANDLER("rnn_forward", kRnnForward);
JAX_EXT_REGISTER_HANDLER("rnn_backward", kRnnBackward);

}  // namespace jax_ext::cpu::rnn
