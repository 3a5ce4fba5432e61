"""Draws the RNN benchmark's speed-ups as an SVG bar chart."""

from collections.abc import Mapping
import math

_LEFT, _TOP, _ROW, _BAR, _PLOT_WIDTH = 110, 60, 34, 13, 480
_COLOURS = {"training": "#1f6fb5", "forward": "#e08a1e"}


def _text(x: float, y: float, text: str, style: str = "") -> str:
  return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{text}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
  size = f'width="{width:.0f}" height="{height:.0f}"'
  return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{fill}"/>'


def draw(speed_ups: Mapping[str, Mapping[str, float]]) -> str:
  """Takes each case's speed-up under "training" and "forward"."""
  cases = list(speed_ups["training"])
  longest = max(max(values.values()) for values in speed_ups.values())
  unit = _PLOT_WIDTH / math.ceil(longest)
  width, bottom = _LEFT + _PLOT_WIDTH + 50, _TOP + _ROW * len(cases)
  title = "Speed-up over the fastest of PyTorch, ONNX Runtime, Flax and scan"
  parts = [
    _box(0, 0, width, bottom + 30, "white"),
    _text(_LEFT, 22, title, 'font-weight="bold"'),
  ]
  for tick in range(math.ceil(longest) + 1):
    x = _LEFT + tick * unit
    parts.append(_box(x, _TOP - 6, 1, bottom - _TOP + 6, "#ccc"))
    parts.append(_text(x, bottom + 18, f"{tick}x", 'text-anchor="middle"'))
  for row, case in enumerate(cases):
    y = _TOP + row * _ROW + _BAR + 4
    parts.append(_text(_LEFT - 8, y, case, 'text-anchor="end"'))
  for i, (mode, colour) in enumerate(_COLOURS.items()):
    parts.append(_box(_LEFT + 100 * i, 33, 12, 12, colour))
    parts.append(_text(_LEFT + 100 * i + 17, 44, mode))
    for row, case in enumerate(cases):
      value, y = speed_ups[mode][case], _TOP + row * _ROW + i * _BAR
      parts.append(_box(_LEFT, y, value * unit, _BAR - 1, colour))
      label = f"{value:.1f}", 'font-size="11"'
      parts.append(_text(_LEFT + value * unit + 4, y + 10, *label))
  head = (
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" '
    f'height="{bottom + 30}" font-family="sans-serif" font-size="13">'
  )
  return "\n".join([head, *parts, "</svg>\n"])
