"""Traces the plain JAX that a primitive without a rule stands for."""

from collections.abc import Callable
import functools
from typing import Any

import jax
from jax.extend import core

from ... import compat
from ...lax_utils import levels as levels_lib
from ...lax_utils import partitioning
from ...lax_utils import stages
from . import linalg
from . import sort


def _reference(*args: Any, stage: stages.Stage, levels: Any) -> Any:
  return levels_lib.vectorised(levels, stage.reference)(*args)


def has_rule(stage: stages.Stage) -> bool:
  """Whether it is one of our ops whose references are hundreds of equations."""
  module = getattr(stage.call.op.reference, "__module__", None) or ""
  ours = module.rpartition(".")[0].endswith("._src.prims")
  return ours and stage.name in ("fma", "random", "randint")


def _function(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
  name, stage = eqn.primitive.name, eqn.params.get("stage")
  ours = isinstance(stage, stages.Stage)
  if not (ours or name == "sort" or name in linalg.EXPANSIONS):
    return None
  avals: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
  sizes = (size for aval in avals for size in aval.shape)
  if not all(map(compat.is_constant_dim, sizes)):
    return None
  if isinstance(stage, stages.Stage):
    return None if has_rule(stage) else _reference
  if name == "sort":
    return sort.by_rank if sort.is_small(eqn) else None
  # Without rows every result is empty, and needs no rule.
  rows, columns = linalg.sides(eqn)
  small = rows and max(rows, columns) <= linalg.MAX_SIZE
  return linalg.EXPANSIONS[name] if small else None


def _unvarying(aval: Any) -> Any:
  """Drops `shard_map`'s varying axes, whose names may be out of scope now."""
  return jax.core.ShapedArray(
    aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding
  )


# Every eager call flattens its step, and tracing would be most of that.
@functools.partial(compat.cache, size=256)
def _traced(
  function: Callable[..., Any], params: Any, operands: Any, results: Any
) -> Any:
  typed = partitioning.without_explicit_axes(
    functools.partial(function, **dict(params)), results
  )
  # The lambda makes this a library's jaxpr, which takes its caller's line.
  return jax.make_jaxpr(lambda *args: typed(*args))(*operands)


def expansion(eqn: core.JaxprEqn) -> Any:
  """Returns the jaxpr that computes an equation's results, or None."""
  if (function := _function(eqn)) is None:
    return None
  operands, results = (
    tuple(_unvarying(x.aval) for x in atoms)
    for atoms in (eqn.invars, eqn.outvars)
  )
  with eqn.ctx.manager:
    return _traced(function, tuple(eqn.params.items()), operands, results)
