// Prints the float32 GFLOP/s of nothing but FMAs, on all available cores.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "jaxlib_ext/cpu/machine.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/benchmarks/fma_peak.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Returns the number of operations that it did.
double Burn() {
  constexpr int kSums = 12;  // More than the FMA's latency times its ports.
  constexpr int kRounds = 5'000'000;
  const hn::ScalableTag<float> d;
  volatile float unknown = 0.5f;
  const auto half = hn::Set(d, static_cast<float>(unknown));
  hn::Vec<decltype(d)> sums[kSums];
#pragma GCC unroll 12
  for (auto& sum : sums) sum = hn::Set(d, static_cast<float>(unknown));
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, half, half);
  }
#pragma GCC unroll 12
  for (auto& sum : sums) unknown = hn::GetLane(sum);
  return 2.0 * kSums * kRounds * hn::Lanes(d);
}

}  // namespace jax_ext::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext {

HWY_EXPORT(Burn);

double GigaflopsOnce() {
  std::vector<double> operations(cpu::AvailableCores());
  std::vector<std::thread> threads;
  const auto start = std::chrono::steady_clock::now();
  for (double& count : operations) {
    threads.emplace_back([&count] { count = HWY_DYNAMIC_DISPATCH(Burn)(); });
  }
  for (std::thread& thread : threads) thread.join();
  const std::chrono::duration<double, std::nano> time =
      std::chrono::steady_clock::now() - start;
  return operations[0] * operations.size() / time.count();
}

}  // namespace jax_ext

int main() {
  double peak = 0;
  for (int i = 0; i < 10; ++i) peak = std::max(peak, jax_ext::GigaflopsOnce());
  std::printf("%.1f\n", peak);
}
#endif  // HWY_ONCE
