"""Replaces the `lax.scan` equations of a jaxpr by our own."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any

import jax
from jax.extend import core

from .. import compat
from ..codegen import contraction
from ..codegen import jaxprs
from ..codegen.loop import CARRY
from ..codegen.loop import Loop
from ..codegen.loop import of_lax_scan
from ..codegen.loop import params_of
from ..codegen.loop import scan_p
from ..diagnostics import FusionError
from ..lax_utils import kernels
from ..lax_utils.phases import place
from . import autodiff  # noqa: F401 - Registers rules.
from . import batching  # noqa: F401 - Registers a rule.
from . import casts
from . import declines
from . import programs
from . import report


@dataclasses.dataclass(frozen=True)
class Request:
  """What the user asked for.

  Attributes:
    op: "scan", which replaces one loop, or "fuse_loops", which replaces all.
  """

  op: str
  strict: bool
  implementation: str | None


def _with_marks(closed: Any, chained: Sequence[bool]) -> Any:
  """Marks products, also in a jaxpr's branches, checkpoints and loops."""
  jaxpr = compat.open_jaxpr(closed)[0]
  eqns = []
  for eqn in jaxpr.eqns:
    params = dict(eqn.params)
    if eqn.primitive.name == "cond":
      params["branches"] = tuple(_with_marks(x, ()) for x in params["branches"])
    elif eqn.primitive.name in ("remat2", "checkpoint", "scan"):
      params["jaxpr"] = _with_marks(params["jaxpr"], ())
    eqns.append(eqn.replace(params=params))
  first = [var for var, flag in zip(jaxpr.invars, chained) if flag]
  return compat.with_equations(
    closed, contraction.marked(eqns, jaxpr.outvars, first)
  )


def _why_not(loop: Loop, name: str, request: Request) -> str | None:
  """Returns why XLA keeps the loop, or raises if the user forbade that."""
  if request.implementation == kernels.XLA:
    return f"implementation={kernels.XLA!r} was requested"
  reason = programs.obstacle(loop, programs.MAX_EQUATIONS)
  if reason and request.strict and reason != programs.SYMBOLIC:
    raise FusionError(
      f"{request.op}: the loop over {name} is not one kernel: {reason}. Move "
      "that work out of the loop, or pass strict=False to let XLA run it."
    )
  if reason and request.implementation:
    raise ValueError(
      f"{request.op}: implementation={request.implementation!r} cannot run "
      f"the loop over {name}: {reason}."
    )
  return reason or (None if request.implementation else declines.slower(loop))


def replacement(eqn: core.JaxprEqn, request: Request) -> list[core.JaxprEqn]:
  """Returns what stands in for a `lax.scan` equation."""
  loop, options = of_lax_scan(eqn)
  name = options.name
  if reason := _why_not(loop, name, request):
    return [report.left_to_xla(eqn, name, reason)]
  step, consts = jaxprs.without_jits(loop.step, programs.MAX_EQUATIONS)
  assert not consts
  step = _with_marks(step, [port == CARRY for port in loop.operands])
  before, loop, operands = casts.moved_out(loop.replace(step=step), eqn.invars)
  options = dataclasses.replace(options, implementation=request.implementation)
  params = params_of(loop, options)
  return [
    *before,
    eqn.replace(primitive=scan_p, invars=operands, params=params),
  ]


def _rewritten_parameter(value: Any, request: Request) -> Any:
  if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
    return everywhere(value, request)
  if not isinstance(value, tuple):
    return value
  items = [_rewritten_parameter(x, request) for x in value]
  if all(new is old for new, old in zip(items, value)):
    return value
  # A linear solve keeps its jaxprs in a named tuple.
  return getattr(value, "_make", tuple)(items)


def _inside(eqn: core.JaxprEqn, request: Request) -> core.JaxprEqn:
  """Rewrites the jaxprs that an equation holds, and those of its rules."""
  params = {k: _rewritten_parameter(v, request) for k, v in eqn.params.items()}
  rules = compat.wrapped_rules(
    eqn, lambda jaxpr: everywhere(jaxpr, request), lambda f: call(f, request)
  )
  return eqn.replace(params=params | rules)


@compat.cache_while_alive
def everywhere(closed: Any, request: Request) -> Any:
  """Returns an open or closed jaxpr with its loops replaced, at any depth."""
  eqns: list[core.JaxprEqn] = []
  for eqn in closed.eqns:
    own = replacement(eqn, request) if eqn.primitive.name == "scan" else [eqn]
    if own[-1].primitive is not scan_p:
      own[-1] = _inside(own[-1], request)
    eqns += own
  return compat.with_equations(closed, eqns)


def call(function: Callable[[], Any], request: Request) -> Any:
  """Returns `function()`, computed with its loops replaced."""
  if jax.config.jax_disable_jit:
    return function()
  traces: list[Any] = []

  def arrays() -> list[Any]:
    leaves, tree = jax.tree.flatten(function())
    traced = [isinstance(x, jax.core.Tracer) for x in leaves]
    others = [None if flag else x for x, flag in zip(leaves, traced)]
    traces.append((tree, traced, others))
    return [x for x, flag in zip(leaves, traced) if flag]

  closed = jax.make_jaxpr(arrays)()
  if request.op == "fuse_loops":
    closed = everywhere(closed, request)
  else:
    eqns = []
    for eqn in closed.eqns:
      eqns += (
        replacement(eqn, request) if eqn.primitive.name == "scan" else [eqn]
      )
    closed = compat.with_equations(closed, eqns)
  tree, traced, others = traces[-1]
  return tree.unflatten(place(core.jaxpr_as_fun(closed)(), traced, others))
