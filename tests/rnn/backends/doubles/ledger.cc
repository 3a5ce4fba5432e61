#include "tests/rnn/backends/doubles/ledger.h"

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace jax_ext::doubles {
namespace {

struct Copy {
  void* destination;
  const void* source;
  size_t bytes;
};

struct Ledger {
  std::mutex mutex;
  std::string log;
  int calls = 0;
  int failing = -1;
  std::set<const Object*> live;
};

Ledger& ledger = *new Ledger;

// Per thread, since several threads may stand in for one stream here.
thread_local std::map<void*, std::vector<Copy>> pending;

}  // namespace

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

bool Enter(const char* function) {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  ledger.log += std::string(function) + "\n";
  const bool fails = ledger.calls++ == ledger.failing;
  if (fails) pending.clear();  // A stream that has failed drops its work.
  return fails;
}

void Note(const char* function, const std::string& note) {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  ledger.log += std::string(function) + ": " + note + "\n";
}

Object::Object() {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  ledger.live.insert(this);
}

Object::~Object() {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  ledger.live.erase(this);
}

bool IsLive(const Object* object) {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  return ledger.live.count(object);
}

void EnqueueCopy(void* stream, void* destination, const void* source,
                 size_t bytes) {
  pending[stream].push_back({destination, source, bytes});
}

void Synchronize(void* stream) {
  for (const Copy& copy : pending[stream]) {
    std::memcpy(copy.destination, copy.source, copy.bytes);
  }
  pending.erase(stream);
}

}  // namespace jax_ext::doubles

using jax_ext::doubles::ledger;

void DoubleReset() {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  ledger.log.clear();
  ledger.calls = 0;
  ledger.failing = -1;
}

const char* DoubleLog() {
  thread_local std::string copy;
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  return (copy = ledger.log).c_str();
}

void DoubleFailCall(int index) {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  ledger.failing = index;
}

int DoubleLiveObjects() {
  const std::lock_guard<std::mutex> lock(ledger.mutex);
  return ledger.live.size();
}
