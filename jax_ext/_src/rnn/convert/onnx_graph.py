"""Walks an ONNX model, and evaluates the values that are constant in it."""

from collections.abc import Iterator
import enum
import functools
import os
from typing import Any

from google.protobuf import message
import numpy as np
import onnx
from onnx import inliner
from onnx import numpy_helper
from onnx import reference
from onnx import shape_inference

# How exporters spread an initial state over the batch.
_RESHAPING = {"Cast", "Expand", "Identity", "Reshape", "Slice", "Split"}
_RESHAPING |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
# What they put between a stored weight and the node that uses it.
_FOLDABLE = _RESHAPING | {"Add", "Concat", "Constant", "ConstantOfShape", "Div"}
_FOLDABLE |= {"DequantizeLinear", "Gather", "Mul", "Shape", "Sub"}
# What only moves the elements of its first input.
_MOVING = _RESHAPING | {"CastLike", "Gather"}


class Origin(enum.Enum):
  """Where a value comes from."""

  ZERO = enum.auto()
  # The model's caller passes it, and can pass it to us as well.
  CALLER = enum.auto()
  # It is a size of some array, as full lengths are.
  SHAPE = enum.auto()
  MODEL = enum.auto()


class NotConstantError(Exception):
  """A value is known only when the model runs. The message says why."""


class Scope:
  """The values that one graph can see."""

  def __init__(
    self,
    model: Any,
    graph: Any,
    outer: "Scope | None" = None,
    owner: Any = None,
  ) -> None:
    """`owner` is the node of `outer` that has `graph` as a branch or a body."""
    self._model, self._graph, self._outer = model, graph, outer
    operands = owner.input if owner else ()
    self._bound = {x.name: name for x, name in zip(graph.input, operands)}
    self._stored = {tensor.name: tensor for tensor in graph.initializer}
    self._inputs = {value.name: value for value in graph.input}
    self._producers = {out: node for node in graph.node for out in node.output}
    self._known: dict[str, np.ndarray] = {}

  def nodes(self) -> Iterator[tuple[Any, "Scope"]]:
    """Yields the nodes in order, those in branches and loops included."""
    for node in self._graph.node:
      yield node, self
      for attribute in node.attribute:
        if attribute.HasField("g"):
          yield from Scope(self._model, attribute.g, self, node).nodes()

  def constant(self, name: str) -> np.ndarray:
    """Returns the value called `name`, or raises NotConstantError."""
    if name in self._stored:
      return numpy_helper.to_array(self._stored[name])
    if name not in self._producers:
      if self._outer is None or name in self._inputs:
        raise NotConstantError(f"it depends on the input {name!r}")
      return self._outer.constant(name)
    if name not in self._known:
      node = self._producers[name]
      if node.op_type not in _FOLDABLE:
        raise NotConstantError(f"it depends on a {node.op_type} node")
      feeds = {key: self.constant(key) for key in node.input if key}
      try:
        opsets = {x.domain: x.version for x in self._model.opset_import}
        evaluator = reference.ReferenceEvaluator(node, opsets=opsets)
        values: Any = evaluator.run(None, feeds)
      except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise NotConstantError(
          f"the {node.op_type} node {label(node)!r} that makes it fails: "
          f"{error}"
        ) from None
      self._known.update(zip(node.output, values))
    return self._known[name]

  @functools.cached_property
  def _inferred(self) -> dict[str, Any]:
    """The main graph's values, with the types that ONNX finds for them."""
    if self._outer:
      return self._outer._inferred
    try:
      graph = shape_inference.infer_shapes(self._model, data_prop=True).graph
    except (shape_inference.InferenceError, message.EncodeError, ValueError):
      graph = self._graph  # It has foreign nodes, or is too large to copy.
    return {value.name: value for value in (*graph.input, *graph.value_info)}

  def shape(self, name: str) -> tuple[int | None, ...] | None:
    """Returns a value's sizes, as far as they are known."""
    try:
      return self.constant(name).shape
    except NotConstantError:
      value = self._inputs.get(name) or self._inferred.get(name)
    sizes = value.type.tensor_type.shape.dim if value else ()
    return tuple(size.dim_value or None for size in sizes) or None

  def origin(self, name: str) -> Origin:
    try:
      return Origin.MODEL if self.constant(name).any() else Origin.ZERO
    except NotConstantError:
      node = self._producers.get(name)
    if node is None:
      if self._outer is None:
        return Origin.CALLER
      # What a loop carries begins as its operand.
      return self._outer.origin(self._bound.get(name, name))
    if node.op_type in _MOVING:
      return self.origin(node.input[0])
    if node.op_type == "Shape":
      return Origin.SHAPE
    if node.op_type == "ConstantOfShape":
      value = attributes(node).get("value")
      filled = value is not None and numpy_helper.to_array(value).any()
      return Origin.MODEL if filled else Origin.ZERO
    if node.op_type in ("Add", "Concat", "Mul"):
      terms = {self.origin(x) for x in node.input}
      if node.op_type == "Concat" and len(terms) == 1:
        return terms.pop()
      if terms == {Origin.ZERO} or (
        node.op_type == "Mul" and Origin.ZERO in terms
      ):
        return Origin.ZERO
    return Origin.MODEL


def load(caller: str, model_or_path: Any) -> Scope:
  """Returns the scope of a model's main graph."""
  model = model_or_path
  if isinstance(model, str | os.PathLike):
    try:
      if not os.path.getsize(model):
        raise ValueError(f"{caller}: the file {str(model)!r} is empty.")
      model = onnx.load(model)
    except message.DecodeError as error:
      raise ValueError(
        f"{caller}: {str(model)!r} is not a whole ONNX model: {error}"
      ) from None
  if not isinstance(model, onnx.ModelProto):
    raise TypeError(
      f"{caller}: model_or_path is a {type(model).__name__}, but must be an "
      "onnx.ModelProto or a path."
    )
  if model.functions:
    model = inliner.inline_local_functions(model)
  return Scope(model, model.graph)


def label(node: Any) -> str:
  return node.name or next(filter(None, node.output), "")


def attributes(node: Any) -> dict[str, Any]:
  return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
