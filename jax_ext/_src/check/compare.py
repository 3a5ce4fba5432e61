"""Runs a case on a device, on its fast back end and on the reference."""

import functools
from typing import Any, NamedTuple
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from .. import explain
from .cases import Case

FAILED = "FAILED"


class Outcome(NamedTuple):
  """`status` is "ok", "declined" or `FAILED`."""

  status: str
  detail: str


def _with_gradients(case: Case, implementation: str, *args: Any) -> Any:
  def cotangent(y: jax.Array) -> Any:
    if not jnp.issubdtype(y.dtype, jnp.floating):
      return np.zeros(y.shape, jax.dtypes.float0)
    return np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)

  function = functools.partial(case.function, implementation=implementation)
  results, pull = jax.vjp(function, *args)
  return results, pull(jax.tree.map(cotangent, results))


def _error(got: Any, want: Any) -> float:
  """Returns the largest relative error, or NaN."""
  errors = []
  for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    errors.append(np.abs(a - b).max() / max(np.abs(b).max(), 1e-30))
  return float(np.max(errors))


def _compare(case: Case, backend: str) -> Outcome:
  args = case.arguments()
  fast = functools.partial(case.function, implementation=backend)
  try:
    explain.explain(fast, *args)
  except ValueError as refusal:
    _, declined, reason = str(refusal).partition("cannot run this call: ")
    if not declined:
      raise
    return Outcome("declined", reason)
  got, want = (
    jax.jit(functools.partial(_with_gradients, case, name))(*args)
    for name in (backend, "xla")
  )
  # Inference may be another kernel than training's forward pass.
  error = _error((got, jax.jit(fast)(*args)), (want, want[0]))
  if error <= case.tolerance:
    return Outcome("ok", f"error {error:.0e}")
  return Outcome(FAILED, f"error {error:.0e}, over {case.tolerance:.0e}")


def compare(case: Case, backend: str, device: jax.Device) -> Outcome:
  """Compares values and gradients. A crash is a failure, like a wrong value."""
  with (
    jax.default_device(device),
    jax.default_matmul_precision("highest"),
    warnings.catch_warnings(action="ignore"),  # The outcome has the reason.
  ):
    try:
      return _compare(case, backend)
    except Exception as error:
      first_line = str(error).partition("\n")[0]
      return Outcome(FAILED, f"{type(error).__name__}: {first_line}")
