"""Writes a focal loss in plain JAX, and has it run as one kernel.

    tools/bazel run //tools/examples:fused_loss

Prints what runs, and the temporary memory with and without `fused`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext.fused import fused

EXAMPLES, CLASSES, SMOOTHING = 256, 8192, 0.1


def focal_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
  """Returns each example's focal loss, with smoothed labels."""
  shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
  log_p = shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
  # A region cannot index, so compare with every class instead.
  classes = logits.shape[-1]
  is_label = jnp.arange(classes) == labels[:, None]
  target = jnp.where(is_label, 1 - SMOOTHING, 0) + SMOOTHING / classes
  return -(target * (1 - jnp.exp(log_p)) ** 2 * log_p).sum(-1)


fused_focal_loss = fused(focal_loss)


def with_gradient(loss: Callable[..., jax.Array]) -> jax.stages.Wrapped:
  return jax.jit(jax.value_and_grad(lambda *args: loss(*args).mean()))


def main() -> None:
  rng = np.random.default_rng(0)
  logits = rng.standard_normal((EXAMPLES, CLASSES), np.float32)
  labels = rng.integers(CLASSES, size=EXAMPLES, dtype=np.int32)
  print(jax_ext.explain(with_gradient(fused_focal_loss), logits, labels))
  for name, loss in (("plain", focal_loss), ("fused", fused_focal_loss)):
    step = with_gradient(loss).lower(logits, labels).compile()
    value, _ = step(logits, labels)
    memory = step.memory_analysis()
    assert memory is not None
    print(f"{name} loss: {value:.4f}")
    print(f"{name} temporary MB: {memory.temp_size_in_bytes / 1e6:.2f}")


if __name__ == "__main__":
  main()
