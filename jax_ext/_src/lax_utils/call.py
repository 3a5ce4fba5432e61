"""Everything static about one call of an op."""

from collections.abc import Callable, Container, Mapping, Sequence
import dataclasses
import functools
from typing import Any

import jax

from .. import compat
from . import axes
from . import kernels
from .kernels import Kernel

Types = tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
  """What was given to `make_prim`."""

  name: str
  reference: Callable[..., Any]
  kernels: tuple[Kernel, ...]
  sharding: str | Callable[..., str] | None
  transpose: Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Residuals:
  """What one kernel's forward pass hands to its backward pass."""

  kernel: Kernel
  tree: Any
  types: Types
  labels: tuple[axes.Labels, ...]

  @property
  def opaque(self) -> bool:
    return bool(self.types) and self.kernel.residual_sharding is None


def outline(tree: Any) -> str:
  """Returns a pytree as an error shows it, with `*` for each array."""
  text = str(jax.tree.structure(tree)).removeprefix("PyTreeDef(")[:-1]
  return "one array" if text == "*" else text


def _bare_types(arrays: Sequence[Any]) -> Types:
  return tuple(
    jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type)
    for a in arrays
  )


@dataclasses.dataclass(frozen=True)
class Call:
  """An op with its parameters and its operands' types, outside any `vmap`."""

  op: Definition
  implementation: str | None
  # (name, value, type of value): the type tells 1 from 1.0 and True.
  static: tuple[tuple[str, Any, type], ...]
  operand_tree: Any
  operands: Types

  def __repr__(self) -> str:
    shown = {**self.params, "implementation": self.implementation}
    return f"({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

  @property
  def params(self) -> dict[str, Any]:
    return {name: value for name, value, _ in self.static}

  def apply(self, function: Callable[..., Any], flat: Sequence[Any]) -> Any:
    """Calls a function that takes the op's arguments, on flattened ones."""
    return function(*self.operand_tree.unflatten(flat), **self.params)

  def context(
    self, kernel: Kernel, device: jax.Device | None, flat: Sequence[Any]
  ) -> dict[str, kernels.KernelContext]:
    """Returns the keyword argument `context`, if `kernel` takes it."""
    if not kernel.takes_context:
      return {}
    reference = functools.partial(self.apply, self.op.reference)
    results = jax.eval_shape(lambda *flat: reference(flat), *flat)
    return {"context": kernels.KernelContext(device, results)}

  def run(
    self,
    kernel: Kernel,
    device: jax.Device | None,
    flat: Sequence[Any],
    unused: Container[int],
    function: Callable[..., Any],
  ) -> Any:
    """Calls `function`, which is the kernel's `forward` or `save`."""
    extra: dict[str, Any] = self.context(kernel, device, flat)
    if kernel.skips_unused:
      used = [i not in unused for i in range(len(self.results))]
      extra["used"] = self.result_tree.unflatten(used)
    return self.apply(functools.partial(function, **extra), flat)

  def save(
    self,
    kernel: Kernel,
    device: jax.Device | None,
    flat: Sequence[Any],
    unused: Container[int],
  ) -> tuple[Any, Any]:
    """Returns the results and the residuals of the kernel's `save`."""
    assert kernel.save is not None
    pair = self.run(kernel, device, flat, unused, kernel.save)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
      raise TypeError(
        f"{self.op.name}: the save of kernel {kernel.name!r} returned "
        f"{outline(pair)}, but must return a pair (results, residuals)."
      )
    return pair[0], pair[1]

  def _trace(self, function: Callable[[Sequence[Any]], Any]) -> Any:
    return jax.eval_shape(lambda *flat: function(flat), *self.operands)

  def _rule(self, rule: str | Callable[..., str]) -> str:
    return rule if isinstance(rule, str) else self.apply(rule, self.operands)

  @functools.cached_property
  def _outputs(self) -> tuple[list[Any], Any]:
    return jax.tree.flatten(
      self._trace(functools.partial(self.apply, self.op.reference))
    )

  @functools.cached_property
  def results(self) -> Types:
    return _bare_types(self._outputs[0])

  @property
  def result_tree(self) -> Any:
    return self._outputs[1]

  @functools.cached_property
  def labels(self) -> tuple[tuple[axes.Labels, ...], tuple[axes.Labels, ...]]:
    """The labels of the operands and of the results."""
    if self.op.sharding is None:
      return axes.whole(self.operands), axes.whole(self.results)
    rule = self._rule(self.op.sharding)
    return axes.parse(self.op.name, rule, self.operands, self.results)

  def residuals(self, kernel: Kernel) -> Residuals:
    """Returns what `kernel` saves for its backward pass."""
    saved = ()
    if kernel.save:
      saved = self._trace(lambda x: self.save(kernel, None, x, ()))[1]
    types, tree = jax.tree.flatten(saved)
    labels = axes.whole(types)
    if kernel.residual_sharding is not None:
      rule = self._rule(kernel.residual_sharding)
      if rule.strip() and not kernel.save:
        raise ValueError(
          f"{self.op.name}: kernel {kernel.name!r} has residual_sharding="
          f"{rule!r}, but save=None, so its backward gets no residuals. Give "
          "it a save, or leave residual_sharding out."
        )
      subject = f"{self.op.name}: the residuals of kernel {kernel.name!r}"
      labels = axes.parse_arrays(subject, rule, types)
    return Residuals(kernel, tree, _bare_types(types), labels)

  def declines(self, kernel: Kernel) -> str | None:
    """Returns the kernel's objection to the operands, on any device."""
    shapes = [t.shape for t in self.operands + self.results]
    fixed = all(compat.is_constant_dim(d) for shape in shapes for d in shape)
    if kernel.platform and not fixed:
      return "a dimension is symbolic"
    return kernel.declines and self.apply(kernel.declines, self.operands)

  def candidates(self, likely: kernels.Target) -> list[Kernel]:
    """Returns the kernels that may run, depending on the platform."""
    allowed = [x for x in self.op.kernels if x.allowed_by(self.implementation)]
    rivals = [x for x in allowed if x.platform in likely.platforms]
    if len(rivals) > 1 and self.implementation is None:
      # Asking the others could start a vendor's library to no purpose.
      takes = lambda x: (
        not (
          self.declines(x)
          or self._declines_default(x, likely.device, mapped=False)
          or (x.declines_device and x.declines_device(likely.device))
        )
      )
      first = next(filter(takes, rivals), None)
      allowed = [x for x in allowed if x is first or x not in rivals]
    return [kernel for kernel in allowed if not self.declines(kernel)]

  def _declines_default(
    self, kernel: Kernel, device: jax.Device | None, *, mapped: bool
  ) -> str | None:
    if not kernel.declines_default:
      return None
    extra = self.context(kernel, device, self.operands)
    rule = functools.partial(kernel.declines_default, mapped=mapped, **extra)
    return self.apply(rule, self.operands)

  def refuse_named_kernel(self) -> None:
    """Raises if `implementation` names a kernel that declines the operands."""
    for kernel in self.op.kernels:
      if kernel.platform and kernel.name == self.implementation:
        self.choose(kernels.Target((kernel.platform,), None))

  def choose(
    self, target: kernels.Target, mapped: bool = False
  ) -> kernels.Choice:
    return kernels.choose(
      self.op.name,
      self.op.kernels,
      self.implementation,
      target,
      self.declines,
      lambda x: self._declines_default(x, target.device, mapped=mapped),
    )


@compat.cache
def _interned(
  op: Definition,
  implementation: str | None,
  static: Any,
  tree: Any,
  avals: tuple[Any, ...],
) -> Call:
  return Call(op, implementation, static, tree, _bare_types(avals))


def describe_call(
  op: Definition,
  implementation: str | None,
  params: Mapping[str, Any],
  tree: Any,
  avals: Sequence[Any],
) -> Call:
  """Returns the Call, shared so that eager calls trace the reference once."""
  for name, value in params.items():
    try:
      hash(value)
    except TypeError:
      raise TypeError(
        f"{op.name}: keyword arguments are static and must be hashable, but "
        f"{name}={value!r} is not. Pass arrays by position, and tuples for "
        "lists."
      ) from None
  static = tuple((k, params[k], type(params[k])) for k in sorted(params))
  return _interned(op, implementation, static, tree, tuple(avals))
