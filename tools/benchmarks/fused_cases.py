"""Regions as people write them, at any size."""

from collections.abc import Callable
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import nn
from jax_ext import prims
from jax_ext.fused import fused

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


def group_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
  groups = x.reshape(len(x), 8, -1)
  groups -= groups.mean(-1, keepdims=True)
  groups *= jax.lax.rsqrt(jnp.mean(groups**2, -1, keepdims=True) + 1e-5)
  return groups.reshape(x.shape) * scale[:, None]


def swiglu(x: jax.Array) -> jax.Array:
  gate, value = jnp.split(x, 2, -1)
  return jax.nn.silu(gate) * value


def rotary(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
  a, b = x[..., ::2], x[..., 1::2]
  return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def picked_log_softmax(x: jax.Array, labels: jax.Array) -> jax.Array:
  return jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], -1)


def cross_entropy(x: jax.Array, labels: jax.Array) -> jax.Array:
  """As Optax computes it."""
  chosen = jnp.take_along_axis(x, labels[:, None], -1)[:, 0]
  return jax.nn.logsumexp(x, -1) - chosen


def image(pixels: jax.Array, mean: jax.Array, scale: jax.Array) -> jax.Array:
  return (pixels / 255 - mean) * scale


def adamw(w: jax.Array, m: jax.Array, v: jax.Array, g: jax.Array) -> Any:
  m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
  return w - 1e-3 * (m / (jnp.sqrt(jnp.abs(v)) + 1e-8) + 0.01 * w), m, v


def _vjp(function: Function) -> Function:
  return lambda dy, *args: jax.vjp(function, *args)[1](dy)


def _with_gradient(loss: Function) -> Function:
  return jax.value_and_grad(lambda *args: loss(*args).mean())


class Case(NamedTuple):
  """A function in plain JAX, and ours.

  Attributes:
    donated: How many arguments, from the first, give way to its results.
  """

  plain: Function
  ours: Function
  types: list[jax.ShapeDtypeStruct]
  donated: int = 0

  def arguments(self) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [
      jnp.asarray(
        rng.integers(1, 256, x.shape)
        if x.dtype.kind in "iu"
        else rng.standard_normal(x.shape, np.float32),
        x.dtype,
      )
      for x in self.types
    ]


def cases(n: int, implementation: str | None = None) -> dict[str, Case]:
  """Returns the cases whose large arrays have about `n * n` elements."""

  def of(*shape: int, dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)

  def region(
    function: Function, *types: Any, transform: Function = lambda f: f
  ) -> Case:
    ours = fused(function, implementation=implementation)
    return Case(transform(function), transform(ours), list(types))

  def own(function: Function, **options: Any) -> Function:
    return functools.partial(function, implementation=implementation, **options)

  x, row, labels = of(n, n), of(n), of(n, dtype=np.int32)
  halves = [of(*a.shape, dtype=jnp.bfloat16) for a in (x, x, row)]
  dropout = region(softmax_dropout_with_prims, of(2, dtype=np.uint32), x)
  planes = of(n // 64, 64, n), of(64)
  heads = of(n, n // 64, 64), of(n, 1, 32), of(n, 1, 32)
  return {
    "causal softmax": region(causal_softmax, x),
    "softmax with dropout": dropout._replace(plain=softmax_dropout),
    "the same, both on prims.random": dropout,
    "layer norm": region(layer_norm, x, row, row),
    "layer norm VJP": region(layer_norm, x, x, row, row, transform=_vjp),
    "bfloat16 RMS norm": region(rms_norm, *halves),
    "group norm": region(group_norm, *planes),
    "group norm VJP": region(group_norm, planes[0], *planes, transform=_vjp),
    "picked log-softmax": region(picked_log_softmax, x, labels),
    "SwiGLU": region(swiglu, x),
    "SwiGLU VJP": region(swiglu, of(n, n // 2), x, transform=_vjp),
    "rotary embedding": region(rotary, *heads),
    "uint8 image": region(
      image, of(n, n // 3, 3, dtype=np.uint8), of(3), of(3)
    ),
    "GELU": region(jax.nn.gelu, x),
    "sin": region(jnp.sin, x),
    "pow": region(lambda a, b: jnp.abs(a) ** b, x, x),
    "integer division": region(
      jnp.floor_divide, *[of(n, n, dtype=np.int32)] * 2
    ),
    **{
      f"softmax, rows of {width}": region(
        jax.nn.softmax, of(n * n // width, width)
      )
      for width in (2, 3, 5, 8)
    },
    "AdamW, donated": region(adamw, x, x, x, x)._replace(donated=3),
    "nn.softmax": Case(jax.nn.softmax, own(nn.softmax), [x]),
    "nn.logsumexp": Case(
      functools.partial(jax.nn.logsumexp, axis=-1),
      own(nn.logsumexp, axis=-1),
      [x],
    ),
    "nn.cross_entropy, gradient": Case(
      _with_gradient(cross_entropy),
      _with_gradient(own(nn.cross_entropy)),
      [x, labels],
    ),
  }
