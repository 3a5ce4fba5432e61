#include "jaxlib_ext/cpu/simd/gemm.h"

#include <random>
#include <vector>

#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "tests/cc/testing.h"

namespace jax_ext::cpu {
namespace {

// Small integers make every order of summation exact.
template <typename T>
void CheckRandomProduct(std::mt19937& rng) {
  const auto below = [&](int limit) -> int64_t { return rng() % limit; };
  const auto integers = [&](int64_t size) {
    std::vector<T> values(size);
    for (T& value : values) value = below(9) - 4;
    return values;
  };
  const int64_t rows = below(8) ? below(15) : 190 + below(20);
  const int64_t depth = 1 + (below(8) ? below(40) : 250 + below(300));
  const int64_t columns = 1 + below(rows > 20 ? 40 : 140);
  const bool flip_a = below(2), flip_b = below(2), bias = below(2);
  const std::vector<T> a = integers(rows * depth),
                       b = integers(depth * columns);
  const std::vector<T> before = integers(rows * columns),
                       row = integers(columns);

  RightMatrix<T> right = {
      b.data(), kDTypeOf<T>, depth, columns, flip_b ? depth : columns, flip_b};
  const Scratch packed(right.PackedSize() * sizeof(T));
  const int64_t parts = 1 + below(3);
  const auto part = [&](int i) {
    return Part(columns, parts, i, TileColumns<T>());
  };
  if (below(2)) {
    right.packed = static_cast<T*>(packed.data());
    for (int i = 0; i < parts; ++i) Pack(right, part(i));
  }
  std::vector<T> c = before;
  for (int i = 0; i < parts; ++i) {
    Multiply<T>({rows, a.data(), flip_a ? rows : depth, flip_a}, right, part(i),
                bias ? ResultMatrix<T>::WithBias(c.data(), columns, row.data())
                     : ResultMatrix<T>::Accumulate(c.data(), columns));
  }

  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      T sum = bias ? row[j] : before[i * columns + j];
      for (int64_t k = 0; k < depth; ++k) {
        sum += a[flip_a ? k * rows + i : i * depth + k] *
               b[flip_b ? j * depth + k : k * columns + j];
      }
      EXPECT_EQ(c[i * columns + j], sum)
          << CurrentInstructionSet() << " " << rows << "x" << depth << "x"
          << columns << " at " << i << "," << j;
    }
  }
}

TEST(Gemm, IsExactOnSmallIntegers) {
  std::mt19937 rng(0);
  for (const std::string& name : InstructionSets()) {
    EXPECT_TRUE(UseInstructionSet(name));
    for (int i = 0; i < 300; ++i) {
      CheckRandomProduct<float>(rng);
      CheckRandomProduct<double>(rng);
    }
  }
}

}  // namespace
}  // namespace jax_ext::cpu
