#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/rnn/cells.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "tests/cc/testing.h"

namespace jax_ext::cpu::rnn {
namespace {

// Gives every gate of an LSTM the same sums, and reads the activations back.
template <typename T>
void CheckActivations() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> inputs = {0, Limits::max(), Limits::infinity()};
  for (T x = 1e-30; x < 2000; x *= 1.003) inputs.push_back(x);
  for (size_t i = inputs.size(); i-- > 0;) inputs.push_back(-inputs[i]);
  inputs.push_back(Limits::quiet_NaN());

  Shape shape;
  shape.hidden = inputs.size();
  const Record layout(shape);
  std::vector<T> record(layout.saved_width), state(layout.state_width());
  const int64_t lanes = VectorLanes<T>(),
                width = 4 * RoundUp(shape.hidden, lanes);
  const Scratch memory(2 * width * sizeof(T));
  const Table<T> sums = {static_cast<T*>(memory.data()), width};
  std::fill_n(sums.data, 2 * width, 0);
  for (int64_t i = 0; i < shape.hidden; ++i) {
    for (int gate = 0; gate < 4; ++gate) {
      sums[0][(i / lanes * 4 + gate) * lanes + i % lanes] = inputs[i];
    }
  }
  const T* previous = state.data();
  T* const records[1 + kRecordsAhead] = {record.data()};
  ApplyGates<T>(Pass::kLstm, {&layout,
                              1,
                              {0, shape.hidden},
                              sums,
                              sums.From(1),
                              &previous,
                              records,
                              /*save=*/true});

  for (int64_t i = 0; i < shape.hidden; ++i) {
    const long double x = inputs[i];
    for (int gate = 0; gate < 4; ++gate) {
      const T actual = record[layout.gate(gate) + i];
      const long double exact =
          gate == 2 ? std::tanh(x) : 1 / (1 + std::exp(-x));
      if (std::isnan(x)) {
        EXPECT_TRUE(std::isnan(actual));
      } else {
        EXPECT_NEAR(actual, exact,
                    3 * Limits::epsilon() * std::abs(exact) + 2 * Limits::min())
            << CurrentInstructionSet() << " gate " << gate << " at " << x;
      }
    }
  }
}

TEST(Cells, ActivationsHaveSmallRelativeError) {
  for (const std::string& name : InstructionSets()) {
    EXPECT_TRUE(UseInstructionSet(name));
    CheckActivations<float>();
    CheckActivations<double>();
  }
}

}  // namespace
}  // namespace jax_ext::cpu::rnn
