"""rnn.from_torch and rnn.to_torch: on files, and against PyTorch if present."""

import importlib
import importlib.util
import pathlib
import unittest
import warnings

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
from safetensors import numpy as safetensors

from jax_ext import rnn
from tests.helpers import test_util
from tests.rnn.convert import import_case
from tests.rnn.convert.import_case import BATCH
from tests.rnn.convert.import_case import FEATURES
from tests.rnn.convert.import_case import STEPS
from tests.rnn.convert.import_case import UNITS

torch = importlib.util.find_spec("torch") and importlib.import_module("torch")


def _prefixed(prefix, arrays):
  return {prefix + name: array for name, array in arrays.items()}


class StateDictTest(import_case.ImportCase):
  def arrays(self, cell="lstm", **sizes):
    init = lambda: rnn.init(jax.random.key(0), cell, FEATURES, UNITS, **sizes)
    shapes = jax.eval_shape(init).weights
    return {name: self.random(*w.shape) for name, w in shapes.items()}

  def test_round_trip_is_exact_and_in_pytorchs_order(self):
    arrays = self.arrays(num_layers=11, bidirectional=True, proj_size=2)
    exported = rnn.to_torch(rnn.from_torch(arrays, "lstm"))
    self.assert_close(exported, arrays)
    kinds = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"]
    self.assertEqual(list(exported)[:5], [f"{kind}_l0" for kind in kinds])
    self.assertEqual(list(exported)[-1], "weight_hr_l10_reverse")

  def test_copies_the_arrays(self):
    arrays = self.arrays()
    params = rnn.from_torch(arrays, "lstm")
    arrays["bias_ih_l0"][:] = 7
    rnn.to_torch(params)["bias_ih_l0"][:] = 7
    self.assertLess(params.weights["bias_ih_l0"].max(), 1)

  def test_a_whole_checkpoint(self):
    wanted = self.arrays("gru", bias=False)
    model = _prefixed("module.rnn.", wanted) | {"module.head.weight": self.x}
    model |= _prefixed("module.rnn2.", self.arrays())
    model |= _prefixed("module.rnn.inner.", self.arrays())
    checkpoint = {"epoch": 3, "optimizer": {0: {"step": 9}}, "model": model}
    for source, prefix in [
      (model, "module.rnn."),
      (model, "module.rnn"),
      (checkpoint, "model.module.rnn"),
    ]:
      params = rnn.from_torch(source, "gru", prefix=prefix)
      self.assert_close(params.weights, wanted)

  def test_a_cells_names(self):
    arrays = self.arrays()
    names = {name.removesuffix("_l0"): a for name, a in arrays.items()}
    params = rnn.from_torch(_prefixed("cell.", names), "lstm", prefix="cell")
    self.assert_close(params.weights, arrays)

  @parameterized.parameters(
    *[("npz", dtype) for dtype in ("float32", "float16", ">f4")],
    *[("safetensors", dtype) for dtype in ("float32", "float16", "bfloat16")],
  )
  def test_files(self, kind, dtype):
    dtype = jnp.dtype(dtype)
    arrays = {name: a.astype(dtype) for name, a in self.arrays().items()}
    path = pathlib.Path(self.create_tempdir()) / f"model.{kind}"
    if kind == "npz":
      np.savez_compressed(path, **_prefixed("lstm.", arrays))
      loaded = self.enter_context(np.load(path))
    else:
      safetensors.save_file(_prefixed("lstm.", arrays), path)
      loaded = safetensors.load_file(path)
    params = rnn.from_torch(loaded, "lstm", prefix="lstm")
    self.assert_close(params.weights, arrays)
    self.assertEqual(params.weights["weight_ih_l0"].dtype.name, dtype.name)

  def test_npz_loses_the_name_of_bfloat16(self):
    path = pathlib.Path(self.create_tempdir()) / "model.npz"
    np.savez(path, weight_ih_l0=np.ones((4, 1), jnp.bfloat16))
    with (
      np.load(path) as loaded,
      self.assertRaisesRegex(TypeError, "bfloat16,"),
    ):
      rnn.from_torch(loaded, "lstm")

  def test_says_what_is_wrong_and_lists_the_prefixes(self):
    arrays = self.arrays(num_layers=2)
    without = lambda name: {k: v for k, v in arrays.items() if k != name}
    for layer, cell, prefix, message in [
      (arrays, "lstm", "", "no 'weight_ih_l0'"),
      (arrays, "lstm", "c.", "no 'c.weight_ih_l0'"),
      (arrays, "lstm", "c", "no 'c.weight_ih_l0'"),
      (without("weight_ih_l0"), "lstm", "a", "weight_ih_l0 is missing"),
      (without("bias_hh_l1"), "lstm", "a", "bias_hh_l1 is missing"),
      (arrays, "gru", "a", r"weight_ih_l0 has shape \(20, 3\).* \(15, 3\)"),
    ]:
      model = _prefixed("a.", layer) | _prefixed("b.", arrays)
      with self.assertRaisesRegex(ValueError, rf"{message}.*\['a.', 'b.'\]"):
        rnn.from_torch(model, cell, prefix=prefix)
    with self.assertRaisesRegex(TypeError, "state_dict is a str"):
      rnn.from_torch("model.pt", "lstm")
    with self.assertRaisesRegex(TypeError, "weight_ih_l0 has dtype int8"):
      rnn.from_torch(jax.tree.map(np.int8, arrays), "lstm")

  @parameterized.parameters("_all_weight_values.0.param", "_packed_weight_ih")
  def test_says_that_weights_are_quantized(self, name):
    for prefix in "rnn.", "rnn", "":
      with self.assertRaisesRegex(ValueError, "under 'rnn.' are quantized"):
        rnn.from_torch({f"rnn.{name}": object()}, "lstm", prefix=prefix)

  @parameterized.parameters(("weight_ch", 5), ("norm.weight", 5), ("gain",))
  def test_warns_of_a_layer_s_further_weights(self, name, *shape):
    arrays = _prefixed("rnn.", self.arrays() | {name: np.ones(shape)})
    with self.assertWarnsRegex(UserWarning, f"rnn.{name}.* not imported"):
      rnn.from_torch(arrays, "lstm", prefix="rnn")

  def test_bfloat16_is_exported_in_a_type_that_pytorch_reads(self):
    params = rnn.init(jax.random.key(0), "gru", 2, 3, dtype="bfloat16")
    arrays = rnn.to_torch(params)
    self.assertEqual({a.dtype.name for a in arrays.values()}, {"float32"})
    self.assert_close(arrays, params.weights)

  @parameterized.parameters("{}_orig", "{}_v", "parametrizations.{}.original")
  def test_reparametrized_weights_are_not_dropped(self, pattern):
    arrays = {
      pattern.format(name) if name.startswith("bias") else name: array
      for name, array in self.arrays().items()
    }
    with self.assertRaisesRegex(ValueError, "bias_.* is not a plain weight"):
      rnn.from_torch(arrays, "lstm")

  @parameterized.parameters(
    ("gru_reset_before", {}, False, "resets before"),
    ("tanh", {}, True, "only in reverse"),
    ("lstm", dict(proj_size=UNITS), False, "projection"),
  )
  def test_export_warns_where_pytorch_differs(self, cell, sizes, reverse, text):
    arrays = self.arrays(cell, **sizes)
    with self.assertWarnsRegex(UserWarning, text):
      exported = rnn.to_torch(rnn.Params(arrays, cell, reverse))
    self.assert_close(exported, arrays)


