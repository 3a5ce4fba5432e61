"""Hoists large matmuls out of a loop, for XLA to run on all steps at once.

A matmul of the inputs becomes one matmul before the loop. A matmul that only
a stacked output depends on becomes one matmul after it.

  Before:  for t: h = tanh(x[t] @ w + h @ u); y[t] = h @ v
  After:   a = x @ w
           for t: h = tanh(a[t] + h @ u); hs[t] = h
           y = hs @ v

A weight's gradient stays in a loop that XLA runs, and follows a GPU's kernel.
Either way each step's product is formed by itself: in one matmul over all
steps, terms that cancel within a step could pile up.
"""

from collections.abc import Callable, Sequence
import math
from typing import Any

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp

from .. import compat
from ..codegen.frontend import jaxprs
from ..codegen.frontend.loop import CARRY
from ..codegen.frontend.loop import Kind
from ..codegen.frontend.loop import Loop
from ..codegen.frontend.loop import STEPWISE
from ..codegen.frontend.loop import WHOLE
from ..codegen.passes import cost
from ..lax_utils.phases import pick
from . import programs
from . import reference

# The terms of a sum over steps are formed this many elements at a time, which
# stay in a GPU's L2 cache.
_MAX_TERMS = 4 << 20


def _is_large(eqn: core.JaxprEqn) -> bool:
  return eqn.primitive.name == "dot_general" and any(
    math.prod(aval.shape) >= cost.MIN_MATRIX_SIZE
    for aval in jaxprs.types([*eqn.invars, *eqn.outvars])
  )


def _dependent(loop: Loop, *kinds: Kind) -> set[core.Var]:
  return jaxprs.dependent(loop.step, [x.kind in kinds for x in loop.operands])


class _AllSteps:
  """Evaluates a step's variables for all steps, with the loop axis first."""

  def __init__(self, loop: Loop, operands: Sequence[Any]) -> None:
    self._loop, self._jaxpr = loop, loop.step.jaxpr
    self._varying = _dependent(loop, Kind.CARRY, Kind.STEPWISE)
    self._definitions = jaxprs.Definitions(self._jaxpr.eqns)
    values = zip(self._jaxpr.invars, reference.loop_axis_first(loop, operands))
    self.known = dict(pick(list(values), [p != CARRY for p in loop.operands]))

  def _evaluate(
    self, atoms: Sequence[Any], start: Any, count: int
  ) -> list[Any]:
    """Stacks those of `atoms` that vary, for `count` steps from `start`."""
    needed = self._definitions.upstream(atoms, self.known)
    step = compat.rebuilt(self._jaxpr, list(self.known), needed, atoms)
    axis = lambda var: 0 if var in self._varying else None
    args = (
      lax.dynamic_slice_in_dim(x, start, count)
      if var in self._varying and count < self._loop.length
      else x
      for var, x in self.known.items()
    )
    axes = tuple(map(axis, self.known)), list(map(axis, atoms))
    return jax.vmap(core.jaxpr_as_fun(step), *axes, axis_size=count)(*args)

  def values(self, atoms: Sequence[Any]) -> list[Any]:
    return self._evaluate(atoms, 0, self._loop.length) if atoms else []

  def sums(self, atoms: Sequence[Any]) -> list[Any]:
    """Returns the sums over all steps of variables that vary."""
    if not atoms:
      return []
    length, size = self._loop.length, sum(x.aval.size for x in atoms)
    block = math.ceil(length / math.ceil(length * size / _MAX_TERMS))
    part = lambda *steps: [
      x.sum(0, x.dtype) for x in self._evaluate(atoms, *steps)
    ]
    first = length % block or block

    def add(n: Any, totals: list[Any]) -> list[Any]:
      return list(map(lax.add, totals, part(first + n * block, block)))

    if first == length:
      return part(0, first)
    return lax.fori_loop(0, (length - first) // block, add, part(0, first))


class Split:
  """A loop, as what is left of it and what is hoisted.

  Attributes:
    rest: The loop without its hoisted equations. It takes and gives their
      operands and results last.
  """

  def __init__(self, loop: Loop, *, for_kernel: bool = False) -> None:
    """With `for_kernel`, weights and their gradients are computed outside."""
    loop, self._consts = programs.without_calls(loop)
    self._loop, jaxpr = loop, loop.step.jaxpr
    carried = _dependent(loop, Kind.CARRY)
    varying = _dependent(loop, Kind.CARRY, Kind.STEPWISE)
    given = set(jaxpr.invars)
    kept = [Kind.CARRY] + [Kind.WHOLE] * (not for_kernel)
    in_order = [port.kind in kept for port in loop.results]
    awaited = set(jaxprs.upstream(jaxpr.eqns, pick(jaxpr.outvars, in_order)))
    early, late, self._after = [], set[core.Var](), []
    for eqn in jaxpr.eqns:
      operands, result = jaxprs.variables(eqn.invars), eqn.outvars[0]
      is_large = _is_large(eqn) and result in varying
      if not late.isdisjoint(operands) or (is_large and eqn not in awaited):
        self._after.append(eqn)
        late.update(eqn.outvars)
      elif is_large and result not in carried:
        early.append(result)
      elif for_kernel and _is_large(eqn) and not is_large:
        early.append(result)
      elif is_large and for_kernel:
        early += (x for x in operands if x not in varying and x not in given)
    self._early = list(dict.fromkeys(early))
    self._before = jaxprs.upstream(jaxpr.eqns, self._early)
    self._inside = [
      not (isinstance(x, core.Var) and x in late) for x in jaxpr.outvars
    ]
    self._saved = [
      x for x in jaxprs.free_variables(self._after) if x in carried
    ]
    results = [*pick(jaxpr.outvars, self._inside), *self._saved]
    middle = jaxprs.upstream(jaxpr.eqns, results, set(early))
    taken = (STEPWISE if x in varying else WHOLE for x in self._early)
    self.rest = loop.replace(
      step=compat.rebuilt(
        jaxpr, [*jaxpr.invars, *self._early], middle, results
      ),
      operands=(*loop.operands, *taken),
      results=pick(loop.results, self._inside) + (STEPWISE,) * len(self._saved),
    )

  def products(self) -> list[int]:
    """Returns how many matmuls run before the loop, and how many after it."""
    return [sum(map(_is_large, x)) for x in (self._before, self._after)]

  def run(
    self,
    run_rest: Callable[[Loop, Sequence[Any]], Sequence[Any]],
    *args: Any,
  ) -> list[Any]:
    """Returns the loop's results, given how to run `rest` on its operands."""
    operands = [*self._consts, *args]
    loop, steps = self._loop, _AllSteps(self._loop, operands)
    early = steps.values(self._early)
    steps.known.update(zip(self._early, early))
    values = run_rest(self.rest, [*operands, *early])
    steps.known.update(zip(self._saved, values[sum(self._inside) :]))
    outputs = list(zip(loop.step.jaxpr.outvars, loop.results, self._inside))
    summed = [
      x for x, port, flag in outputs if port.kind is Kind.WHOLE and not flag
    ]
    ready, sums = iter(values), iter(steps.sums(summed))

    def result(var: Any, port: Any, is_inside: bool) -> Any:
      if is_inside or port.kind is Kind.WHOLE:
        return next(ready if is_inside else sums)
      return jnp.moveaxis(steps.values([var])[0], 0, port.axis)

    return [result(*x) for x in outputs]
