// The FFI targets jax_ext_rnn_forward and jax_ext_rnn_backward. Their caller is
// jax_ext/_src/rnn/backends/cpu.py, which leaves absent arrays out.

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/cpu/rnn/buffers.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/networks.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/xla_thread_pool.h"

namespace jax_ext::cpu::rnn {
namespace {

// An empty buffer may claim any width, and sizes computed from it must not
// wrap.
constexpr int64_t kMaxWidth = int64_t{1} << 48;

struct Options {
  int32_t cell;
  int64_t layers;
  bool bidirectional, reverse, time_major;
  bool has_bias, has_projection, has_lengths, has_mask, has_reset, has_keep;
  bool has_y;  // Or, going back, its cotangent.
  bool packed;
  double keep_scale;
};

// Reads the sizes from the first buffers, and checks all against them.
class Arguments {
 public:
  Arguments(const Options& options, Buffers buffers)
      : o_(options), buffers_(std::move(buffers)) {}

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
    if (!o_.has_y) return nullptr;
    return buffers_.Take(name, x_dtype_,
                         {outer_, inner_, problem.shape.layer_output()});
  }
  void* TakeH(std::string_view name) {
    const Shape& s = problem.shape;
    return buffers_.Take(name, dtype_,
                         {s.pseudo_layers(), s.batch, s.output()});
  }
  void* TakeC(std::string_view name) {
    const Shape& s = problem.shape;
    if (s.cell != Cell::kLstm) return nullptr;
    return buffers_.Take(name, dtype_, {s.pseudo_layers(), s.batch, s.hidden});
  }
  void* TakeSaved() {
    const Shape& s = problem.shape;
    return buffers_.Take(
        "the saved records", dtype_,
        {s.pseudo_layers(), s.steps, s.batch, Record(s).saved_width});
  }

  template <typename Pointer>
  std::vector<WeightsOf<Pointer>> TakeWeights() {
    const Shape& s = problem.shape;
    const int64_t sums = s.gates() * s.hidden;
    std::vector<WeightsOf<Pointer>> all(s.pseudo_layers());
    for (int64_t pseudo_layer = 0; pseudo_layer < s.pseudo_layers();
         ++pseudo_layer) {
      WeightsOf<Pointer>& w = all[pseudo_layer];
      const int64_t input = s.layer_input(pseudo_layer / s.directions());
      w.ih = TakeMatrix("weight_ih", s.gates(), s.hidden, input);
      w.hh = TakeMatrix("weight_hh", s.gates(), s.hidden, s.output());
      if (o_.has_bias) {
        w.bias_ih = buffers_.Take("bias_ih", weight_dtype_, {sums});
        w.bias_hh = buffers_.Take("bias_hh", weight_dtype_, {sums});
      }
      if (o_.has_projection) {
        w.hr = TakeMatrix("weight_hr", 1, s.output(), s.hidden);
      }
    }
    return all;
  }

  Buffers& buffers() { return buffers_; }

  Problem problem;

 private:
  // A packed matrix's shape says its layout, so another machine's is refused.
  void* TakeMatrix(std::string_view name, int gates, int64_t size,
                   int64_t depth) {
    if (!o_.packed)
      return buffers_.Take(name, weight_dtype_, {gates * size, depth});
    const int64_t lanes = problem.dtype == DType::kF64 ? VectorLanes<double>()
                                                       : VectorLanes<float>();
    const int64_t blocks = CeilDiv(depth, MaxBlockDepth());
    return buffers_.Take(
        "a matrix that rnn.pack has laid out for this CPU", weight_dtype_,
        {blocks, gates * CeilDiv(size, lanes), CeilDiv(depth, blocks), lanes});
  }

  ffi::Error ReadShape() {
    if (o_.cell < 0 || o_.cell >= kNumCells) {
      return InvalidArgument(kOp, ": cell=", o_.cell, " is unknown.");
    }
    Shape& s = problem.shape;
    s.cell = static_cast<Cell>(o_.cell);
    const bool lstm = s.cell == Cell::kLstm;
    const ffi::AnyBuffer* x = buffers_.Peek(0, 3);
    const ffi::AnyBuffer* h = buffers_.Peek(1, 3);
    const ffi::AnyBuffer* widest = buffers_.Peek(1 + lstm, 3);
    const ffi::AnyBuffer* weight = buffers_.Peek(
        2 + lstm + o_.has_lengths + o_.has_mask + o_.has_reset + o_.has_keep,
        o_.packed ? 4 : 2);
    if (!x || !h || !widest || !weight) {
      return InvalidArgument(kOp,
                             ": x, the state or weight_ih has the wrong rank.");
    }
    outer_ = buffers_.Size(*x, 0);
    inner_ = buffers_.Size(*x, 1);
    s.batch = o_.time_major ? inner_ : outer_;
    s.steps = o_.time_major ? outer_ : inner_;
    s.input = buffers_.Size(*x, 2);
    s.hidden = buffers_.Size(*widest, 2);
    s.projection = o_.has_projection ? buffers_.Size(*h, 2) : 0;
    s.layers = o_.layers;
    s.bidirectional = o_.bidirectional;
    s.reverse = o_.reverse;
    s.time_major = o_.time_major;
    if (s.input < 1 || s.hidden < 1 || s.layers < 1 ||
        std::max({s.input, s.hidden, s.projection}) > kMaxWidth ||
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
            std::max({int64_t{4}, SizeOf(*data), SizeOf(*weights)}) ||
        (o_.packed && *state == DType::kF64 && *weights != *state)) {
      return InvalidArgument(kOp, ": cannot compute in h's dtype ", dtype_,
                             " on x of ", x_dtype_, " and weights of ",
                             weight_dtype_, ".");
    }
    problem.dtype = *state;
    problem.x_dtype = *data;
    problem.weight_dtype = *weights;
    problem.packed = o_.packed;
    return ffi::Error::Success();
  }

