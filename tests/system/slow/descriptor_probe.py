"""Prints how a cuDNN or MIOpen library answers calls that need no GPU.

  descriptor_probe.py cudnn|miopen LIBRARY [oldest]

The output is a JSON object, from each call to its status. With `oldest`, a
double of cuDNN acts as the oldest release.
"""

import ctypes
import itertools
import json
import sys

# The values of the libraries' enumerations.
_CUDNN = dict(
  algorithm=dict(standard=0, static=1, small_h=3),
  cell=dict(relu=0, tanh=1, lstm=2, gru=3),
  bias=dict(none=0, double=2),
  dtype=dict(float32=0, float64=1, float16=2, bfloat16=9),
  math=dict(default=0, tensor=1, fma=3),
  layout=dict(unpacked=0, packed=1),
)
_MIOPEN = dict(
  cell=dict(relu=0, tanh=1, lstm=2, gru=3),
  dtype=dict(float16=0, float32=1, bfloat16=5, float64=6),
  layout=dict(packed=1, padded=2),
)


def _grid(**choices):
  for values in itertools.product(*choices.values()):
    yield dict(zip(choices, values))


def _ints(*values):
  return (ctypes.c_int * len(values))(*values)


def _create(function):
  descriptor = ctypes.c_void_p()
  assert function(ctypes.byref(descriptor)) == 0
  return descriptor


def _sequences(enums):
  """Yields the arguments that both libraries' data descriptors take."""
  for call in _grid(
    dtype=enums["dtype"],
    layout=enums["layout"],
    steps=(1, 65_535, 65_536),
    lengths=("full", "falling", "rising", "zero", "too long"),
  ):
    n = call["steps"]
    lengths = {
      "full": (n, n),
      "falling": (n, 1),
      "rising": (1, n),
      "zero": (n, 0),
      "too long": (n + 1, n),
    }[call["lengths"]]
    codes = enums["dtype"][call["dtype"]], enums["layout"][call["layout"]]
    yield call, (*codes, n, 2, 3, _ints(*lengths), None)


def _tensors(enums):
  for call in _grid(dtype=enums["dtype"], rows=(0, 2, 2**16)):
    shape = _ints(1, call["rows"], 2**15)
    strides = _ints(min(call["rows"] * 2**15, 2**31 - 1), 2**15, 1)
    yield call, (enums["dtype"][call["dtype"]], 3, shape, strides)


def _cudnn(library):
  if sys.argv[3:] == ["oldest"]:
    library.DoubleActOldest(True)
  yield {"version": library.cudnnGetVersion()}, 0
  rnn = _create(library.cudnnCreateRNNDescriptor)
  for call in _grid(
    **{name: _CUDNN[name] for name in ("algorithm", "cell", "bias", "dtype")},
    math=_CUDNN["math"],
    bidirectional=(0, 1),
    hidden=(1, 128, 129, 192, 193, 256, 257, 384, 385, 2048),
    projection=(0, -1, 1),
    padded=(0, 1),
  ):
    code = {name: _CUDNN[name][x] for name, x in call.items() if name in _CUDNN}
    status = library.cudnnSetRNNDescriptor_v8(
      *(rnn, code["algorithm"], code["cell"], code["bias"]),
      *(call["bidirectional"], 0, code["dtype"], int(code["dtype"] == 1)),
      *(code["math"], 5, call["hidden"], call["hidden"] + call["projection"]),
      *(2, None, call["padded"]),
    )
    yield call, status
  data = _create(library.cudnnCreateRNNDataDescriptor)
  for call, args in _sequences(_CUDNN):
    yield call, library.cudnnSetRNNDataDescriptor(data, *args)
  tensor = _create(library.cudnnCreateTensorDescriptor)
  for call, args in _tensors(_CUDNN):
    yield call, library.cudnnSetTensorNdDescriptor(tensor, *args)


def _miopen(library):
  rnn = _create(library.miopenCreateRNNDescriptor)
  for call in _grid(
    cell=_MIOPEN["cell"],
    dtype=_MIOPEN["dtype"],
    bias=(0, 1),
    bidirectional=(0, 1),
    hidden=(-1, 0, 1, 2048),
    layers=(0, 2),
  ):
    status = library.miopenSetRNNDescriptor(
      *(rnn, call["hidden"], call["layers"], 0, call["bidirectional"]),
      *(_MIOPEN["cell"][call["cell"]], call["bias"], 0),
      _MIOPEN["dtype"][call["dtype"]],
    )
    yield call, status
  data = _create(library.miopenCreateSeqTensorDescriptor)
  for call, args in _sequences(_MIOPEN):
    yield call, library.miopenSetRNNDataSeqTensorDescriptor(data, *args)
  tensor = _create(library.miopenCreateTensorDescriptor)
  for call, args in _tensors(_MIOPEN):
    yield call, library.miopenSetTensorDescriptor(tensor, *args)


if __name__ == "__main__":
  calls = {"cudnn": _cudnn, "miopen": _miopen}[sys.argv[1]]
  answers = calls(ctypes.CDLL(sys.argv[2]))
  json.dump({json.dumps(call): status for call, status in answers}, sys.stdout)
