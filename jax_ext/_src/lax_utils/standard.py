"""Primitives whose abstract evaluation is put together from small rules."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec

from .. import compat

# Takes the operands' abstract values and the primitive's parameters.
Rule = Callable[..., Any]
_Space = jax.memory.Space


def operand_types(avals: Sequence[Any]) -> str:
  """Returns the operands' types, for error messages."""
  return f"({', '.join(aval.str_short() for aval in avals)})"


def _check_arrays(name: str, avals: Sequence[Any]) -> None:
  for i, aval in enumerate(avals):
    if not isinstance(aval, ShapedArray):
      is_ref = isinstance(aval, compat.AbstractRef)
      raise ValueError(
        f"{name}: operand {i} is {'a Ref' if is_ref else 'not an array'}, in "
        f"operands of types {operand_types(avals)}."
        + (" Read its value with ref[...] first." if is_ref else "")
      )


def array_types(name: str, operands: Sequence[Any]) -> list[ShapedArray]:
  """Returns the types of `operands`, which must all be arrays."""
  avals = []
  for i, operand in enumerate(operands):
    try:
      avals.append(jax.typeof(operand))
    except TypeError:
      raise TypeError(
        f"{name}: operand {i} is {operand!r}, not an array. Pass static "
        "values by keyword."
      ) from None
  _check_arrays(name, avals)
  return avals


def _common_mesh(name: str, avals: Sequence[ShapedArray]) -> AbstractMesh:
  """Returns the mesh that the operands and the context share."""
  current = jax.sharding.get_abstract_mesh()
  meshes = [aval.sharding.mesh for aval in avals] + [current]
  distinct = list(dict.fromkeys(mesh for mesh in meshes if not mesh.empty))
  if len(distinct) == 1:
    return distinct[0]
  # Types say nothing about Auto axes, so XLA can reconcile such meshes.
  if all(mesh.are_all_axes_auto for mesh in distinct):
    return current
  raise ValueError(
    f"{name}: operands of types {operand_types(avals)} must be on one mesh, "
    f"the current one if it is set, but got {distinct[0]} and {distinct[1]}."
  )


def _common_memory_space(name: str, avals: Sequence[ShapedArray]) -> Any:
  if avals and all(aval.memory_space == _Space.Any for aval in avals):
    return _Space.Any
  # A scalar can be passed to a computation in any space.
  spaces = {aval.memory_space for aval in avals if aval.ndim}
  if len(spaces) > 1:
    raise ValueError(
      f"{name}: operands of types {operand_types(avals)} are in different "
      "memory spaces. Move them to one with jax.device_put."
    )
  return spaces.pop() if spaces else _Space.Device


def _no_axes(name: str, avals: Sequence[ShapedArray], kind: str) -> frozenset:
  """The default rule for `kind`, "unreduced" or "reduced": there are none."""
  for i, aval in enumerate(avals):
    axes = getattr(aval.sharding.spec, kind) | getattr(aval.mat, kind)
    if axes:
      raise NotImplementedError(
        f"{name}: operand {i} of {operand_types(avals)} is {kind} over "
        f"{sorted(axes)}, but the primitive has no {kind}_rule. Reshard the "
        "operand first."
      )
  return frozenset()


