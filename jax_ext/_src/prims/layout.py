"""Physical layouts, named by strides."""

from collections.abc import Sequence

import jax
from jax.experimental import layout
from jax.typing import ArrayLike

from . import arguments


def force_stride_order(x: ArrayLike, strides: Sequence[int]) -> jax.Array:
  """Returns `x`, laid out in memory in the order of `strides`.

  Nothing is copied if `x` has that layout already.

  >>> prims.force_stride_order(nchw, (h * w * c, 1, w * c, c))  # Channels last.

  Args:
    x: Any array.
    strides: One per axis. Only their order counts: the axis with the least is
      contiguous, and axes with equal strides keep their own order.
  """
  op = "prims.force_stride_order"
  x = arguments.as_array(op, "x", x)
  steps = arguments.as_ints(op, "strides", strides)
  if len(steps) != x.ndim or any(step < 0 for step in steps):
    raise ValueError(
      f"{op}: strides={strides} must have one non-negative entry for each "
      f"axis of x, which has shape {x.shape}."
    )
  order = tuple(sorted(range(x.ndim), key=lambda axis: -steps[axis]))
  if isinstance(x, jax.core.Tracer):
    x = jax.device_put(x)  # Under an eager `vmap` it may hold a NumPy array.
  elif x.format.layout.major_to_minor == order:  # type: ignore[attr-defined]
    return x
  return layout.with_layout_constraint(x, layout.Layout(order))
