#include "jaxlib_ext/cpu/simd/instruction_sets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "jaxlib_ext/cpu/simd/instruction_sets.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {
int64_t Target() { return HWY_TARGET; }
}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace jax_ext::cpu {
namespace {

HWY_EXPORT(Target);

// Read once, before UseInstructionSet narrows it.
const std::vector<int64_t>& MachineTargets() {
  static const auto* targets =
      new std::vector<int64_t>(hwy::SupportedAndGeneratedTargets());
  return *targets;
}

}  // namespace

std::vector<std::string> InstructionSets() {
  std::vector<std::string> names;
  for (int64_t target : MachineTargets()) {
    names.push_back(hwy::TargetName(target));
  }
  return names;
}

std::string CurrentInstructionSet() {
  return hwy::TargetName(HWY_DYNAMIC_DISPATCH(Target)());
}

bool UseInstructionSet(const std::string& name) {
  for (int64_t target : MachineTargets()) {
    if (name == hwy::TargetName(target)) {
      hwy::SetSupportedTargetsForTest(target);
      return true;
    }
  }
  return false;
}

}  // namespace jax_ext::cpu
#endif  // HWY_ONCE
