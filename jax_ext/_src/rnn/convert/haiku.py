"""From the params of Haiku's recurrent cores, without importing Haiku."""

from collections.abc import Mapping
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..params import Params
from . import common

_CALLER = "rnn.from_haiku"
# The name that Haiku gives each core, by the names that it may be asked for.
_CORES = {
  **dict.fromkeys(["lstm", "LSTM"], "lstm"),
  **dict.fromkeys(["gru", "gru_reset_before", "GRU"], "gru"),
  **dict.fromkeys(["relu", "vanilla_rnn", "VanillaRNN"], "vanilla_rnn"),
}
# Each core's arrays, by their paths below it. The first marks such a core.
_ARRAYS = {
  "lstm": ("linear/w", "linear/b"),
  "gru": ("w_h", "w_i", "b"),
  "vanilla_rnn": ("linear_1/w", "linear/w", "linear/b", "linear_1/b"),
}
_OPTIONAL = "linear_1/b"


def _core(cell: Any) -> str:
  name = cell
  if not isinstance(cell, str):
    cls = cell if isinstance(cell, type) else type(cell)
    name = cls.__name__ if cls.__module__.startswith("haiku") else None
  if name not in _CORES:
    raise ValueError(
      f"{_CALLER}: cell={cell!r} must be 'lstm', 'gru' or 'relu', for hk.LSTM, "
      "hk.GRU and hk.VanillaRNN."
    )
  return _CORES[name]


def _arrays_of(
  entries: Mapping[str, Any], core: str, prefix: str | None
) -> dict[str, Any]:
  """Returns the arrays below the one module that is such a core."""
  mark = _ARRAYS[core][0]
  found = [
    key.removesuffix(mark).rstrip("/")
    for key in entries
    if f"/{key}".endswith(f"/{mark}")
  ]
  named = [x for x in found if re.search(rf"(^|/){core}(_\d+)?$", x)]
  # Any module may have a `linear`, but only a GRU has a `w_h`.
  likely = found if core == "gru" else named or found
  chosen = likely if prefix is None else [prefix.rstrip("/")]
  if len(chosen) != 1 or chosen[0] not in found:
    raise ValueError(
      f"{_CALLER}: prefix={prefix!r} must pick one {core}. The modules that "
      f"have a {mark} are {found}, and the first names are {list(entries)[:5]}."
    )
  start = chosen[0] and f"{chosen[0]}/"
  arrays = {
    key.removeprefix(start): value
    for key, value in entries.items()
    if key.startswith(start)
  }
  known = set(_ARRAYS[core])
  if wrong := (arrays.keys() - known) | (known - arrays.keys() - {_OPTIONAL}):
    raise ValueError(
      f"{_CALLER}: {chosen[0]!r} differs from Haiku's own {core} in "
      f"{sorted(wrong)}."
    )
  return arrays


def _check(name: str, array: Any, gates: int, rank: int) -> None:
  if np.ndim(array) != rank or not array.shape[-1] or array.shape[-1] % gates:
    raise ValueError(
      f"{_CALLER}: {name} has shape {np.shape(array)}, but needs {rank} axes, "
      f"with {gates} gates along the last."
    )


def _from_lstm(w: Any, b: Any) -> common.Direction:
  """Haiku's gates are i, g, f, o, and it adds 1 to f."""

  def reordered(array: Any, forget: float) -> Any:
    i, g, f, o = jnp.split(array, 4, -1)
    return jnp.concatenate([i, f + forget, g, o], -1)

  matrix, size = reordered(w, 0).T, w.shape[1] // 4
  # In a bias of its own, the 1 costs no rounding.
  ones = reordered(jnp.zeros_like(b), 1)
  return {
    "weight_ih": matrix[:, :-size],
    "weight_hh": matrix[:, -size:],
    "bias_ih": reordered(b, 0),
    "bias_hh": ones,
  }


def _from_gru(w_h: Any, w_i: Any, b: Any) -> common.Direction:
  """Haiku's gates are z, r, n, and its z is one minus ours."""

  def reordered(array: Any) -> Any:
    z, r, n = jnp.split(array, 3, -1)
    return jnp.concatenate([r, -z, n], -1).T

  return {
    "weight_ih": reordered(w_i),
    "weight_hh": reordered(w_h),
    "bias_ih": reordered(b),
  }


def from_haiku(
  params: Mapping[str, Any], cell: Any, *, prefix: str | None = None
) -> Params:
  """Returns the weights of an `hk.LSTM`, `hk.GRU` or `hk.VanillaRNN`.

  It can be traced, and gradients reach `params`. Haiku's GRU is our
  "gru_reset_before", and its `LSTMState(hidden, cell)` is our `(h, c)`.

  >>> y, (h, c) = rnn.apply(rnn.from_haiku(params, "lstm"), x)

  Args:
    params: What a transformed function's `init` returns. It may hold other
      modules too.
    cell: "lstm", "gru", or "relu" for a `VanillaRNN`; or Haiku's class.
    prefix: The core's module, such as "agent/~/lstm_1", if there are several.
  """
  core = _core(cell)
  if not isinstance(params, Mapping):
    raise TypeError(
      f"{_CALLER}: params is a {type(params).__name__}, but must map modules' "
      "names to their arrays, as what init returns does."
    )
  arrays = _arrays_of(dict(common.entries(params, "/")), core, prefix)
  gates = {"lstm": 4, "gru": 3}.get(core, 1)
  for name, array in arrays.items():
    _check(name, array, gates, 1 if name.endswith("b") else 2)
  given = [arrays.get(name) for name in _ARRAYS[core]]
  if core == "lstm":
    return common.assemble(_CALLER, "lstm", [[_from_lstm(*given)]])
  if core == "gru":
    return common.assemble(_CALLER, "gru_reset_before", [[_from_gru(*given)]])
  direction = {
    "weight_ih": arrays["linear/w"].T,
    "weight_hh": arrays["linear_1/w"].T,
    "bias_ih": arrays["linear/b"],
    "bias_hh": arrays.get(_OPTIONAL),
  }
  return common.assemble(_CALLER, "relu", [[direction]])
