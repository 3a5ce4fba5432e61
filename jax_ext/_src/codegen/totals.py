"""Sums over all steps, moved up to the reductions that feed them.

A shared weight's gradient is a sum over lanes and then over time, often with
linear operations in between. Summing over time first lets each task keep one
partial sum of its own, and leaves the rest to be done once.
"""

import math
from typing import Any

from . import expression
from .program import Array
from .program import Clock
from .program import clocks
from .program import Order
from .program import Reduction
from .shape_rules import reshape
from .tensors import Definition
from .tensors import Part
from .tensors import Recorder
from .tensors import Tensor
from .tensors import Update

# Keeps Python's stack shallow. A longer chain is summed where it ends.
_MAX_DEPTH = 60
# If more terms than this may land on one element, a scatter sums in float64.
_MAX_FLOAT32_HITS = 4096


class Totals:
  """Adds sums over the steps of one loop to a program.

  Attributes:
    of_cotangents: Whether the sums are gradients. Only those move through
      arithmetic on floats, and through rounding to narrower ones. A user's own
      sum of small differences must not become a difference of large sums.
  """

  def __init__(
    self, recorder: Recorder, clock: Clock, *, of_cotangents: bool
  ) -> None:
    self._recorder, self._clock = recorder, clock
    self.of_cotangents = of_cotangents
    self._totals: dict[Array, Tensor] = {}
    # The arrays that are linear in the result of a reduction or a scatter.
    self._movable: set[Array] = set()
    for array, made in recorder.definitions.items():
      if (
        _is_sum(made)
        or self._added_terms(array)
        or any(map(self._is_movable, self._linear_operands(made)))
      ):
        self._movable.add(array)

  def _varies(self, x: Tensor) -> bool:
    return self._clock in clocks(x.access.keys())

  def _is_movable(self, x: Tensor) -> bool:
    return self._varies(x) and x.access.array in self._movable

  def _added_terms(self, array: Array) -> Update | None:
    """Returns what a scatter adds to its base, if that is all that it does."""
    made = self._recorder.definitions.get(array)
    if made and made.name == "scatter" and made.args[1].combine == "add":
      return made.args[1]
    return self._recorder.sparse_terms(array)

  def _linear_operands(self, made: Definition) -> list[Tensor]:
    """Returns the operands whose totals give the result's, if any do."""
    name, args = made.name, list(made.args)
    if name == "assemble":
      return [part.tensor for part in args]
    floats = any(isinstance(x, Tensor) and x.dtype.kind == "f" for x in args)
    if floats and not self.of_cotangents:
      return []
    if name in ("add", "add_any", "sub", "neg", "muladd"):
      return args
    if name == "narrow" or (
      name == "convert" and made.detail.kind == args[0].dtype.kind == "f"
    ):
      return args
    if (
      name == "div" and args[0].dtype.kind == "f" and not self._varies(args[1])
    ):
      return args[:1]
    if name == "mul" or (_is_sum(made) and not clocks(made.reduced)):
      varying = list(filter(self._varies, args))
      return varying if len(varying) == 1 else []
    return []

  def of(self, x: Tensor, depth: int = 0) -> Tensor:
    """Returns the sum of `x` over all steps."""
    if not self._varies(x):
      return self._sum([x], x.shape, ())
    array = x.access.array
    if self._clock not in array.axes:  # A slice of an array from outside.
      return self._sum([x], x.shape, ())
    if array not in self._totals:
      self._totals[array] = self._of_array(array, depth + 1)
    pairs = zip(x.access.indices, array.axes)
    indices = [index for index, axis in pairs if not isinstance(axis, Clock)]
    return self._totals[array].viewed(x.shape, indices)

  def _sum(self, factors: Any, shape: Any, dims: tuple[Any, ...]) -> Tensor:
    return self._recorder.compute(
      "reduce",
      factors[0].dtype,
      factors,
      shape,
      detail=Reduction("add", Order.ANY),
      reduced=[self._clock, *dims],
    )

  def _scattered(self, made: Definition, terms: Update) -> Any:
    """Returns the sum of what a scatter adds to its base."""
    base, summed = made.args[0], (self._clock, *made.reduced)
    sizes = terms.operands[0].shape
    placed = {key for index in terms.indices for key, _ in index.terms}
    hits = math.prod(clock.size for clock in summed)
    hits *= math.prod(n for dim, n in enumerate(sizes) if dim not in placed)
    drifts = base.dtype.kind == "f" and hits > _MAX_FLOAT32_HITS
    zeros = self._recorder.full(
      0, expression.F64 if drifts else base.dtype, base.shape
    )
    return self._recorder.scatter(zeros, terms, summed).convert(base.dtype)

  def _of_array(self, array: Array, depth: int) -> Tensor:
    recorder = self._recorder
    shape = tuple(a.size for a in array.axes if not isinstance(a, Clock))
    made = recorder.definitions.get(array, Definition("", (), shape))
    if depth < _MAX_DEPTH and (terms := self._added_terms(array)):
      total = self._scattered(made, terms)
      # Adding a base of zeros would cost a pass over a lookup's whole table.
      if not recorder.sparse_terms(array):
        total = total + self.of(made.args[0], depth)
      return reshape(total, shape=shape)
    linear = self._linear_operands(made) if depth < _MAX_DEPTH else []
    if not any(map(self._is_movable, linear)):
      if _is_sum(made) or made.name == "mul":
        return self._sum(made.args, made.shape, made.reduced)
      whole = recorder.tensor(array, shape, range(len(shape)))
      return self._sum([whole], shape, ())
    if made.name == "assemble":
      parts = [Part(self.of(x, depth), index) for x, index in made.args]
      return recorder.assemble(shape, parts)
    if made.name == "muladd":
      a, b, c = made.args
      return self.of(a * b, depth) + self.of(c, depth)
    args = [self.of(x, depth) if x in linear else x for x in made.args]
    if made.name == "narrow":
      return args[0]
    if made.name == "reduce":
      return recorder.reduce("add", args, made.reduced)
    result: Any = expression.apply(made.name, *args, detail=made.detail)
    return result


def _is_sum(made: Definition) -> bool:
  return made.name == "reduce" and made.detail.combine == "add"
