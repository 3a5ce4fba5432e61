"""The "xla" back end's gradient: plain JAX, with as little as can be in loops.

A step of either loop is one product and the elementwise work after it, since on
a GPU each further operation is a launch. The products that no state waits for
cover all steps at once. The forward pass saves each step's sums and state.
"""

from collections.abc import Sequence
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...lax_utils.kernels import Kernel
from ...lax_utils.kernels import XLA
from .. import reference
from ..reference import affine
from ..reference import only
from ..spec import Inputs
from ..spec import Spec
from ..spec import Weights

Array = jax.Array
sigmoid = jax.nn.sigmoid


class _Record(NamedTuple):
  """What is kept of a step. The fields share an array, so one launch stores it.

  Attributes:
    sums: The gates before their activations. A "gru" has its candidate's part
      from the input first, and that from the state last.
    h, c: The state after the step.
  """

  sums: Array
  h: Array
  c: Array | None


def _activate(cell: str, sums: Array, state: Any) -> Any:
  """Returns the new state, short of a projection."""
  h, c = state
  if cell == "lstm":
    i, f, g, o = jnp.split(sums, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c
  if cell in ("tanh", "relu"):
    return (jnp.tanh if cell == "tanh" else jax.nn.relu)(sums), None
  if cell == "gru":
    n, r, z, from_h = jnp.split(sums, 4, -1)
    n += sigmoid(r) * from_h
  else:
    _, z, n = jnp.split(sums, 3, -1)
  return (1 - sigmoid(z)) * jnp.tanh(n) + sigmoid(z) * h, None


def _reset(sums: Array, h: Array) -> Array:
  return sigmoid(sums[..., : h.shape[-1]]) * h


def _choose(flags: Array | None, new: Any, old: Any) -> Any:
  if flags is None:
    return new
  return jax.tree.map(lambda a, b: jnp.where(flags[..., None], a, b), new, old)


def _fenced(step: Array) -> Array:
  """Keeps XLA's CPU compiler from fusing a step's slicing into the gates.

  Fused, they would not be vectorised.
  """
  return jax.lax.platform_dependent(
    step, cpu=jax.lax.optimization_barrier, default=lambda x: x
  )


def _extend(x: Array, edge: Any, *, at_end: bool) -> tuple[Array, Array]:
  """Shifts `x` by a step to make room for `edge`, and returns what left."""
  edge = jnp.broadcast_to(edge, (1, *x.shape[1:])).astype(x.dtype)
  if at_end:
    longer = jnp.concatenate([x, edge])
    return longer[1:], longer[0]
  longer = jnp.concatenate([edge, x])
  return longer[:-1], longer[-1]


class _Direction:
  """One direction of one layer. Arrays are time-major."""

  def __init__(
    self,
    w: Weights,
    valid: Array | None,
    carried: Array | None,
    reverse: bool,
    spec: Spec,
  ) -> None:
    self._w, self._valid, self._reverse, self._spec = w, valid, reverse, spec
    if reverse and carried is not None:
      # Going back, a step's boundary is crossed on the way to the next one.
      carried, _ = _extend(carried, True, at_end=True)
    self._carried = carried
    # The rows of `weight_hh` that multiply h itself.
    rows = len(w.weight_hh)
    self._main = rows // 3 * 2 if spec.cell == "gru_reset_before" else rows

  def _times(self, x: Array, matrix: Array) -> Array:
    return jnp.matmul(x, matrix, precision=self._spec.precision)

  def _outer(self, wide: Array, narrow: Array) -> Array:
    """Sums the outer products over steps and rows."""
    # The narrow one goes left, since XLA copies that operand on CPU.
    axes = ((0, 1), (0, 1)), ((), ())
    return jax.lax.dot_general(narrow, wide, axes, self._spec.precision).T

  def _fields(self, records: Array) -> _Record:
    (rows, width), cell = self._w.weight_hh.shape, self._spec.cell
    end = rows + width * (cell == "gru")
    sums, h, c = jnp.split(records, [end, end + width], -1)
    return _Record(sums, h, c if cell == "lstm" else None)

  def _sums(self, from_x: Array, from_h: Array, h: Array, last: Array) -> Array:
    """`last` holds the columns that do not multiply h itself."""
    w, main = self._w, self._main
    if w.bias_hh is not None:
      from_h += jnp.broadcast_to(w.bias_hh[:main], from_h.shape)
    if self._spec.cell == "gru":
      x_r, x_z, x_n = jnp.split(from_x, 3, -1)
      h_r, h_z, h_n = jnp.split(from_h, 3, -1)
      return jnp.concatenate([x_n, x_r + h_r, x_z + h_z, h_n], -1)
    sums = from_x[:, :main] + from_h
    if main == len(w.weight_hh):
      return sums
    candidate = from_x[:, main:] + self._times(_reset(sums, h), last)
    if w.bias_hh is not None:
      candidate += jnp.broadcast_to(w.bias_hh[main:], candidate.shape)
    return jnp.concatenate([sums, candidate], -1)

  def forward(self, x: Array, state: Any) -> tuple[Any, Array]:
    """Returns the final state, and the steps' records."""
    w = self._w
    first, last = jnp.split(w.weight_hh.T, [self._main], 1)

    def advance(state: Any, step: Any) -> tuple[Any, Array]:
      from_x, valid, carried = step
      # Zeroing rows before the product would be a launch of its own.
      state, from_h = only(carried, (state, self._times(state[0], first)))
      from_h, h = only(valid, (from_h, state[0]))
      sums = self._sums(from_x, from_h, h, last)
      h, c = _activate(self._spec.cell, sums, state)
      if w.weight_hr is not None:
        h = affine(h, w.weight_hr, None, self._spec)
      state = _choose(valid, (h, c), state)
      return state, jnp.concatenate(jax.tree.leaves((sums, state)), -1)

    from_x = affine(only(self._valid, x), w.weight_ih, w.bias_ih, self._spec)
    steps = from_x, self._valid, self._carried
    return jax.lax.scan(advance, state, steps, reverse=self._reverse)

  def y(self, records: Array) -> Array:
    return only(self._valid, self._fields(records).h)

  def _from_h(self, d_sums: Array) -> Array:
    """Returns the part of the sums' gradient that is `h @ weight_hh.T`'s."""
    if self._spec.cell == "gru":
      return d_sums[..., -self._main :]
    return d_sums[..., : self._main]

  def _d_state(self, carry: Any, carried: Array | None) -> Any:
    """Returns the gradient of the state before the step that gave `carry`."""
    d_from_h, (direct, dc) = carry
    through = self._times(d_from_h, self._w.weight_hh[: self._main])
    return only(carried, (through + direct, dc))

  def _retreat(self, carry: Any, step: Any) -> tuple[Any, Any]:
    """Begins with the last step's product, so that all else fuses after it."""
    w, (record, before, dy, valid, carried) = self._w, step
    sums, d_state = (
      self._fields(_fenced(record)).sums,
      self._d_state(carry, carried),
    )
    dh, dc = only(valid, (d_state[0] + dy, d_state[1]))
    d_inner = dh if w.weight_hr is None else self._times(dh, w.weight_hr)
    activate = functools.partial(_activate, self._spec.cell)
    d_sums, (direct, dc) = jax.vjp(activate, sums, before)[1]((d_inner, dc))
    if self._main < len(w.weight_hh):
      inner = self._times(d_sums[:, self._main :], w.weight_hh[self._main :])
      d_reset, more = jax.vjp(_reset, sums, before[0])[1](inner)
      d_sums, direct = d_sums + d_reset, direct + more
    carry = self._from_h(d_sums), _choose(valid, (direct, dc), d_state)
    return carry, (d_sums, None if w.weight_hr is None else dh)

  def backward(
    self, x: Array, state: Any, records: Array, d_final: Any, dy: Array
  ) -> tuple[Weights, Array, Any]:
    """Returns the gradients of the weights, x and the initial state."""
    w, valid, saved = self._w, self._valid, self._fields(records)
    before = jax.tree.map(
      lambda after, first: _extend(after, first, at_end=self._reverse)[0],
      (saved.h, saved.c),
      state,
    )
    before = only(valid, only(self._carried, before))
    carried_on, carried_in = None, None
    if self._carried is not None:
      carried_on, carried_in = _extend(
        self._carried, True, at_end=not self._reverse
      )
    # Inside `shard_map`, these zeros vary over the same axes as the state.
    zeros = jnp.zeros_like(d_final[0], shape=(dy.shape[1], self._main))
    carry, (d_sums, dh) = jax.lax.scan(
      self._retreat,
      (zeros, d_final),
      (records, before, dy, valid, carried_on),
      reverse=not self._reverse,
    )
    d_from_x, weight_ih = d_sums[..., : len(w.weight_ih)], w.weight_ih
    # In a "gru", `d_from_x` has the candidate first, and `weight_ih` last.
    shift = saved.h.shape[-1] * (self._spec.cell == "gru")
    d_from_h = self._from_h(d_sums)
    d_hh, totals = self._outer(d_from_h, before[0]), d_sums.sum((0, 1))
    if self._main < len(w.weight_hh):
      reset = _reset(saved.sums, before[0])
      d_last = self._outer(d_sums[..., self._main :], reset)
      d_hh = jnp.concatenate([d_hh, d_last])
    d_hr = None
    if w.weight_hr is not None:
      d_hr = self._outer(dh, _activate("lstm", saved.sums, before)[0])
    rows, biased = len(weight_ih), w.bias_ih is not None
    d_w = Weights(
      jnp.roll(self._outer(d_from_x, only(valid, x)), -shift, 0),
      d_hh,
      jnp.roll(totals[:rows], -shift) if biased else None,
      totals[-rows:] if biased else None,
      d_hr,
    )
    dx = self._times(d_from_x, jnp.roll(weight_ih, shift, 0))
    return d_w, only(valid, dx), self._d_state(carry, carried_in)


def _save(inputs: Inputs, *, spec: Spec) -> tuple[Any, list[Array]]:
  kept = []

  def run(w: Weights, x: Array, state: Any, *steps: Any) -> Any:
    direction = _Direction(w, *steps)
    final, records = direction.forward(x, state)
    kept.append(records)
    return final, direction.y(records)

  return reference.stack(inputs, spec, run), kept


def _backward(
  kept: Sequence[Array],
  operands: tuple[Inputs],
  cotangents: Any,
  wanted: Any,
  *,
  spec: Spec,
) -> tuple[Inputs]:
  """Differentiates the stack, with each direction replayed from `kept`."""
  del wanted  # XLA drops what nothing reads.
  (inputs,), queue = operands, iter(kept)

  def replay(w: Weights, x: Array, state: Any, *steps: Any) -> Any:
    flags, static = steps[:2], steps[2:]

    def forward(*args: Any) -> Any:
      w, _, state, records, flags = args
      # The stack only returns the final state, so any will do.
      return (state, _Direction(w, *flags, *static).y(records)), args

    def backward(args: Any, cotangents: Any) -> Any:
      w, x, state, records, flags = args
      direction = _Direction(w, *flags, *static)
      return *direction.backward(x, state, records, *cotangents), None, None

    call = jax.custom_vjp(lambda *args: forward(*args)[0])
    call.defvjp(forward, backward)
    return call(w, x, state, next(queue), flags)

  network = functools.partial(reference.stack, spec=spec, direction=replay)
  return (reference.gradients(inputs, cotangents, network),)


KERNEL = Kernel(
  XLA,
  platform=None,
  forward=reference.rnn,
  save=_save,
  backward=_backward,
  residual_sharding=lambda inputs, spec: ", ".join(
    ["_ b _"] * len(inputs.weights)
  ),
)
