"""The only module that imports `jax._src` or depends on JAX's version."""

from collections.abc import Callable, Sequence
import math
from typing import Any

import jax
from jax._src import core
from jax._src import dispatch
from jax._src import named_sharding
from jax._src import sharding_impls
from jax._src import state
from jax._src import util
from jax._src.lib import xla_client
from jax.interpreters import mlir
from jax.interpreters import partial_eval
import numpy as np

AbstractRef = state.AbstractRef
DuplicateSpecError = named_sharding.DuplicateSpecError
GSPMDSharding = sharding_impls.GSPMDSharding
HloSharding = xla_client.HloSharding
ManualAxisType = core.ManualAxisType
MemorySpace = core.MemorySpace
ShardingTypeError = core.ShardingTypeError
SubgroupType = xla_client.OpSharding.Type

# Runs a primitive eagerly, by compiling it alone.
apply_primitive = dispatch.apply_primitive
is_constant_dim = core.is_constant_dim


def cache(function: Callable[..., Any]) -> Callable[..., Any]:
  """Memoises `function` per JAX configuration, until `jax.clear_caches`."""
  return util.cache()(function)


def match_varying_axes(*arrays: Any) -> Sequence[Any]:
  """Inside `shard_map`, makes all arrays vary over the same mesh axes."""
  return core.auto_insert_reshard(*arrays)


def register_dce_rule(
  primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
  """Registers `rule(used_outputs, eqn) -> (used_inputs, new eqn or None)`."""
  # JAX 0.12 passes one more argument between the two.
  partial_eval.dce_rules[primitive] = lambda *args: rule(args[0], args[-1])


def require_devices_during_lowering(primitive: core.Primitive) -> None:
  """Makes `lowering_devices` work in the lowering rule of `primitive`."""
  dispatch.prim_requires_devices_during_lowering.add(primitive)


def lowering_platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
  return tuple(ctx.platforms or ctx.module_context.platforms)


def lowering_for_export(ctx: mlir.LoweringRuleContext) -> bool:
  return ctx.module_context.lowering_parameters.for_export


def lowering_devices(ctx: mlir.LoweringRuleContext) -> tuple[jax.Device, ...]:
  """Returns the devices being compiled for, or none if they are abstract."""
  context = ctx.module_context.axis_context
  if isinstance(context, sharding_impls.SPMDAxisContext):
    concrete = isinstance(context.mesh, jax.sharding.Mesh)
    return tuple(context.mesh.devices.flat) if concrete else ()
  return tuple(getattr(context, "device_assignment", None) or ())


def lowering_manual_groups(ctx: mlir.LoweringRuleContext) -> list[list[int]]:
  """Returns the groups of devices that XLA may split an operation over.

  There is one for each position along the manual axes of a `shard_map`, holding
  indices into `lowering_devices`.
  """
  context = ctx.module_context.axis_context
  indices = np.arange(max(1, len(lowering_devices(ctx))))
  if indices.size == 1 or not isinstance(
    context, sharding_impls.SPMDAxisContext
  ):
    return [indices.tolist()]
  mesh = context.mesh
  manual = [mesh.axis_names.index(name) for name in context.manual_axes]
  moved = np.moveaxis(
    indices.reshape(mesh.axis_sizes), sorted(manual), range(len(manual))
  )
  return moved.reshape(math.prod(moved.shape[: len(manual)]), -1).tolist()
