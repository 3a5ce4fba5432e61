"""The rules that make `vmap` and derivatives of a region regions again.

A derivative reads the region's operands and computes the rest again. That is
cheaper than a trip through memory, and it keeps nothing for the backward pass.
"""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import batching
from jax.interpreters import partial_eval
import jax.numpy as jnp

from ... import compat
from ...lax_utils.phases import is_inexact
from ...lax_utils.phases import pick
from ...lax_utils.phases import place
from .primitive import fused_p
from .primitive import RegionOptions

Flags = tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Region:
  """A jaxpr, and which of its constants and arguments it really reads."""

  jaxpr: core.ClosedJaxpr
  consts: Sequence[Any]
  reads: Flags

  @classmethod
  def of(cls, closed: core.ClosedJaxpr) -> "Region":
    jaxpr = core.ClosedJaxpr(compat.constants_as_arguments(closed), ())
    pruned, reads = _prune(jaxpr, (True,) * len(closed.out_avals))
    return cls(pruned, closed.consts, reads)

  def __call__(self, options: RegionOptions, *args: Any) -> list[Any]:
    if not self.jaxpr.out_avals:
      return []
    operands = pick([*self.consts, *args], self.reads)
    return fused_p.bind(*operands, jaxpr=self.jaxpr, options=options)


@compat.cache
def _prune(jaxpr: core.ClosedJaxpr, used: Flags) -> tuple[Any, Flags]:
  pruned, reads = partial_eval.dce_jaxpr(jaxpr.jaxpr, used)
  return core.ClosedJaxpr(pruned, ()), tuple(reads)


def _trace(function: Callable[..., Any], avals: Sequence[Any]) -> Region:
  return Region.of(jax.make_jaxpr(function)(*avals))


def _types(arrays: Sequence[Any]) -> tuple[Any, ...]:
  return tuple(map(jax.typeof, arrays))


def _negated(flags: Sequence[bool]) -> Flags:
  return tuple(not flag for flag in flags)


def _dependent(jaxpr: core.ClosedJaxpr, operands: Flags) -> Flags:
  """Returns which results read any of these operands."""
  count = len(jaxpr.out_avals)
  only = (tuple(i == j for j in range(count)) for i in range(count))
  return tuple(any(pick(_prune(jaxpr, used)[1], operands)) for used in only)


def _dce(
  used: Sequence[bool], eqn: core.JaxprEqn
) -> tuple[list[bool], core.JaxprEqn | None]:
  if not any(used):
    return [False] * len(eqn.invars), None
  if all(used):
    return [True] * len(eqn.invars), eqn
  jaxpr, reads = _prune(eqn.params["jaxpr"], tuple(used))
  return list(reads), eqn.replace(
    invars=list(pick(eqn.invars, reads)),
    outvars=list(pick(eqn.outvars, used)),
    params={**eqn.params, "jaxpr": jaxpr},
  )


@compat.cache
def _batched(
  jaxpr: core.ClosedJaxpr, mapped: Flags, avals: tuple[Any, ...], axis: Any
) -> tuple[Region, Region, Flags]:
  """Returns the regions of the mapped and of the other results, and which."""
  function, varies = core.jaxpr_as_fun(jaxpr), _dependent(jaxpr, mapped)
  batched = jax.vmap(
    lambda *args: pick(function(*args), varies),
    in_axes=tuple(0 if flag else None for flag in mapped),
    axis_name=axis.name,
    axis_size=axis.size,
    spmd_axis_name=axis.spmd_name,
  )
  rest, reads = _prune(jaxpr, _negated(varies))
  return _trace(batched, avals), Region(rest, (), reads), varies


def _batch(
  axis: Any,
  args: Sequence[Any],
  dims: Sequence[int | None],
  *,
  jaxpr: core.ClosedJaxpr,
  options: RegionOptions,
) -> tuple[list[Any], list[int | None]]:
  mapped = tuple(dim is not None for dim in dims)
  if not any(mapped):
    results = fused_p.bind(*args, jaxpr=jaxpr, options=options)
    return results, [None] * len(results)
  args = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(args, dims)]
  batched, rest, varies = _batched(jaxpr, mapped, _types(args), axis)
  results = [
    iter(rest(options, *args)),
    iter(batched(options.derived("vmap"), *args)),
  ]
  return [next(results[v]) for v in varies], [0 if v else None for v in varies]


