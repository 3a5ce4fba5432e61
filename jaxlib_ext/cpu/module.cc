// The Python module jaxlib_ext.cpu._cpu. Handlers register themselves.

#include "jaxlib_ext/common/bind_handlers.h"
#include "jaxlib_ext/cpu/generated/code.h"
#include "jaxlib_ext/cpu/generated/guard_pages.h"
#include "jaxlib_ext/cpu/generated/level.h"
#include "jaxlib_ext/cpu/machine.h"
#include "jaxlib_ext/cpu/memory.h"
#include "jaxlib_ext/cpu/rnn/record.h"
#include "jaxlib_ext/cpu/simd/gemm.h"
#include "jaxlib_ext/cpu/simd/instruction_sets.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace jax_ext::cpu {

PYBIND11_MODULE(_cpu, module) {
  BindHandlers(module);
  module.def("instruction_sets", &InstructionSets);
  module.def("instruction_set", &CurrentInstructionSet);
  module.def("use_instruction_set", &UseInstructionSet);
  module.def("available_cores", &AvailableCores);
  module.def("packed_layout", [](bool is_double) {
    return std::pair(is_double ? VectorLanes<double>() : VectorLanes<float>(),
                     MaxBlockDepth());
  });
  module.def("take_peak_scratch_bytes", &TakePeakScratchBytes);
  module.def("instruction_set_to_generate",
             [] { return generated::NameOf(generated::UsableLevel()); });
  module.def("loaded_kernels", &generated::LoadedKernels);
  module.def("use_guard_pages", &generated::UseGuardPages);
  module.def("rnn_saved_width",
             [](int cell, int64_t hidden, int64_t projection) {
               rnn::Shape shape;
               shape.cell = static_cast<rnn::Cell>(cell);
               shape.hidden = hidden;
               shape.projection = projection;
               return rnn::Record(shape).saved_width;
             });
}

}  // namespace jax_ext::cpu
