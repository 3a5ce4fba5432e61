"""The only module that imports `jax._src` or depends on JAX's version.

Private names are looked up when they are used, so one that a new JAX has
renamed breaks only what needs it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import dataclasses
import functools
import inspect
import json
import math
import os
import traceback
import types
from typing import Any, TYPE_CHECKING, TypeVar

import jax
from jax.extend.core import ClosedJaxpr
from jax.extend.core import Jaxpr
from jax.extend.core import JaxprEqn
from jax.extend.core import Primitive
from jax.extend.core import Var
from jax.extend.mlir import ir
from jax.interpreters import mlir
import numpy as np

from . import diagnostics

_F = TypeVar("_F", bound=Callable[..., Any])

_TESTED = "0.10.2 to 0.12.2"


class _Private:
  """Stands for a module of `jax._src`."""

  def __init__(self, name: str) -> None:
    self._name = f"jax._src.{name}"

  def __getattr__(self, name: str) -> Any:
    if name.startswith("__"):
      raise AttributeError(name)
    try:
      package, _, module = self._name.rpartition(".")
      parent = __import__(package, globals(), fromlist=[module])
      value = getattr(getattr(parent, module), name)
    except (AttributeError, ImportError) as error:
      raise ImportError(
        f"This part of jax_ext needs {self._name}.{name}, which JAX "
        f"{jax.__version__} lacks. It is tested with JAX {_TESTED}: install "
        "one of those, or a newer jax_ext."
      ) from error
    setattr(self, name, value)
    return value


if TYPE_CHECKING:
  from jax._src import ad_util
  from jax._src import callback
  from jax._src import checkify
  from jax._src import compilation_cache
  from jax._src import config
  from jax._src import core
  from jax._src import debugging
  from jax._src import dispatch
  from jax._src import linear_util
  from jax._src import named_sharding
  from jax._src import sharding_impls
  from jax._src import source_info_util
  from jax._src import state
  from jax._src import traceback_util
  from jax._src import util
  from jax._src.interpreters import ad
  from jax._src.interpreters import batching
  from jax._src.interpreters import mlir as jax_mlir
  from jax._src.interpreters import partial_eval
  from jax._src.lib import xla_client
else:
  ad_util = _Private("ad_util")
  callback = _Private("callback")
  checkify = _Private("checkify")
  compilation_cache = _Private("compilation_cache")
  config = _Private("config")
  core = _Private("core")
  debugging = _Private("debugging")
  dispatch = _Private("dispatch")
  linear_util = _Private("linear_util")
  named_sharding = _Private("named_sharding")
  sharding_impls = _Private("sharding_impls")
  source_info_util = _Private("source_info_util")
  state = _Private("state")
  traceback_util = _Private("traceback_util")
  util = _Private("util")
  ad = _Private("interpreters.ad")
  batching = _Private("interpreters.batching")
  jax_mlir = _Private("interpreters.mlir")
  partial_eval = _Private("interpreters.partial_eval")
  xla_client = _Private("lib.xla_client")

# What other modules use just as JAX has it.
_ALIASES: dict[str, Callable[[], Any]] = {
  "AbstractRef": lambda: state.AbstractRef,
  "DuplicateSpecError": lambda: named_sharding.DuplicateSpecError,
  "GSPMDSharding": lambda: sharding_impls.GSPMDSharding,
  "HloSharding": lambda: xla_client.HloSharding,
  "ManualAxisType": lambda: core.ManualAxisType,
  "ShardingTypeError": lambda: core.ShardingTypeError,
  "SubgroupType": lambda: xla_client.OpSharding.Type,
  "is_constant_dim": lambda: core.is_constant_dim,
  "partial_eval_jaxpr": lambda: partial_eval.partial_eval_jaxpr_nounits,
  "sliced_aval": lambda: core.mapped_aval,
  "stacked_aval": lambda: core.unmapped_aval,
}


def __getattr__(name: str) -> Any:
  if name not in _ALIASES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return globals().setdefault(name, _ALIASES[name]())


# As `jax.jit`'s `inline`, leaves no call in the jaxpr. Since JAX has had this
# enum, `True` inlines only at lowering.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def apply_primitive(primitive: Primitive, *args: Any, **params: Any) -> Any:
  """Runs a primitive eagerly, by compiling it alone."""
  return dispatch.apply_primitive(primitive, *args, **params)


def cache(function: Callable[..., Any], size: int = 4096) -> Callable[..., Any]:
  """Memoises `function` per JAX configuration, until `jax.clear_caches`."""
  try:
    return util.cache(size)(function)
  except ImportError as error:
    diagnostics.warn_once(f"jax_ext traces each call again. {error}")
    return function


def cache_while_alive(function: Callable[..., Any]) -> Callable[..., Any]:
  """The same, but only while the first argument has other references."""
  return util.weakref_lru_cache(function)


def donations(operands: Sequence[Any]) -> list[int | None]:
  """Returns, for each MLIR value that is a donated argument, a result's number.

  That is the result of the whole computation that JAX would put in its place.
  """

  def donated_to(value: Any) -> int | None:
    # XLA would copy a buffer that one call both reads and overwrites.
    if not isinstance(value.owner, ir.Block) or list(operands).count(value) > 1:
      return None
    function = value.owner.owner.operation
    if function.name != "func.func" or "arg_attrs" not in function.attributes:
      return None
    number = ir.BlockArgument(value).arg_number
    attributes: Any = ir.ArrayAttr(function.attributes["arg_attrs"])[number]
    if "tf.aliasing_output" in attributes:
      return attributes["tf.aliasing_output"].value
    return number if "jax.buffer_donor" in attributes else None

  return list(map(donated_to, operands))


def match_varying_axes(*arrays: Any) -> Sequence[Any]:
  """Inside `shard_map`, makes all arrays vary over the same mesh axes."""
  return core.auto_insert_reshard(*arrays)


def register_dce_rule(
  primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], Any]
) -> None:
  """Registers `rule(used_outputs, eqn) -> (used_inputs, new eqn or None)`."""
  try:
    rules = partial_eval.dce_rules
  except ImportError as error:
    diagnostics.warn_once(f"jax_ext computes unused results too. {error}")
    return
  # JAX 0.12 passes one more argument between the two.
  rules[primitive] = lambda *args: rule(args[0], args[-1])


def require_devices_during_lowering(primitive: Primitive) -> None:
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


def persistent_cache() -> Any:
  """Returns JAX's persistent cache, which has `get` and `put`, or None."""
  if not compilation_cache.is_persistent_cache_enabled():
    return None
  return compilation_cache._get_cache(jax.local_devices()[0].client)


