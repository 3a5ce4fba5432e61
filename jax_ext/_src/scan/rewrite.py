"""Replaces the `scan` and `while` equations of a jaxpr by our own."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any, NamedTuple

import jax
from jax.extend import core
import jax.numpy as jnp

from .. import compat
from .. import diagnostics
from .. import explain
from ..codegen.errors import Unsupported
from ..codegen.frontend import jaxprs
from ..codegen.frontend import loop as loop_lib
from ..codegen.frontend import support
from ..codegen.primitives import invalid_values
from ..codegen.primitives.options import Request
from ..lax_utils import kernels
from ..lax_utils.phases import place
from . import autodiff  # noqa: F401 - Registers rules.
from . import batching  # noqa: F401 - Registers a rule.
from . import bounded
from . import bounded_rules  # noqa: F401 - Registers rules.
from . import candidates
from . import declines
from . import late
from . import log
from . import marks
from . import neighbours
from . import obstacles
from . import programs
from . import report
from . import resume
from .marks import LOOPS

# JAX's primitives that run the jaxprs among their parameters. Other libraries'
# primitives may compare or interpret their jaxprs, so we never rewrite those.
_CONTAINERS = jaxprs.CALLS.union(
  """cond custom_linear_solve custom_vmap_call linear_call run_state scan
  shard_map while""".split()
)
# What JAX says that it is tracing a function for, if that is a loop's body.
_BODIES = frozenset("fori_loop scan while_body while_cond".split())

UNTRACEABLE = (
  "For code that jax.jit cannot trace, use `with jax_ext.fuse_all_loops():`"
)
_XLA_REQUESTED = f"implementation={kernels.XLA!r} was requested"

_Equations = list[core.JaxprEqn]


class _Place(NamedTuple):
  """Where the loops of a jaxpr stand.

  Attributes:
    request: What is asked of them.
    is_enclosed: Whether a loop is around them.
    platform: What they are being lowered for, or None while they are traced.
    is_derived: Whether they may be part of a derivative that others took.
  """

  request: Request
  is_enclosed: bool
  platform: str | None = None
  is_derived: bool = False


def _refuse_if_forbidden(request: Request, name: str, reason: str) -> None:
  """Raises if the user has forbidden XLA to run a loop."""
  if reason == jaxprs.SYMBOLIC:
    request = dataclasses.replace(request, strict=False)
  if request.implementation != kernels.XLA:
    fix = "Move that work out of the loop"
    request.check_fallback(f"the loop over {name}", reason, fix=fix)


def _may_contract(eqn: core.JaxprEqn, where: _Place) -> bool:
  """Whether a loop's products may be fused into sums.

  A derivative that others took may run a step again in another loop, as
  Diffrax's does. An adaptive step must then decide as it did before, so it must
  round alike, and which products are fused depends on what else reads them.
  """
  names = (x.primitive.name for x in support.equations([eqn]))
  is_derived = where.is_derived or compat.is_differentiated(eqn)
  return not is_derived or {"cond", "while"}.isdisjoint(names)


class _Declined(Exception):
  """Says why XLA runs a loop faster."""


def _as_kernel(
  eqn: core.JaxprEqn,
  where: _Place,
  options: loop_lib.LoopOptions,
  max_steps: int | None = None,
) -> _Equations:
  """Returns our own loop, or raises `Unsupported` or `_Declined`."""
  request, is_scan = where.request, eqn.primitive is jax.lax.scan_p
  contracts = _may_contract(eqn, where)
  before, loop, operands = (
    candidates.of_scan(eqn, contracts)
    if is_scan
    else candidates.of_while(eqn, contracts, max_steps)
  )
  if obstacle := programs.obstacle(loop):
    raise Unsupported(obstacle)
  if not request.implementation:
    if reason := declines.slower(loop, is_enclosed=where.is_enclosed):
      raise _Declined(reason)
  back_end = support.back_end([eqn], request.implementation)
  options = dataclasses.replace(
    options, implementation=back_end, strict=request.strict
  )
  params = loop_lib.params_of(loop, options)
  own = eqn.replace(primitive=loop_lib.scan_p, invars=operands, params=params)
  return [*before, own]


def _with_pauses(
  eqn: core.JaxprEqn, where: _Place, options: loop_lib.LoopOptions
) -> _Equations:
  """Returns XLA's loop around a kernel that pauses, as one call."""
  assert where.platform

  def as_kernel(function: Callable[[], Any]) -> Any:
    closed, types = jax.make_jaxpr(function, return_shape=True)()
    *before, own = closed.eqns
    eqns = [*before, *_as_kernel(own, where, options)]
    results = core.jaxpr_as_fun(compat.with_equations(closed, eqns))()
    return jax.tree.unflatten(jax.tree.structure(types), results)

  def with_pauses(*args: Any) -> list[Any]:
    with jax.named_scope(marks.AROUND_A_KERNEL), compat.as_written(eqn):
      return resume.run(eqn, str(where.platform), as_kernel, *args)

  return jaxprs.traced(jax.jit(with_pauses), eqn.invars, eqn)


