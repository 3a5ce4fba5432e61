"""Sums over all steps, moved up to the reductions that feed them.

A shared weight's gradient is a sum over lanes and then over time, often with
linear operations in between. Summing over time first lets each task keep one
partial sum of its own, and leaves the rest to be done once.
"""

from typing import Any

from . import expression
from .program import Array
from .program import Order
from .program import Reduction
from .tensors import Definition
from .tensors import Part
from .tensors import Recorder
from .tensors import Tensor

# Keeps Python's stack shallow. A longer chain is summed where it ends.
_MAX_DEPTH = 60


class Totals:
  """Adds sums over time to a program.

  Attributes:
    skip_rounding: Whether a narrow float's rounding counts as linear. That
      suits gradients, where it only loses accuracy.
  """

  def __init__(self, recorder: Recorder, *, skip_rounding: bool) -> None:
    self._recorder, self.skip_rounding = recorder, skip_rounding
    self._totals: dict[Array, Tensor] = {}
    # The arrays that are linear in a reduction's result.
    self._movable: set[Array] = set()
    for array, made in recorder.definitions.items():
      sums = made.name == "reduce" and made.detail.combine == "add"
      if sums or any(map(self._is_movable, self._linear_operands(made))):
        self._movable.add(array)

  def _is_movable(self, x: Tensor) -> bool:
    return x.timed and x.access.array in self._movable

  def _linear_operands(self, made: Definition) -> list[Tensor]:
    """Returns the operands whose totals give the result's, if any do."""
    name, args = made.name, list(made.args)
    if name == "assemble":
      return [part.tensor for part in args]
    if name in ("add", "sub", "neg") or (
      name == "narrow" and self.skip_rounding
    ):
      return args
    if name == "convert" and made.detail.kind == args[0].dtype.kind == "f":
      return args if self.skip_rounding else []
    if name == "div" and args[0].dtype.kind == "f" and not args[1].timed:
      return args[:1]
    if name == "muladd":
      return args
    timed = [x for x in args if x.timed]
    if name == "mul" or (name == "reduce" and made.detail.combine == "add"):
      return timed if len(timed) == 1 else []
    return []

  def of(self, x: Tensor, depth: int = 0) -> Tensor:
    """Returns the sum of `x` over all steps."""
    time, array = self._recorder.time, x.access.array
    if not x.timed:
      return self._sum([x], x.shape, ())
    if array not in self._totals:
      self._totals[array] = self._of_array(array, depth + 1)
    index = [i for i, a in zip(x.access.indices, array.axes) if a is not time]
    return self._totals[array].viewed(x.shape, index)

  def _sum(self, factors: Any, shape: Any, dims: tuple[int, ...]) -> Tensor:
    return self._recorder.compute(
      "reduce",
      factors[0].dtype,
      factors,
      shape,
      detail=Reduction("add", Order.ANY),
      reduced=[self._recorder.time, *dims],
    )

  def _of_array(self, array: Array, depth: int) -> Tensor:
    recorder = self._recorder
    shape = tuple(a.size for a in array.axes if a is not recorder.time)
    made = recorder.definitions.get(array, Definition("", (), shape))
    linear = self._linear_operands(made) if depth < _MAX_DEPTH else []
    if not any(map(self._is_movable, linear)):
      sums = made.name == "reduce" and made.detail.combine == "add"
      if sums or made.name == "mul":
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
