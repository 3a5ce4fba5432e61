"""Turns a jaxpr into a graph, inlining the functions that it calls."""

from collections.abc import Callable, Sequence
import functools
import math
from typing import Any

import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from .. import compat
from ..lax_utils import levels as levels_lib
from ..lax_utils import stages
from ..prims import words
from . import graph
from . import rules
from .graph import Call
from .graph import Node
from .graph import squeezed
from .graph import Value
from .rules import Refusal

# The primitives that just call their jaxpr, once derivatives have been taken.
CALLS = frozenset(
  """jit closed_call eval_jaxpr custom_jvp_call custom_vjp_call remat2
  checkpoint fused""".split()
)
_HINTS = {
  "gather": "indexes an array; compare an iota with the index and use "
  "jnp.where",
  "random_bits": "draws from jax.random; use jax_ext.prims.random",
}


def _scale_words(span: Sequence[Any], drawn: Sequence[Any]) -> list[Any]:
  """Returns the high words of `drawn * (span + 1)`, as `prims.randint` does."""
  total = list(drawn)
  for j, factor in enumerate(span):
    carry = jnp.zeros_like(factor)
    for i, word in enumerate(drawn):
      total[i + j], carry = words.multiply_add(
        word, factor, total[i + j], carry
      )
    total.append(carry)
  return total[len(drawn) :]


