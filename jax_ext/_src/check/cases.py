"""A small call of each op that has a fast back end."""

from collections.abc import Callable, Mapping
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import hopper
from ... import nn
from ... import prims
from ... import rnn
from ... import scan
from ... import while_loop
from ...fused import fused

_GENERATED = {"cpu": "cpu", "gpu": "cuda"}
_RNN = _GENERATED | {"cudnn": "cuda", "miopen": "rocm"}


@dataclasses.dataclass(frozen=True)
class Case:
  """One comparison of a back end with the reference.

  Attributes:
    name: What the table calls it.
    backends: The platform of each fast back end.
    function: Takes the arguments and `implementation=`.
    arguments: Makes them. Every float among them gets a gradient.
    tolerance: The error allowed, relative to an array's largest value.
  """

  name: str
  backends: Mapping[str, str]
  function: Callable[..., Any]
  arguments: Callable[[], tuple[Any, ...]] = tuple
  tolerance: float = 2e-5


def _normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
  return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def _rnn(
  cell: str,
  features: str,
  *,
  dtype: Any = np.float32,
  bidirectional: bool = False,
  **options: Any,
) -> Case:
  def arguments() -> tuple[Any, ...]:
    init = functools.partial(
      rnn.init, cell=cell, input_size=12, hidden_size=40, num_layers=2
    )
    shapes = jax.eval_shape(
      lambda: init(jax.random.key(0), bidirectional=bidirectional)
    )
    rng = np.random.default_rng(0)
    draw = lambda w: rng.uniform(-0.2, 0.2, w.shape).astype(dtype)
    return jax.tree.map(draw, shapes), _normal(4, 9, 12, dtype=dtype)

  def function(params: Any, x: Any, implementation: str) -> Any:
    return rnn.apply(
      params, x, key=jax.random.key(0), implementation=implementation, **options
    )

  # A vendor's library may round a half state at every step.
  tolerance = 2e-5 if dtype == np.float32 else 8 * float(jnp.finfo(dtype).eps)
  return Case(f"rnn {cell}, {features}", _RNN, function, arguments, tolerance)


def _layer_norm(x: Any, scale: Any, implementation: str) -> Any:
  @fused(implementation=implementation)
  def region(x: Any, scale: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * scale[None]

  return region(x, scale)


def _filter(decay: Any, xs: Any, implementation: str) -> Any:
  def step(h: Any, x: Any) -> Any:
    h = jnp.tanh(decay[None] * h + x)
    return h, h.sum(-1)

  return scan(step, xs[0], xs, implementation=implementation)


def _growth(rates: Any, implementation: str) -> Any:
  def one(rate: Any, steps: Any) -> Any:
    step = lambda state: (state[0] + 1, jnp.sin(state[1]) + rate)
    goes_on = lambda state: state[0] < steps
    options: Any = dict(max_steps=20, implementation=implementation)
    return while_loop(goes_on, step, (0, rate), **options)[1]

  return jax.vmap(one)(rates, np.arange(len(rates), dtype=np.int32) % 23)


def _random(implementation: str) -> Any:
  seed = np.array([1, 2], np.uint32)
  return (
    prims.random(seed, (1001,), implementation=implementation),
    prims.randint(seed, (1001,), -5, 1000, implementation=implementation),
  )


def _normals(implementation: str) -> Any:
  seed = np.array([1, 2], np.uint32)
  return prims.random(seed, (1001,), "randn", implementation=implementation)


def _extremes(x: Any, implementation: str) -> Any:
  """Says where a NaN reaches, as each processor's own maximum differs there."""

  @fused(implementation=implementation)
  def region(x: Any) -> Any:
    x = jnp.where(x > 3, np.nan, x)
    pairs = jnp.maximum(x, x[::-1]), jnp.minimum(x, 0)
    return [jnp.isnan(y) for y in (*pairs, x[:, :3].max(-1), x[:, :3].min(-1))]

  return region(x)


def _layer(weights: Any, xs: Any, implementation: str) -> Any:
  step = lambda h, x: (jnp.tanh(h @ weights + x),) * 2
  return scan(step, xs[0], xs, implementation=implementation)


def _rows() -> tuple[Any, ...]:
  return (_normal(24, 1000),)


CASES = (
  _rnn(
    "lstm", "two directions, lengths", bidirectional=True, lengths=[9, 0, 4, 1]
  ),
  _rnn("lstm", "float16", dtype=np.float16),
  _rnn("gru", "dropout", dropout=0.25),
  _rnn("tanh", "lengths", lengths=[2, 8, 5, 5]),
  _rnn("relu", "time-major", time_major=True),
  Case(
    "fused layer norm",
    _GENERATED,
    _layer_norm,
    lambda: (*_rows(), _normal(1000)),
  ),
  Case(
    "fused, one long row",
    _GENERATED,
    _layer_norm,
    lambda: (_normal(1, 300_000), _normal(300_000)),
  ),
  Case(
    "fused, NaN in extremes",
    _GENERATED,
    _extremes,
    lambda: (_normal(24, 1000) * 3,),
    tolerance=0,
  ),
  Case(
    "scan", _GENERATED, _filter, lambda: (_normal(45) / 4, _normal(29, 7, 45))
  ),
  Case(
    "scan with a large product",
    _GENERATED,
    _layer,
    lambda: (_normal(150, 150) / 30, _normal(9, 37, 150)),
  ),
  Case("while_loop", _GENERATED, _growth, lambda: (_normal(45),)),
  Case("nn.softmax", _GENERATED, nn.softmax, _rows),
  Case(
    "nn.cross_entropy",
    _GENERATED,
    functools.partial(nn.cross_entropy, labels=np.arange(24) * 41),
    _rows,
  ),
  Case(
    "prims.max_pool_with_offsets",
    _GENERATED,
    functools.partial(
      prims.max_pool_with_offsets, kernel_size=(3, 3), stride=2, padding=1
    ),
    lambda: (_normal(2, 19, 13, 15),),
  ),
  Case("prims.random, randint", _GENERATED, _random, tolerance=0),
  Case("prims.random, normals", _GENERATED, _normals),
  Case(
    "prims.prepare_softmax_online",
    _GENERATED,
    functools.partial(prims.prepare_softmax_online, axis=-1),
    _rows,
  ),
  Case(
    "hopper.matmul",
    {"gpu": "cuda"},
    hopper.matmul,
    lambda: tuple(
      _normal(*s, dtype=jnp.bfloat16) for s in ((200, 328), (328, 264))
    ),
    tolerance=2.0**-6,
  ),
)
