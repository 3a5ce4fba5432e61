"""The "cpu" back end: calls the kernels in jaxlib_ext/cpu/rnn."""

from typing import Any

import jax
import numpy as np

from ... import native
from ...lax_utils.kernels import Kernel
from ..spec import GATES
from ..spec import Inputs
from ..spec import Spec
from ..spec import types_of


def _call(
  target: str,
  results: Any,
  inputs: Inputs,
  spec: Spec,
  *operands: Any,
  **attributes: Any,
) -> Any:
  """Calls a handler. Absent arrays are left out, and attributes say which."""
  types, tree = jax.tree.flatten(results)
  first = inputs.weights[0]
  options = dict(
    cell=np.int32(list(GATES).index(spec.cell)),
    layers=np.int64(len(inputs.weights) // len(spec.reverse)),
    bidirectional=len(spec.reverse) == 2,
    reverse=spec.reverse[0],
    time_major=spec.time_major,
    has_bias=first.bias_ih is not None,
    has_projection=first.weight_hr is not None,
    has_lengths=inputs.lengths is not None,
    has_mask=inputs.mask is not None,
    has_reset=inputs.reset is not None,
    has_keep=inputs.keep is not None,
    keep_scale=np.float64(spec.keep_scale),
  )
  flat = jax.ffi.ffi_call(target, types)(
    *jax.tree.leaves((inputs, operands)), options=options, **attributes
  )
  return jax.tree.unflatten(tree, flat)


def _result_types(inputs: Inputs, spec: Spec) -> tuple[Any, ...]:
  shape = (*inputs.x.shape[:2], len(spec.reverse) * inputs.h.shape[2])
  y = jax.ShapeDtypeStruct(shape, inputs.x.dtype)
  return y, types_of(inputs.h), types_of(inputs.c)


def _forward(inputs: Inputs, *, spec: Spec) -> Any:
  return _call("jax_ext_rnn_forward", _result_types(inputs, spec), inputs, spec)


def _save(inputs: Inputs, *, spec: Spec) -> Any:
  """Also returns one record per step, as cpu/rnn/record.h lays it out."""
  batch, steps = spec.batch_and_steps(inputs.x)
  first = inputs.weights[0]
  hidden = first.weight_hh.shape[0] // GATES[spec.cell]
  width = native.module("cpu").rnn_saved_width(
    list(GATES).index(spec.cell),
    hidden,
    0 if first.weight_hr is None else first.weight_hr.shape[0],
  )
  shape = (len(inputs.weights), steps, batch, width)
  records = jax.ShapeDtypeStruct(shape, inputs.h.dtype)
  results = _result_types(inputs, spec), records
  return _call("jax_ext_rnn_forward", results, inputs, spec)


def _backward(
  records: jax.Array,
  operands: tuple[Inputs],
  cotangents: Any,
  wanted: tuple[Inputs],
  *,
  spec: Spec,
) -> tuple[Inputs]:
  (inputs,) = operands
  want_x = bool(wanted[0].x)
  want_weights = any(jax.tree.leaves(wanted[0].weights))
  x, h, c, weights = _call(
    "jax_ext_rnn_backward",
    types_of(
      (
        inputs.x if want_x else None,
        inputs.h,
        inputs.c,
        inputs.weights if want_weights else None,
      )
    ),
    inputs,
    spec,
    records,
    cotangents,
    want_x=want_x,
    want_weights=want_weights,
  )
  nothing = jax.tree.map(lambda _: None, inputs)
  return (nothing._replace(x=x, h=h, c=c, weights=weights or nothing.weights),)


KERNEL = Kernel(
  "cpu",
  platform="cpu",
  forward=_forward,
  save=_save,
  backward=_backward,
  residual_sharding="_ _ b _",
  declines=lambda inputs, spec: native.unavailable("cpu"),
)
