"""The `fused` decorator."""

from collections.abc import Callable, Sequence
import functools
from typing import Any, NoReturn, overload, ParamSpec, TypeVar

import jax
from jax.extend import core
import jax.numpy as jnp

from ... import compat
from ...diagnostics import FusionError
from ...lax_utils import kernels
from ...lax_utils.phases import pick
from ...lax_utils.phases import place
from . import primitive
from . import statics
from . import transforms

_P = ParamSpec("_P")
_R = TypeVar("_R")

_Space = jax.memory.Space


def _refuse(name: str, obstacle: str) -> NoReturn:
  raise FusionError(
    f"fused: {name} is not one kernel: {obstacle}. Move that operation out of "
    "the function, or pass strict=False to let XLA run it."
  )


def _in_space(x: Any, space: Any) -> Any:
  return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def _spaces(out_spaces: Any, count: int) -> Sequence[Any]:
  if out_spaces is None or isinstance(out_spaces, _Space):
    return [out_spaces or _Space.Device] * count
  spaces = jax.tree.leaves(out_spaces)
  if len(spaces) != count:
    raise ValueError(
      f"fused: out_spaces={out_spaces} has {len(spaces)} entries, but the "
      f"function returns {count} arrays."
    )
  return spaces


def make_region(
  function: Callable[..., Any],
  options: primitive.RegionOptions,
  *,
  strict: bool,
  out_spaces: Any = None,
) -> Callable[..., Any]:
  """Returns `function` as a region."""
  kernels.check_implementation(
    options.op, primitive.KERNELS, options.implementation
  )

  def call(tree: Any, static: tuple[Any, ...], key: Any, *arrays: Any) -> Any:
    del key  # It only tells `jit` when to trace again.

    def flat_function(*args: Any) -> Any:
      leaves = place(args, [leaf is None for leaf in static], static)
      positional, named = tree.unflatten(leaves)
      return function(*positional, **named)

    args = [_in_space(x, _Space.Device) for x in arrays]
    closed, types = jax.make_jaxpr(flat_function, return_shape=True)(*args)
    # Printing, Refs and collectives must stay where JAX's transformations see
    # them.
    if effectful := [eqn for eqn in closed.eqns if eqn.effects]:
      if strict:
        line = compat.user_line(effectful[0])
        name = effectful[0].primitive.name
        _refuse(options.name, f"{name} at {line} has side effects")
      results = core.jaxpr_as_fun(closed)(*args)
    else:
      region = transforms.Region.of(closed)
      if strict:
        for obstacle in primitive.obstacles_of(region.jaxpr):
          _refuse(options.name, obstacle)
      results = region(options, *args)
    placed = map(_in_space, results, _spaces(out_spaces, len(results)))
    return jax.tree.unflatten(jax.tree.structure(types), placed)

  # The jit makes eager calls fast, and vanishes inside another.
  call.__name__ = options.name
  compiled = jax.jit(call, static_argnums=(0, 1, 2), inline=compat.INLINE)

  @functools.wraps(function)
  def wrapper(*args: Any, **kwargs: Any) -> Any:
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = [isinstance(leaf, statics.ARRAYS) for leaf in leaves]
    arrays = pick(leaves, traced)
    static = tuple(None if flag else x for x, flag in zip(leaves, traced))
    if jax.config.jax_disable_jit:
      args, kwargs = jax.tree.unflatten(
        tree, place(list(map(jnp.asarray, arrays)), traced, static)
      )
      return function(*args, **kwargs)
    others = function, *static, *statics.node_data(tree)
    try:
      key = tuple(statics.key(x) for x in others if x is not None)
    except statics.MutableError:
      modules = statics.linen_modules(others)
    else:
      return compiled(tree, static, key, *arrays)
    # Linen refuses to make its variables inside another trace.
    if any(module.is_initializing() for module in modules):
      return function(*args, **kwargs)
    before = jax.tree.leaves([module.variables for module in modules])
    results = call(tree, static, None, *arrays)
    after = jax.tree.leaves([module.variables for module in modules])
    if list(map(id, before)) != list(map(id, after)):
      raise FusionError(
        f"fused: {options.name} writes a Linen variable. Return the new value, "
        "and write it outside the function."
      )
    return results

  return wrapper


@overload
def fused(
  function: Callable[_P, _R],
  /,
  *,
  out_spaces: Any = None,
  strict: bool = True,
  implementation: str | None = None,
) -> Callable[_P, _R]: ...


@overload
def fused(
  function: None = None,
  /,
  *,
  out_spaces: Any = None,
  strict: bool = True,
  implementation: str | None = None,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def fused(
  function: Callable[..., Any] | None = None,
  /,
  *,
  out_spaces: Any = None,
  strict: bool = True,
  implementation: str | None = None,
) -> Any:
  """Makes a function run as one kernel, with no full-size temporary.

  >>> @jax_ext.fused
  ... def rms_norm(x, scale):
  ...   return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * scale

  Args:
    function: Takes and returns pytrees. Its array arguments are traced, as by
      `jax.jit`; all others, Python numbers included, are static.
    out_spaces: A `jax.memory.Space` for each result, or one for all. By default
      results are in device memory. Arguments may be in any space.
    strict: If false, XLA runs what cannot be fused, between our kernels.
    implementation: "cpu", "gpu", "xla", or None for the platform's own.

  Returns:
    The fused function or, without `function`, a decorator. When it is traced,
    it raises `FusionError` if it is strict and does not fit one kernel.
  """
  if not all(isinstance(x, _Space) for x in jax.tree.leaves(out_spaces)):
    raise TypeError(
      f"fused: out_spaces={out_spaces!r} must hold jax.memory.Space values."
    )
  if function is None:
    return functools.partial(
      fused, out_spaces=out_spaces, strict=strict, implementation=implementation
    )
  if not callable(function):
    raise TypeError(
      f"fused: function={function!r} is not callable. Pass options by keyword."
    )
  name = getattr(function, "__name__", type(function).__name__)
  options = primitive.RegionOptions("fused", name, implementation)
  return make_region(function, options, strict=strict, out_spaces=out_spaces)
