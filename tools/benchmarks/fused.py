"""Times fused regions beside `jax.jit`, with their kernels and temporaries.

  tools/bazel run //tools/benchmarks:fused [-- "causal softmax" ...]

Set JAX_EXT_HUGE_PAGES=0 to see the gain from fusion alone.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ext import nn
from jax_ext import prims
from jax_ext._src import native
from jax_ext.fused import fused
from tools.benchmarks import timing

Function = Callable[..., Any]
_RATE = 0.1


def causal_softmax(x: jax.Array) -> jax.Array:
  i = jnp.arange(x.shape[-1])
  return jax.nn.softmax(jnp.where(i[:, None] >= i, x, -jnp.inf))


def softmax_dropout(seed: jax.Array, x: jax.Array) -> jax.Array:
  keep = jax.random.bernoulli(seed, 1 - _RATE, x.shape)
  return jnp.where(keep, jax.nn.softmax(x) / (1 - _RATE), 0)


def softmax_dropout_with_prims(seed: jax.Array, x: jax.Array) -> jax.Array:
  keep = prims.random(seed, x.shape) >= _RATE
  return jnp.where(keep, jax.nn.softmax(x) / (1 - _RATE), 0)


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
  centred = x - x.mean(-1, keepdims=True)
  variance = jnp.mean(centred**2, -1, keepdims=True)
  return centred * jax.lax.rsqrt(variance + 1e-5) * scale + bias


def rms_norm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> Any:
  total = x + residual
  wide = total.astype(np.float32)
  unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
  return unit.astype(x.dtype) * scale, total


def _vjp(function: Function) -> Function:
  return lambda dy, *args: jax.vjp(function, *args)[1](dy)


def _with_gradient(loss: Function) -> Function:
  return jax.value_and_grad(lambda *args: loss(*args).mean())


def _cases() -> Iterator[tuple[str, Function, Function, Sequence[Any]]]:
  """Yields a name, the function in plain JAX, ours, and their arguments."""
  rng = np.random.default_rng(0)
  normal = lambda *shape: jnp.asarray(rng.standard_normal(shape, np.float32))
  x, y, w, b = (
    normal(4096, 4096),
    normal(4096, 4096),
    normal(4096),
    normal(4096),
  )
  yield "causal softmax", causal_softmax, fused(causal_softmax), [x]
  ours, args = fused(softmax_dropout_with_prims), [jax.random.PRNGKey(0), x]
  yield "softmax with dropout", softmax_dropout, ours, args
  yield "the same, both on prims.random", softmax_dropout_with_prims, ours, args
  yield (
    "layer norm VJP",
    _vjp(layer_norm),
    _vjp(fused(layer_norm)),
    [y, x, w, b],
  )
  halves = [a.astype(jnp.bfloat16) for a in (x, y, w)]
  yield "bfloat16 RMS norm", rms_norm, fused(rms_norm), halves
  yield "softmax", jax.nn.softmax, nn.softmax, [x]
  yield "layer norm", layer_norm, fused(layer_norm), [x, w, b]
  yield "GELU", jax.nn.gelu, fused(jax.nn.gelu), [x]

  logits = jnp.tile(x.reshape(512, 32768), (4, 1))
  by_row = lambda f: lambda x: f(x, axis=-1)
  yield "logsumexp", by_row(jax.nn.logsumexp), by_row(nn.logsumexp), [logits]
  yield (
    "cross-entropy, gradient",
    _with_gradient(optax.softmax_cross_entropy_with_integer_labels),
    _with_gradient(nn.cross_entropy),
    [logits, jnp.asarray(rng.integers(32768, size=2048))],
  )


def _measure(function: Function, args: Sequence[Any]) -> tuple[Any, str, str]:
  """Returns a sampler, the kernels and the megabytes of temporaries."""
  compiled: Any = jax.jit(function).lower(*args).compile()
  entry = compiled.as_text().partition("\nENTRY")[2]
  kernels = re.findall(
    r" (?:fusion|custom-call|call|while|reduce\S*|copy)\(", entry
  )
  native.module("cpu").take_peak_scratch_bytes()
  sampler = timing.sampler(lambda: jax.block_until_ready(compiled(*args)))
  temporary = native.module("cpu").take_peak_scratch_bytes()
  temporary += compiled.memory_analysis().temp_size_in_bytes
  return sampler, str(len(kernels)), f"{temporary / 1e6:.2f}"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("names", nargs="*", help="the cases to run; default all")
  names = parser.parse_args().names
  rows = [
    ["Case", "jit ms", "fused ms", "Speed-up", "Kernels", "Temporaries, MB"]
  ]
  for name, plain, ours, args in _cases():
    if names and name not in names:
      continue
    measured = [_measure(function, args) for function in (plain, ours)]
    samplers, kernels, temporaries = zip(*measured)
    before, after = timing.medians(dict(zip("ab", samplers))).values()
    times = (
      f"{before * 1e3:.1f}",
      f"{after * 1e3:.1f}",
      f"{before / after:.1f}x",
    )
    rows.append([name, *times, " / ".join(kernels), " / ".join(temporaries)])
  print(timing.markdown_table(rows))


if __name__ == "__main__":
  main()
