"""The private parts of JAX that `fused` needs."""

from collections.abc import Callable
import os
from typing import Any

import jax
from jax._src import core
from jax._src import source_info_util
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_user_file(name: str | None) -> bool:
  """Whether a source file belongs to neither JAX, jax_ext nor Python."""
  return (
    name is not None
    and source_info_util.is_user_filename(name)
    and not name.startswith(_PACKAGE)
  )


def user_line(eqn: core.JaxprEqn) -> str:
  """Returns the innermost line of the user's code that led to `eqn`."""
  # A library function that was fused as it is has only its caller's line.
  for source in eqn.source_info, source_info_util.current():
    for frame in source_info_util.user_frames(source.traceback):
      if is_user_file(frame.file_name):
        return f"{frame.file_name}:{frame.start_line}"
  return "an unknown line"


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
  """Returns a jaxpr and its constants, whether or not it is closed."""
  return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def apply_eqn(eqn: core.JaxprEqn, *args: Any) -> list[Any]:
  """Returns the results of `eqn` on other operands."""
  with eqn.ctx.manager:
    params = eqn.primitive.get_bind_params(eqn.params)
    results = eqn.primitive.bind(*args, **params)
  return list(results) if eqn.primitive.multiple_results else [results]


def register_linearize_rule(
  primitive: core.Primitive, rule: Callable[..., Any]
) -> None:
  """Registers `rule(nonzero, *primals, **params)`.

  It returns the results, which of them have nonzero tangents, the residuals and
  `linear(residuals, *tangents)`.
  """

  def adapted(_: bool, *args: Any, **params: Any) -> tuple[Any, ...]:
    results, nonzero, residuals, linear = rule(*args, **params)
    if jax.__version_info__ < (0, 11):
      return results, nonzero, residuals, linear
    return results, nonzero, residuals, None, lambda r, _, *t: linear(r, *t)

  ad.primitive_linearizations[primitive] = adapted


def constants_as_arguments(closed: Any) -> core.Jaxpr:
  """Returns the jaxpr with its constants as its first arguments."""
  return partial_eval.convert_constvars_jaxpr(closed.jaxpr)


def expand_high_level(eqn: core.JaxprEqn, *args: Any) -> Any:
  """Applies the ordinary primitives that a `hijax` equation stands for."""
  return eqn.primitive.to_lojax(*args, **eqn.params)


def keep_high_level_inside(primitive: core.Primitive) -> None:
  """Leaves the `hijax` equations in a primitive's jaxpr to its own lowering."""
  primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