@unittest.skipUnless(torch, "PyTorch is not installed.")
class PyTorchTest(import_case.ImportCase):
  def setUp(self):
    super().setUp()
    torch.manual_seed(0)  # Its initial biases are random, not zero.
    self.enter_context(torch.no_grad())
    warnings.filterwarnings("ignore", "LSTM with projections")

  def module(self, cell, **sizes):
    if cell in ("tanh", "relu"):
      cell, sizes = "rnn", sizes | {"nonlinearity": cell}
    cls = getattr(torch.nn, cell.upper())
    return cls(FEATURES, UNITS, batch_first=True, **sizes)

  def assert_matches(self, params, module):
    outputs = module(torch.tensor(self.x))
    self.assert_computes(params, *jax.tree.map(np.asarray, outputs))

  @parameterized.product(
    cell=["lstm", "gru", "tanh", "relu"],
    sizes=[dict(bias=False), dict(num_layers=2, bidirectional=True)],
  )
  def test_layers(self, cell, sizes):
    module = self.module(cell, **sizes)
    self.assert_matches(rnn.from_torch(module.state_dict(), cell), module)

  def test_export_with_a_projection(self):
    sizes = dict(num_layers=2, bidirectional=True, proj_size=2)
    params = rnn.init(jax.random.key(0), "lstm", FEATURES, UNITS, **sizes)
    module, arrays = self.module("lstm", **sizes), rnn.to_torch(params)
    self.assertEqual(list(arrays), list(module.state_dict()))
    module.load_state_dict({k: torch.tensor(v) for k, v in arrays.items()})
    self.assert_matches(params, module)

  def test_a_cell_with_gradients_on(self):
    cell, state, outputs = torch.nn.LSTMCell(FEATURES, UNITS), None, []
    for x in torch.tensor(self.x).unbind(1):
      state = cell(x, state)
      outputs.append(state[0].numpy())
    params = rnn.from_torch(dict(cell.named_parameters()), "lstm")
    self.assert_computes(params, np.stack(outputs, 1))

  @parameterized.parameters("float16", "bfloat16")
  def test_a_saved_half_precision_checkpoint(self, dtype):
    model = torch.nn.ModuleDict({"rnn": self.module("gru")})
    path = self.create_tempfile().full_path
    torch.save({"model": model.to(getattr(torch, dtype)).state_dict()}, path)
    params = rnn.from_torch(torch.load(path), "gru", prefix="model.rnn")
    self.assertEqual(params.weights["bias_hh_l0"].dtype.name, dtype)
    self.assert_matches(params, model["rnn"].float())

  @parameterized.parameters(True, False)
  def test_through_onnx(self, fold):
    module = self.module("lstm", num_layers=2, bidirectional=True)
    path = self.create_tempfile("model.onnx").full_path
    example = (torch.zeros(BATCH, STEPS, FEATURES),)
    with warnings.catch_warnings():
      warnings.simplefilter("ignore")
      torch.onnx.export(
        module, example, path, dynamo=False, do_constant_folding=fold
      )
    y = self.x
    for params in rnn.from_onnx(path):
      y, _ = rnn.apply(params, y)
    self.assert_close(y, module(torch.tensor(self.x))[0].numpy(), atol=1e-5)


if __name__ == "__main__":
  test_util.main()
