"""Makes each stage a JAX primitive: its types, `vmap` rule and lowering."""

from collections.abc import Sequence
import functools
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.interpreters import mlir
import jax.numpy as jnp

from .. import compat
from . import axes
from . import kernels
from . import levels as levels_lib
from . import partitioning
from . import standard
from .levels import FlatFunction
from .levels import Level
from .stages import Forward
from .stages import is_inexact
from .stages import Stage

Levels = tuple[Level, ...]

_PRIMITIVES: dict[tuple[Any, type[Stage]], Primitive] = {}


def bind(stage: Stage, levels: Levels, *args: Any) -> list[jax.Array]:
  """Applies a stage, mapped over `levels`."""
  primitive = _PRIMITIVES[stage.call.op, type(stage)]
  args = tuple(compat.match_varying_axes(*args))
  return primitive.bind(*args, stage=stage, levels=levels)


def result_avals(
  stage: Stage, levels: Levels, args: Sequence[Any]
) -> list[ShapedArray]:
  """Returns the types that `bind` would give."""
  primitive = _PRIMITIVES[stage.call.op, type(stage)]
  avals = map(jax.typeof, args)
  return primitive.abstract_eval(*avals, stage=stage, levels=levels)[0]


def _shapes(*_: Any, stage: Stage, levels: Levels) -> list[Any]:
  return [
    levels_lib.result_shape(levels, i, t.shape)
    for i, t in enumerate(stage.result_types())
  ]


def _shardings(*avals: ShapedArray, stage: Stage, levels: Levels) -> list[Any]:
  if stage.call.op.sharding is None:
    reference = levels_lib.vectorised(levels, stage.reference)
    results = jax.make_jaxpr(reference)(*avals).out_avals
    return [aval.sharding for aval in results]
  labels = levels_lib.add_labels(levels, *stage.labels())
  return partitioning.explicit_specs(stage.name, avals, *labels)


def _batch(
  axis: Any,
  args: Sequence[Any],
  dims: Sequence[int | None],
  *,
  stage: Stage,
  levels: Levels,
) -> tuple[list[jax.Array], list[int | None]]:
  count = len(stage.result_types())
  mapped = tuple(dim is not None for dim in dims)
  if not any(mapped):
    return bind(stage, levels, *args), [None] * count
  args = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(args, dims)]
  level = Level(axis.size, mapped, (True,) * count)
  return bind(stage, (level, *levels), *args), [0] * count


def choose(
  stage: Stage, levels: Levels, target: kernels.Target
) -> kernels.Choice:
  """Returns the back end that runs `stage`."""
  # Both passes have the call's own operands, and so make the same choice.
  count = len(stage.call.operands)
  mapped = any(any(level.operands[:count]) for level in levels)
  choice = stage.call.choose(target, mapped)
  if choice.kernel and not stage.runs_on(choice.kernel):
    if choice.kernel.platform is None:
      return kernels.Choice(None, choice.declined)
    reason = f"it has no kernel for {stage.name}"
    return kernels.Choice(None, {**choice.declined, choice.kernel.name: reason})
  return choice


def _on_kernel(
  ctx: mlir.LoweringRuleContext,
  stage: Stage,
  levels: Levels,
  kernel: kernels.Kernel,
) -> FlatFunction:
  """Returns the stage on `kernel`, under its `vmap`s and over its devices."""
  split = len(compat.lowering_manual_groups(ctx)[0]) > 1
  residuals = next((r for r in stage.saved if r.kernel is kernel), None)
  if kernel.platform is None:
    native = functools.partial(stage.native, kernel, residuals)
    return levels_lib.vectorised(levels, native)
  labels = mergeable = stage.labels()
  if residuals and residuals.opaque:
    if split:
      residuals = None
    mergeable = (
      tuple((None,) * len(x) for x in labels[0]),
      axes.whole(stage.result_types()),
    )
  function = functools.partial(stage.native, kernel, residuals)
  mapped = levels_lib.merged_or_looped(
    levels, function, *mergeable, can_vmap=kernel.vectorised
  )
  if not split:
    return mapped
  return partitioning.partitioned(
    ctx, mapped, *levels_lib.add_labels(levels, *labels)
  )


def _lower(
  ctx: mlir.LoweringRuleContext, *args: Any, stage: Stage, levels: Levels
) -> Any:
  kernel = choose(stage, levels, kernels.Target.of(ctx)).kernel
  if kernel:
    function = _on_kernel(ctx, stage, levels, kernel)
  else:
    function = levels_lib.vectorised(levels, stage.reference)
  typed = partitioning.without_explicit_axes(function, ctx.avals_out)

  def checked(*arrays: jax.Array) -> Sequence[jax.Array]:
    results = typed(*arrays)
    got, want = (
      [f"{x.dtype}{list(x.shape)}" for x in xs]
      for xs in (results, ctx.avals_out)
    )
    if got != want:
      raise TypeError(
        f"{stage.name}: the kernel returned {got}, but the reference returns "
        f"{want}."
      )
    return results

  return mlir.lower_fun(checked, multiple_results=True)(ctx, *args)


def _reference(*args: Any, stage: Stage, levels: Levels) -> Sequence[jax.Array]:
  return levels_lib.vectorised(levels, stage.reference)(*args)


def _touch(*results: jax.Array, stage: Stage, levels: Levels) -> list[Any]:
  """Passes the results through an operation whose NaNs `checkify` reports."""
  del levels
  if isinstance(stage, Forward):
    results = results[: len(stage.call.results)]
  return [x * 1 for x in results if is_inexact(x)]


def define(op: Any, kind: type[Stage]) -> Primitive:
  """Creates the primitive for one kind of stage of `op`."""
  primitive = standard.standard_primitive(
    _shapes,
    lambda *_, stage, levels: [t.dtype for t in stage.result_types()],
    op.name + kind.SUFFIX,
    weak_type_rule=lambda *_, stage, levels: [
      t.weak_type for t in stage.result_types()
    ],
    sharding_rule=_shardings,
    multiple_results=True,
  )
  batching.fancy_primitive_batchers[primitive] = _batch
  mlir.register_lowering(primitive, _lower)
  if op.kernels:
    compat.require_devices_during_lowering(primitive)
    # A reference may make a NaN on purpose, and then select something else.
    compat.check_results(primitive, _touch)
  else:
    compat.check_through(primitive, _reference)
  _PRIMITIVES[op, kind] = primitive
  return primitive
