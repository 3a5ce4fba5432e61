"""Compiles with Numba and with jax_ext in turn. The two share one LLVM.

Its argument names the one that goes first.
"""

import sys
import warnings

import jax
import numpy as np


def with_numba(xs, decay):
  import numba

  @numba.njit
  def smooth(xs):
    ys = xs.copy()
    for t in range(1, len(xs)):
      ys[t] += decay * ys[t - 1]
    return ys

  return smooth(xs)


def with_jax_ext(xs, decay):
  import jax_ext

  def smooth(xs):
    step = lambda y, x: (x + decay * y,) * 2
    return jax_ext.scan(step, np.zeros(xs.shape[1:], xs.dtype), xs)[1]

  compiled = jax.jit(smooth).lower(xs).compile()
  assert "jax_ext_generated" in compiled.as_text()
  return compiled(xs)


def main(first):
  warnings.simplefilter("error", UserWarning)
  order = {
    "numba": (with_numba, with_jax_ext),
    "jax_ext": (with_jax_ext, with_numba),
  }[first]
  # Few enough bits for both to be exact.
  xs = np.random.default_rng(0).integers(0, 9, (8, 37)).astype(np.float32)
  for decay in (0.5, 0.25, 2.0):
    np.testing.assert_array_equal(*(run(xs, decay) for run in order))


if __name__ == "__main__":
  main(*sys.argv[1:])
