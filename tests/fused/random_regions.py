"""Makes random regions, which run under NumPy as well as under JAX."""

import numpy as np

_SHAPES = [(7,), (3, 33), (70, 5), (2, 3, 64), (4, 1, 9), (2, 1100), (3, 4, 4)]


def _keep(name):
  return lambda xp, a, b: getattr(xp, name)(a, -1, keepdims=True)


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
