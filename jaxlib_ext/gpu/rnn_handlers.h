// The FFI handlers of the vendors' RNNs. They run on the installed RnnEngine.
//
// The attributes are the fields of RnnProblem. With L layers, D directions and
// P the projection's size or else H:
//
//   lengths  int32[B], in 1..T      x  [T, B, I]       y  [T, B, D * P]
//   h  [L * D, B, P]                c  [L * D, B, H], or [L * D, B, 0]
//   weights  1-D, as RnnPlan says   workspace, reserve  uint8, 1-D

#ifndef JAXLIB_EXT_GPU_RNN_HANDLERS_H_
#define JAXLIB_EXT_GPU_RNN_HANDLERS_H_

#include "xla/ffi/api/ffi.h"

namespace jax_ext::gpu {

// (lengths, x, h, c, weights) -> (y, h, c, reserve, workspace)
XLA_FFI_DECLARE_HANDLER_SYMBOL(VendorRnnForward);

// (lengths, x, h, c, weights, y, dy, dh, dc, reserve)
//     -> (dx, dh, dc, dweights, reserve, workspace)
// The libraries overwrite `reserve`, so its result must alias its operand.
// `dweights` is empty if it is not wanted.
XLA_FFI_DECLARE_HANDLER_SYMBOL(VendorRnnBackward);

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_RNN_HANDLERS_H_