def _compiled(
  eqn: core.JaxprEqn,
  where: _Place,
  options: loop_lib.LoopOptions,
  max_steps: int | None,
) -> _Equations:
  """Like `_as_kernel`, but also takes a loop with obstacles in branches."""
  request = where.request
  if loss := support.loss([eqn], request.implementation, callbacks=True):
    raise Unsupported(loss)
  if pauses := resume.pauses(eqn, where.platform or "cpu"):
    if where.platform:
      options = dataclasses.replace(options, pauses=tuple(pauses))
      return _with_pauses(eqn, where, options)
    late.install(when_lowered)
    if max_steps is None:
      return [marks.with_request(eqn, request)]
    eqns = candidates.with_bound(bounded.while_as_scans, eqn, max_steps)
    lenient = Request(request.op)
    return [
      marks.with_request(x, lenient) if x.primitive in LOOPS else x
      for x in eqns
    ]
  if loss := support.loss([eqn], request.implementation):
    raise Unsupported(loss)
  return _as_kernel(eqn, where, options, max_steps)


def _replacement(
  eqn: core.JaxprEqn, where: _Place, max_steps: int | None = None
) -> _Equations:
  """Returns the equations that replace one. Only JAX's loops change."""
  if eqn.primitive not in LOOPS:
    return [eqn]
  options, earlier = candidates.options(eqn), marks.request_of(eqn.params)
  mark = marks.why_left(eqn)
  if (earlier and not where.platform) or (
    mark and mark.reason == _XLA_REQUESTED
  ):
    return [eqn]
  if where.request.op == "rnn":
    # Kernels and messages name the op that the user called.
    options = dataclasses.replace(options, op="rnn")
  where = where._replace(request=earlier or where.request)
  request = where.request

  def left_to_xla(reason: str, lines: Sequence[str] = ()) -> _Equations:
    eqns = [eqn]
    if max_steps is not None:
      is_plain = not support.loss([eqn], request.implementation)
      run = bounded.of_while if is_plain else bounded.while_as_scans
      eqns = candidates.with_bound(run, eqn, max_steps)
    elif reason == _XLA_REQUESTED:
      eqns = [marks.with_request(eqn, request)]
    scope = marks.left_to_xla(options, reason, lines)
    return [compat.in_scope(x, scope) for x in eqns]

  if request.implementation == kernels.XLA:
    return left_to_xla(_XLA_REQUESTED)
  if not request.implementation and diagnostics.is_disabled():
    return left_to_xla(diagnostics.DISABLED)
  try:
    return _compiled(eqn, where, options, max_steps)
  except _Declined as reason:
    return left_to_xla(str(reason))
  except Unsupported as error:
    obstacle = str(error)
  _refuse_if_forbidden(request, options.name, obstacle)
  return left_to_xla(obstacle, obstacles.described(eqn, request.implementation))


def _rewritten_parameter(value: Any, where: _Place) -> Any:
  if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
    return _everywhere(value, where)
  if not isinstance(value, tuple):
    return value
  items = [_rewritten_parameter(x, where) for x in value]
  if all(new is old for new, old in zip(items, value)):
    return value
  # A linear solve keeps its jaxprs in a named tuple.
  return getattr(value, "_make", tuple)(items)


def _inside(eqn: core.JaxprEqn, where: _Place) -> core.JaxprEqn:
  """Rewrites the jaxprs that an equation holds, and those of its rules."""
  if eqn.primitive.name not in _CONTAINERS:
    return eqn
  if eqn.primitive in LOOPS:
    # The loops in a marked one are replaced with it, when it is lowered.
    if (
      not where.platform
      and marks.request_of(eqn.params)
      and not marks.why_left(eqn)
    ):
      return eqn
    where = where._replace(is_enclosed=True)
  if compat.is_differentiated(eqn):
    where = where._replace(is_derived=True)
  params = {k: _rewritten_parameter(v, where) for k, v in eqn.params.items()}
  params |= compat.wrapped_rules(
    eqn,
    lambda jaxpr: _everywhere(jaxpr, where._replace(is_derived=True)),
    lambda f: call(f, where.request, is_derived=True),
  )
  if all(value is eqn.params[key] for key, value in params.items()):
    return eqn
  return eqn.replace(params=params)


def _is_for_cpu(where: _Place) -> bool:
  return (where.platform or jax.default_backend()) == "cpu"


