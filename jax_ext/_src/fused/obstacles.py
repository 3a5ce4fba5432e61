"""Decides which equations keep a region from being one kernel.

The answers depend on the jaxpr alone, and so are the same on every platform.
"""

from collections.abc import Container, Sequence
import math
from typing import Any

from jax.extend import core

from ..codegen.errors import Unsupported
from ..codegen.frontend import dtypes
from ..codegen.frontend import evaluate
from ..codegen.frontend import inlining
from ..codegen.frontend import jaxprs
from ..codegen.frontend.decompositions import pooling
from ..codegen.frontend.decompositions import trace
from ..codegen.frontend.jaxprs import types
from ..codegen.frontend.rules import elementwise
from ..codegen.ir.builder import ProgramBuilder
from ..codegen.regions import search
from ..lax_utils import phases

_NOT_ALONG_ROWS = (
  "is not elementwise, a view, a gather, a window or a reduction"
)
# A region may hold these as far as their decompositions are elementwise.
_WINDOWS = frozenset(
  """conv_general_dilated reduce_window reduce_window_max reduce_window_min
  reduce_window_sum select_and_gather_add select_and_scatter_add""".split()
)
_CUMULATIVE = frozenset("cumsum cumprod cummax cummin cumlogsumexp".split())
# These move no element, so XLA needs no kernel for them either.
VIEWS = elementwise.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze"}
# Past all of these, a pass of XLA's own over a scatter's array is quicker.
_MAX_FAST_UPDATES, _MIN_SLOW_ROW, _MIN_SLOW_SIZE = 2, 128, 1 << 14
# A window that reads another's results has a copy of the other's code for each
# of its taps. Past this many taps in all, that takes many seconds to compile.
_MAX_NESTED_TAPS = 256


def _size(aval: Any) -> int:
  return math.prod(getattr(aval, "shape", ()))


def _long_axes(eqn: core.JaxprEqn) -> list[int]:
  return [i for i, n in enumerate(jaxprs.operand_type(eqn).shape) if n != 1]


def _reduced_axes(eqn: core.JaxprEqn) -> list[int]:
  name = eqn.primitive.name
  reduces = name.startswith("reduce_") or name in ("argmax", "argmin")
  if not reduces or "axes" not in eqn.params:
    return []
  return [axis for axis in _long_axes(eqn) if axis in eqn.params["axes"]]


def _needs_loops(eqn: core.JaxprEqn) -> bool:
  key = {"transpose": "permutation", "reshape": "dimensions"}
  if eqn.primitive.name not in key:
    return eqn.primitive.name in _CUMULATIVE
  order = eqn.params[key[eqn.primitive.name]] or ()
  long = [axis for axis in order if axis in _long_axes(eqn)]
  return bool(long) and long[-1] != max(long)


def needs_loops(eqns: Sequence[core.JaxprEqn]) -> bool:
  """Whether a kernel takes the passes for loops, and not those for regions.

  Those carry values along an axis, and transpose tiles in registers. They also
  store each level of a tree that interleaves its results, as the derivative of
  `cummax` is, where a region would compute all levels for each element.
  """
  interleaved: set[core.Var] = set()
  for eqn in eqns:
    follows = not interleaved.isdisjoint(jaxprs.variables(eqn.invars))
    spreads = any(gap for *_, gap in eqn.params.get("padding_config", ()))
    if _needs_loops(eqn) or (follows and spreads):
      return True
    interleaved.update(eqn.outvars if follows or spreads else ())
  return False


def _updates_per_element(eqn: core.JaxprEqn) -> int:
  """Returns how many of a scatter's updates each element must look at."""
  batches = eqn.params["dimension_numbers"].scatter_indices_batching_dims
  shape = types(eqn.invars)[1].shape[:-1]
  return math.prod(n for axis, n in enumerate(shape) if axis not in batches)


def is_slow(eqn: core.JaxprEqn) -> bool:
  """Whether XLA is faster at an equation that a kernel could hold.

  In a kernel every element of a scatter's row looks at each of its updates. A
  large pool is faster in its own kernel, which XLA calls.
  """
  phase = eqn.params.get("phase")
  if window := pooling.window_of(phase):
    return window.positions > pooling.MAX_FAST_IN_A_REGION
  if isinstance(phase, phases.Phase) and not trace.has_rule(phase):
    inner, _ = inlining.without_calls(trace.decomposition(eqn))
    return any(map(is_slow, inner.eqns))
  if not eqn.primitive.name.startswith("scatter"):
    return False
  updates, shapes = _updates_per_element(eqn), types(eqn.invars)
  each_update = updates * _size(shapes[0]) / max(1, _size(shapes[2]))
  is_large = _size(shapes[0]) >= _MIN_SLOW_SIZE
  return (
    is_large and updates > _MAX_FAST_UPDATES and each_update > _MIN_SLOW_ROW
  )


