// The little of GoogleTest's interface that the kernel tests use. The locked
// toolchain has no static build of it for the sanitizers to instrument.

#ifndef TESTS_CC_TESTING_H_
#define TESTS_CC_TESTING_H_

#include <cmath>
#include <sstream>

namespace jax_ext::testing {

bool Register(const char* name, void (*body)());

// Fails the running test when destroyed, with what was streamed into it.
class Failure {
 public:
  Failure(const char* file, int line, const char* condition);
  ~Failure();

  template <typename T>
  Failure& operator<<(const T& value) {
    message_ << value;
    return *this;
  }

 private:
  std::ostringstream message_;
};

}  // namespace jax_ext::testing

#define TEST(suite, name)                                           \
  void suite##name();                                               \
  [[maybe_unused]] const bool k##suite##name =                      \
      ::jax_ext::testing::Register(#suite "." #name, &suite##name); \
  void suite##name()

#define EXPECT_TRUE(condition)                                      \
  for (bool jax_ext_ok = static_cast<bool>(condition); !jax_ext_ok; \
       jax_ext_ok = true)                                           \
  ::jax_ext::testing::Failure(__FILE__, __LINE__, #condition)

#define EXPECT_EQ(a, b) EXPECT_TRUE((a) == (b)) << (a) << " vs " << (b) << " "

#define EXPECT_NEAR(a, b, tolerance) \
  EXPECT_TRUE(std::abs((a) - (b)) <= (tolerance)) << (a) << " vs " << (b) << " "

#endif  // TESTS_CC_TESTING_H_
