"""`rnn.apply`: checks what the user gave, and calls the primitive."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat
from . import dropout as dropout_lib
from . import params as params_lib
from . import primitive
from . import spec as spec_lib
from .params import Architecture
from .params import Params

State = jax.Array | tuple[jax.Array, jax.Array]


def _array(name: str, value: Any) -> Any:
  """Returns `value` as a JAX or NumPy array, without narrowing its dtype."""
  if isinstance(value, jax.Array | np.ndarray):
    return value
  try:
    if any(isinstance(v, jax.core.Tracer) for v in jax.tree.leaves(value)):
      return jnp.asarray(value)
    array = np.asarray(value)
  except (TypeError, ValueError) as error:
    raise TypeError(f"rnn.apply: {name} is not an array: {error}") from None
  if array.dtype.kind in "OSU":
    raise TypeError(f"rnn.apply: {name}={value!r} is not an array.")
  return array


def _float_array(name: str, value: Any) -> jax.Array:
  array = _array(name, value)
  params_lib.check_float("rnn.apply", name, array.dtype)
  return jnp.asarray(array)


def _check_shape(name: str, array: Any, shape: Any, meaning: str) -> None:
  if array.shape != tuple(shape):
    raise ValueError(
      f"rnn.apply: {name} has shape {array.shape}, but must be {meaning} = "
      f"{tuple(shape)}."
    )


def _input(x: Any, sizes: Architecture, axes: str) -> jax.Array:
  x = _float_array("x", x)
  if x.ndim != 3:
    raise ValueError(
      f"rnn.apply: x has shape {x.shape}, but must be [{axes}, features]."
    )
  if x.shape[2] != sizes.input_size:
    raise ValueError(
      f"rnn.apply: x has {x.shape[2]} features, but params expect "
      f"input_size={sizes.input_size}."
    )
  return x


def _state(
  state: Any, sizes: Architecture, batch: Any, dtype: np.dtype
) -> list[jax.Array]:
  """Returns `[h]` or `[h, c]`."""
  lstm = sizes.cell == "lstm"
  count = sizes.num_layers * sizes.directions
  widths = {"h": sizes.output_size} | ({"c": sizes.hidden_size} if lstm else {})
  if state is None:
    return [jnp.zeros((count, batch, n), dtype) for n in widths.values()]
  is_pair = isinstance(state, tuple | list) and len(state) == 2
  if (lstm and not is_pair) or (not lstm and isinstance(state, tuple)):
    raise TypeError(
      f"rnn.apply: state is a {type(state).__name__}, but cell="
      f"{sizes.cell!r} takes {'a pair (h, c)' if lstm else 'one array, h'}."
    )
  arrays = []
  for (name, width), value in zip(widths.items(), state if lstm else [state]):
    arrays.append(_float_array(f"state {name}", value))
    meaning = "[layers * directions, batch, size]"
    _check_shape(f"state {name}", arrays[-1], (count, batch, width), meaning)
  return arrays


def _lengths(lengths: Any, batch: Any, steps: Any) -> jax.Array | None:
  if lengths is None:
    return None
  lengths = _array("lengths", lengths)
  _check_shape("lengths", lengths, [batch], "[batch]")
  if lengths.size != 0 and not jnp.issubdtype(lengths.dtype, jnp.integer):
    raise TypeError(
      f"rnn.apply: lengths has dtype {lengths.dtype}, but must be integers."
    )
  readable = not isinstance(lengths, jax.core.Tracer) and getattr(
    lengths, "is_fully_addressable", True
  )
  if readable and compat.is_constant_dim(steps):
    values = np.asarray(lengths)
    if (bad := np.flatnonzero((values < 0) | (values > steps))).size:
      raise ValueError(
        f"rnn.apply: lengths[{bad[0]}]={values[bad[0]]} is outside "
        f"0..{steps}, the number of steps in x."
      )
  lengths = jnp.asarray(lengths)
  if lengths.dtype.itemsize < 4:  # Too narrow to compare with `steps`.
    lengths = lengths.astype(jnp.int32)
  limit = jnp.asarray(steps, lengths.dtype)
  return jnp.clip(lengths, 0, limit).astype(jnp.int32)


def _flags(name: str, flags: Any, x: jax.Array, axes: str) -> jax.Array | None:
  if flags is None:
    return None
  flags = _array(name, flags)
  _check_shape(name, flags, x.shape[:2], f"[{axes}]")
  return jnp.asarray(flags).astype(bool)


def _is_key(key: Any) -> bool:
  if not hasattr(key, "dtype"):
    return False
  if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
    return key.ndim == 0
  return key.dtype == np.uint32 and key.ndim == 1  # From jax.random.PRNGKey.


def _rate(dropout: Any, key: Any) -> float:
  if not isinstance(dropout, numbers.Real):
    raise TypeError(
      f"rnn.apply: dropout={dropout!r} must be a Python number; under "
      "jax.jit, make it a static argument."
    )
  if not 0 <= float(dropout) <= 1:
    raise ValueError(f"rnn.apply: dropout={dropout} is outside 0..1.")
  if dropout and key is None:
    raise ValueError(f"rnn.apply: dropout={dropout} needs a key, but key=None.")
  if dropout and not _is_key(key):
    raise TypeError(
      f"rnn.apply: key={key!r} is not one random key, as jax.random.key makes."
    )
  return float(dropout)


def _precision(precision: Any) -> Any:
  if precision is None:
    # Read now: the back ends are traced at lowering, outside the user's `with`.
    precision = jax.config.jax_default_matmul_precision
  if isinstance(precision, str):
    precision = jax.lax.DotAlgorithmPreset.__members__.get(precision, precision)
  try:
    if isinstance(precision, tuple | list):
      return tuple(map(jax.lax.Precision, precision))
    if isinstance(precision, jax.lax.DotAlgorithmPreset) or precision is None:
      return precision
    return jax.lax.Precision(precision)
  except ValueError:
    raise ValueError(
      f"rnn.apply: precision={precision!r} is not a jax.lax.Precision or a "
      "name of one, such as 'highest'."
    ) from None


def _weights(params: Params, sizes: Architecture) -> tuple[Any, ...]:
  """Returns the weights by layer and direction, in one dtype."""
  arrays = {name: jnp.asarray(w) for name, w in params.weights.items()}
  dtypes = {w.dtype for w in arrays.values()}
  if len(dtypes) > 1:
    common = spec_lib.compute_dtype(*dtypes)
    arrays = {name: w.astype(common) for name, w in arrays.items()}
  kinds = spec_lib.Weights._fields
  return tuple(
    spec_lib.Weights._make(arrays.get(kind + suffix) for kind in kinds)
    for suffix in sizes.suffixes()
  )


def apply(
  params: Params,
  x: jax.typing.ArrayLike,
  state: State | None = None,
  *,
  lengths: Any = None,
  mask: Any = None,
  reset: Any = None,
  dropout: float = 0.0,
  key: jax.Array | None = None,
  time_major: bool = False,
  precision: jax.lax.PrecisionLike = None,
  implementation: str | None = None,
) -> tuple[jax.Array, Any]:
  """Runs a recurrent network over a batch of sequences.

  >>> params = rnn.init(jax.random.key(0), "lstm", 40, 128)
  >>> y, (h, c) = rnn.apply(params, jnp.ones((8, 100, 40)))

  Below, D is the number of directions. With a projection, `y` and `h` have
  `proj_size` in place of H.

  Args:
    params: From `init` or an importer.
    x: `[B, T, I]`, in float32, float64, bfloat16 or float16. Half types are
      accumulated in float32.
    state: `(h, c)` for an LSTM and `h` otherwise, each `[layers * D, B, H]`.
      None means zeros.
    lengths: `[B]` integers. Steps from there on are skipped: their output and
      gradient are zero, the state passes through, and their input may be NaN.
      Values outside 0..T raise, or are clamped if they are traced.
    mask: `[B, T]`. Steps where it is false are skipped.
    reset: `[B, T]`. True marks an episode boundary just before that step, where
      either direction zeroes its state. It counts on a masked step, but not at
      or past the row's length. Going back, step 0's boundary is not crossed.
    dropout: The probability of dropping each value between two layers.
    key: The random key that dropout draws from.
    time_major: Whether `x`, `y`, `mask` and `reset` have T before B.
    precision: Of the matrix products, as in `jax.lax.dot`. It has no effect on
      the "cpu" back end, which always uses full precision.
    implementation: A back end's name, or None for the fastest.

  Returns:
    `y`, of shape `[B, T, D * H]` and the dtype of `x`, and the final state.
    That has the dtype of `state`, by default that of the arithmetic.
  """
  sizes = params_lib.check_params("rnn.apply", params)
  axes = "time, batch" if time_major else "batch, time"
  x = _input(x, sizes, axes)
  rate = _rate(dropout, key)
  spec = spec_lib.Spec(
    cell=sizes.cell,
    reverse=(False, True) if sizes.bidirectional else (bool(params.reverse),),
    time_major=bool(time_major),
    keep_scale=1 / (1 - rate) if rate < 1 else 0.0,
    precision=_precision(precision),
  )
  batch, steps = spec.batch_and_steps(x)
  weights = _weights(params, sizes)
  dtype = spec_lib.compute_dtype(x.dtype, weights[0].weight_ih.dtype)
  given = _state(state, sizes, batch, dtype)
  keep = None
  if rate and sizes.num_layers > 1:
    width = sizes.directions * sizes.output_size
    shape = (sizes.num_layers - 1, batch, steps, width)
    keep = dropout_lib.keep_mask(key, rate, shape, spec.time_major)
  inputs = spec_lib.Inputs(
    x=x,
    h=given[0].astype(dtype),
    c=given[1].astype(dtype) if sizes.cell == "lstm" else None,
    lengths=_lengths(lengths, batch, steps),
    mask=_flags("mask", mask, x, axes),
    reset=_flags("reset", reset, x, axes),
    keep=keep,
    weights=weights,
  )
  y, *final = primitive.rnn(inputs, spec=spec, implementation=implementation)
  final = [new.astype(old.dtype) for new, old in zip(final, given)]
  return y, tuple(final) if sizes.cell == "lstm" else final[0]