@compat.cache
def _tangent(
  jaxpr: core.ClosedJaxpr, active: Flags, avals: tuple[Any, ...]
) -> tuple[Region, Flags]:
  """Returns the region from operands and tangents to the nonzero tangents."""
  inexact = tuple(map(is_inexact, jaxpr.out_avals))

  def tangents(*args: Any) -> Any:
    primals, dots = args[: len(active)], args[len(active) :]

    def function(*chosen: Any) -> Any:
      results = core.jaxpr_as_fun(jaxpr)(*place(chosen, active, primals))
      return pick(results, inexact)

    return jax.linearize(function, *pick(primals, active))[1](*dots)

  dots = [aval.to_tangent_aval() for aval in pick(avals, active)]
  region = _trace(tangents, [*avals, *dots])
  is_dot = (False,) * (len(region.reads) - len(dots)) + (True,) * len(dots)
  nonzero = _dependent(region.jaxpr, pick(is_dot, region.reads))
  pruned, reads = _prune(region.jaxpr, nonzero)
  reads = tuple(place(reads, region.reads, region.reads))
  return (
    Region(pruned, region.consts, reads),
    tuple(place(nonzero, inexact, inexact)),
  )


def _linearize(
  nonzero: Sequence[bool],
  *primals: Any,
  jaxpr: core.ClosedJaxpr,
  options: RegionOptions,
) -> tuple[list[Any], Flags, Sequence[Any], Callable[..., list[Any]]]:
  avals = _types(primals)
  active = tuple(flag and is_inexact(a) for flag, a in zip(nonzero, avals))
  region, has_tangent = _tangent(jaxpr, active, avals)

  def linear(residuals: Sequence[Any], *tangents: Any) -> list[Any]:
    dots = region(options.derived("jvp"), *residuals, *pick(tangents, active))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return list(place(dots, has_tangent, zeros))

  results = fused_p.bind(*primals, jaxpr=jaxpr, options=options)
  return results, has_tangent, primals, linear


def _jvp(
  primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
  nonzero = [not isinstance(t, ad.Zero) for t in tangents]
  results, _, residuals, linear = _linearize(nonzero, *primals, **params)
  return results, linear(residuals, *tangents)


@compat.cache
def _transposed(
  jaxpr: core.ClosedJaxpr, linear: Flags, given: Flags, avals: tuple[Any, ...]
) -> Region:
  """Returns the region from the other operands and the given cotangents."""
  count = linear.count(False)

  def cotangents(*args: Any) -> Any:
    fixed = place(args[:count], _negated(linear), linear)

    def function(*chosen: Any) -> Any:
      return pick(
        core.jaxpr_as_fun(jaxpr)(*place(chosen, linear, fixed)), given
      )

    transpose = jax.linear_transpose(function, *pick(jaxpr.in_avals, linear))
    return transpose(args[count:])

  return _trace(cotangents, avals)


def _transpose(
  cotangents: Sequence[Any],
  *args: Any,
  jaxpr: core.ClosedJaxpr,
  options: RegionOptions,
) -> list[Any]:
  linear = tuple(map(ad.is_undefined_primal, args))
  given = tuple(not isinstance(ct, ad.Zero) for ct in cotangents)
  nothing = [None] * len(args)
  if not any(given):
    return nothing
  operands = [*pick(args, _negated(linear)), *pick(cotangents, given)]
  region = _transposed(jaxpr, linear, given, _types(operands))
  values = region(options.derived("transpose"), *operands)
  return list(place(values, linear, nothing))


compat.register_dce_rule(fused_p, _dce)
batching.fancy_primitive_batchers[fused_p] = _batch
ad.primitive_jvps[fused_p] = _jvp
compat.register_linearize_rule(fused_p, _linearize)
ad.primitive_transposes[fused_p] = _transpose
