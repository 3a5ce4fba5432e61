"""Derives a whole primitive from a reference function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from .. import compat
from . import autodiff
from . import call as call_lib
from . import kernels as kernels_lib
from . import phases
from . import primitives
from . import standard


def make_prim(
  name: str,
  reference: Callable[..., Any],
  *,
  kernels: Sequence[kernels_lib.Kernel] = (),
  sharding: str | Callable[..., str] | None = None,
  transpose: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
  """Returns an op that works under every JAX transformation.

  >>> scale = make_prim("scale", lambda x, *, by: x * by, sharding="... -> ...")
  >>> jax.grad(lambda x: scale(x, by=3))(1.0)

  Args:
    name: The primitive's name, in jaxprs, errors and `jax_ext.explain`.
    reference: The op in plain JAX. It takes arrays, or pytrees of them, by
      position and hashable parameters by keyword, and must close over no traced
      value. It is the "xla" back end, and gives the types and every derivative
      that no kernel gives.
    kernels: Fast back ends, fastest first.
    sharding: The axes along which the work is independent, such as
      `"b _, _ _ -> b _"`, with one term per flattened array; or a function of
      the operands' types and the parameters that returns that. Kernels are then
      split over devices, and `vmap` merges into them. The op must accept any
      size along a named axis. Without it a kernel gathers its operands, and
      `vmap` loops over it.
    transpose: Declares the op linear in its last operand, so that derivatives
      keep no copy of that. `transpose(cotangents, *other_operands,
      implementation, **params)` returns that operand's cotangent.

  Returns:
    `op(*arrays, implementation=None, **params)`.
  """
  op = call_lib.Definition(name, reference, tuple(kernels), sharding, transpose)

  forward = primitives.define(op, phases.Forward)
  ad.primitive_jvps[forward] = autodiff.forward_jvp
  ad.primitive_transposes[forward] = autodiff.forward_transpose
  compat.register_dce_rule(forward, autodiff.forward_dce)
  for kind in (phases.Tangent, phases.Backward):
    derivative = primitives.define(op, kind)
    ad.primitive_jvps[derivative] = autodiff.derivative_jvp
    ad.primitive_transposes[derivative] = autodiff.derivative_transpose

  def apply(
    *arrays: Any, implementation: str | None = None, **params: Any
  ) -> Any:
    kernels_lib.check_implementation(name, op.kernels, implementation)
    flat, tree = jax.tree.flatten(arrays)
    avals = standard.array_types(name, flat)
    call = call_lib.describe_call(op, implementation, params, tree, avals)
    call.labels  # noqa: B018  A bad rule should fail here, on any device count.
    results = primitives.bind(phases.Forward(call, ()), (), *flat)
    return call.result_tree.unflatten(results)

  apply.__name__ = apply.__qualname__ = name
  apply.__doc__ = reference.__doc__
  return apply
