"""The geometry of a pooling window."""

import dataclasses
import math
from typing import Any

import numpy as np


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
