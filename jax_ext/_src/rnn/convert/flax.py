"""From the recurrent cells of Flax NNX and Linen, without importing Flax."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..params import Params
from . import common

_CALLER = "rnn.from_flax"
_CELL_CLASSES = ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")
_CELL_WITH_GATES = {4: "lstm", 3: "gru", 1: "tanh"}
# The dense layers on the input and on the state, in PyTorch's gate order.
_LAYOUTS = (
  (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),
  (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
  (("ir", "iz", "in"), ("hr", "hz", "hn")),
  (("i",), ("h",)),
  (("dense_i",), ("dense_h",)),
)
_UNSUPPORTED = {
  "an MGUCell": {"if", "in", "hf", "hn"},
  "a ConvLSTMCell": {"ih", "hh"},
}
_DENSE_NAMES = {name for sides in _LAYOUTS for side in sides for name in side}
_DENSE_NAMES |= _UNSUPPORTED["a ConvLSTMCell"]

_Tree = Mapping[Any, Any]
_Cell = tuple[str, common.Direction]


def _kind(module: Any) -> str | None:
  return common.library_class(module, "__call__", "flax")


def _value(leaf: Any) -> jax.Array:
  """Takes an array out of a Linen box or an NNX variable."""
  return jnp.asarray((leaf.unbox() if hasattr(leaf, "unbox") else leaf)[...])


def _joined(tree: _Tree, names: Sequence[str]) -> tuple[Any, Any]:
  """Returns the weight and the bias of these dense layers side by side."""
  kernels: list[jax.Array] = []
  biases = []
  for name in names:
    if "kernel" not in tree[name]:
      raise ValueError(f"{_CALLER}: {name}/kernel is missing.")
    kernel = _value(tree[name]["kernel"])
    if kernel.ndim != 2 or (kernels and kernel.shape != kernels[0].shape):
      raise ValueError(
        f"{_CALLER}: {name}/kernel has shape {kernel.shape}, but the kernels "
        f"of {list(names)} must be matrices of one shape."
      )
    bias = tree[name].get("bias")
    kernels.append(kernel)
    zeros = np.zeros(kernel.shape[1], kernel.dtype)
    biases.append(zeros if bias is None else _value(bias))
  return jnp.concatenate(kernels, 1).T, jnp.concatenate(biases)


def _from_tree(tree: _Tree) -> _Cell:
  names = set(tree) - {"rngs"}
  for what, theirs in _UNSUPPORTED.items():
    if names == theirs:
      raise ValueError(f"{_CALLER}: {what} is not supported.")
  on_input, on_state = min(_LAYOUTS, key=lambda x: len(names ^ {*x[0], *x[1]}))
  if names != (wanted := {*on_input, *on_state}):
    raise ValueError(
      f"{_CALLER}: the cell lacks {sorted(wanted - names)} and has the unknown "
      f"entries {sorted(map(str, names - wanted))}."
    )
  weights = {}
  weights["weight_ih"], weights["bias_ih"] = _joined(tree, on_input)
  weights["weight_hh"], weights["bias_hh"] = _joined(tree, on_state)
  rows, size = weights["weight_hh"].shape
  if not size or rows / size not in _CELL_WITH_GATES:
    raise ValueError(
      f"{_CALLER}: {list(on_state)} map {size} units to {rows}, which is not "
      "1, 3 or 4 gates."
    )
  return _CELL_WITH_GATES[rows // size], weights


def _cell_trees(tree: _Tree, path: str = "") -> Iterator[tuple[str, _Tree]]:
  """Finds the cells in a model's parameters."""
  children = {k: v for k, v in tree.items() if isinstance(v, Mapping)}
  if any(k in _DENSE_NAMES and "kernel" in v for k, v in children.items()):
    yield path, tree
  else:
    for name, child in children.items():
      yield from _cell_trees(child, f"{path}{name}/")


def _from_params(tree: _Tree) -> list[_Cell]:
  found = dict(_cell_trees(tree))
  # "forward_rnn" first.
  paths = sorted(found, reverse=True)
  both = len(paths) == 2 and paths[0] != paths[1] == paths[0].replace(
    "forward_rnn", "backward_rnn"
  )
  if len(paths) != 1 and not both:
    raise ValueError(
      f"{_CALLER}: the params must hold one cell, or a forward_rnn and a "
      f"backward_rnn. They have cells at the prefixes {sorted(found)}, and the "
      f"entries {list(tree)}."
    )
  return [_from_tree(found[path]) for path in paths]


def _module_tree(cell: Any) -> _Tree:
  if not hasattr(cell, "scope"):  # NNX.
    return {
      name: {"kernel": dense.kernel, "bias": dense.bias}
      for name, dense in vars(cell).items()
      if name in _DENSE_NAMES
    }
  if cell.scope is None:
    raise ValueError(
      f"{_CALLER}: this Linen {type(cell).__name__} holds no weights. Pass "
      "module.bind(variables), or the params."
    )
  if not (params := cell.variables.get("params")):
    raise ValueError(
      f"{_CALLER}: this Linen {type(cell).__name__} has no weights yet. Call "
      "it once first, as under `if self.is_initializing()`."
    )
  return params


