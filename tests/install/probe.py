"""Trains a small LSTM as a user would, and prints what happened as JSON.

The install and vendoring checks run it in fresh interpreters.
"""

import importlib
import json
import sys
import warnings

import jax
import numpy as np


def main(package="jax_ext"):
  with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    jax_ext = importlib.import_module(package)
    rnn = jax_ext.rnn
    x = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)
    loss = lambda params: ((rnn.apply(params, x)[0] - 0.5) ** 2).mean()
    params = rnn.init(jax.random.key(0), "lstm", 3, 5)
    report = jax_ext.explain(jax.grad(loss), params)
    step = jax.jit(jax.value_and_grad(loss))
    losses = []
    for _ in range(10):
      value, grads = step(params)
      params = jax.tree.map(lambda w, g: w - g, params, grads)
      losses.append(float(value))
    losses.append(float(loss(params)))  # A second compilation.
  result = {
    "file": jax_ext.__file__,
    "implementations": sorted({op.implementation for op in report.ops}),
    "losses": losses,
    "warnings": [str(warning.message) for warning in caught],
  }
  print(json.dumps(result))


if __name__ == "__main__":
  main(*sys.argv[1:])
