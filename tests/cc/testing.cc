#include "tests/cc/testing.h"

#include <atomic>
#include <cstdio>
#include <utility>
#include <vector>

namespace jax_ext::testing {
namespace {

// A failing check inside a loop should not flood the log.
constexpr int kMaxMessagesPerTest = 10;

std::atomic<int> failures{0};

std::vector<std::pair<const char*, void (*)()>>& Tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

}  // namespace

bool Register(const char* name, void (*body)()) {
  Tests().emplace_back(name, body);
  return true;
}

Failure::Failure(const char* file, int line, const char* condition) {
  message_ << file << ":" << line << ": expected " << condition << ": ";
}

Failure::~Failure() {
  if (failures++ < kMaxMessagesPerTest) std::puts(message_.str().c_str());
}

}  // namespace jax_ext::testing

int main() {
  using jax_ext::testing::failures;
  bool passed = !jax_ext::testing::Tests().empty();
  for (const auto& [name, body] : jax_ext::testing::Tests()) {
    failures = 0;
    body();
    std::printf("[%s] %s\n", failures == 0 ? "  OK  " : "FAILED", name);
    std::fflush(stdout);
    passed &= failures == 0;
  }
  return passed ? 0 : 1;
}