  const Options& o_;
  Buffers buffers_;
  int64_t outer_ = 0, inner_ = 0;  // The first two axes of x.
  ffi::DataType dtype_ = ffi::F32, x_dtype_ = ffi::F32,
                weight_dtype_ = ffi::F32;
};

struct ForwardCall {
  ffi::Error Read(Arguments& args) {
    args.buffers().EndOperands();
    results = {args.TakeY("y"), args.TakeH("the final h"),
               args.TakeC("the final c")};
    if (args.buffers().left() > 0) results.saved = args.TakeSaved();
    return args.buffers().End();
  }
  bool Run(const Problem& problem, ThreadPool& pool) const {
    return Forward(problem, results, pool);
  }

  Results results;
};

struct BackwardCall {
  ffi::Error Read(Arguments& args) {
    if (args.problem.packed) {
      return InvalidArgument(kOp, ": a backward pass takes no packed weights.");
    }
    saved = args.TakeSaved();
    cotangents = {args.TakeY("y's cotangent"), args.TakeH("h's cotangent"),
                  args.TakeC("c's cotangent")};
    args.buffers().EndOperands();
    if (want_x) gradients.x = args.TakeX("x's gradient");
    gradients.h = args.TakeH("h's gradient");
    gradients.c = args.TakeC("c's gradient");
    if (want_weights) gradients.weights = args.TakeWeights<void*>();
    return args.buffers().End();
  }
  bool Run(const Problem& problem, ThreadPool& pool) const {
    return Backward(problem, saved, cotangents, gradients, pool);
  }

  bool want_x, want_weights;
  const void* saved = nullptr;
  Cotangents cotangents = {};
  Gradients gradients = {};
};

// Checks the buffers, and then runs `call` on each network.
template <typename Call>
ffi::Error RunNetworks(Call call, const Options& options, Buffers buffers,
                       ffi::ThreadPool& threads) {
  Arguments first(options, std::move(buffers));
  JAX_EXT_RETURN_IF_ERROR(first.ReadInputs());
  JAX_EXT_RETURN_IF_ERROR(call.Read(first));
  XlaThreadPool pool(threads);
  const auto run = [&](int64_t network, ThreadPool& own) {
    if (network == 0) return call.Run(first.problem, own);
    Arguments args = first;
    Call other = call;
    args.buffers().Select(network);
    return args.ReadInputs().success() && other.Read(args).success() &&
           other.Run(args.problem, own);
  };
  return ForEachNetwork(first.problem.shape, first.buffers().networks(), pool,
                        run)
             ? ffi::Error::Success()
             : OutOfMemory(kOp);
}

ffi::Error RunForward(ffi::ThreadPool threads, ffi::RemainingArgs args,
                      ffi::RemainingRets rets, Options options) {
  return RunNetworks(ForwardCall(), options, {args, rets}, threads);
}

ffi::Error RunBackward(ffi::ThreadPool threads, ffi::RemainingArgs args,
                       ffi::RemainingRets rets, Options options, bool want_x,
                       bool want_weights) {
  return RunNetworks(BackwardCall{want_x, want_weights}, options, {args, rets},
                     threads);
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
    StructMember<bool>("has_y"), StructMember<bool>("packed"),
    StructMember<double>("keep_scale"));

namespace jax_ext::cpu::rnn {

XLA_FFI_DEFINE_HANDLER_SYMBOL(kRnnForward, RunForward, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    kRnnBackward, RunBackward,
    Binding().Attr<bool>("want_x").Attr<bool>("want_weights"));
JAX_EXT_REGISTER_HANDLER("rnn_forward", kRnnForward);
JAX_EXT_REGISTER_HANDLER("rnn_backward", kRnnBackward);

}  // namespace jax_ext::cpu::rnn
