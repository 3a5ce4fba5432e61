"""What a patient user can do for `lax.scan` without leaving JAX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import functools
import itertools
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from tools.benchmarks.scan_cases import Array
from tools.benchmarks.scan_cases import Case
from tools.benchmarks.scan_cases import Scan

Step = Callable[..., Any]

_WIDE = {"xla_cpu_prefer_vector_width": 512}
_FAST = {"xla_cpu_enable_fast_math": True, "xla_cpu_enable_fast_min_max": True}
_FLAGS: Mapping[str, Mapping[str, Any]] = {
  "": {},
  "512 bits": _WIDE,
  "512 bits, fast math": _WIDE | _FAST,
}


def _product_as_sum(a: Array, b: Array, dimension_numbers: Any) -> Array:
  """Returns `lax.dot_general`'s result, by multiplying and summing."""
  summed, batch = dimension_numbers
  # Each axis of the terms is a pair of an axis of `a` and one of `b`, or None.
  free = [
    [i for i in range(x.ndim) if i not in (*summed[n], *batch[n])]
    for n, x in enumerate((a, b))
  ]
  kept = [
    *zip(*batch),
    *((i, None) for i in free[0]),
    *((None, i) for i in free[1]),
  ]
  axes = [*kept, *zip(*summed)]

  def aligned(x: Array, own: Sequence[int | None]) -> Array:
    x = x.transpose([i for i in own if i is not None])
    return lax.expand_dims(x, [n for n, i in enumerate(own) if i is None])

  terms = aligned(a, [i for i, _ in axes]) * aligned(b, [i for _, i in axes])
  return terms.sum(tuple(range(len(kept), len(axes))))


def _has_products(jaxpr: Any) -> bool:
  return "dot_general" in str(jaxpr)


def _evaluate_with_sums(closed: Any, *args: Any) -> list[Any]:
  jaxpr = closed.jaxpr
  values = dict(zip(jaxpr.constvars, closed.consts))
  values.update(zip(jaxpr.invars, args))

  def read(atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]

  for eqn in jaxpr.eqns:
    operands = list(map(read, eqn.invars))
    if eqn.primitive.name == "dot_general":
      a, b = operands
      results = [_product_as_sum(a, b, eqn.params["dimension_numbers"])]
    elif eqn.primitive.name == "jit" and _has_products(eqn.params["jaxpr"]):
      results = _evaluate_with_sums(eqn.params["jaxpr"], *operands)
    else:
      result = eqn.primitive.bind(*operands, **eqn.params)
      results = result if eqn.primitive.multiple_results else [result]
    values.update(zip(eqn.outvars, results))
  return list(map(read, jaxpr.outvars))


def _with_sums(step: Step) -> Step:
  """Returns a step without products, for each of which XLA calls a library."""

  def rewritten(*args: Any) -> Any:
    closed, types = jax.make_jaxpr(step, return_shape=True)(*args)
    results = _evaluate_with_sums(closed, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(types), results)

  return rewritten


def _scan_with(rewrites: Sequence[Callable[[Step], Step]]) -> Scan:
  def scan(step: Step, *args: Any, **kwargs: Any) -> Any:
    for rewrite in rewrites:
      step = rewrite(step)
    return lax.scan(step, *args, **kwargs)

  return scan


class Variant(NamedTuple):
  """A way to run a loop: a `scan` for its case, and XLA's options."""

  name: str
  scan: Scan
  options: Mapping[str, Any]


def variants(case: Case, *, training: bool) -> Iterator[Variant]:
  """Yields every combination of the flags and the rewrites that apply."""
  rewrites: dict[str, Callable[[Step], Step]] = {}
  plain = functools.partial(case.function, lax.scan)
  if _has_products(jax.make_jaxpr(plain)(*case.arguments())):
    rewrites["sums"] = _with_sums
  if training:
    rewrites["checkpoint"] = functools.partial(
      jax.checkpoint, prevent_cse=False
    )
  on_cpu = jax.default_backend() == "cpu"
  for count in range(len(rewrites) + 1):
    for chosen in itertools.combinations(rewrites, count):
      scan = _scan_with([rewrites[x] for x in chosen])
      for flags, options in _FLAGS.items() if on_cpu else [("", {})]:
        if name := ", ".join(filter(None, [*chosen, flags])):
          yield Variant(name, scan, options)
