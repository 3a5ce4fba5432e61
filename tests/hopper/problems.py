"""Inputs for hopper.matmul, and its results in NumPy's float64."""

import unittest

import jax
import jax.numpy as jnp
import numpy as np

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def _sigmoid(x):
  return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
  None: lambda x: x,
  "gelu": lambda x: x * _sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
  "relu": lambda x: np.maximum(x, 0),
  "sigmoid": _sigmoid,
  "silu": lambda x: x * _sigmoid(x),
  "tanh": np.tanh,
}


def require_recent_jax():
  if jax.__version_info__ < (0, 11, 2):
    raise unittest.SkipTest("The kernel needs JAX 0.11.2.")


def integers(rng, shape, dtype):
  """Returns values whose products sum exactly: all of int8, or small floats."""
  if jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize == 1:
    return rng.integers(0, 256, shape).astype(dtype)
  return rng.integers(-3, 4, shape).astype(dtype)


def layer(rng, m, n, k, dtype):
  """Returns `a`, `b` and `bias` such that `a @ b + bias` is of order 1."""
  a, b = rng.normal(size=(m, k)), rng.normal(size=(k, n)) / np.sqrt(k)
  return a.astype(dtype), b.astype(dtype), rng.normal(size=n).astype(F32)


def _wide(*arrays):
  return [np.asarray(x).astype(np.float64) for x in arrays]


def result(a, b, bias=None, activation=None):
  a, b, bias = _wide(a, b, 0 if bias is None else bias)
  return ACTIVATIONS[activation](a @ b + bias)


def gradients(a, b, bias, activation, cotangent):
  function, before = ACTIVATIONS[activation], result(a, b, bias)
  a, b, cotangent = _wide(a, b, cotangent)
  delta = cotangent * (function(before + 1e-7) - function(before - 1e-7)) / 2e-7
  return delta @ b.T, a.T @ delta, delta.sum(0)


def relative_error(actual, expected):
  (actual,) = _wide(actual)
  assert actual.shape == expected.shape, (actual.shape, expected.shape)
  return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
