"""The primitive of a region: its types, its back ends and its report."""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from .. import compat
from .. import diagnostics
from .. import explain
from ..lax_utils import kernels
from . import cpu
from . import gpu
from . import launch
from . import plan as plan_lib
from . import translate

KERNELS = (cpu.KERNEL, gpu.KERNEL)


@dataclasses.dataclass(frozen=True)
class Options:
  """What a region and those derived from it share.

  Attributes:
    op: "fused", or the function of `jax_ext.nn` that the region belongs to.
    name: The user's function, and how this region was derived from it.
  """

  op: str
  name: str
  implementation: str | None

  def __repr__(self) -> str:
    return self.name

  def derived(self, how: str) -> "Options":
    return dataclasses.replace(self, name=f"{how}({self.name})")


fused_p = core.Primitive("fused")
fused_p.multiple_results = True
fused_p.def_impl(functools.partial(compat.apply_primitive, fused_p))
fused_p.def_abstract_eval(lambda *_, jaxpr, options: jaxpr.out_avals)


def _avals(jaxpr: core.Jaxpr) -> Iterator[Any]:
  yield from (var.aval for var in jaxpr.invars)
  for eqn in jaxpr.eqns:
    yield from (var.aval for var in eqn.outvars)
    if eqn.primitive.name in translate.CALLS:
      for inner in core.jaxprs_in_params(eqn.params):
        yield from _avals(inner)


def unplannable(jaxpr: core.ClosedJaxpr) -> str | None:
  """Returns why a region has no plan, not even a split one, or None."""
  sizes = {
    n for aval in _avals(jaxpr.jaxpr) for n in getattr(aval, "shape", ())
  }
  if not all(map(compat.is_constant_dim, sizes)):
    return "a dimension is symbolic"
  return "an array is empty" if 0 in sizes else None


def _choose(
  jaxpr: core.ClosedJaxpr, options: Options, target: kernels.Target
) -> kernels.Choice:
  def declines(kernel: kernels.Kernel) -> str | None:
    assert kernel.declines
    return unplannable(jaxpr) or kernel.declines(plan_lib.make_plan(jaxpr))

  # Writing a region is the opt-in to a back end that no hardware has tested.
  opted_in = options.op == "fused"
  offered = [
    dataclasses.replace(kernel, automatic=kernel.automatic or opted_in)
    for kernel in KERNELS
  ]
  return kernels.choose(
    options.op, offered, options.implementation, target, declines
  )


def _lower(
  ctx: mlir.LoweringRuleContext,
  *args: Any,
  jaxpr: core.ClosedJaxpr,
  options: Options,
) -> Any:
  target = kernels.Target.of(ctx)
  choice = _choose(jaxpr, options, target)
  function: Callable[..., Sequence[jax.Array]] = core.jaxpr_as_fun(jaxpr)
  if choice.kernel:
    plan = plan_lib.make_plan(jaxpr)
    function = functools.partial(launch.run, ctx, choice.kernel.forward, plan)
  elif (
    (options.op, options.implementation) == ("fused", None)
    and target.platforms != ("cpu",)  # There, loading the library has warned.
    and not target.for_export
    and not unplannable(jaxpr)
  ):
    reasons = "; ".join(f"{k!r}: {why}" for k, why in choice.declined.items())
    diagnostics.warn_once(
      f"fused: XLA runs regions on {' and '.join(target.platforms)}, perhaps "
      f"as several kernels, because no back end takes them ({reasons})."
    )
  return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _describe(eqn: core.JaxprEqn, target: kernels.Target) -> explain.OpReport:
  jaxpr, options = eqn.params["jaxpr"], eqn.params["options"]
  choice = _choose(jaxpr, options, target)
  details = []
  if choice.kernel:
    plan = plan_lib.make_plan(jaxpr)
    found = [step for step in plan.steps if isinstance(step, plan_lib.Kernel)]
    details.append(
      f"{options.name}: {len(found)} kernel{'s' * (len(found) != 1)}"
    )
    details += [f"kernel {i}: {kernel}" for i, kernel in enumerate(found, 1)]
    details += [f"split, because {obstacle}" for obstacle in plan.obstacles]
  return explain.OpReport(
    options.op, choice.implementation, choice.declined, tuple(details)
  )


mlir.register_lowering(fused_p, _lower)
compat.require_devices_during_lowering(fused_p)
compat.keep_high_level_inside(fused_p)
explain.DESCRIBERS[fused_p] = _describe
