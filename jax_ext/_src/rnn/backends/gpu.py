"""The "cudnn" and "miopen" back ends.

The library runs stacks of layers. Around those calls, plain JAX does what it
lacks: layouts, casts, running in reverse, empty rows and our dropout.
"""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...lax_utils.kernels import allowed_names
from ...lax_utils.kernels import Kernel
from .. import layout
from .. import reference
from ..spec import GATES
from ..spec import Inputs
from ..spec import Spec
from .vendor import CELLS
from .vendor import Problem
from .vendor import Vendor
from .vendor_stack import Operands
from .vendor_stack import Saved
from .vendor_stack import Stack
from .vendor_stack import zero_padding

# The names of the precisions that ask for no more bits than TF32 has.
_TF32_SUFFICES = frozenset(
  "DEFAULT HIGH TF32_TF32_F32 F16_F16_F16 F16_F16_F32 "
  "BF16_BF16_BF16 BF16_BF16_F32".split()
)

# On an H100, cuDNN beats XLA only where a step's product takes longer than its
# launches: from this state size, and this batch times its square.
_MIN_SIZE, _MIN_PRODUCT, _MIN_STEPS = 512, 1 << 27, 16


def _allows_tf32(precision: Any) -> bool:
  if precision is None:
    return True
  each = precision if isinstance(precision, tuple) else (precision,)
  return {p.name for p in each} <= _TF32_SUFFICES


def _problems(
  inputs: Inputs, spec: Spec, dtype: np.dtype, training: bool
) -> list[Problem]:
  """Returns one problem, or one per layer if dropout acts between them."""
  first, directions = inputs.weights[0], len(spec.reverse)
  batch, steps = spec.batch_and_steps(inputs.x)
  layers = len(inputs.weights) // directions
  per_call = layers if inputs.keep is None else 1
  return [
    Problem(
      cell=spec.cell,
      dtype=dtype,
      steps=steps,
      batch=batch,
      input_size=weights.weight_ih.shape[1],
      hidden_size=first.weight_hh.shape[0] // GATES[spec.cell],
      proj_size=0 if first.weight_hr is None else first.weight_hr.shape[0],
      num_layers=per_call,
      bidirectional=directions == 2,
      has_bias=first.bias_ih is not None,
      has_lengths=inputs.lengths is not None,
      allow_tf32=_allows_tf32(spec.precision),
      training=training,
    )
    for weights in inputs.weights[:: per_call * directions]
  ]


def _stacks(
  vendor: Vendor, inputs: Inputs, spec: Spec, training: bool
) -> list[Stack]:
  """Returns the calls, or raises NotImplementedError if it refuses."""

  def check(dtype: np.dtype) -> np.dtype:
    # Both modes, so that training and inference compute in the same type.
    for mode in (False, True):
      for problem in _problems(inputs, spec, dtype, mode):
        vendor.plan(problem)
    return dtype

  if 0 in inputs.x.shape:
    return []
  # Half types run as they are if x and the weights agree and the library has
  # the type. The library then keeps the state in it too.
  shared = inputs.x.dtype == inputs.weights[0].weight_ih.dtype
  try:
    dtype = check(inputs.x.dtype if shared else inputs.h.dtype)
  except NotImplementedError:
    dtype = check(inputs.h.dtype)
  return [Stack(vendor, p) for p in _problems(inputs, spec, dtype, training)]


def _lacks(inputs: Inputs, spec: Spec) -> str | None:
  if layout.is_packed(inputs):
    return "the weights are packed for a CPU"
  if spec.cell not in CELLS:
    return f"the library has no cell {spec.cell!r}"
  for name in ("mask", "reset"):
    if getattr(inputs, name) is not None:
      return f"the library has no {name}; of the ways to skip, it has lengths"
  return None


def _declines(vendor: Vendor, inputs: Inputs, *, spec: Spec) -> str | None:
  if reason := _lacks(inputs, spec) or vendor.unavailable():
    return reason
  try:
    _stacks(vendor, inputs, spec, training=False)
  except NotImplementedError as refusal:
    return str(refusal)
  return None


def _is_slower(inputs: Inputs, spec: Spec) -> str | None:
  if inputs.lengths is not None:
    return "with lengths the library waits for the host, so XLA is faster"
  batch, steps = spec.batch_and_steps(inputs.x)
  size = inputs.h.shape[-1]
  if size < _MIN_SIZE or batch * size**2 < _MIN_PRODUCT or steps < _MIN_STEPS:
    return "XLA is as fast, unless the layers and the batch are large"
  return None


def _declines_default(
  vendor: Vendor, inputs: Inputs, *, spec: Spec, mapped: bool
) -> str | None:
  """Keeps a library from calls on which it differs, or is slower than XLA."""
  dtype = inputs.x.dtype
  if dtype.itemsize == 2 and dtype == inputs.weights[0].weight_ih.dtype:
    return f"the library would keep the state in {dtype}, and not in float32"
  if mapped:
    return "under vmap the library would run in a loop, or past its limits"
  if vendor.automatic and vendor.name not in allowed_names():
    return _lacks(inputs, spec) or _is_slower(inputs, spec)
  return _lacks(inputs, spec)