def lowering_rule(primitive: Primitive, platform: str | None) -> Any:
  """Returns the rule for one platform alone, or the common one, or None."""
  tables = jax_mlir._platform_specific_lowerings
  table = tables.get(platform, {}) if platform else jax_mlir._lowerings
  return getattr(table.get(primitive), "rule", None)


def replace_lowering_rule(primitive: Primitive, rule: Any) -> None:
  """Changes a primitive's common rule, and keeps that rule's settings."""
  entry = jax_mlir._lowerings[primitive]
  jax_mlir._lowerings[primitive] = dataclasses.replace(entry, rule=rule)


def function_lowered_by(rule: Any) -> Callable[..., Any] | None:
  """Returns `f`, if a rule is `mlir.lower_fun(f)`."""
  if getattr(rule, "__code__", None) is not mlir.lower_fun(print).__code__:
    return None
  return inspect.getclosurevars(rule).nonlocals["fun"]


class _TracingMlir:
  """Stands for `mlir` in a lowering rule, which then works on tracers."""

  @staticmethod
  def lower_fun(function: Any, multiple_results: bool = True) -> Any:
    def run(ctx: Any, *args: Any, **params: Any) -> Any:
      # Lowered keys are their data, which a rule may then ask for as such.
      pairs = zip(args, ctx.avals_in, strict=True)
      own = (
        x if x.dtype == y.dtype else jax.random.key_data(x) for x, y in pairs
      )
      return jax.tree.leaves(function(*own, **params))

    return run

  @staticmethod
  def delegate_lowering(ctx: Any, rule: Any, *args: Any, **changes: Any) -> Any:
    return rule(types.SimpleNamespace(**vars(ctx) | changes), *args)


