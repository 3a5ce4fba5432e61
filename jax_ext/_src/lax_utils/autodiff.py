"""The differentiation rules of the phases."""

from collections.abc import Sequence
import dataclasses
import itertools
from typing import Any
import zlib

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from .. import compat
from . import kernels
from . import levels as levels_lib
from . import partitioning
from . import primitives
from .call import Call
from .kernels import Kernel
from .levels import FlatFunction
from .levels import Level
from .phases import Derivative
from .phases import Forward
from .phases import is_inexact
from .phases import Phase
from .phases import pick
from .phases import place
from .phases import Tangent
from .primitives import Levels

# Differentiating a reference leaves only plain JAX. The name of the jit around
# it survives, and leads `explain` back to the phase.
_REFERENCES: dict[str, Phase] = {}


def differentiated_reference(jit_name: str) -> Phase | None:
  return _REFERENCES.get(jit_name)


def _zero(x: Any) -> ad.Zero:
  return ad.Zero(jax.typeof(x).to_tangent_aval())


def _active(tangents: Sequence[Any]) -> tuple[bool, ...]:
  return tuple(
    not isinstance(t, ad.Zero) and is_inexact(jax.typeof(t)) for t in tangents
  )


def _with_zeros(tangents: Sequence[Any], results: Sequence[Any]) -> list[Any]:
  """Given those of the leading inexact results, returns a tangent for each."""
  given = iter(tangents)
  return [next(given, _zero(r)) if is_inexact(r) else _zero(r) for r in results]


def _without_residuals(
  phase: Forward, levels: Levels
) -> tuple[Forward, Levels]:
  count = len(phase.call.results)
  return Forward(phase.call, ()), tuple(
    dataclasses.replace(v, results=v.results[:count]) for v in levels
  )


@compat.cache
def _reference(
  phase: Phase, levels: Levels, avals: tuple[ShapedArray, ...]
) -> FlatFunction:
  mapped = levels_lib.vectorised(levels, phase.reference)

  def function(*args: jax.Array) -> Sequence[jax.Array]:
    return partitioning.without_explicit_axes(mapped, avals)(*args)

  # The same in every process, unlike hash(), for JAX's compilation cache.
  digest = zlib.crc32(f"{phase} {phase.call.operands}".encode())
  function.__name__ = f"{phase.name}_xla_{digest:08x}"
  _REFERENCES[function.__name__] = phase
  return jax.jit(function)


def _reference_jvp(
  phase: Phase,
  levels: Levels,
  primals: Sequence[Any],
  tangents: Sequence[Any],
) -> tuple[list[Any], list[Any]]:
  """Returns the reference's results, and the tangents of the inexact ones."""
  active = _active(tangents)
  avals = tuple(primitives.result_avals(phase, levels, primals))
  reference = _reference(phase, levels, avals)

  def function(*chosen: jax.Array) -> tuple[Any, Any]:
    results = reference(*place(chosen, active, primals))
    return [r for r in results if is_inexact(r)], results

  _, result_tangents, results = jax.jvp(
    function, pick(primals, active), pick(tangents, active), has_aux=True
  )
  return list(results), result_tangents


def _likely(call: Call, primals: Sequence[Any]) -> list[Kernel]:
  """Returns the kernels to save residuals for. Others would make them again."""
  target = kernels.Target.for_arrays(primals)
  candidates, platforms = call.candidates(target), target.platforms
  # Unless a jit around the whole gradient removes them, the fillers of the
  # kernels that do not run take memory.
  here = [k for k in candidates if k.platform in (*platforms, None)]
  if not any(isinstance(x, jax.core.Tracer) for x in primals):
    return here[:1]
  # A tracer does not tell its device, but a machine with no GPU has no choice.
  if platforms != ("cpu",) or not here:
    return candidates
  return (
    here if here[0].declines_default or here[0].declines_device else here[:1]
  )


def _native_jvp(
  phase: Forward,
  levels: Levels,
  primals: Sequence[Any],
  tangents: Sequence[Any],
) -> tuple[list[Any], list[Any]]:
  """Saves residuals, and defers to a phase whose transpose is a kernel."""
  call, active = phase.call, _active(tangents)
  saved = phase.saved
  if not saved:
    offers = [call.residuals(k) for k in _likely(call, primals) if k.backward]
    # Under vmap, merging the batch is worth making opaque residuals again.
    saved = tuple(r for r in offers if not (r.opaque and levels))
  saving = Forward(call, saved)
  linear = Tangent(call, saved, active)
  count = len(saving.result_types())
  forward_levels = tuple(
    dataclasses.replace(v, results=(True,) * count) for v in levels
  )
  results = primitives.bind(saving, forward_levels, *primals)
  residuals = results[len(call.results) :]
  linear_levels = tuple(
    Level(
      v.size,
      v.operands + (True,) * len(residuals) + pick(v.operands, active),
      (True,) * sum(linear.inexact),
    )
    for v in levels
  )
  result_tangents = primitives.bind(
    linear, linear_levels, *primals, *residuals, *pick(tangents, active)
  )
  return results[: len(phase.result_types())], result_tangents


