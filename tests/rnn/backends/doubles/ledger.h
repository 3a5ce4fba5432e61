// What both doubles keep track of: calls, live objects, devices and streams.
// Tests read and steer it through the Double* functions.

#ifndef TESTS_RNN_BACKENDS_DOUBLES_LEDGER_H_
#define TESTS_RNN_BACKENDS_DOUBLES_LEDGER_H_

#include <cstddef>
#include <string>

#pragma GCC visibility push(default)
extern "C" {

// Clears the log and any planned failure.
void DoubleReset();
// One line per call, then per note, as `name` and `name: note`. It is valid
// until this thread asks again.
const char* DoubleLog();
// Makes call number `index` of the log fail.
void DoubleFailCall(int index);
// The number of objects and context references that have not been released.
int DoubleLiveObjects();
}
#pragma GCC visibility pop

namespace jax_ext::doubles {

inline constexpr int kDevices = 2;

// This thread's current device. As in XLA's threads, there always is one.
int& CurrentDevice();

// Logs a call, and returns whether it is the one that must fail.
bool Enter(const char* function);
void Note(const char* function, const std::string& note);

// Counts as live from construction to destruction.
class Object {
 public:
  Object();
  Object(const Object&) = delete;
  virtual ~Object();
};
bool IsLive(const Object* object);

// A copy to the host lands only when its stream is synchronised.
void EnqueueCopy(void* stream, void* destination, const void* source,
                 size_t bytes);
void Synchronize(void* stream);

// These need kInjected and kBadArgument, the vendor's statuses, in scope.
#define DOUBLE_ENTER() \
  if (::jax_ext::doubles::Enter(__func__)) return kInjected
#define DOUBLE_REQUIRE(condition) \
  DOUBLE_OBEY((condition) ? nullptr : #condition)
#define DOUBLE_OBEY(complaint)                                            \
  if (const char* broken = (complaint)) {                                 \
    ::jax_ext::doubles::Note(__func__, std::string("broken: ") + broken); \
    return kBadArgument;                                                  \
  }

}  // namespace jax_ext::doubles

#endif  // TESTS_RNN_BACKENDS_DOUBLES_LEDGER_H_
