"""The RNN in NumPy, in double precision, written from its documentation.

It also runs on complex numbers, which gives derivatives exact to rounding.
"""

import jax
import numpy as np

_TINY_STEP = 1e-30


def _sigmoid(x):
  return 0.5 + 0.5 * np.tanh(0.5 * x)


def _cell(cell, w, x, h, c):
  from_x = x @ w["weight_ih"].T + w.get("bias_ih", 0)
  from_h = h @ w["weight_hh"].T + w.get("bias_hh", 0)
  total = from_x + from_h
  if cell == "tanh":
    return np.tanh(total), c
  if cell == "relu":
    return np.where(total.real <= 0, 0, total), c
  if cell == "lstm":
    i, f, g, o = np.split(total, 4, axis=1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    h = _sigmoid(o) * np.tanh(c)
    return (h @ w["weight_hr"].T if "weight_hr" in w else h), c
  r, z, _ = np.split(_sigmoid(total), 3, axis=1)
  last = slice(2 * h.shape[1], None)
  if cell == "gru":
    recurrent = r * from_h[:, last]
  else:
    recurrent = ((r * h) @ w["weight_hh"].T + w.get("bias_hh", 0))[:, last]
  return (1 - z) * np.tanh(from_x[:, last] + recurrent) + z * h, c


def _direction(cell, w, x, h, c, valid, boundary, reverse):
  steps = x.shape[1]
  h, c = h.copy(), c.copy()
  y = np.zeros((*x.shape[:2], h.shape[1]), x.dtype)
  for t in reversed(range(steps)) if reverse else range(steps):
    # The boundary between this step and the one that came before it.
    crossed = t + 1 if reverse else t
    if crossed < steps:
      h[boundary[:, crossed]] = c[boundary[:, crossed]] = 0
    rows = valid[:, t]
    h[rows], c[rows] = _cell(cell, w, x[rows, t], h[rows], c[rows])
    y[rows, t] = h[rows]
  return y, h, c


def keep_mask(key, rate, shape):
  """Dropout's mask `[layers - 1, B, T, width]`, as docs/rnn.md defines it."""

  def mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16

  seeds = jax.random.bits(key, (2, *shape[:2]), np.uint32)
  first, second = np.asarray(seeds).astype(np.uint64)[..., None, None]
  step, unit = np.indices(shape[2:], np.uint64)
  bits = mix(mix((first + step) % 2**32) ^ mix((second + unit) % 2**32))
  return bits >> 1 >= round(rate * 2**31)


def apply(
  params,
  x,
  state=None,
  *,
  lengths=None,
  mask=None,
  reset=None,
  dropout=0.0,
  key=None,
  time_major=False,
):
  """Returns what `rnn.apply` should."""
  leaves = jax.tree.leaves((params, x, state))
  dtype = complex if any(map(np.iscomplexobj, leaves)) else float
  params, x, state = jax.tree.map(
    lambda a: np.asarray(a).astype(dtype), (params, x, state)
  )
  swap = lambda a: np.swapaxes(a, 0, 1) if time_major else np.asarray(a)
  x = swap(x)
  batch, steps, _ = x.shape
  inside = np.ones((batch, steps), bool)
  if lengths is not None:
    inside = np.arange(steps) < np.asarray(lengths)[:, None]
  valid = inside if mask is None else inside & (swap(mask) != 0)
  boundary = inside & (False if reset is None else swap(reset) != 0)

  weights, lstm = params.weights, params.cell == "lstm"
  endings = ["", "_reverse"] if "weight_ih_l0_reverse" in weights else [""]
  count = sum(name.startswith("weight_ih") for name in weights)
  rows, width = weights["weight_hh_l0"].shape
  h = np.zeros((count, batch, width), dtype)
  c = np.zeros((count, batch, rows // 4 if lstm else 0), dtype)
  if state is not None:
    h, c = (state[0].copy(), state[1].copy()) if lstm else (state.copy(), c)

  layers = count // len(endings)
  for layer in range(layers):
    if layer and dropout:
      keep = keep_mask(key, dropout, (layers - 1, *x.shape))[layer - 1]
      x = np.where(keep, x, 0) / (1 - dropout or 1)
    outputs = []
    for i, ending in enumerate(endings, layer * len(endings)):
      suffix = f"_l{layer}{ending}"
      w = {
        name.removesuffix(suffix): value
        for name, value in weights.items()
        if name.endswith(suffix)
      }
      reverse = bool(ending) or params.reverse
      y, h[i], c[i] = _direction(
        params.cell, w, x, h[i], c[i], valid, boundary, reverse
      )
      outputs.append(y)
    x = np.concatenate(outputs, axis=2)
  return swap(x), (h, c) if lstm else h


def derivative(function, arguments, direction):
  """Returns the derivative of `function(*arguments)` along `direction`."""
  moved = jax.tree.map(
    lambda a, d: np.asarray(a).astype(float) + 1j * _TINY_STEP * d,
    arguments,
    direction,
  )
  return jax.tree.map(lambda y: y.imag / _TINY_STEP, function(*moved))