def tracing_rule(rule: Any) -> Callable[..., Any] | None:
  """Returns a lowering rule's twin for tracers, if it relies on `lower_fun`.

  The twin's context needs only `avals_in` and `avals_out`. It raises if the
  rule does anything else with MLIR.
  """
  if isinstance(rule, functools.partial):
    inner = tracing_rule(rule.func)
    return inner and functools.partial(inner, *rule.args, **rule.keywords)
  if not isinstance(rule, types.FunctionType):
    return None
  if function := function_lowered_by(rule):
    return _TracingMlir.lower_fun(function)
  if not {"mlir", "lower_fun"}.issubset(rule.__code__.co_names):
    return None
  names = rule.__globals__ | {"mlir": _TracingMlir}
  twin = types.FunctionType(
    rule.__code__, names, rule.__name__, rule.__defaults__, rule.__closure__
  )
  twin.__kwdefaults__ = rule.__kwdefaults__
  return twin


# Equations and their sources.

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_user_file(name: str | None) -> bool:
  """Whether a source file belongs to neither JAX, jax_ext nor Python."""
  return (
    name is not None
    and source_info_util.is_user_filename(name)
    and not name.startswith(_PACKAGE)
  )


def is_jax_file(name: str | None) -> bool:
  return (name or "").startswith(os.path.dirname(jax.__file__) + os.sep)


def user_line(eqn: JaxprEqn | None) -> str:
  """Returns the innermost line of the user's code that led to `eqn`.

  Without one, that is the equation which JAX is lowering.
  """
  source = eqn.source_info if eqn else source_info_util.current()
  for frame in source_info_util.user_frames(source.traceback):
    if is_user_file(frame.file_name):
      return f"{frame.file_name}:{frame.start_line}"
  # A library function that was fused as it is has only its caller's line.
  for caller, line in traceback.walk_stack(None):
    if is_user_file(caller.f_code.co_filename):
      return f"{caller.f_code.co_filename}:{line}"
  return "an unknown line"


def named_with_line(eqn: JaxprEqn) -> str:
  return f"{eqn.primitive.name} at {user_line(eqn)}"


def as_written(eqn: JaxprEqn) -> Any:
  """Returns a context in which new equations take the source line of `eqn`."""
  return source_info_util.user_context(eqn.source_info.traceback)


@functools.cache
def _hide_our_frames() -> None:
  traceback_util.register_exclusion(_PACKAGE)


def api_boundary(function: _F) -> _F:
  """Makes errors from `function` omit JAX's frames and ours, as `jit`'s do."""
  try:
    _hide_our_frames()
    return traceback_util.api_boundary(function)
  except ImportError as error:
    diagnostics.warn_once(f"Tracebacks show jax_ext's own frames. {error}")
    return function


def traceback_of(eqn: JaxprEqn) -> types.TracebackType | None:
  """Returns the user's frames that made `eqn`, less those that are running."""
  source, kept = eqn.source_info.traceback, None
  frames = traceback.walk_tb(source.as_python_traceback() if source else None)
  running = {(x.f_code.co_filename, n) for x, n in traceback.walk_stack(None)}
  for frame, line in reversed(list(frames)):
    file = frame.f_code.co_filename
    if is_user_file(file) and (file, line) not in running:
      kept = types.TracebackType(kept, frame, frame.f_lasti, line)
  return kept


def compute_type(eqn: JaxprEqn) -> str | None:
  """Returns where `compute_on` has placed an equation, if it has."""
  with eqn.ctx.manager:
    return config.compute_on_context_manager.value


def is_axis(effect: Any) -> bool:
  """Whether an effect only says that a collective names an axis."""
  return isinstance(effect, core.NamedAxisEffect)


def is_callback(effect: Any) -> bool:
  """Whether an effect is that of a call to Python, such as `debug.print`."""
  kinds = debugging.DebugEffect, debugging.OrderedDebugEffect
  return isinstance(
    effect, (*kinds, callback.IOEffect, callback.OrderedIOEffect)
  )


def plain_type(aval: Any) -> Any:
  """Returns an array's type with only those traits that kernels keep."""
  spec = aval.sharding.spec
  entries = getattr(spec, "partitions", spec)
  return jax.core.ShapedArray(
    aval.shape,
    aval.dtype,
    aval.weak_type,
    sharding=aval.sharding.update(spec=jax.P(*entries)),
    manual_axis_type=core.ManualAxisType(varying=aval.mat.varying),
  )