def _reverse_rows(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
  """Reverses each row of time-major `x` up to its length. Its own inverse."""
  if lengths is None:
    return jnp.flip(x, 0)
  step, row = jnp.indices(x.shape[:2], jnp.int32)
  source = jnp.where(step < lengths[None], lengths[None] - 1 - step, step)
  return x.at[source, row].get(mode="promise_in_bounds", unique_indices=True)


def _network(
  inputs: Inputs,
  spec: Spec,
  stacks: Sequence[Stack],
  run: Callable[[int, Operands], Any],
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
  """Computes the op. `run(i, operands)` gives stack i's `(y, h, c)`."""
  lengths, count = inputs.lengths, len(spec.reverse)
  if not stacks:
    shape = (*inputs.x.shape[:2], count * inputs.h.shape[2])
    return jnp.zeros(shape, inputs.x.dtype), inputs.h, inputs.c

  def swap(x: jax.Array) -> jax.Array:
    return x if spec.time_major else jnp.swapaxes(x, 0, 1)

  def orient(x: jax.Array) -> jax.Array:
    return _reverse_rows(x, lengths) if spec.reverse == (True,) else x

  def trim(x: jax.Array) -> jax.Array:
    return x if lengths is None else zero_padding(x, lengths)

  def unless_empty(state: jax.Array, other: Any) -> jax.Array:
    if lengths is None:
      return state
    return jnp.where(lengths[None, :, None] > 0, state, other)

  # An empty row runs for one step, on zeros, and its results are dropped.
  problem = stacks[0].problem
  run_lengths = jnp.full(problem.batch, problem.steps, jnp.int32)
  if lengths is not None:
    run_lengths = jnp.maximum(lengths, 1)
  initial = inputs.h, inputs.h[..., :0] if inputs.c is None else inputs.c
  x, finals = orient(trim(swap(inputs.x))), []
  count *= problem.num_layers
  for i, stack in enumerate(stacks):
    if inputs.keep is not None and i:
      scaled = x.astype(inputs.h.dtype) * spec.keep_scale
      x = jnp.where(orient(swap(inputs.keep[i - 1])), scaled, 0)
    part = slice(i * count, (i + 1) * count)
    h, c = (unless_empty(s[part], 0).astype(problem.dtype) for s in initial)
    weights = stack.pack(inputs.weights[part])
    x = x.astype(problem.dtype)
    x, *final = run(i, Operands(run_lengths, x, h, c, weights))
    finals.append(final)
  h, c = (
    unless_empty(jnp.concatenate(parts).astype(old.dtype), old)
    for parts, old in zip(zip(*finals), initial)
  )
  y = swap(orient(trim(x))).astype(inputs.x.dtype)
  return y, h, None if inputs.c is None else c


def _run(
  vendor: Vendor, inputs: Inputs, *, spec: Spec, training: bool
) -> tuple[Any, list[Saved]]:
  stacks, saved = _stacks(vendor, inputs, spec, training), []

  def run(i: int, operands: Operands) -> Any:
    results, kept = stacks[i].forward(operands)
    saved.append(kept)
    return results

  return _network(inputs, spec, stacks, run), saved


def _backward(
  vendor: Vendor,
  saved: Sequence[Saved],
  operands: tuple[Inputs],
  cotangents: Any,
  wanted: tuple[Inputs],
  *,
  spec: Spec,
) -> tuple[Inputs]:
  """Differentiates `_network`, replaying the library's calls from `saved`."""
  (inputs,) = operands
  stacks = _stacks(vendor, inputs, spec, training=True)
  want_weights = any(jax.tree.leaves(wanted[0].weights))

  def replay(i: int, operands: Operands) -> Any:
    def forward(kept: Saved, operands: Operands) -> Any:
      # Nothing after the call is nonlinear in the final state, so any will do.
      return (kept.y, operands.h, operands.c), (operands, kept)

    def backward(residuals: Any, cotangents: Any) -> Any:
      operands, kept = residuals
      gradients = stacks[i].backward(operands, kept, cotangents, want_weights)
      return None, Operands(*gradients)

    call = jax.custom_vjp(lambda *args: forward(*args)[0])
    call.defvjp(forward, backward)
    return call(saved[i], operands)

  network = functools.partial(_network, spec=spec, stacks=stacks, run=replay)
  return (reference.gradients(inputs, cotangents, network),)


def kernel(vendor: Vendor) -> Kernel:
  """Returns the back end that runs on `vendor`'s library."""
  run = functools.partial(_run, vendor)
  return Kernel(
    vendor.name,
    platform=vendor.platform,
    forward=lambda inputs, spec: run(inputs, spec=spec, training=False)[0],
    save=functools.partial(run, training=True),
    backward=functools.partial(_backward, vendor),
    declines=functools.partial(_declines, vendor),
    declines_default=functools.partial(_declines_default, vendor),
    automatic=vendor.automatic,
  )
