#include "tests/rnn/backends/doubles/host_rnn.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

namespace jax_ext::doubles {
namespace {

using Values = std::vector<double>;

// The first bytes of a reserve space. The forward pass's x follows them.
struct Header {
  enum Stage : uint64_t { kAfterForward = 0xf0a4d, kAfterBackwardData };
  Stage stage;
  double h_sum;
  double y_sum;
};

template <typename Body>
void WithType(DType dtype, Body body) {
  if (dtype == DType::kF16) body(_Float16());
  if (dtype == DType::kBF16) body(__bf16());
  if (dtype == DType::kF32) body(float());
  if (dtype == DType::kF64) body(double());
}

// A null array is zeros, as in both libraries.
Values Load(const void* data, DType dtype, size_t count) {
  Values values(count);
  if (!data) return values;
  WithType(dtype, [&](auto zero) {
    std::copy_n(static_cast<const decltype(zero)*>(data), count,
                values.begin());
  });
  return values;
}

void Store(const Values& values, DType dtype, void* data) {
  if (!data) return;
  WithType(dtype, [&](auto zero) {
    using T = decltype(zero);
    std::transform(values.begin(), values.end(), static_cast<T*>(data),
                   [](double value) { return static_cast<T>(value); });
  });
}

// Tells arrays apart well enough to see that a caller passed the wrong one.
double Digest(const Values& values) {
  double sum = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i])) sum += values[i] * (i % 7 + 1);
  }
  return sum;
}

}  // namespace

// Runs the network on scalars and records them, for reverse-mode derivatives.
class HostRnn::Tape {
 public:
  using Id = size_t;
  using Ids = std::vector<Id>;

  Tape(const HostRnn& rnn, const Values& x_values, const void* h_data,
       const void* c_data, const void* weight_data)
      : rnn_(rnn), m_(rnn.m_) {
    x = Inputs(x_values);
    h = Inputs(Load(h_data, m_.dtype, rnn.states() * m_.h_size));
    c = Inputs(Load(c_data, m_.dtype, rnn.states() * m_.hidden_size));
    weights = Inputs(Load(weight_data, m_.dtype, rnn.weight_count_));
    final_h = h, final_c = c, y = x;
    for (int layer = 0; layer < m_.layers; ++layer) y = Layer(layer, y);
  }

  Values ValuesOf(const Ids& ids) const { return Gather(ids, &Node::value); }
  Values GradientsOf(const Ids& ids) const {
    return Gather(ids, &Node::gradient);
  }

  void Seed(const Ids& ids, const Values& cotangents) {
    for (size_t i = 0; i < ids.size(); ++i)
      nodes_[ids[i]].gradient += cotangents[i];
  }

  void Propagate() {
    for (size_t i = nodes_.size() - 1; i > 0; --i) {
      for (const auto& [parent, slope] : nodes_[i].parents) {
        nodes_[parent].gradient += slope * nodes_[i].gradient;
      }
    }
  }

  Ids x, h, c, weights, y, final_h, final_c;

 private:
  struct Node {
    double value;
    std::vector<std::pair<Id, double>> parents;
    double gradient = 0;
  };
  static constexpr Id kZero = 0;

  Values Gather(const Ids& ids, double Node::* field) const {
    Values values;
    for (const Id id : ids) values.push_back(nodes_[id].*field);
    return values;
  }

  double V(Id id) const { return nodes_[id].value; }
  Id New(Node node) {
    nodes_.push_back(std::move(node));
    return nodes_.size() - 1;
  }
  Ids Inputs(const Values& values) {
    Ids ids;
    for (const double value : values) ids.push_back(New({value}));
    return ids;
  }
  Id Add(Id a, Id b, double sign = 1) {
    return New({V(a) + sign * V(b), {{a, 1}, {b, sign}}});
  }
  Id Mul(Id a, Id b) { return New({V(a) * V(b), {{a, V(b)}, {b, V(a)}}}); }
  Id Relu(Id a) { return New({V(a) < 0 ? 0 : V(a), {{a, V(a) > 0}}}); }
  Id Tanh(Id a) {
    const double t = std::tanh(V(a));
    return New({t, {{a, 1 - t * t}}});
  }
  Id Sigmoid(Id a) {
    const double s = 1 / (1 + std::exp(-V(a)));
    return New({s, {{a, s * (1 - s)}}});
  }
  Id Round(Id a) {
    double value = V(a);
    WithType(m_.dtype,
             [&](auto zero) { value = static_cast<decltype(zero)>(value); });
    return New({value, {{a, 1}}});
  }

  size_t Offset(int pseudo, Part part, Gate gate) {
    const auto [entry, is_new] = offsets_.try_emplace({pseudo, part, gate});
    if (is_new) entry->second = rnn_.layout_(pseudo, part, gate);
    return entry->second;
  }