class Translator:
  """Builds one graph."""

  def __init__(self) -> None:
    self.graph = graph.Graph()
    self._refusals = 0

  def source(self, aval: Any, literal: Any = None) -> Value:
    """Returns an argument, or a literal."""
    value = Value(aval, literal=literal)
    if aval.dtype in graph.TYPE_NAMES:
      dtype = graph.computed_as(aval.dtype)
      if literal is None or aval.shape:
        value.node = self.graph.input(value, dtype)
      else:
        value.node = self.graph.const(np.asarray(literal, aval.dtype), dtype)
    return value

  def inline(
    self, closed: Any, args: Sequence[Value], site: core.JaxprEqn | None = None
  ) -> list[Value]:
    """Returns a jaxpr's results. `site`, if given, stands for all its lines."""
    jaxpr, consts = compat.open_jaxpr(closed)
    env = dict(zip(jaxpr.invars, args, strict=True))
    for var, const in zip(jaxpr.constvars, consts):
      env[var] = self.source(var.aval, const)

    def read(atom: Any) -> Value:
      if isinstance(atom, core.Literal):
        return self.source(atom.aval, atom.val)
      return env[atom]

    for eqn in jaxpr.eqns:
      operands = list(map(read, eqn.invars))
      env.update(zip(eqn.outvars, self._equation(eqn, operands, site)))
    return list(map(read, jaxpr.outvars))

  def _equation(
    self, eqn: core.JaxprEqn, operands: list[Value], site: core.JaxprEqn | None
  ) -> Sequence[Value]:
    if eqn.primitive.name in CALLS:
      inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
      file = compat.open_jaxpr(inner)[0].debug_info.func_filename
      # A library's jaxpr is cached with the lines of its first caller.
      own_lines = compat.is_user_file(file)
      return self.inline(inner, operands, None if own_lines else site or eqn)

    if eqn.primitive.name == "call_hi_primitive":
      expand = functools.partial(compat.expand_high_level, eqn)
      inner = jax.make_jaxpr(expand)(*(value.aval for value in operands))
      return self.inline(inner, operands, site or eqn)

    call = Call(next(self.graph.serials), eqn, site or eqn, operands)
    call.results = [Value(var.aval, call) for var in eqn.outvars]
    self.graph.call = call
    try:
      nodes: Sequence[Node | None] = self._nodes(call)
    except Refusal as refusal:
      call.refusal = str(refusal)
      self._refusals += 1
      nodes = [
        self.graph.input(value, graph.computed_as(value.aval.dtype))
        if value.aval.dtype in graph.TYPE_NAMES
        else None
        for value in call.results
      ]
    for value, node in zip(call.results, nodes):
      value.node = node
    return call.results

  def _nodes(self, call: Call) -> Sequence[Node]:
    name, stage = call.eqn.primitive.name, call.eqn.params.get("stage")
    ours = isinstance(stage, stages.Stage)
    if not (ours or name in rules.RULES or name in rules.IDENTITIES):
      raise Refusal(
        _HINTS.get(name, "is not elementwise, a broadcast or a reduction")
      )
    _check_dtypes(call.results)
    if ours and name in ("random", "randint"):
      return [self._random(call)]
    operands = _check_dtypes(call.operands)
    if name in rules.IDENTITIES:
      return operands
    if not ours:
      return [rules.apply(self.graph, call.eqn, operands)]
    if name == "fma":
      return [self._fma(call)]
    assert isinstance(stage, stages.Stage)
    before = self._refusals
    reference = levels_lib.vectorised(
      call.eqn.params["levels"], stage.reference
    )
    results = self._trace(reference, call.operands, call.site)
    if self._refusals > before:
      raise Refusal("is not elementwise or a reduction over the last axes")
    return results

  def _trace(
    self,
    function: Callable[..., Any],
    operands: Sequence[Value],
    site: core.JaxprEqn,
  ) -> list[Node]:
    jaxpr = jax.make_jaxpr(function)(*(value.aval for value in operands))
    return _check_dtypes(self.inline(jaxpr, operands, site))

  def _mapped_axes(self, call: Call, index: int) -> list[int]:
    """Returns the result's axis for each of an operand's, under `vmap`s."""
    levels = call.eqn.params["levels"]
    mapped = [i for i, level in enumerate(levels) if level.operands[index]]
    own = call.operands[index].aval.ndim - len(mapped)
    return mapped + [len(levels) + i for i in range(own)]

  def _spread(self, call: Call, index: int) -> Node:
    """Broadcasts an operand of one of our primitives to its result's shape."""
    operand = call.operands[index]
    return rules.broadcast(
      self.graph,
      _check_dtypes([operand])[0],
      operand.aval.shape,
      call.results[0].aval.shape,
      self._mapped_axes(call, index),
    )

  def _fma(self, call: Call) -> Node:
    dtype = call.results[0].aval.dtype
    a, b, c = (self._spread(call, i) for i in range(3))
    return self.graph.round(rules.fma(self.graph, a, b, c, dtype), dtype)

  def _stream(self, call: Call, dtype: np.dtype, name: str, n: int) -> Node:
    seeds, shape = call.operands[0], call.results[0].aval.shape
    own = call.eqn.params["stage"].call.params["shape"]
    strides = [0] * (len(shape) - len(own))
    strides += [math.prod(own[i + 1 :]) for i in range(len(own))]
    stream = graph.Stream(
      seeds,
      tuple(
        len(squeezed(shape[:axis]))
        for axis in self._mapped_axes(call, 0)[:-1]
        if shape[axis] != 1
      ),
      tuple(stride for stride, size in zip(strides, shape) if size != 1),
      name,
      n,
    )
    return self.graph.node("random", dtype, squeezed(shape), detail=stream)

  def _random(self, call: Call) -> Node:
    dtype = call.results[0].aval.dtype
    mode = call.eqn.params["stage"].call.params.get("mode")
    draw = functools.partial(self._stream, call, graph.computed_as(dtype))
    if mode == "rand":
      return draw("uniform", jnp.finfo(dtype).nmant + 1)
    if mode == "randn":
      return self.graph.round(draw("normal", 1), dtype)
    return self._randint(call, dtype)

  def _randint(self, call: Call, dtype: np.dtype) -> Node:
    g, count = self.graph, dtype.itemsize // 2
    whole = self._spread(call, 2)
    span = [g.convert(whole, graph.U32)]
    if count == 4:
      span.append(g.convert(g.map("shr", whole, 32), graph.U32))
    drawn = [
      self._stream(call, graph.U32, f"word_of_{count}", i + 1)
      for i in range(count)
    ]
    values = [
      Value(jax.core.ShapedArray(x.shape, x.dtype), node=x)
      for x in span + drawn
    ]
    scaled = self._trace(
      lambda *x: _scale_words(x[: len(span)], x[len(span) :]), values, call.site
    )
    offset = g.convert(scaled[0], dtype)
    for high in scaled[1:]:
      offset = g.map("or", offset, g.map("shl", g.convert(high, dtype), 32))
    return g.map("add", self._spread(call, 1), offset)


def _check_dtypes(values: Sequence[Value]) -> list[Node]:
  """Returns the nodes of those values that have one yet."""
  for value in values:
    if value.aval.dtype not in graph.TYPE_NAMES:
      raise Refusal(
        f"works on {value.aval.dtype}, but a region holds only "
        f"{', '.join(map(str, graph.TYPE_NAMES))}"
      )
  return [value.node for value in values if value.node]
