"""The elementwise functions that may follow a product."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp

Activation = Callable[[jax.Array], jax.Array]

_NAMED: dict[str, Activation] = {
  "gelu": jax.nn.gelu,
  "relu": jax.nn.relu,
  "sigmoid": jax.nn.sigmoid,
  "silu": jax.nn.silu,
  "tanh": jnp.tanh,
}

_CALLS = {"custom_jvp_call", "custom_vjp_call", "jit"}
# erfc(x) exp(x^2) / t as a polynomial in t = 1 / (1 + x / 2), interpolated at
# Chebyshev points for x from 0 to 11. In float32 it is within 3e-7, relative.
_ERFC = (
  *(0.282088604, 0.282254312, 0.245118951, 0.186178531, 0.0519155164),
  *(0.0444466678, -0.039420179, -0.268078239, 0.36501811, -0.183982383),
  0.0344601106,
)


def _erfc(x: jax.Array) -> jax.Array:
  t = 1 / (1 + lax.abs(x) / 2)
  tail = t * _ERFC[-1]
  for coefficient in _ERFC[-2::-1]:
    tail = t * (tail + coefficient)
  tail *= lax.exp(-x * x)
  return lax.select(x < 0, 2 - tail, tail)


def _logistic(x: jax.Array) -> jax.Array:
  return 1 / (1 + lax.exp(-x))


# Pallas has no rule for these, but has for what they are made of.
_REWRITES: dict[str, Activation] = {
  "copy": lambda x: x,
  "erfc": _erfc,
  "logistic": _logistic,
}
# 1 + f(x) for odd functions. As written it cancels where f is near -1, and the
# hardware's error in tanh would exceed a GELU's value.
_ONE_PLUS: dict[str, Activation] = {
  "erf": lambda x: _erfc(-x),
  "tanh": lambda x: 2 * _logistic(2 * x),
}
_FUSED = {
  *_REWRITES,
  *"abs add div erf exp integer_pow max min mul neg square sub tanh".split(),
  *"broadcast_in_dim convert_element_type eq ge gt le lt ne select_n".split(),
}
_ELEMENTWISE = {
  *_FUSED,
  *"and atan ceil clamp cos cosh exp2 expm1 floor is_finite log log1p".split(),
  *"not or pow round rsqrt sign sin sinh sqrt stop_gradient tan".split(),
  *"acos acosh asin asinh atan2 atanh cbrt erf_inv log2 rem xor".split(),
}
_PROBE = jax.ShapeDtypeStruct((2, 3), jnp.float32)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
  for eqn in jaxpr.eqns:
    if eqn.primitive.name in _CALLS:
      for inner in core.jaxprs_in_params(eqn.params):
        yield from _equations(inner)
    else:
      yield eqn


def resolve(activation: Any) -> Activation | None:
  """Returns the function that the user named or gave, once checked."""
  if activation is None:
    return None
  if isinstance(activation, str) and activation in _NAMED:
    return _NAMED[activation]
  if not callable(activation):
    raise ValueError(
      f"hopper.matmul: activation={activation!r} is not None, a function or "
      f"one of {list(_NAMED)}."
    )
  closed, result = jax.make_jaxpr(activation, return_shape=True)(_PROBE)
  used = {eqn.primitive.name for eqn in _equations(closed.jaxpr)}
  if others := sorted(used - _ELEMENTWISE):
    problem = f"uses {', '.join(others)}"
  elif any(
    isinstance(x, jax.core.Tracer) or jnp.ndim(x) for x in closed.consts
  ):
    problem = "closes over an array"
  elif getattr(result, "shape", None) != _PROBE.shape:
    problem = f"turns shape {_PROBE.shape} into {result}"
  else:
    return activation
  raise ValueError(
    f"hopper.matmul: activation={activation!r} {problem}, but it must be an "
    "elementwise function of its argument alone. Apply it to the result."
  )


def declines(activation: Activation) -> str | None:
  """Returns why the kernel cannot apply `activation`, or None."""
  for eqn in _equations(jax.make_jaxpr(activation)(_PROBE).jaxpr):
    if eqn.primitive.name not in _FUSED:
      return f"the activation uses {eqn.primitive.name}, which it cannot fuse"
    result: Any = eqn.outvars[0].aval
    if result.shape and result.dtype not in (jnp.float32, jnp.bool_):
      return f"the activation computes in {result.dtype}, not float32"
  return None


def _added_to_one(eqn: core.JaxprEqn) -> core.Var | None:
  """Returns the `x` of `1 + x`, `x + 1` or `1 - x`."""
  orders = {"add": (eqn.invars, eqn.invars[::-1]), "sub": (eqn.invars,)}
  for one, x in orders.get(eqn.primitive.name, ()):
    if isinstance(one, core.Literal) and one.val == 1:
      return x if isinstance(x, core.Var) else None
  return None


def _evaluate(closed: core.ClosedJaxpr, *args: Any) -> list[Any]:
  jaxpr = closed.jaxpr
  values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args]))
  read = lambda v: v.val if isinstance(v, core.Literal) else values[v]
  odd = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive.name in _ONE_PLUS}
  for eqn in jaxpr.eqns:
    name, operands = eqn.primitive.name, list(map(read, eqn.invars))
    if (term := _added_to_one(eqn)) in odd:
      x = read(odd[term].invars[0])
      results = [
        _ONE_PLUS[odd[term].primitive.name](-x if name == "sub" else x)
      ]
    elif name in _CALLS:
      inner = eqn.params["jaxpr" if name == "jit" else "call_jaxpr"]
      results = _evaluate(inner, *operands)
    elif name in _REWRITES:
      results = [_REWRITES[name](*operands)]
    else:
      results = [eqn.primitive.bind(*operands, **eqn.params)]
    values.update(zip(eqn.outvars, results))
  return list(map(read, jaxpr.outvars))


def apply_in_kernel(activation: Activation, x: jax.Array) -> jax.Array:
  """Returns `activation(x)`, in operations that Pallas can lower."""
  return _evaluate(jax.make_jaxpr(activation)(x), x)[0]