  // Row `unit` of a matrix times the `size` values at `v`.
  Id Dot(int pseudo, Part matrix, Gate gate, int unit, const Id* v, int size) {
    const Id* row = &weights[Offset(pseudo, matrix, gate) + unit * size];
    Node sum = {0};
    sum.parents.reserve(2 * size);
    for (int k = 0; k < size; ++k) {
      sum.value += V(row[k]) * V(v[k]);
      sum.parents.insert(sum.parents.end(),
                         {{row[k], V(v[k])}, {v[k], V(row[k])}});
    }
    return New(std::move(sum));
  }

  Id Biased(Id sum, int pseudo, Part bias, Gate gate, int unit) {
    if (!m_.bias) return sum;
    return Add(sum, weights[Offset(pseudo, bias, gate) + unit]);
  }

  // Advances `hs` and `cs`, one row's state, over the input at `xs`.
  void Step(int pseudo, const Id* xs, Id* hs, Id* cs) {
    Ids next(m_.hidden_size);
    for (int j = 0; j < m_.hidden_size; ++j) {
      const auto from_x = [&](Gate gate) {
        const Id sum =
            Dot(pseudo, Part::kInputMatrix, gate, j, xs, m_.InputSize(pseudo));
        return Biased(sum, pseudo, Part::kInputBias, gate, j);
      };
      const auto from_h = [&](Gate gate) {
        const Id sum = Dot(pseudo, Part::kStateMatrix, gate, j, hs, m_.h_size);
        return Biased(sum, pseudo, Part::kStateBias, gate, j);
      };
      const auto both = [&](Gate gate) {
        return Add(from_x(gate), from_h(gate));
      };
      if (m_.mode == Mode::kLstm) {
        cs[j] = Round(
            Add(Mul(Sigmoid(both(Gate::kForget)), cs[j]),
                Mul(Sigmoid(both(Gate::kInput)), Tanh(both(Gate::kNew)))));
        next[j] = Mul(Sigmoid(both(Gate::kOutput)), Tanh(cs[j]));
      } else if (m_.mode == Mode::kGru) {
        const Id gated = Mul(Sigmoid(both(Gate::kReset)), from_h(Gate::kNew));
        const Id n = Tanh(Add(from_x(Gate::kNew), gated));
        next[j] = Add(n, Mul(Sigmoid(both(Gate::kUpdate)), Add(hs[j], n, -1)));
      } else {
        const Id sum = both(Gate::kOnly);
        next[j] = m_.mode == Mode::kTanh ? Tanh(sum) : Relu(sum);
      }
    }
    for (int j = 0; j < m_.h_size; ++j) {
      hs[j] = Round(m_.projects() ? Dot(pseudo, Part::kProjection, Gate::kOnly,
                                        j, next.data(), m_.hidden_size)
                                  : next[j]);
    }
  }

  Ids Layer(int layer, const Ids& input) {
    const int batch = rnn_.x_.batch();
    Ids output(rnn_.rows() * rnn_.y_size(), kZero);
    for (int d = 0; d < m_.directions(); ++d) {
      const int pseudo = layer * m_.directions() + d;
      for (int b = 0; b < batch; ++b) {
        Id* hs = &final_h[(pseudo * batch + b) * m_.h_size];
        Id* cs = &final_c[(pseudo * batch + b) * m_.hidden_size];
        const int length = rnn_.x_.lengths[b];
        for (int i = 0; i < length; ++i) {
          const size_t row = (d ? length - 1 - i : i) * batch + b;
          Step(pseudo, &input[row * m_.InputSize(pseudo)], hs, cs);
          std::copy_n(hs, m_.h_size,
                      &output[row * rnn_.y_size() + d * m_.h_size]);
        }
      }
    }
    return output;
  }

  const HostRnn& rnn_;
  const Model& m_;
  std::map<std::tuple<int, Part, Gate>, size_t> offsets_;
  std::vector<Node> nodes_ = {Node{0}};
};

bool Tensor::Set(DType type, int rank, const int* sizes, const int* strides) {
  for (int64_t i = rank - 1, stride = 1; i >= 0; stride *= sizes[i--]) {
    if (sizes[i] < 1 || strides[i] != stride) return false;
  }
  *this = {type, std::vector<int>(sizes, sizes + rank)};
  return true;
}

size_t Tensor::bytes() const {
  size_t count = shape.empty() ? 0 : SizeOf(dtype);
  for (const int size : shape) count *= size;
  return count;
}

HostRnn::HostRnn(const Model& model, const Sequences& x, Layout layout,
                 size_t weight_count)
    : m_(model),
      x_(x),
      layout_(std::move(layout)),
      weight_count_(weight_count) {}

// It carries the weights' gradient from one backward call to the other.
size_t HostRnn::workspace_bytes() const {
  return weight_count_ * sizeof(double);
}

size_t HostRnn::reserve_bytes() const {
  return sizeof(Header) + rows() * m_.input_size * sizeof(double);
}