def _taps(eqn: core.JaxprEqn) -> int:
  """Returns the size of an equation's window, or 1 if it has none."""
  phase = eqn.params.get("phase")
  if window := pooling.window_of(phase):
    return window.positions
  if isinstance(phase, phases.Phase) and not trace.has_rule(phase):
    inner, _ = inlining.without_calls(trace.decomposition(eqn))
    return math.prod(map(_taps, inner.eqns))
  if eqn.primitive.name == "conv_general_dilated":
    _, _, *spatial = eqn.params["dimension_numbers"].rhs_spec
    return math.prod(types(eqn.invars)[1].shape[axis] for axis in spatial)
  is_window = eqn.primitive.name in _WINDOWS
  return math.prod(eqn.params["window_dimensions"]) if is_window else 1


def windows_to_store(
  eqns: Sequence[core.JaxprEqn], outside: Container[int]
) -> set[int]:
  """Returns the windows whose kernels should end, since others read them.

  Args:
    eqns: A region's equations, to which the numbers refer.
    outside: Those that no kernel holds.
  """
  stored, nested = set[int](), dict[int, int]()
  nearest: dict[core.Var, set[int]] = {}  # The windows that a value follows.
  for n, eqn in enumerate(eqns):
    if n in outside:
      continue
    reads = jaxprs.variables(eqn.invars)
    earlier = {m for x in reads for m in nearest.get(x, ())}
    if (taps := _taps(eqn)) > 1:
      stored |= {m for m in earlier if taps * nested[m] > _MAX_NESTED_TAPS}
      nested[n] = taps * max((nested[m] for m in earlier - stored), default=1)
      earlier = {n}
    nearest.update(dict.fromkeys(eqn.outvars, earlier))
  return stored


def _try_rule(eqn: core.JaxprEqn) -> None:
  """Translates one equation on trial, which may raise `Unsupported`."""
  # Ops and windows have no rules. `refusal` tries their decompositions.
  is_op = isinstance(eqn.params.get("phase"), phases.Phase)
  if not is_op and eqn.primitive.name not in _WINDOWS:
    builder = ProgramBuilder()
    args = [elementwise.full(builder, 0, aval) for aval in types(eqn.invars)]
    evaluate.Evaluator(builder, "", 0, has_scopes=False).equation(eqn, args)


def refusal(eqn: core.JaxprEqn) -> str | None:
  """Returns why no kernel can hold an equation, as in `Unsupported.reason`."""
  name, phase = eqn.primitive.name, eqn.params.get("phase")
  if isinstance(phase, phases.Phase) and not trace.has_rule(phase):
    if (window := pooling.window_of(phase)) and pooling.objection(window):
      return pooling.objection(window)
    for inner in inlining.without_calls(trace.decomposition(eqn))[0].eqns:
      if reason := refusal(inner):
        return f"holds {inner.primitive.name}, which {reason}"
  elif name in _WINDOWS:
    if (inner := trace.decomposition(eqn)) is None:
      return trace.why_not(eqn)
    if any(map(refusal, inlining.without_calls(inner)[0].eqns)):
      return "is no depthwise filter or pool over a small window"
  elif name == "dot_general" or not evaluate.has_rule(name):
    return _NOT_ALONG_ROWS
  avals = types([*eqn.invars, *eqn.outvars])
  try:
    for aval in avals:
      dtypes.computed_as(aval.dtype)
    if name.startswith("scatter") or any(
      dtypes.pair_type(aval.dtype) for aval in avals
    ):
      _try_rule(eqn)
  except Unsupported as why:
    return str(why)
  if (axes := _reduced_axes(eqn)) and name != "reduce_sum":
    if axes != _long_axes(eqn)[-len(axes) :]:
      return f"reduces axes {eqn.params['axes']}, which are not the last ones"
    if dtypes.is_complex(avals[0].dtype):
      return "works on complex numbers"
  if name.startswith("scatter") and (
    (count := _updates_per_element(eqn)) > search.MAX_UPDATES
  ):
    return (
      f"writes {count} places of one row, and only {search.MAX_UPDATES} are "
      "supported"
    )
  return None


def largest(eqns: Sequence[core.JaxprEqn]) -> int:
  """Returns the size of the largest array that the equations touch."""
  atoms = (x for eqn in eqns for x in (*eqn.invars, *eqn.outvars))
  return max(map(_size, types(atoms)), default=0)


def across_rows(eqn: core.JaxprEqn, follows_reduction: bool) -> str | None:
  """If a reduction needs all rows, returns the message for its later use."""
  axes = _reduced_axes(eqn)
  if not axes or axes[0] != _long_axes(eqn)[0]:
    return None
  way_out = "return it, and pass it to a second region"
  if axes[-1] != _long_axes(eqn)[-1]:
    return (
      "sums over leading axes, and the sum is then used at full size; "
      + way_out
    )
  if follows_reduction:
    return (
      "reduces the results of all rows, and its own is then used at full size; "
      + way_out
    )
  return None


def reduces_rows(eqn: core.JaxprEqn) -> bool:
  """Whether an equation reduces each of several rows to a value."""
  return bool(_reduced_axes(eqn)) and _size(jaxprs.result_type(eqn)) > 1
