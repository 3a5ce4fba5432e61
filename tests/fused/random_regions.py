"""Makes random regions, which run under NumPy as well as under JAX."""

import math

import numpy as np

_SHAPES = [(7,), (3, 33), (70, 5), (2, 3, 64), (4, 1, 9), (2, 1100), (3, 4, 4)]
_SHAPES += [(40, 2, 12), (130, 22)]


def _keep(name):
  return lambda xp, a, b: getattr(xp, name)(a, -1, keepdims=True)


def _halves_swapped(xp, a, b):
  half = a.shape[-1] // 2
  return xp.concatenate([-a[..., half:], a[..., :half]], -1) * b


def _pairs_swapped(xp, a, b):
  if a.shape[-1] % 2:
    return xp.flip(a, -1) - b
  pairs = xp.stack([a[..., 1::2], -a[..., ::2]], -1)
  return pairs.reshape(a.shape) + b


def _in_groups(xp, a, b):
  size = next(n for n in (11, 4, 3, 1) if a.shape[-1] % n == 0)
  groups = a.reshape(*a.shape[:-1], -1, size)
  return (groups - groups.mean(-1, keepdims=True)).reshape(a.shape) + b


def _flattened(xp, a, b):
  both = a * b
  return (both.reshape(-1) * xp.cos(xp.arange(both.size))).reshape(both.shape)


def _picked(xp, a, b):
  rows = np.arange(2 * math.prod(a.shape[:-1])).reshape(*a.shape[:-1], 2)
  return (
    xp.take_along_axis(a, rows * 5 % a.shape[-1], -1).mean(-1, keepdims=True)
    + b
  )


def _padded(xp, a, b):
  widths = [(0, 0)] * (a.ndim - 1) + [(1, 0)]
  return xp.pad(a, widths)[..., :-1] + xp.roll(b, 1, 0)


def _repeated(xp, a, b):
  widths = [(0, 0)] * (a.ndim - 1) + [(2, 2)]
  wide = xp.pad(xp.concatenate([a, a], -1), widths, constant_values=1)
  return wide.mean(-1, keepdims=True) + b


# Smooth and bounded, so that errors do not grow along a chain.
_STEPS = [
  lambda xp, a, b: a + b,
  lambda xp, a, b: a - 0.5 * b,
  lambda xp, a, b: a * xp.tanh(b),
  lambda xp, a, b: a / (1 + b**2),
  lambda xp, a, b: xp.exp(-a * a) + xp.log1p(b * b),
  lambda xp, a, b: xp.sqrt(1 + a * a) * xp.sin(b),
  lambda xp, a, b: xp.where(xp.arange(a.shape[-1]) % 3 == 1, a, b),
  lambda xp, a, b: xp.maximum(a, b + 0.37),
  lambda xp, a, b: xp.squeeze(xp.expand_dims(a, 0), 0),
  lambda xp, a, b: b - xp.mean(a * a, -1, keepdims=True),
  _keep("mean"),
  _keep("max"),
  _keep("min"),
  _halves_swapped,
  _pairs_swapped,
  _in_groups,
  _flattened,
  _picked,
  _padded,
  _repeated,
]


def make(seed):
  """Returns `function(xp, *args)`, and float64 arguments for it."""
  rng = np.random.default_rng(seed)
  shape = _SHAPES[seed % len(_SHAPES)]
  shapes = [shape, shape, shape[-1:], (*shape[:-1], 1)]
  shapes.append(tuple(n if rng.random() < 0.5 else 1 for n in shape))
  program = [
    (rng.choice(_STEPS), n - 1 - rng.integers(2), rng.integers(n))
    for n in range(len(shapes), len(shapes) + rng.integers(5, 14))
  ]
  summed = tuple(range(rng.integers(1, len(shape) + 1)))

  def function(xp, *args):
    values = list(args)
    for step, a, b in program:
      values.append(step(xp, values[a], values[b]))
    full = values[-1] + values[-2] * args[0]
    return full, xp.mean(full * args[1], summed), values[-3].sum(-1)

  return function, [rng.standard_normal(s) for s in shapes]