const char* HostRnn::Check(const Sequences& y, const Tensor& h,
                           const Tensor* c) const {
  if (x_.dtype != m_.dtype || x_.size != m_.input_size) return "wrong xDesc";
  if (!y.Matches(x_) || y.size != static_cast<int>(y_size()))
    return "wrong yDesc";
  const auto fits = [&](const Tensor& state, int size) {
    return state.dtype == m_.dtype &&
           state.shape ==
               std::vector<int>{m_.layers * m_.directions(), x_.batch(), size};
  };
  if (!fits(h, m_.h_size)) return "wrong hDesc";
  if (c && !fits(*c, m_.hidden_size)) return "wrong cDesc";
  for (const int length : x_.lengths) {
    if (length < 1 || length > x_.steps) return "a length is outside 1..T";
    if (!x_.padded && length != x_.steps) return "packed data is not modelled";
  }
  return nullptr;
}

double HostRnn::PaddingTimesZero(const Values& data) const {
  double product = 0;
  for (size_t i = 0; i < data.size(); ++i) {
    if (IsPadding(i / (data.size() / rows()))) product += 0 * data[i];
  }
  return product;
}

const char* HostRnn::Forward(const void* x, const void* h, const void* c,
                             const void* weights, void* y, void* final_h,
                             void* final_c, void* workspace,
                             void* reserve) const {
  if (!x || !y || !weights || !workspace) return "a buffer is null";
  const Values inputs = Load(x, m_.dtype, rows() * m_.input_size);
  const Tape tape(*this, inputs, h, c, weights);
  Values outputs = tape.ValuesOf(tape.y);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (IsPadding(i / y_size())) outputs[i] = NAN;
  }
  Store(outputs, m_.dtype, y);
  Store(tape.ValuesOf(tape.final_h), m_.dtype, final_h);
  Store(tape.ValuesOf(tape.final_c), m_.dtype, final_c);
  std::memset(workspace, 0xff, workspace_bytes());
  if (reserve) {
    auto* header = static_cast<Header*>(reserve);
    *header = {Header::kAfterForward, Digest(tape.ValuesOf(tape.h)),
               Digest(outputs)};
    Store(inputs, DType::kF64, header + 1);
  }
  return nullptr;
}

const char* HostRnn::BackwardData(const void* y, const void* dy, const void* h,
                                  const void* c, const void* dfinal_h,
                                  const void* dfinal_c, const void* weights,
                                  void* dx, void* dh, void* dc, void* workspace,
                                  void* reserve) const {
  if (!y || !dy || !dx || !weights || !workspace || !reserve) {
    return "a buffer is null";
  }
  auto* header = static_cast<Header*>(reserve);
  if (header->stage != Header::kAfterForward) {
    return "the reserve space is not fresh from a training pass";
  }
  const Values inputs = Load(header + 1, DType::kF64, rows() * m_.input_size);
  const Values outputs = Load(y, m_.dtype, rows() * y_size());
  const Values cotangents = Load(dy, m_.dtype, outputs.size());
  Tape tape(*this, inputs, h, c, weights);
  if (Digest(outputs) != header->y_sum ||
      Digest(tape.ValuesOf(tape.y)) != header->y_sum) {
    return "y, the state or the weights are not the forward pass's";
  }
  tape.Seed(tape.y, cotangents);
  tape.Seed(tape.final_h, Load(dfinal_h, m_.dtype, tape.h.size()));
  tape.Seed(tape.final_c, Load(dfinal_c, m_.dtype, tape.c.size()));
  tape.Propagate();

  Values gradient = tape.GradientsOf(tape.x);
  for (size_t i = 0; i < gradient.size(); ++i) {
    if (IsPadding(i / m_.input_size)) gradient[i] = NAN;
  }
  Store(gradient, m_.dtype, dx);
  Store(tape.GradientsOf(tape.h), m_.dtype, dh);
  Store(tape.GradientsOf(tape.c), m_.dtype, dc);
  gradient = tape.GradientsOf(tape.weights);
  const double taint = PaddingTimesZero(inputs) + PaddingTimesZero(outputs) +
                       PaddingTimesZero(cotangents);
  for (double& value : gradient) value += taint;
  Store(gradient, DType::kF64, workspace);
  header->stage = Header::kAfterBackwardData;
  return nullptr;
}

const char* HostRnn::BackwardWeights(const void* x, const void* h,
                                     const void* y, void* dweights,
                                     const void* workspace,
                                     const void* reserve) const {
  if (!x || !y || !dweights || !workspace || !reserve)
    return "a buffer is null";
  const auto* header = static_cast<const Header*>(reserve);
  if (header->stage != Header::kAfterBackwardData) {
    return "the data's backward pass must come first";
  }
  const size_t count = rows() * m_.input_size;
  if (Digest(Load(x, m_.dtype, count)) !=
          Digest(Load(header + 1, DType::kF64, count)) ||
      Digest(Load(h, m_.dtype, states() * m_.h_size)) != header->h_sum ||
      Digest(Load(y, m_.dtype, rows() * y_size())) != header->y_sum) {
    return "x, h or y is not the forward pass's";
  }
  Values sum = Load(dweights, m_.dtype, weight_count_);
  const Values gradient = Load(workspace, DType::kF64, weight_count_);
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += gradient[i];
  Store(sum, m_.dtype, dweights);
  return nullptr;
}

}  // namespace jax_ext::doubles
