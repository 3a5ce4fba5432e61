"""The RNN primitive: a whole stack of layers in one call."""

import jax

from ..lax_utils.make_prim import make_prim
from . import backends
from . import reference
from .spec import Inputs
from .spec import Spec


def _sharding(inputs: Inputs, *, spec: Spec) -> str:
  """Batch rows are independent, and nothing else is."""
  steps, state = "_ b" if spec.time_major else "b _", "_ b _"
  x, h, c = f"{steps} _", state, None if inputs.c is None else state
  axes = [x, h, c, "b", steps, steps, f"_ {steps} _"]
  operands = [a for a, given in zip(axes, inputs) if given is not None]
  operands += ["_ " * w.ndim for w in jax.tree.leaves(inputs.weights)]
  results = jax.tree.leaves([x, h, c])
  return f"{', '.join(map(str, operands))} -> {', '.join(results)}"


rnn = make_prim(
  "rnn", reference.rnn, kernels=backends.KERNELS, sharding=_sharding
)