@compat.cache_while_alive
def _changed_everywhere(closed: Any, where: _Place) -> Any:
  """Returns None if nothing changes, lest the cache keep its own key alive."""
  eqns: list[core.JaxprEqn] = []
  for eqn in closed.eqns:
    *before, own = _replacement(eqn, where)
    is_replaced = own.primitive is not eqn.primitive
    eqns += [*before, own if is_replaced else _inside(own, where)]
  if where.request.implementation != "gpu" and _is_for_cpu(where):
    results = compat.open_jaxpr(closed)[0].outvars
    eqns = neighbours.moved_in(eqns, results, neighbours.keeps_lanes)
  if eqns == list(closed.eqns):
    return None
  return compat.with_equations(closed, eqns)


def _everywhere(closed: Any, where: _Place) -> Any:
  """Returns an open or closed jaxpr with its loops replaced, at any depth."""
  changed = _changed_everywhere(closed, where)
  return closed if changed is None else changed


def _in_effect(closed: Any, request: Request, platform: str) -> Any:
  # Nothing tells whether the loop is in another, and a short one gains little.
  is_enclosed = request.op == "fuse_all_loops"
  return _everywhere(
    closed, _Place(request, is_enclosed, platform, is_derived=True)
  )


def when_lowered(closed: Any, request: Request, platform: str) -> Any:
  """Serves as a `late.Rewrite`."""
  closed = _in_effect(closed, request, platform)
  if log.is_recording():
    report.record_loops_left(closed.jaxpr, platform)
  return closed


def _expanded(eqn: core.JaxprEqn, target: kernels.Target) -> Any:
  """Returns what one of JAX's loops becomes when it is lowered, or None."""
  if eqn.primitive not in LOOPS or not (
    request := late.request_for(eqn.params)
  ):
    return None
  with compat.as_written(eqn):
    closed = late.as_jaxpr(eqn.primitive, jaxprs.types(eqn.invars), eqn.params)
  return _in_effect(closed, request, target.platforms[0]).jaxpr


def _would_compile(eqn: core.JaxprEqn) -> bool:
  where = _Place(Request("fuse_loops"), is_enclosed=False)
  return not marks.why_left(_replacement(eqn, where)[-1])


explain.LOOP_HOOKS = explain.LoopHooks(
  _expanded, report.left_to_xla, _would_compile
)


def _evaluate(closed: Any) -> list[Any]:
  """Runs a jaxpr. As `jit` does, it reports only the NaNs that it returns."""
  with invalid_values.unreported():
    results = core.jaxpr_as_fun(closed)()
  if not invalid_values.are_reported():
    return results
  try:
    # JAX checks a copy as it does any result, under every transformation.
    for x in results:
      if support.is_plain(jax.typeof(x)):
        jnp.copy(x)
  except FloatingPointError as error:
    vague = error
  else:
    return results
  jax.core.eval_jaxpr(closed.jaxpr, closed.consts)  # Raises, naming the line.
  raise vague


def _as_array(x: Any) -> Any:
  """Turns a jaxpr's literal result into the array that its function gave."""
  aval = jax.typeof(x)
  is_host_value = support.is_plain(aval) and not isinstance(x, jax.Array)
  return jnp.asarray(x) if is_host_value and aval.dtype != jax.float0 else x


def call(
  function: Callable[[], Any],
  request: Request,
  max_steps: int | None = None,
  *,
  is_derived: bool = False,
) -> Any:
  """Returns `function()`, with its loops replaced, and bounded if asked."""
  if jax.config.jax_disable_jit:
    return function()
  traces: list[Any] = []

  def arrays() -> list[Any]:
    leaves, tree = jax.tree.flatten(function())
    traced = [isinstance(x, jax.core.Tracer) for x in leaves]
    others = [None if flag else x for x, flag in zip(leaves, traced)]
    traces.append((tree, traced, others))
    return [x for x, flag in zip(leaves, traced) if flag]

  if request.op == "fuse_loops":
    # JAX's error about a leaked tracer gives this name, long after we return.
    arrays.__name__ = arrays.__qualname__ = f"fuse_loops [{UNTRACEABLE}]"
  closed = jax.make_jaxpr(arrays)()
  is_enclosed = not _BODIES.isdisjoint(compat.enclosing_traces())
  where = _Place(request, is_enclosed, is_derived=is_derived)
  # `fuse_loops` replaces loops at any depth, and the others only their own.
  if request.op == "fuse_loops":
    closed = _everywhere(closed, where)
  else:
    eqns = [y for x in closed.eqns for y in _replacement(x, where, max_steps)]
    if all(eqn.primitive not in LOOPS for eqn in closed.eqns):
      _refuse_if_forbidden(request, "its step", "JAX made no loop equation")
    eqns = neighbours.moved_in(
      eqns, closed.jaxpr.outvars, neighbours.is_transpose
    )
    closed = compat.with_equations(closed, eqns)
  tree, traced, others = traces[-1]
  results = map(_as_array, _evaluate(closed))
  return tree.unflatten(place(list(results), traced, others))
