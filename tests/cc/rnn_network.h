// A random RNN problem in double precision, and its answer by plain loops.

#ifndef TESTS_CC_RNN_NETWORK_H_
#define TESTS_CC_RNN_NETWORK_H_

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/record.h"

namespace jax_ext::cpu::rnn {

// Each array is an allocation of its exact size, for the sanitizers' sake.
using Array = std::vector<double>;
using Arrays = std::vector<Array>;

struct Network {
  // The places in `operands`, which then has five arrays per pseudo-layer.
  enum { kX, kH, kC, kWeights };
  enum { kIh, kHh, kBiasIh, kBiasHh, kHr, kPerPseudoLayer };

  Network(const Shape& s, bool skips, std::mt19937& rng) : shape(s) {
    const auto draw = [&](int64_t size, double scale = 1) {
      Array values(size);
      std::uniform_real_distribution<double> uniform(-scale, scale);
      for (double& value : values) value = uniform(rng);
      return values;
    };
    const int64_t positions = s.batch * s.steps,
                  states = s.pseudo_layers() * s.batch;
    const int64_t cells = s.cell == Cell::kLstm ? s.hidden : 0;
    operands = {draw(positions * s.input), draw(states * s.output()),
                draw(states * cells)};
    cotangents = {draw(positions * s.layer_output()), draw(states * s.output()),
                  draw(states * cells)};
    for (int64_t pseudo_layer = 0; pseudo_layer < s.pseudo_layers();
         ++pseudo_layer) {
      const int64_t sums = s.gates() * s.hidden;
      for (int64_t size :
           {sums * s.layer_input(pseudo_layer / s.directions()),
            sums * s.output(), sums, sums, s.projection * s.hidden}) {
        operands.push_back(draw(size, 1 / std::sqrt(s.hidden)));
      }
    }
    for (int64_t i = 0; i < s.batch; ++i) {
      lengths.push_back(skips ? rng() % (s.steps + 1) : s.steps);
    }
    for (int64_t i = 0; i < positions; ++i) {
      mask.push_back(!skips || rng() % 5 != 0);
      reset.push_back(skips && rng() % 5 == 0);
    }
    keep.resize((s.layers - 1) * positions * s.layer_output());
    for (uint8_t& kept : keep) kept = rng() % 2;
  }

  template <typename Pointer, typename All>
  std::vector<WeightsOf<Pointer>> WeightsIn(All& arrays) const {
    std::vector<WeightsOf<Pointer>> all;
    for (int64_t pseudo_layer = 0; pseudo_layer < shape.pseudo_layers();
         ++pseudo_layer) {
      auto* w = &arrays[kWeights + pseudo_layer * kPerPseudoLayer];
      all.push_back({w[kIh].data(), w[kHh].data(), w[kBiasIh].data(),
                     w[kBiasHh].data(),
                     w[kHr].empty() ? nullptr : w[kHr].data()});
    }
    return all;
  }

  Problem AsProblem() const {
    return {shape,
            DType::kF64,
            DType::kF64,
            DType::kF64,
            operands[kX].data(),
            operands[kH].data(),
            operands[kC].data(),
            WeightsIn<const void*>(operands),
            /*packed=*/false,
            lengths.data(),
            mask.data(),
            reset.data(),
            keep.data(),
            2};
  }

  // Returns y and the final h and c.
  Arrays Expected() const {
    const Shape& s = shape;
    Arrays out = {operands[kX], operands[kH], operands[kC]};
    for (int64_t layer = 0; layer < s.layers; ++layer) {
      Array x = out[0];
      for (size_t i = 0; layer > 0 && i < x.size(); ++i) {
        x[i] *= 2 * keep[(layer - 1) * x.size() + i];
      }
      out[0].assign(cotangents[0].size(), 0);
      for (int direction = 0; direction < s.directions(); ++direction) {
        for (int64_t row = 0; row < s.batch; ++row) {
          RunRow(layer, direction, row, x, out);
        }
      }
    }
    return out;
  }

  Shape shape;
  Arrays operands, cotangents;
  std::vector<int32_t> lengths;
  std::vector<uint8_t> mask, reset, keep;

 private:
  void RunRow(int64_t layer, int direction, int64_t row, const Array& x,
              Arrays& out) const {
    const Shape& s = shape;
    const int64_t pseudo_layer = layer * s.directions() + direction;
    const int64_t cells = s.cell == Cell::kLstm ? s.hidden : 0;
    double* h = &out[1][(pseudo_layer * s.batch + row) * s.output()];
    double* c = out[2].data() + (pseudo_layer * s.batch + row) * cells;
    const bool back = direction == 1 || s.reverse;
    for (int64_t i = 0, length = lengths[row]; i < length; ++i) {
      const int64_t t = back ? length - 1 - i : i, at = s.index(row, t);
      if (back ? i > 0 && reset[s.index(row, t + 1)] : reset[at]) {
        std::fill_n(h, s.output(), 0);
        std::fill_n(c, cells, 0);
      }
      if (!mask[at]) continue;
      Step(&operands[kWeights + pseudo_layer * kPerPseudoLayer],
           &x[at * s.layer_input(layer)], h, c);
      std::copy_n(h, s.output(),
                  &out[0][at * s.layer_output() + direction * s.output()]);
    }
  }

  static Array Affine(const Array& matrix, const double* vector, Array sums) {
    const size_t width = matrix.size() / sums.size();
    for (size_t i = 0; i < sums.size(); ++i) {
      for (size_t j = 0; j < width; ++j)
        sums[i] += matrix[i * width + j] * vector[j];
    }
    return sums;
  }

  void Step(const Array* w, const double* x, double* h, double* c) const {
    const int64_t n = shape.hidden;
    const Array a = Affine(w[kIh], x, w[kBiasIh]);
    Array b = Affine(w[kHh], h, w[kBiasHh]), next(n);
    const auto gate = [&](int64_t i) {
      return 1 / (1 + std::exp(-a[i] - b[i]));
    };
    if (shape.cell == Cell::kGruResetBefore) {
      for (int64_t i = 0; i < n; ++i) next[i] = gate(i) * h[i];
      const Array again = Affine(w[kHh], next.data(), w[kBiasHh]);
      std::copy_n(&again[2 * n], n, &b[2 * n]);
    }
    for (int64_t i = 0; i < n; ++i) {
      const int64_t third = 2 * n + i;
      if (shape.cell == Cell::kLstm) {
        c[i] = gate(n + i) * c[i] + gate(i) * std::tanh(a[third] + b[third]);
        next[i] = gate(3 * n + i) * std::tanh(c[i]);
      } else if (shape.is_gru()) {
        const double r = shape.cell == Cell::kGru ? gate(i) : 1,
                     z = gate(n + i);
        next[i] = (1 - z) * std::tanh(a[third] + r * b[third]) + z * h[i];
      } else {
        const double sum = a[i] + b[i];
        next[i] =
            shape.cell == Cell::kTanh ? std::tanh(sum) : std::max(sum, 0.0);
      }
    }
    if (shape.projection > 0)
      next = Affine(w[kHr], next.data(), Array(shape.projection));
    std::copy(next.begin(), next.end(), h);
  }
};

}  // namespace jax_ext::cpu::rnn

#endif  // TESTS_CC_RNN_NETWORK_H_