def forward_jvp(
  primals: Sequence[Any],
  tangents: Sequence[Any],
  *,
  phase: Forward,
  levels: Levels,
) -> tuple[list[Any], list[Any]]:
  """The JVP rule of `Forward`.

  Residuals get zero tangents. That is sound because only kernels read them:
  higher derivatives come from the reference, through the call's operands.
  """
  call, active = phase.call, _active(tangents)
  candidates = call.candidates(kernels.Target.for_arrays(primals))
  if not candidates:
    # Here and not at lowering: under grad, the results may be dead by then.
    call.refuse_named_kernel()
  if not any(active) or not any(map(is_inexact, call.results)):
    results, inexact = primitives.bind(phase, levels, *primals), []
  elif call.op.transpose and not any(active[:-1]):
    results = primitives.bind(phase, levels, *primals)
    inexact = primitives.bind(phase, levels, *primals[:-1], tangents[-1])
  elif any(kernel.backward for kernel in candidates):
    results, inexact = _native_jvp(phase, levels, primals, tangents)
  else:
    results, inexact = _reference_jvp(phase, levels, primals, tangents)
    if candidates:
      results = primitives.bind(phase, levels, *primals)
  return results, _with_zeros(inexact, results)


def derivative_jvp(
  primals: Sequence[Any],
  tangents: Sequence[Any],
  *,
  phase: Derivative,
  levels: Levels,
) -> tuple[list[Any], list[Any]]:
  """The JVP rule of `Tangent` and `Backward`."""
  results = primitives.bind(phase, levels, *primals)
  if not any(_active(tangents)):
    return results, _with_zeros([], results)
  return results, _reference_jvp(phase, levels, primals, tangents)[1]


def _cotangent_for(operand: Any, value: jax.Array) -> jax.Array | None:
  if not ad.is_undefined_primal(operand):
    return None
  sharding = operand.aval.sharding
  if sharding.mesh.explicit_axes:
    # The labels leave whole axes unsharded, but FSDP weights are not.
    return jax.sharding.reshard(value, sharding)
  return value


def derivative_transpose(
  cotangents: Sequence[Any], *args: Any, phase: Derivative, levels: Levels
) -> list[Any]:
  """The transpose rule of `Tangent` and `Backward`."""
  fixed = phase.num_fixed
  swapped = tuple(
    Level(v.size, v.operands[:fixed] + v.results, v.operands[fixed:])
    for v in levels
  )
  transposed = phase.transposed()
  if isinstance(phase, Tangent):
    numbers = pick(range(len(phase.inexact)), phase.inexact)
    zeros = pick(numbers, [isinstance(x, ad.Zero) for x in cotangents])
    transposed = dataclasses.replace(transposed, unused=frozenset(zeros))
  values = primitives.bind(
    transposed,
    swapped,
    *args[:fixed],
    *map(ad.instantiate_zeros, cotangents),
  )
  return [None] * fixed + list(map(_cotangent_for, args[fixed:], values))


def forward_transpose(
  cotangents: Sequence[Any], *args: Any, phase: Forward, levels: Levels
) -> list[Any]:
  """The transpose rule of an op that is linear in its last operand."""
  call = phase.call
  transpose = call.op.transpose
  if transpose is None or any(map(ad.is_undefined_primal, args[:-1])):
    raise NotImplementedError(
      f"{phase.name} is not declared linear in that operand: see the "
      "`transpose` argument of make_prim."
    )
  count = len(args) - 1

  def function(*flat: jax.Array) -> list[jax.Array]:
    others = call.operand_tree.unflatten([*flat[:count], None])[:-1]
    return [
      transpose(
        call.result_tree.unflatten(flat[count:]),
        *others,
        implementation=call.implementation,
        **call.params,
      )
    ]

  swapped = [
    Level(v.size, v.operands[:-1] + v.results, v.operands[-1:]) for v in levels
  ]
  (value,) = levels_lib.vectorised(swapped, function)(
    *args[:-1], *map(ad.instantiate_zeros, cotangents)
  )
  return [*itertools.repeat(None, count), _cotangent_for(args[-1], value)]


def forward_dce(
  used: Sequence[bool], eqn: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
  """Notes the results that nothing reads, and stops saving such residuals."""
  if not any(used):
    return [False] * len(eqn.invars), None
  phase, levels = eqn.params["phase"], eqn.params["levels"]
  count, outvars = len(phase.call.results), eqn.outvars
  if not any(used[count:]):  # As under `jax.checkpoint`.
    (phase, levels), outvars = (
      _without_residuals(phase, levels),
      outvars[:count],
    )
  unused = frozenset(i for i in range(count) if not used[i])
  params = {
    "phase": dataclasses.replace(phase, unused=unused),
    "levels": levels,
  }
  return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)
