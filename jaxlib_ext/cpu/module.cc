// The Python module jaxlib_ext.cpu._cpu. Handlers register themselves.

#include "jaxlib_ext/common/bind_handlers.h"
#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace jax_ext::cpu {

PYBIND11_MODULE(_cpu, module) {
  BindHandlers(module);
  module.def("instruction_sets", &InstructionSets);
  module.def("instruction_set", &CurrentInstructionSet);
  module.def("use_instruction_set", &UseInstructionSet);
  module.def("take_peak_scratch_bytes", &TakePeakScratchBytes);
}

}  // namespace jax_ext::cpu