def open_jaxpr(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
  """Returns a jaxpr and its constants, whether or not it is closed."""
  return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def apply_eqn(eqn: JaxprEqn, *args: Any) -> list[Any]:
  """Returns the results of `eqn` on other operands."""
  with eqn.ctx.manager:
    params = eqn.primitive.get_bind_params(eqn.params)
    results = eqn.primitive.bind(*args, **params)
  return list(results) if eqn.primitive.multiple_results else [results]


def register_linearize_rule(
  primitive: Primitive, rule: Callable[..., Any]
) -> None:
  """Registers `rule(nonzero, *primals, **params)`.

  It returns the results, which of them have nonzero tangents, the residuals and
  `linear(residuals, *tangents)`.
  """

  def adapted(_: bool, *args: Any, **params: Any) -> tuple[Any, ...]:
    results, nonzero, residuals, linear = rule(*args, **params)
    if jax.__version_info__ < (0, 11, 1):
      return results, nonzero, residuals, linear
    return results, nonzero, residuals, None, lambda r, _, *t: linear(r, *t)

  ad.primitive_linearizations[primitive] = adapted


def constants_as_arguments(closed: Any) -> Jaxpr:
  """Returns the jaxpr with its constants as its first arguments."""
  return partial_eval.convert_constvars_jaxpr(closed.jaxpr)


def expand_high_level(eqn: JaxprEqn, *args: Any) -> Any:
  """Applies the ordinary primitives that a `hijax` equation stands for."""
  return eqn.primitive.to_lojax(*args, **eqn.params)


def keep_high_level_inside(primitive: Primitive) -> None:
  """Leaves the `hijax` equations in a primitive's jaxpr to its own lowering."""
  primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]


# Loops, for `scan`.


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
  """Returns how many constants and carries a `lax.scan` equation has."""
  if "ft_in" not in eqn.params:
    return eqn.params["num_consts"], eqn.params["num_carry"]
  consts, carries, _ = eqn.params["ft_in"].unpack()
  return len(consts), len(carries)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
  """Lets an equation's work be traced again, also outside its `shard_map`."""
  avals: list[Any] = [x.aval for x in eqn.invars]
  with contextlib.ExitStack() as stack:
    stack.enter_context(eqn.ctx.manager)
    if (mesh := jax.sharding.get_abstract_mesh()).manual_axes:
      sizes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
      stack.enter_context(core.extend_axis_env_nd(sizes))
      stack.enter_context(config._check_vma(any(x.mat.varying for x in avals)))
    yield


def with_weak_type(x: Any, is_weak: bool) -> Any:
  if jax.typeof(x).weak_type == is_weak:
    return x
  return jax.lax.convert_element_type_p.bind(
    x, new_dtype=x.dtype, weak_type=is_weak, sharding=None
  )


def mapped_first(x: Any, dim: int | None, axis: Any, mesh: Any) -> Any:
  """Returns a batching rule's operand with the axis first, sharded alike."""
  x = batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
  if axis.explicit_mesh_axis is None:
    return x
  spec = jax.P(axis.explicit_mesh_axis, *jax.typeof(x).sharding.spec[1:])
  return jax.sharding.reshard(x, jax.NamedSharding(mesh, spec))


def batched_results(closed: Any, axis: Any, operands: Sequence[bool]) -> Any:
  """Returns which of a jaxpr's results `vmap` maps, given which operands."""
  # A sharding changes no answer, and a scalar's type may not know the mesh.
  plain = batching.AxisData(axis.name, axis.size, None, None)
  return batching.batch_jaxpr(closed, plain, tuple(operands), False)[1]


@functools.cache
def _vmap_maps_empty() -> bool:
  """Whether `vmap` maps `lax.empty`, and so all that is written into one."""
  make = lambda: jax.lax.empty((1,), bool)
  try:
    jax.eval_shape(jax.vmap(make, out_axes=None, axis_size=2))
  except ValueError:  # As in JAX 0.10.
    return True
  return False


def empty(aval: Any) -> Any:
  """Returns an array with no contents, which `vmap` leaves unmapped.

  `jax.hessian` needs that of the arrays in which a gradient saves its values.
  """
  if _vmap_maps_empty():
    return ad_util.empty_like_aval(aval)
  return jax.lax.empty(aval.shape, aval.dtype)


def enclosing_traces() -> Iterator[str]:
  """Yields what JAX is tracing a function for, from the inside outwards."""
  trace = core.trace_ctx.trace
  while trace is not None:
    if frame := getattr(trace, "frame", None):
      yield frame.debug_info.traced_for
    trace = getattr(trace, "parent_trace", None)


