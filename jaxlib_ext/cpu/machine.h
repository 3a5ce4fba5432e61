// What the system says about the cores and caches that this process has.

#ifndef JAXLIB_EXT_CPU_MACHINE_H_
#define JAXLIB_EXT_CPU_MACHINE_H_

#include <cstdint>
#include <optional>
#include <string>

namespace jax_ext::cpu {

// The number of cores that this process may run on and keep busy.
int AvailableCores();

// The cores' worth of time that its control groups allow, rounded up, if they
// set a limit. `root` stands before each path.
std::optional<int> CpuQuota(const std::string& root = "");

struct CacheSizes {
  int64_t l2_bytes;
  int64_t l3_bytes;
};

// Read once.
const CacheSizes& MachineCaches();

}  // namespace jax_ext::cpu

#endif  // JAXLIB_EXT_CPU_MACHINE_H_
