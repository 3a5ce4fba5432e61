// The FFI targets that jax_ext/_src/prims/cpu.py calls.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "jaxlib_ext/common/handler.h"
#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/prims/pool.h"
#include "jaxlib_ext/cpu/prims/random.h"
#include "jaxlib_ext/cpu/prims/softmax.h"
#include "jaxlib_ext/cpu/xla_thread_pool.h"

namespace jax_ext::cpu {
namespace {

using Ints = ffi::Span<const int64_t>;
using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

Ints AsInts(const std::vector<int64_t>& values) {
  return Ints(values.data(), values.size());
}

int64_t Product(const int64_t* begin, const int64_t* end) {
  return std::accumulate(begin, end, int64_t{1}, std::multiplies<>());
}

// Returns the data of a buffer that is about to be written.
void* Writable(Output& output) {
  AdviseHugePages(output->untyped_data(), output->size_bytes());
  return output->untyped_data();
}

ffi::Error ReadDType(std::string_view op, const Buffer& buffer, DType& dtype) {
  const std::optional<DType> found = ToDType(buffer.element_type());
  if (!found) {
    return InvalidArgument(op, ": ", buffer.element_type(),
                           " is not a supported float type.");
  }
  dtype = *found;
  return ffi::Error::Success();
}

ffi::Error ReadPart(std::string_view op, const Buffer& seeds,
                    const Buffer& origin, Ints shape, const Buffer& out,
                    RandomPart& part) {
  const Ints sizes = out.dimensions();
  const int64_t rank = shape.size();
  if (sizes.size() != shape.size() + 1) {
    return InvalidArgument(op, ": the result has rank ", sizes.size(),
                           ", but must have rank ", rank + 1, ".");
  }
  JAX_EXT_RETURN_IF_ERROR(
      CheckBuffer(op, "seeds", seeds, ffi::U32, {sizes[0], 2}));
  JAX_EXT_RETURN_IF_ERROR(CheckBuffer(op, "origin", origin, ffi::U32, {rank}));
  part = {seeds.typed_data<uint32_t>(), sizes[0], {}};
  for (int64_t i = 0; i < rank; ++i) {
    part.axes.push_back(
        {shape[i], origin.typed_data<uint32_t>()[i], sizes[i + 1]});
  }
  return ffi::Error::Success();
}

ffi::Error Random(ffi::ThreadPool xla_pool, Buffer seeds, Buffer origin,
                  Ints shape, bool normal, Output out) {
  RandomPart part;
  DType dtype;
  JAX_EXT_RETURN_IF_ERROR(ReadPart("random", seeds, origin, shape, *out, part));
  JAX_EXT_RETURN_IF_ERROR(ReadDType("random", *out, dtype));
  XlaThreadPool pool(xla_pool);
  Team team(pool);
  RandomFloats(team, part, normal, dtype, Writable(out));
  return ffi::Error::Success();
}

uint64_t ScalarBits(const Buffer& scalar) {
  uint64_t bits = 0;
  std::memcpy(&bits, scalar.untyped_data(), scalar.size_bytes());
  return bits;
}

ffi::Error Randint(ffi::ThreadPool xla_pool, Buffer seeds, Buffer origin,
                   Buffer low, Buffer span, Ints shape, Output out) {
  constexpr std::string_view kOp = "randint";
  constexpr ffi::DataType kIntegers[] = {ffi::S8, ffi::S16, ffi::S32, ffi::S64,
                                         ffi::U8, ffi::U16, ffi::U32, ffi::U64};
  const ffi::DataType dtype = out->element_type();
  if (std::count(std::begin(kIntegers), std::end(kIntegers), dtype) == 0) {
    return InvalidArgument(kOp, ": ", dtype, " is not an integer type.");
  }
  const int bytes = ffi::ByteWidth(dtype);
  RandomPart part;
  JAX_EXT_RETURN_IF_ERROR(ReadPart(kOp, seeds, origin, shape, *out, part));
  JAX_EXT_RETURN_IF_ERROR(CheckBuffer(kOp, "low", low, dtype, {}));
  JAX_EXT_RETURN_IF_ERROR(
      CheckBuffer(kOp, "span", span, bytes == 8 ? ffi::U64 : ffi::U32, {}));
  XlaThreadPool pool(xla_pool);
  Team team(pool);
  RandomIntegers(team, part, ScalarBits(low), ScalarBits(span), bytes,
                 Writable(out));
  return ffi::Error::Success();
}

ffi::Error ReadSoftmax(const Buffer& x, int64_t axis,
                       std::initializer_list<const Buffer*> statistics,
                       SoftmaxInput& input) {
  constexpr std::string_view kOp = "online_softmax";
  const Ints shape = x.dimensions();
  if (axis < 0 || axis >= static_cast<int64_t>(shape.size())) {
    return InvalidArgument(kOp, ": axis=", axis, " is out of range for rank ",
                           shape.size(), ".");
  }
  JAX_EXT_RETURN_IF_ERROR(ReadDType(kOp, x, input.dtype));
  input.x = x.untyped_data();
  input.outer = Product(shape.begin(), shape.begin() + axis);
  input.length = shape[axis];
  input.inner = Product(shape.begin() + axis + 1, shape.end());
  std::vector<int64_t> reduced(shape.begin(), shape.end());
  reduced[axis] = 1;
  for (const Buffer* statistic : statistics) {
    JAX_EXT_RETURN_IF_ERROR(CheckBuffer(
        kOp, "a statistic", *statistic,
        input.dtype == DType::kF64 ? ffi::F64 : ffi::F32, AsInts(reduced)));
  }
  return ffi::Error::Success();
}

ffi::Error Softmax(ffi::ThreadPool xla_pool, Buffer x, int64_t axis, Output max,
                   Output sum) {
  SoftmaxInput input;
  JAX_EXT_RETURN_IF_ERROR(ReadSoftmax(x, axis, {&*max, &*sum}, input));
  XlaThreadPool pool(xla_pool);
  Team team(pool);
  return OnlineSoftmax(team, input, Writable(max), Writable(sum))
             ? ffi::Error::Success()
             : OutOfMemory("online_softmax");
}

ffi::Error SoftmaxBackward(ffi::ThreadPool xla_pool, Buffer x, Buffer max,
                           Buffer d_peak, Buffer d_sum, int64_t axis,
                           Output dx) {
  SoftmaxInput input;
  JAX_EXT_RETURN_IF_ERROR(ReadSoftmax(x, axis, {&max, &d_peak, &d_sum}, input));
  JAX_EXT_RETURN_IF_ERROR(CheckBuffer("online_softmax", "dx", *dx,
                                      x.element_type(), x.dimensions()));
  XlaThreadPool pool(xla_pool);
  Team team(pool);
  OnlineSoftmaxBackward(team, input, max.untyped_data(), d_peak.untyped_data(),
                        d_sum.untyped_data(), Writable(dx));
  return ffi::Error::Success();
}

// `window` has PoolAxis's six fields for each pooled axis. `offsets` may be
// null.
ffi::Error ReadPool(Ints window, bool channels_last, const Buffer& x,
                    const Buffer& values, const Buffer* offsets,
                    PoolShape& shape) {
  constexpr std::string_view kOp = "max_pool";
  // cpu.py's limits imply these, which keep positions in int32 lanes and
  // indices in int64.
  constexpr double kMaxLength = 1 << 30, kMaxPositions = 1 << 24;
  constexpr double kMaxElements = int64_t{1} << 60;
  const Ints sizes = x.dimensions();
  const int64_t rank = window.size() / 6;
  const int64_t first = sizes.size() - channels_last - rank;
  if (window.size() % 6 != 0 || rank < 1 || rank > 3 || first < 0) {
    return InvalidArgument(kOp, ": a window of ", window.size(),
                           " numbers does not fit rank ", sizes.size(), ".");
  }
  JAX_EXT_RETURN_IF_ERROR(ReadDType(kOp, x, shape.dtype));
  shape.batch = Product(sizes.begin(), sizes.begin() + first);
  shape.channels = channels_last ? sizes.back() : 1;
  PoolAxis* const axes[] = {&shape.d, &shape.h, &shape.w};
  std::vector<int64_t> pooled(sizes.begin(), sizes.end());
  double positions = 1, elements = 1.0 * shape.batch * shape.channels;
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t* const v = &window[6 * i];
    const PoolAxis a = {v[0], v[1], v[2], v[3], v[4], v[5]};
    const double length = 1.0 * a.outputs * a.stride +
                          1.0 * a.taps * a.dilation + a.inputs + a.before;
    positions *= a.taps;
    elements *= length;
    if (a.inputs != sizes[first + i] || std::min(a.outputs, a.before) < 0 ||
        std::min({a.taps, a.stride, a.dilation}) < 1 || length > kMaxLength ||
        positions > kMaxPositions || elements > kMaxElements) {
      return InvalidArgument(kOp, ": the window of pooled axis ", i,
                             " is invalid or too large.");
    }
    *axes[3 - rank + i] = a;
    pooled[first + i] = a.outputs;
  }
  JAX_EXT_RETURN_IF_ERROR(
      CheckBuffer(kOp, "values", values, x.element_type(), AsInts(pooled)));
  if (offsets == nullptr) return ffi::Error::Success();
  constexpr ffi::DataType kOffsetTypes[] = {ffi::S8, ffi::S16, ffi::S32};
  return CheckBuffer(kOp, "offsets", *offsets,
                     kOffsetTypes[shape.OffsetBytes() / 2], AsInts(pooled));
}

// Offsets are the optional second result.
ffi::Error Pool(ffi::ThreadPool xla_pool, Ints window, bool channels_last,
                Buffer x, Output values, ffi::RemainingRets rest) {
  std::optional<Output> offsets;
  if (rest.size() > 1) return InvalidArgument("max_pool: too many results.");
  if (!rest.empty()) {
    ffi::ErrorOr<Output> found = rest.get<Buffer>(0);
    if (found.has_error()) return found.error();
    offsets = *found;
  }
  PoolShape shape;
  JAX_EXT_RETURN_IF_ERROR(ReadPool(window, channels_last, x, *values,
                                   offsets ? &**offsets : nullptr, shape));
  XlaThreadPool pool(xla_pool);
  Team team(pool);
  MaxPool(team, shape, x.untyped_data(), Writable(values),
          offsets ? Writable(*offsets) : nullptr);
  return ffi::Error::Success();
}

template <bool kBackward>
ffi::Error PoolDerivative(ffi::ThreadPool xla_pool, Ints window,
                          bool channels_last, Buffer offsets, Buffer from,
                          Output to) {
  PoolShape shape;
  JAX_EXT_RETURN_IF_ERROR(ReadPool(window, channels_last,
                                   kBackward ? *to : from,
                                   kBackward ? from : *to, &offsets, shape));
  XlaThreadPool pool(xla_pool);
  Team team(pool);
  const auto run = kBackward ? MaxPoolBackward : MaxPoolTangent;
  return run(team, shape, offsets.untyped_data(), from.untyped_data(),
             Writable(to))
             ? ffi::Error::Success()
             : OutOfMemory("max_pool");
}

auto WithThreads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtRandom, Random,
                              WithThreads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Attr<Ints>("shape")
                                  .Attr<bool>("normal")
                                  .Ret<Buffer>());