def _from_module(module: Any) -> _Cell:
  cell = module.cell if _kind(module) == "RNN" else module
  if _kind(cell) not in _CELL_CLASSES:
    raise TypeError(
      f"{_CALLER}: got a {type(cell).__name__}, but needs one of Flax's own "
      f"{list(_CELL_CLASSES)}, an RNN or Bidirectional of one, or its params."
    )
  name, weights = _from_tree(_module_tree(cell))

  def check(field: str, *allowed: str) -> str:
    return common.check_activation(
      _CALLER, field, getattr(cell, field), *allowed
    )

  if _kind(cell) != "SimpleCell":
    check("gate_fn", "sigmoid")
    check("activation_fn", "tanh")
    return name, weights
  if cell.residual:
    raise ValueError(f"{_CALLER}: residual=True is not supported.")
  return check("activation_fn", "tanh", "relu"), weights


def _from_bidirectional(module: Any) -> list[_Cell]:
  first, second = np.array([1, 2, 4, 8], np.float32).reshape(2, 1, 1, 2)
  with jax.ensure_compile_time_eval():
    merged = np.asarray(module.merge_fn(first, second))
  if merged.tolist() != [[[1, 2, 4, 8]]]:
    raise ValueError(
      f"{_CALLER}: merge_fn={module.merge_fn} is not supported: it must "
      "concatenate. Import forward_rnn and backward_rnn one by one."
    )
  return [_from_module(module.forward_rnn), _from_module(module.backward_rnn)]


def _dropped_by_cell(cell: Any) -> Iterator[str]:
  if start := getattr(cell, "carry_init", None):
    with jax.ensure_compile_time_eval():
      shape = (2, getattr(cell, "features", 0) or cell.hidden_features)
      carry = np.asarray(start(jax.random.key(0), shape, jnp.float32))
    if carry.any():
      yield (
        "carry_init is not zero, and Params hold no state. Pass the carry to "
        "rnn.apply."
      )
  if cell.dtype is not None and np.dtype(cell.dtype) != np.dtype(
    cell.param_dtype
  ):
    yield f"dtype={np.dtype(cell.dtype)} is not imported. Cast x to it."
  promote = getattr(cell, "promote_dtype", None)
  if promote and not getattr(promote, "__module__", "").startswith("flax."):
    yield "promote_dtype is not imported: the weights are used as they are."
  for name, dense in vars(cell).items():
    if name in _DENSE_NAMES and _kind(dense) not in ("Linear", "Dense"):
      yield (
        f"{name} is a {type(dense).__name__}, of which only the kernel and the "
        "bias are imported."
      )


def _dropped(source: Any) -> Iterator[str]:
  """Finds what would make Flax's results differ from those of `rnn.apply`."""
  if isinstance(source, Mapping):
    for path, tree in _cell_trees(source):
      for name in _DENSE_NAMES & tree.keys():
        if extra := sorted(tree[name].keys() - {"kernel", "bias"}):
          yield f"{extra} in {path}{name} are not imported."
    return
  if getattr(source, "time_major", False):
    yield "time_major=True is not imported. Pass it to rnn.apply."
  if _kind(source) == "RNN" and source.reverse and not source.keep_order:
    yield "keep_order=False is not imported: y is in the order of x."
  parts = [source]
  if _kind(source) == "Bidirectional":  # It overrides their own settings.
    parts = [source.forward_rnn, source.backward_rnn]
  for part in parts:
    yield from _dropped_by_cell(part.cell if _kind(part) == "RNN" else part)


def from_flax(cell: Any) -> Params:
  """Returns the weights of a Flax LSTM, GRU or simple cell.

  It can be traced, and gradients reach the cell. Flax's LSTM carry is `(c, h)`,
  but the state of `rnn.apply` is `(h, c)`.

  >>> params = rnn.from_flax(nnx.GRUCell(40, 128, rngs=nnx.Rngs(0)))

  Args:
    cell: An NNX cell, `RNN` or `Bidirectional`; a bound Linen one; or the
      params of one. Those omit activations, `residual` and `reverse`, so
      Flax's defaults are assumed: bind the module to have those checked.
  """
  if isinstance(cell, Mapping):
    parts = _from_params(cell)
  elif _kind(cell) == "Bidirectional":
    parts = _from_bidirectional(cell)
  else:
    parts = [_from_module(cell)]
  names, directions = zip(*parts)
  common.warn_of(_CALLER, _dropped(cell))
  return common.assemble(
    _CALLER,
    common.same_cell(_CALLER, names),
    [directions],
    reverse=_kind(cell) == "RNN" and bool(cell.reverse),
  )
