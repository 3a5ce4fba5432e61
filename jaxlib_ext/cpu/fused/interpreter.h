// Runs a stage of a plan tile by tile, on several threads.

#ifndef JAXLIB_EXT_CPU_FUSED_INTERPRETER_H_
#define JAXLIB_EXT_CPU_FUSED_INTERPRETER_H_

#include "jaxlib_ext/cpu/fused/ops.h"
#include "jaxlib_ext/cpu/fused/plan.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::cpu::fused {

// Returns false if there is no memory for the tiles. The work is cut up by the
// stage's shape alone, so results do not depend on the number of threads.
bool Run(const Stage& stage, const OpTable& ops, Team& team);

}  // namespace jax_ext::cpu::fused

#endif  // JAXLIB_EXT_CPU_FUSED_INTERPRETER_H_
