"""The geometry of a pooling window."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..lax_utils import dtypes


@dataclasses.dataclass(frozen=True)
class Axis:
  """One pooled axis.

  Tap k of output o reads input `o * stride - before + k * dilation`.

  Attributes:
    inputs: The length of the input.
    outputs: The length of the output.
    taps: The number of positions in the window.
    stride: The distance between windows.
    dilation: The distance between a window's positions.
    before: The padding before the input.
  """

  inputs: int
  outputs: int
  taps: int
  stride: int
  dilation: int
  before: int

  @property
  def reach(self) -> int:
    """The length that the windows span, padding included."""
    return (self.outputs - 1) * self.stride + extent(self.taps, self.dilation)


def extent(taps: int, dilation: int) -> int:
  return (taps - 1) * dilation + 1


@dataclasses.dataclass(frozen=True)
class Window:
  """The pooled axes of an array: its last, or those before its channels."""

  axes: tuple[Axis, ...]
  channels_last: bool

  @property
  def positions(self) -> int:
    return math.prod(axis.taps for axis in self.axes)

  @property
  def offset_dtype(self) -> np.dtype:
    return np.min_scalar_type(-self.positions)

  @property
  def index_dtype(self) -> np.dtype:
    """A dtype for positions in a plane, and along an axis with its padding."""
    plane = math.prod(axis.inputs for axis in self.axes)
    sizes = [plane, *(axis.reach for axis in self.axes)]
    return dtypes.int_dtype_for_shape(sizes, signed=True)

  def split(self, shape: Any) -> tuple[Any, Any]:
    """Returns the parts of `shape` before and after the pooled axes."""
    end = len(shape) - self.channels_last
    return shape[: end - len(self.axes)], shape[end:]

  def input_shape(self, shape: Any) -> tuple[int, ...]:
    batch, channels = self.split(shape)
    return (*batch, *(axis.inputs for axis in self.axes), *channels)

  def output_shape(self, shape: Any) -> tuple[int, ...]:
    batch, channels = self.split(shape)
    return (*batch, *(axis.outputs for axis in self.axes), *channels)


def make_axis(
  inputs: int,
  taps: int,
  stride: int,
  dilation: int,
  padding: tuple[int, int],
  ceil_mode: bool,
) -> Axis:
  """Returns the axis with as many outputs as fit, which may be none."""
  before, after = padding
  room = before + inputs + after - extent(taps, dilation)
  outputs = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
  # Rounding up adds no window that starts past the input.
  if ceil_mode and room % stride and (outputs - 1) * stride >= before + inputs:
    outputs -= 1
  outputs = max(outputs, 0)
  # Steps that are never taken are dropped, however long.
  stride, dilation = stride if outputs > 1 else 1, dilation if taps > 1 else 1
  return Axis(inputs, outputs, taps, stride, dilation, before)
