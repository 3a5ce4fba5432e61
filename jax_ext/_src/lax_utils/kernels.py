"""Fast back ends, and the choice among them."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import os
from typing import Any

import jax
from jax.interpreters import mlir

from .. import compat
from .. import diagnostics

XLA = "xla"
ALLOW = "JAX_EXT_ALLOW"

# Our own back ends, which load on first use, and those of users' kernels.
_NAMES = {"cpu", "cudnn", "gpu", "miopen", XLA}


def allowed_names() -> set[str]:
  """Returns the back ends that the whole program has opted in to."""
  setting = os.environ.get(ALLOW, "")
  names = {name.strip() for name in setting.split(",")} - {""}
  if unknown := names - _NAMES:
    raise ValueError(
      f"{ALLOW}={setting!r} names {sorted(unknown)}, but the back ends are "
      f"{sorted(_NAMES)}."
    )
  return names


@dataclasses.dataclass(frozen=True)
class KernelContext:
  """What a kernel may need to know, beside its operands.

  Attributes:
    device: The one being compiled for. It is None if that is abstract, and
      while `save` is traced for the residuals' types, which must not need it.
    results: The shapes and dtypes of the op's results, for these operands.
  """

  device: jax.Device | None
  results: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
  """One fast back end of an op.

  The functions take the op's arrays and parameters, as its reference does, and
  are traced: typically each is a `jax.ffi.ffi_call`. They see one device's
  shard of the data, and no `vmap`.

  Attributes:
    name: What users pass as `implementation`.
    platform: "cpu", "cuda", "rocm" or "tpu". None is for a last kernel, named
      "xla" and written in plain JAX, which JAX itself maps and partitions.
    forward: Returns the results.
    save: Returns `(results, residuals)` when a backward pass may follow. By
      default `forward` runs, and the residuals are `()`.
    backward: `backward(residuals, operands, cotangents, wanted, **params)`
      returns a gradient for each operand. `wanted` is shaped like `operands`,
      with a bool for each array; the other gradients may be None. Cotangents of
      integer results are None. By default gradients come from the reference.
    residual_sharding: The residuals' axes, in the notation of the op's
      `sharding`, or a function of the operands' types and the parameters that
      returns them. By default the residuals are opaque: valid only for the very
      call that made them, and made again where that call is split or merged.
    declines: Takes the operands' types and the parameters, and returns why this
      back end cannot run them, or None.
    declines_device: The same for the `jax.Device` being compiled for, which is
      None when it is abstract.
    automatic: Whether `implementation=None` may choose it. False suits a kernel
      that has not passed its tests on real hardware, and leaves the choice to
      `JAX_EXT_ALLOW`.
    declines_default: The same as `declines`, for `implementation=None` alone.
      It also takes `mapped`, which says whether an operand is under `vmap`.
    vectorised: Whether `jax.vmap` of its functions is one call. That then takes
      the place of a loop, where a mapped axis cannot join a named one.
    skips_unused: Whether `forward` and `save` take `used`, a flag for each
      result, and `backward` takes None for a cotangent that is zero. An unused
      result may be any array of its type.
    takes_context: Whether `forward`, `save`, `backward` and `declines_default`
      take `context`, a `KernelContext`.
  """

  name: str
  platform: str | None
  forward: Callable[..., Any]
  save: Callable[..., tuple[Any, Any]] | None = None
  backward: Callable[..., Any] | None = None
  residual_sharding: str | Callable[..., str] | None = None
  declines: Callable[..., str | None] | None = None
  declines_device: Callable[[jax.Device | None], str | None] | None = None
  automatic: bool = True
  declines_default: Callable[..., str | None] | None = None
  vectorised: bool = False
  skips_unused: bool = False
  takes_context: bool = False

  def __post_init__(self) -> None:
    platforms = ("cpu", "cuda", "rocm", "tpu")
    if self.platform is not None and self.platform not in platforms:
      raise ValueError(
        f"Kernel {self.name!r}: platform={self.platform!r} is not None or one "
        f"of {list(platforms)}."
      )
    _NAMES.add(self.name)

  def allowed_by(self, implementation: str | None) -> bool:
    if implementation is None:
      return self.name in allowed_names() or self.automatic
    return implementation == self.name


@dataclasses.dataclass(frozen=True)
class Target:
  """What a computation is being compiled for."""

  platforms: tuple[str, ...]
  device: jax.Device | None
  for_export: bool = False

  @classmethod
  def of(cls, ctx: mlir.LoweringRuleContext) -> "Target":
    return cls(
      compat.lowering_platforms(ctx),
      next(iter(compat.lowering_devices(ctx)), None),
      compat.lowering_for_export(ctx),
    )

  @classmethod
  def for_arrays(cls, arrays: Sequence[Any]) -> "Target":
    """Returns the device that `jax.jit` would run these arguments on."""
    placed = [
      next(iter(x.sharding.device_set))
      for x in arrays
      if not isinstance(x, jax.core.Tracer)
      and getattr(x, "committed", isinstance(x, jax.ShapeDtypeStruct))
      and x.sharding is not None
      and not isinstance(
        getattr(x.sharding, "mesh", None), jax.sharding.AbstractMesh
      )
    ]
    device = placed[0] if placed else jax.config.jax_default_device
    if not isinstance(device, jax.Device):
      device = jax.local_devices(backend=device)[0]
    platform = device.platform
    if platform == "gpu":
      version = device.client.platform_version.lower()
      platform = "rocm" if "rocm" in version else "cuda"
    return cls((platform,), device)


@dataclasses.dataclass(frozen=True)
class Choice:
  """The kernel that runs (None for XLA), and why others declined.

  Attributes:
    elsewhere: The names of the kernels that are for other platforms.
  """

  kernel: Kernel | None
  declined: Mapping[str, str]
  elsewhere: tuple[str, ...] = ()

  @property
  def implementation(self) -> str:
    return self.kernel.name if self.kernel else XLA


def check_implementation(
  op_name: str, kernels: Sequence[Kernel], implementation: Any
) -> None:
  """Raises unless `implementation` is None or names a back end."""
  names = list(dict.fromkeys([*(kernel.name for kernel in kernels), XLA]))
  if implementation is not None and implementation not in names:
    raise ValueError(
      f"{op_name}: implementation={implementation!r} is not None or one of "
      f"{names}."
    )


def choose(
  op_name: str,
  kernels: Sequence[Kernel],
  implementation: str | None,
  target: Target,
  declines: Callable[[Kernel], str | None],
  declines_default: Callable[[Kernel], str | None] = lambda _: None,
) -> Choice:
  """Picks the first of `kernels` that takes a call.

  Args:
    op_name: The op's name, for messages.
    kernels: The candidates, fastest first.
    implementation: What the user asked for.
    target: What is being compiled for.
    declines: Returns a kernel's objection to the call's operands, or None.
    declines_default: The same, where the user has not named the kernel.

  Raises:
    ValueError: `implementation` names a back end that declines.
  """

  def objection(kernel: Kernel) -> str | None:
    if implementation not in (None, kernel.name):
      return f"implementation={implementation!r} was requested"
    if implementation is None and diagnostics.is_disabled():
      return diagnostics.DISABLED
    if target.platforms != (kernel.platform,):
      platforms = " and ".join(target.platforms)
      return f"it runs on {kernel.platform}, not on {platforms}"
    if implementation is None and target.for_export:
      return "jax.export uses XLA, so that the result runs anywhere"
    if implementation is None and (reason := declines_default(kernel)):
      return reason
    # Before `declines`, which may start a vendor's library.
    if not kernel.allowed_by(implementation):
      reason = (
        "it has not passed its tests on real hardware; once `python -m jax_ext "
        f"check` passes, set {ALLOW}={kernel.name} or pass "
        f"implementation={kernel.name!r} to use it"
      )
      diagnostics.warn_once(f"{op_name} skips {kernel.name!r}: {reason}.")
      return reason
    return declines(kernel) or (
      kernel.declines_device and kernel.declines_device(target.device)
    )

  chosen, declined = None, {}
  for kernel in kernels:
    if kernel.platform is None:
      if kernel.allowed_by(implementation) and not declines(kernel):
        chosen = chosen or kernel
    elif chosen and chosen.platform == kernel.platform and not implementation:
      continue  # Asking it could start a vendor's library.
    elif reason := objection(kernel):
      declined[kernel.name] = reason
    elif chosen is None:
      chosen = kernel
  if chosen:
    declined.pop(chosen.name, None)  # Its namesake on another platform.
  elif implementation not in (None, XLA):
    raise ValueError(
      f"{op_name}: implementation={implementation!r} cannot run this call: "
      f"{declined[str(implementation)]}."
    )
  here = {x.name for x in kernels if x.platform in (None, *target.platforms)}
  return Choice(chosen, declined, tuple(x for x in declined if x not in here))