JAX_EXT_REGISTER_HANDLER("random", JaxExtRandom);

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtRandint, Randint,
                              WithThreads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Attr<Ints>("shape")
                                  .Ret<Buffer>());
JAX_EXT_REGISTER_HANDLER("randint", JaxExtRandint);

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtSoftmax, Softmax,
                              WithThreads()
                                  .Arg<Buffer>()
                                  .Attr<int64_t>("axis")
                                  .Ret<Buffer>()
                                  .Ret<Buffer>());
JAX_EXT_REGISTER_HANDLER("online_softmax", JaxExtSoftmax);

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtSoftmaxBackward, SoftmaxBackward,
                              WithThreads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Attr<int64_t>("axis")
                                  .Ret<Buffer>());
JAX_EXT_REGISTER_HANDLER("online_softmax_backward", JaxExtSoftmaxBackward);

auto WithWindow() {
  return WithThreads().Attr<Ints>("window").Attr<bool>("channels_last");
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxExtMaxPool, Pool,
    WithWindow().Arg<Buffer>().Ret<Buffer>().RemainingRets());
JAX_EXT_REGISTER_HANDLER("max_pool", JaxExtMaxPool);

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxExtMaxPoolTangent, PoolDerivative<false>,
    WithWindow().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
JAX_EXT_REGISTER_HANDLER("max_pool_tangent", JaxExtMaxPoolTangent);

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxExtMaxPoolBackward, PoolDerivative<true>,
    WithWindow().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
JAX_EXT_REGISTER_HANDLER("max_pool_backward", JaxExtMaxPoolBackward);

}  // namespace
}  // namespace jax_ext::cpu
