"""Runs a plan's steps, on one device or on each device's share."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
from typing import Any

import jax
from jax.interpreters import mlir
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec
import numpy as np

from .. import compat
from ..lax_utils import partitioning
from . import graph
from .graph import Value
from .plan import Kernel
from .plan import Plan
from .stage import Axes
from .stage import Root
from .stage import Stage

Arrays = Mapping[Value | Root, jax.Array]


@dataclasses.dataclass(frozen=True)
class Launch:
  """What a back end runs. It returns an array for each of `result_types`.

  Attributes:
    arrays: What the kernel reads, without the axes of size 1.
    origin: Where one stage runs on a device's share, that share's first
      index along each axis, as int32.
  """

  kernel: Kernel
  arrays: Arrays
  origin: jax.Array | None = None

  def result_types(self) -> dict[Root, jax.ShapeDtypeStruct]:
    return {
      out.root: jax.ShapeDtypeStruct(stage.shape(out.axes), out.root.dtype)
      for stage in self.kernel.stages
      for out in stage.outputs
    }


Backend = Callable[[Launch], Sequence[jax.Array]]


def _on_shares(
  ctx: mlir.LoweringRuleContext, backend: Backend, stage: Stage, arrays: Arrays
) -> Sequence[jax.Array]:
  """Splits a stage over devices, along every axis that it does not reduce."""
  reduces = any(at.reduces for at in stage.instructions)
  narrow = not all(out.wide for out in stage.outputs)
  count = stage.first_column if reduces or narrow else len(stage.sizes)
  # Positions are split like the data, and so tell each device where it is.
  positions = [jnp.arange(size, dtype=np.int32) for size in stage.sizes[:count]]
  operands = [arrays[x.source] for x in stage.inputs]

  def labels(axes: Axes, rank: int) -> tuple[str | None, ...]:
    named = tuple(f"axis {a}" if a < count else None for a in axes)
    return named + (None,) * (rank - len(axes))

  def on_one_device(*args: jax.Array) -> Sequence[jax.Array]:
    here, shares = args[:count], args[count:]
    # One array read along two sets of axes has two different shares.
    sources = [Value(None) for _ in shares]
    local = dataclasses.replace(
      stage,
      sizes=tuple(map(len, here)) + stage.sizes[count:],
      inputs=[
        dataclasses.replace(x, source=source)
        for x, source in zip(stage.inputs, sources)
      ],
    )
    origin = None
    if count and any(at.op in ("iota", "random") for at in stage.instructions):
      first = jnp.stack([x[0] for x in here])
      origin = jnp.pad(first, (0, len(stage.sizes) - count))
    return backend(
      Launch(Kernel([[local]]), dict(zip(sources, shares)), origin)
    )

  if not positions and not operands:
    return on_one_device()
  return partitioning.partitioned(
    ctx,
    on_one_device,
    [labels((axis,), 1) for axis in range(count)]
    + [labels(x.axes, a.ndim) for x, a in zip(stage.inputs, operands)],
    [labels(out.axes, len(out.axes)) for out in stage.outputs],
  )(*positions, *operands)


def _typed(x: jax.Array, aval: Any) -> jax.Array:
  """Gives a kernel's result the type that the region's equations expect."""
  missing = tuple(aval.mat.varying - jax.typeof(x).mat.varying)
  x = jax.lax.pcast(x, missing, to="varying") if missing else x
  return x.reshape(aval.shape)


def _run_kernel(
  ctx: mlir.LoweringRuleContext,
  backend: Backend,
  kernel: Kernel,
  sources: Sequence[Value | Root],
  types: Mapping[Root, Any],
  *args: jax.Array,
) -> list[jax.Array]:
  arrays: dict[Value | Root, jax.Array] = {}
  for source, x in zip(sources, compat.match_varying_axes(*args)):
    arrays[source] = x.reshape(graph.squeezed(x.shape))
  if len(compat.lowering_manual_groups(ctx)[0]) > 1:
    for stage in kernel.stages:
      shares = _on_shares(ctx, backend, stage, arrays)
      arrays.update(zip((out.root for out in stage.outputs), shares))
  else:
    launch = Launch(kernel, dict(arrays))
    arrays.update(zip(launch.result_types(), backend(launch)))
  return [_typed(arrays[root], aval) for root, aval in types.items()]


def run(
  ctx: mlir.LoweringRuleContext, backend: Backend, plan: Plan, *args: jax.Array
) -> list[jax.Array]:
  """Returns the results of the region that `plan` was made for."""
  env: dict[Value | Root, Any] = dict(zip(plan.arguments, args))
  typed = {root: value.aval for value, root in plan.roots.items()}
  whole = NamedSharding(ctx.avals_out[0].sharding.mesh, PartitionSpec())

  def read(source: Value | Root) -> jax.Array:
    if source in env:
      return env[source]
    assert isinstance(source, Value)
    if source.call is None:
      return jnp.asarray(source.literal, source.aval.dtype)
    return env[plan.roots[source]].reshape(source.aval.shape)

  for step in plan.steps:
    if not isinstance(step, Kernel):
      results = compat.apply_eqn(step.eqn, *map(read, step.operands))
      env.update(zip(step.results, results))
      continue
    types = {
      root: typed.get(root)
      or jax.core.ShapedArray(root.node.shape, root.dtype, sharding=whole)
      for root in Launch(step, {}).result_types()
    }
    inputs = (x.source for stage in step.stages for x in stage.inputs)
    sources = [x for x in dict.fromkeys(inputs) if x not in types]
    function = partitioning.without_explicit_axes(
      functools.partial(_run_kernel, ctx, backend, step, sources, types),
      list(types.values()),
    )
    env.update(zip(types, function(*map(read, sources))))
  return list(map(read, plan.results))