def rebuilt(
  like: Jaxpr,
  invars: Sequence[Var],
  eqns: Sequence[JaxprEqn],
  outvars: Sequence[Any],
) -> Any:
  """Returns a closed jaxpr with no constants, and `like`'s name and effects."""
  jaxpr = like.replace(
    constvars=[],
    invars=list(invars),
    eqns=list(eqns),
    outvars=list(outvars),
    debug_info=like.debug_info.with_unknown_names(),
  )
  return ClosedJaxpr(jaxpr, ())


def with_equations(jaxpr: Any, eqns: Sequence[JaxprEqn], **changes: Any) -> Any:
  """Returns an open or closed jaxpr with other equations, and other fields."""
  inner = getattr(jaxpr, "jaxpr", jaxpr)
  replaced = inner.replace(eqns=list(eqns), **changes)
  return replaced if inner is jaxpr else ClosedJaxpr(replaced, jaxpr.consts)


def in_scope(eqn: JaxprEqn, name: str) -> JaxprEqn:
  """Returns `eqn` as if it had been traced under `jax.named_scope(name)`."""
  source = eqn.source_info
  stack = source.name_stack.extend(name)
  return eqn.replace(source_info=source.replace(name_stack=stack))


def scopes(eqn: JaxprEqn) -> list[str]:
  return [scope.name for scope in eqn.source_info.name_stack.stack]


def is_differentiated(eqn: JaxprEqn) -> bool:
  """Whether an equation was made while a derivative was taken."""
  return any(
    isinstance(x, source_info_util.Transform) and x.name in ("jvp", "transpose")
    for x in eqn.source_info.name_stack.stack
  )


def wrapped_rules(
  eqn: JaxprEqn,
  on_jaxpr: Callable[[Any], Any],
  on_call: Callable[[Callable[[], Any]], Any],
) -> dict[str, Any]:
  """Returns new parameters for the custom derivative rules of an equation.

  Args:
    eqn: Any equation.
    on_jaxpr: Changes a rule that JAX traces, once it has done so.
    on_call: Runs a rule that JAX calls, given as a function of no arguments.
  """

  def traced(rule: Any, *args: Any) -> Any:
    jaxpr, *rest = rule.call_wrapped(*args)
    return on_jaxpr(jaxpr), *rest

  def called(rule: Any, *args: Any) -> Any:
    return on_call(functools.partial(rule.call_wrapped, *args))

  wrappers = {"jvp_jaxpr_fun": traced, "fwd_jaxpr_thunk": traced, "bwd": called}
  return {
    name: linear_util.wrap_init(
      functools.partial(wrappers[name], rule), debug_info=rule.debug_info
    )
    for name, rule in eqn.params.items()
    if name in wrappers
    and isinstance(rule, linear_util.WrappedFun)
    # JAX knows a rule that takes accumulators by its class.
    and not hasattr(rule.f, "call_with_accums")
  }


def _register_check(primitive: Primitive, run: Callable[..., Any]) -> None:
  """Registers `run(check, operands, params)`, which returns what `check` does.

  `check(function, *args)` calls a function under the caller's `checkify`.
  """
  try:
    rules, check_jaxpr = checkify.error_checks, checkify.checkify_jaxpr
  except ImportError as error:
    diagnostics.warn_once(f"checkify cannot see into jax_ext's ops. {error}")
    return
  # Later releases pass a context first.
  first = int("ctx" in inspect.signature(check_jaxpr).parameters)

  def rule(*args: Any, **params: Any) -> Any:
    error, enabled, *operands = args[first:]

    def check(function: Callable[..., Any], *values: Any) -> Any:
      closed: Any = jax.make_jaxpr(function)(*values)
      return check_jaxpr(*args[:first], closed, enabled, error, *values)

    return run(check, operands, params)

  rules[primitive] = rule


def check_through(primitive: Primitive, reference: Callable[..., Any]) -> None:
  """Makes `checkify` look into `reference(*operands, **params)` instead."""

  def run(check: Any, operands: Any, params: Any) -> Any:
    return check(functools.partial(reference, **params), *operands)

  _register_check(primitive, run)


def check_results(primitive: Primitive, examine: Callable[..., Any]) -> None:
  """Makes `checkify` look into `examine(*results, **params)` afterwards."""

  def run(check: Any, operands: Any, params: Any) -> Any:
    results = primitive.bind(*operands, **params)
    return check(functools.partial(examine, **params), *results)[0], results

  _register_check(primitive, run)