def _abstract_eval(
  prim: Primitive,
  multiple_results: bool,
  shape_rule: Rule,
  dtype_rule: Rule,
  weak_type_rule: Rule | None,
  sharding_rule: Rule | None,
  vma_rule: Rule | None,
  unreduced_rule: Rule | None,
  reduced_rule: Rule | None,
  memory_space_rule: Rule | None,
  /,
  *avals: ShapedArray,
  **params: Any,
) -> list[ShapedArray]:
  """Returns the type of each result."""
  name = prim.name
  _check_arrays(name, avals)
  mesh = _common_mesh(name, avals)
  shapes = shape_rule(*avals, **params)
  shapes = list(shapes) if multiple_results else [shapes]

  def each(kind: str, rule: Rule | None, default: Any = None) -> list[Any]:
    """Returns one answer per result, from `rule` or else `default()`."""
    answer = rule(*avals, **params) if rule else default()
    if not multiple_results or not isinstance(answer, list | tuple):
      return [answer] * len(shapes)
    if len(answer) != len(shapes):
      raise ValueError(
        f"{name}: {kind}_rule gave {len(answer)} answers for operands of "
        f"types {operand_types(avals)}, but shape_rule gave {len(shapes)}."
      )
    return list(answer)

  def no_sharding_rule() -> NamedSharding:
    if mesh.explicit_axes:
      raise compat.ShardingTypeError(
        f"{name}: operands of types {operand_types(avals)} are under a mesh "
        "with Explicit axes, but the primitive has no sharding_rule. Give it "
        "one, or call it inside jax.sharding.auto_axes."
      )
    return NamedSharding(mesh, PartitionSpec())

  def result(
    shape: Sequence[Any],
    dtype: Any,
    weak_type: bool,
    sharding: NamedSharding | PartitionSpec,
    varying: frozenset,
    unreduced: frozenset,
    reduced: frozenset,
    memory_space: Any,
  ) -> ShapedArray:
    if isinstance(sharding, PartitionSpec):
      sharding = NamedSharding(mesh, sharding)
    # Manual axes are recorded beside the sharding, Explicit ones in it.
    manual = frozenset(mesh.manual_axes)
    unreduced, reduced = frozenset(unreduced), frozenset(reduced)
    spec = PartitionSpec(
      *sharding.spec.partitions,
      unreduced=unreduced - manual,
      reduced=reduced - manual,
    )
    return ShapedArray(
      shape,
      dtype,
      weak_type=weak_type,
      sharding=NamedSharding(sharding.mesh, spec),
      manual_axis_type=compat.ManualAxisType(
        varying=frozenset(varying),
        unreduced=unreduced & manual,
        reduced=reduced & manual,
      ),
      memory_space=memory_space,
    )

  all_weak = lambda: bool(avals) and all(aval.weak_type for aval in avals)
  any_varying = lambda: frozenset().union(*(a.mat.varying for a in avals))
  no_axes = lambda kind: lambda: _no_axes(name, avals, kind)
  one_space = lambda: _common_memory_space(name, avals)
  try:
    return list(
      map(
        result,
        shapes,
        each("dtype", dtype_rule),
        each("weak_type", weak_type_rule, all_weak),
        each(
          "sharding",
          sharding_rule if mesh.explicit_axes else None,
          no_sharding_rule,
        ),
        each("vma", vma_rule, any_varying),
        each("unreduced", unreduced_rule, no_axes("unreduced")),
        each("reduced", reduced_rule, no_axes("reduced")),
        each("memory_space", memory_space_rule, one_space),
      )
    )
  except compat.DuplicateSpecError as error:
    raise compat.ShardingTypeError(
      f"{name}: operands of types {operand_types(avals)} give a result "
      f"sharded as {error.pspec}, which uses one mesh axis twice. Reshard an "
      "operand."
    ) from error


def standard_abstract_eval(
  prim: Primitive, /, *rules_and_avals: Any, **params: Any
) -> ShapedArray:
  """Returns the type of a primitive's only result.

  Args:
    prim: The primitive, which errors name.
    *rules_and_avals: The eight rules of `standard_primitive` in its order, with
      None for a default, and then the operands' abstract values.
    **params: The primitive's parameters.
  """
  return _abstract_eval(prim, False, *rules_and_avals, **params)[0]


def standard_multi_result_abstract_eval(
  prim: Primitive, /, *rules_and_avals: Any, **params: Any
) -> list[ShapedArray]:
  """Like `standard_abstract_eval`, for a primitive with several results."""
  return _abstract_eval(prim, True, *rules_and_avals, **params)


def standard_primitive(
  shape_rule: Rule,
  dtype_rule: Rule,
  name: str,
  *,
  weak_type_rule: Rule | None = None,
  sharding_rule: Rule | None = None,
  vma_rule: Rule | None = None,
  unreduced_rule: Rule | None = None,
  reduced_rule: Rule | None = None,
  memory_space_rule: Rule | None = None,
  multiple_results: bool = False,
) -> Primitive:
  """Returns a primitive that has types and, once it has a lowering, runs.

  Every rule is called as `rule(*avals, **params)`. With `multiple_results`,
  `shape_rule` returns a list of shapes, and each other rule returns a list as
  long, or one answer for all results.

  Args:
    shape_rule: Gives the result's shape.
    dtype_rule: Gives its dtype.
    name: The primitive's name.
    weak_type_rule: Gives whether it is weakly typed. By default it is when all
      operands are.
    sharding_rule: Gives its NamedSharding or PartitionSpec. It is called, and
      required, only under a mesh with Explicit axes.
    vma_rule: Gives the set of manual axes that it varies over. By default,
      those that any operand varies over.
    unreduced_rule: Gives the set of mesh axes that it is unreduced over. By
      default there are none, and unreduced operands are refused.
    reduced_rule: The same for reduced axes.
    memory_space_rule: Gives its `jax.memory.Space`. By default, the one that
      all operands but scalars must share.
    multiple_results: Whether the primitive returns a list.
  """
  prim = Primitive(name)
  prim.multiple_results = multiple_results
  prim.def_impl(functools.partial(compat.apply_primitive, prim))
  prim.def_abstract_eval(
    functools.partial(
      standard_multi_result_abstract_eval
      if multiple_results
      else standard_abstract_eval,
      prim,
      shape_rule,
      dtype_rule,
      weak_type_rule,
      sharding_rule,
      vma_rule,
      unreduced_rule,
      reduced_rule,
      memory_space_rule,
    )
  )
  return prim
