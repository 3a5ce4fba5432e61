"""Decomposes reductions over sliding windows, and those by a user's function.

A small window is unrolled into one strided slice for each of its elements, so
that all of the work is elementwise. A large one is a view with more axes.
"""

from collections.abc import Callable, Sequence
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
import jax.numpy as jnp
import numpy as np

from .... import compat
from ... import ir

_Array = jax.Array
_Ints = tuple[int, ...]

# The most elements of a window that is unrolled.
MAX_UNROLLED = 64
# XLA too reduces a long axis in runs of this many, which keeps sums accurate.
_RUN = 32

# A view of an array whose axes are each window's position, and then the
# position within a window.
windows_p = core.Primitive("jax_ext_windows")


class Windows(NamedTuple):
  """The windows that slide over an array which is already padded.

  Attributes:
    counts: How many there are along each axis.
    sizes: How many elements each has along each axis.
    strides: The distances between windows.
    dilations: The distances between a window's elements.
  """

  counts: _Ints
  sizes: _Ints
  strides: _Ints
  dilations: _Ints

  @classmethod
  def over(
    cls, shape: _Ints, sizes: Any, strides: Any, dilations: Any
  ) -> "Windows":
    fields = [tuple(map(int, x)) for x in (sizes, strides, dilations)]
    counts = (
      max(0, (n - (size - 1) * dilation - 1) // stride + 1)
      for n, size, stride, dilation in zip(shape, *fields)
    )
    return cls(tuple(counts), *fields)

  @property
  def size(self) -> int:
    return math.prod(self.sizes)

  def exchanged(self) -> "Windows":
    """Returns the windows that each hold one element of all of these."""
    return Windows(self.sizes, self.counts, self.dilations, self.strides)

  def starts(self) -> list[_Ints]:
    """Returns where the first window's elements are, in row-major order."""
    spans = zip(self.sizes, self.dilations)
    return list(itertools.product(*(range(0, n * d, d) for n, d in spans)))

  def ends(self, start: _Ints) -> list[int]:
    spans = zip(start, self.counts, self.strides)
    return [first + (n - 1) * stride + 1 for first, n, stride in spans]

  def elements(self, x: _Array) -> list[_Array]:
    """Returns, for each position within a window, its values in all of them."""
    return [
      lax.slice(x, at, self.ends(at), self.strides) for at in self.starts()
    ]

  def view(self, x: _Array) -> _Array:
    return windows_p.bind(x, **self._asdict())


@windows_p.def_abstract_eval
def _view_type(x: Any, *, counts: _Ints, sizes: _Ints, **_: Any) -> Any:
  return jax.core.ShapedArray((*counts, *sizes), x.dtype)


def _gathered(x: _Array, **fields: _Ints) -> _Array:
  windows = Windows(**fields)
  shape = (*windows.counts, *windows.sizes)
  along = functools.partial(lax.broadcasted_iota, np.int32, shape)
  steps = enumerate(zip(windows.strides, windows.dilations))
  return x[tuple(along(n) * a + along(x.ndim + n) * b for n, (a, b) in steps)]


mlir.register_lowering(
  windows_p, mlir.lower_fun(_gathered, multiple_results=False)
)


def padded(x: _Array, value: Any, padding: Any, dilation: Any) -> _Array:
  config = [(low, high, d - 1) for (low, high), d in zip(padding, dilation)]
  is_needed = any(map(any, config))
  return lax.pad(x, jnp.asarray(value, x.dtype), config) if is_needed else x


def widened(x: _Array) -> _Array:
  """Returns narrow floats as float32, in which they are summed."""
  is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
  return x.astype(np.float32) if is_narrow else x


def _framed(
  x: _Array,
  value: Any,
  *,
  window_dimensions: _Ints,
  window_strides: _Ints,
  padding: Any,
  base_dilation: _Ints | None = None,
  window_dilation: _Ints | None = None,
) -> tuple[_Array, Windows]:
  """Returns an operand padded with `value`, and the windows over that."""
  ones = (1,) * x.ndim
  x = padded(x, value, padding, base_dilation or ones)
  geometry = window_dimensions, window_strides, window_dilation or ones
  return x, Windows.over(x.shape, *geometry)


def limit(dtype: Any, *, is_lowest: bool) -> Any:
  if dtype == np.bool_:
    return not is_lowest
  if jnp.issubdtype(dtype, jnp.inexact):
    return -np.inf if is_lowest else np.inf
  return np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max


def _reduce_window(name: str, operand: _Array, **params: Any) -> list[_Array]:
  x = widened(operand)
  filler = 0 if name == "sum" else limit(x.dtype, is_lowest=name == "max")
  x, windows = _framed(x, filler, **params)
  if windows.size <= MAX_UNROLLED:
    combine: Any = {"sum": jnp.add, "max": lax.max, "min": lax.min}[name]
    total = functools.reduce(combine, windows.elements(x))
  else:
    total = getattr(windows.view(x), name)(tuple(range(x.ndim, 2 * x.ndim)))
  return [total.astype(operand.dtype)]


def _fold(
  combine: Callable[..., Sequence[_Array]],
  starts: Sequence[_Array],
  terms: Sequence[_Array],
  is_real: _Array,
) -> list[_Array]:
  """Combines terms in order along their first axis, leaving out padding."""
  shape = terms[0].shape[1:]
  for _ in shape:
    combine = jax.vmap(combine)

  def step(totals: list[_Array], own: Any) -> tuple[list[_Array], None]:
    pairs = zip(combine(*totals, *own[0]), totals)
    return [jnp.where(own[1], new, old) for new, old in pairs], None

  totals = [jnp.broadcast_to(x, shape) for x in starts]
  if len(is_real) > _RUN // 2:
    return lax.scan(step, totals, (terms, is_real))[0]
  for n, flags in enumerate(is_real):
    totals, _ = step(totals, ([x[n] for x in terms], flags))
  return totals


def _as_function(jaxpr: Any, consts: Sequence[Any] = ()) -> Any:
  jaxpr, own = compat.open_jaxpr(jaxpr)
  return functools.partial(jax.core.eval_jaxpr, jaxpr, own or consts)


def _leading(x: _Array, dims: Sequence[int]) -> _Array:
  """Merges some axes into a new first one."""
  x = jnp.moveaxis(x, dims, range(len(dims)))
  return x.reshape(math.prod(x.shape[: len(dims)]), *x.shape[len(dims) :])


def _reduce(
  *args: _Array, jaxpr: Any, dimensions: _Ints, **_: Any
) -> list[_Array]:
  count, combine = len(args) // 2, _as_function(jaxpr)
  terms = [_leading(x, sorted(dimensions)) for x in args[:count]]
  while (size := len(terms[0])) > _RUN:
    runs, rest = ir.ceil_div(size, _RUN), terms[0].shape[1:]
    config = [(0, runs * _RUN - size, 0), *[(0, 0, 0)] * len(rest)]
    terms = [
      lax.pad(x, start, config).reshape(runs, _RUN, *rest).swapaxes(0, 1)
      for x, start in zip(terms, args[count:])
    ]
    is_real = lax.iota(np.int32, runs * _RUN) < size
    is_real = is_real.reshape(runs, _RUN, *[1] * len(rest)).swapaxes(0, 1)
    terms = _fold(combine, args[count:], terms, is_real)
  return _fold(combine, args[count:], terms, jnp.ones(size, bool))


def _terms(x: _Array, value: Any, **params: Any) -> _Array:
  """Returns the windows' elements, along a new first axis."""
  x, windows = _framed(x, value, **params)
  return _leading(windows.view(x), range(x.ndim, 2 * x.ndim))


def _reduce_window_by_function(
  *args: _Array, jaxpr: Any, consts: Any, **params: Any
) -> list[_Array]:
  count = len(args) // 2
  terms = [_terms(x, 0, **params) for x in args[:count]]
  is_real = _terms(jnp.ones(args[0].shape, bool), False, **params)
  return _fold(_as_function(jaxpr, consts), args[count:], terms, is_real)


def _selected(
  select: Any, keys: Sequence[_Array], labels: Sequence[Any]
) -> Any:
  """Returns the label of the key that `select` keeps against all later ones."""
  best, found = keys[0], labels[0]
  for key, label in zip(keys[1:], labels[1:]):
    stays = select.bind(best, key)
    best, found = jnp.where(stays, best, key), jnp.where(stays, found, label)
  return found


def _select_and_gather_add(
  tangents: _Array, operand: _Array, *, select_prim: Any, **params: Any
) -> list[_Array]:
  filler = limit(operand.dtype, is_lowest=select_prim is lax.ge_p)
  x, windows = _framed(operand, filler, **params)
  keys = windows.elements(x)
  labels = windows.elements(_framed(tangents, 0, **params)[0])
  first = jnp.full_like(keys[0], filler), jnp.zeros_like(labels[0])
  return [_selected(select_prim, [first[0], *keys], [first[1], *labels])]


def _select_and_scatter_add(
  source: _Array, operand: _Array, *, select_prim: Any, **params: Any
) -> list[_Array]:
  filler = limit(operand.dtype, is_lowest=select_prim is lax.ge_p)
  x, windows = _framed(operand, filler, **params)
  labels = np.arange(windows.size, dtype=np.int32)
  chosen = _selected(select_prim, windows.elements(x), list(labels))
  total, terms = None, widened(source)
  for label, start in zip(labels, windows.starts()):
    spans = zip(start, windows.ends(start), x.shape, params["padding"])
    padding = [(a - low, n - b - high) for a, b, n, (low, high) in spans]
    own = jnp.where(chosen == label, terms, jnp.zeros_like(terms))
    term = padded(own, 0, padding, windows.strides)
    total = term if total is None else total + term
  return [jnp.asarray(total, source.dtype)]


DECOMPOSITIONS: dict[str, Callable[..., list[_Array]]] = {
  "reduce": _reduce,
  "reduce_window": _reduce_window_by_function,
  "select_and_gather_add": _select_and_gather_add,
  "select_and_scatter_add": _select_and_scatter_add,
  **{
    f"reduce_window_{name}": functools.partial(_reduce_window, name)
    for name in ("sum", "max", "min")
  },
}