def register_partial_eval_rules(
  primitive: Primitive,
  split: Callable[..., Any],
  split_equation: Callable[..., Any],
) -> None:
  """Tells JAX how to run the part of a primitive whose operands are known.

  Args:
    primitive: One with several results.
    split: `split(unknown, operands, later, **params)` returns the results. It
      binds what is known now, and the rest through `later(*args, **params)`.
    split_equation: `split_equation(unknown, eqn)` returns the equation for the
      known results, or None, and which results are unknown. `jax.checkpoint`
      then repeats the whole equation.
  """

  def on_tracers(trace: Any, *tracers: Any, **params: Any) -> Any:
    def later(*args: Any, **params: Any) -> Any:
      staged = [trace.instantiate_const(trace.to_jaxpr_tracer(x)) for x in args]
      return trace.default_process_primitive(primitive, staged, params)

    unknown = [not x.is_known() for x in tracers]
    operands = [
      x if u else x.pval.get_known() for x, u in zip(tracers, unknown)
    ]
    return split(unknown, operands, later, **params)

  def on_equation(_: Any, unknown: Any, staged: Any, eqn: JaxprEqn) -> Any:
    known, results = split_equation(unknown, eqn)
    needed = [
      x for x, at in zip(eqn.invars, staged) if isinstance(x, Var) and not at
    ]
    return known, eqn, list(results), [True] * len(results), needed

  partial_eval.custom_partial_eval_rules[primitive] = on_tracers
  partial_eval.partial_eval_jaxpr_custom_rules[primitive] = on_equation


# PTX kernels. XLA launches them through a call target that is its own business.

PTX_CALL = "__gpu$xla.gpu.ptx"


def ptx_call(
  name: str,
  ptx: str,
  blocks: int,
  threads: int,
  num_operands: int,
  result_types: Sequence[Any],
  aliases: Mapping[int, int],
) -> Callable[..., Any]:
  """Returns the call of a kernel that takes operands, and then results."""
  outputs = list(range(num_operands, num_operands + len(result_types)))
  settings = (
    f'{{name = "{name}", kernel_type = "ptx", kernel_data = {json.dumps(ptx)}, '
    f"grid_x = {blocks}, grid_y = 1, grid_z = 1, block_x = {threads}, "
    f"block_y = 1, block_z = 1, shared_mem_bytes = 0, "
    f"output_indices = {outputs}}}"
  )
  return jax.ffi.ffi_call(
    PTX_CALL,
    list(result_types),
    input_output_aliases=dict(aliases),
    custom_call_api_version=2,
    legacy_backend_config=settings,
  )


# Random streams.

# With jax_threefry_partitionable off, several streams came from a split key
# before this release. Since then they are the halves of one draw.
STREAMS_SPLIT_THEIR_KEY = jax.__version_info__ < (0, 12, 2)


# Mosaic GPU.

# Why Mosaic GPU kernels cannot be built with this JAX, or None.
MOSAIC_GPU_TOO_OLD = (
  f"it needs JAX 0.11.2 or later, but this is JAX {jax.__version__}"
  if jax.__version_info__ < (0, 11, 2)
  else None
)

# The imports below are local because they take a second, and hopper.matmul
# runs without them off Hopper.


def memref_pointer(ref: Any) -> Any:
  """Returns the LLVM pointer to a memref's first element."""
  from jax.experimental.mosaic.gpu import utils

  return utils.memref_ptr(ref)


def scalar_accumulator_layout() -> Any:
  """Returns WGMMA_LAYOUT with one element, not two, in each register."""
  from jax.experimental.mosaic.gpu import fragmented_array

  return fragmented_array.WGMMA_LAYOUT_ACC_32BIT


def pallas_scalar_accumulator_layout() -> Any:
  """Returns the same layout as Pallas names it."""
  from jax.experimental.pallas import mosaic_gpu

  return mosaic_gpu.Layout._WGMMA_ACC_32BIT


def convergent_asm(
  result: Any, operands: list[Any], text: str, constraints: str
) -> Any:
  """Emits inline PTX that every thread of a warp must reach together."""
  from jaxlib.mlir.dialects import llvm

  known = "convergent" in inspect.signature(llvm.inline_asm).parameters
  flags: dict[str, Any] = {"convergent": True} if known else {}
  return llvm.inline_asm(
    result, operands, text, constraints, has_side_effects=True, **flags
  )
