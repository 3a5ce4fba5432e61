"""Tests `rnn.init`, `Params`, dropout's stream and the errors."""

import dataclasses

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ext import rnn
from jax_ext._src.rnn import dropout
from tests.helpers import test_util
from tests.rnn import cases
from tests.rnn import oracle


def _init(*args, **options):
  return rnn.init(jax.random.key(0), *args, **options)


def _apply(*args, **options):
  """On a GPU, the defaults would round to TF32."""
  name = "cpu" if test_util.platform() == "cpu" else "xla"
  return rnn.apply(*args, **options, precision="highest", implementation=name)


class InitTest(test_util.TestCase):
  def test_names_and_shapes_are_pytorchs(self):
    params = _init("lstm", 5, 7, num_layers=2, bidirectional=True, proj_size=3)
    expected = {}
    for layer, width in enumerate((5, 6)):
      for end in (f"l{layer}", f"l{layer}_reverse"):
        expected |= {f"weight_ih_{end}": (28, width), f"bias_ih_{end}": (28,)}
        expected |= {f"weight_hh_{end}": (28, 3), f"bias_hh_{end}": (28,)}
        expected |= {f"weight_hr_{end}": (3, 7)}
    self.assertEqual(jax.tree.map(np.shape, params.weights), expected)

  def test_options(self):
    params = _init("gru", 2, 3, reverse=True, bias=False, dtype=jnp.bfloat16)
    self.assertEqual((params.cell, params.reverse), ("gru", True))
    self.assertEqual(
      jax.tree.map(lambda w: (w.shape, w.dtype), params.weights),
      {
        "weight_ih_l0": ((9, 2), jnp.bfloat16),
        "weight_hh_l0": ((9, 3), jnp.bfloat16),
      },
    )

  def test_weights_are_uniform_and_distinct(self):
    weights = _init("lstm", 100, 100).weights
    values = np.concatenate([w.ravel() for w in weights.values()])
    counts, _ = np.histogram(values, 4, (-0.1, 0.1))
    self.assertEqual(counts.sum(), values.size)
    self.assert_close(counts / values.size, np.full(4, 0.25), atol=0.01)
    self.assertFalse((weights["weight_ih_l0"] == weights["weight_hh_l0"]).all())

  def test_stream_is_fixed(self):
    weights = _init("tanh", 1, 1).weights
    for i, name in enumerate(["weight_ih", "weight_hh", "bias_ih", "bias_hh"]):
      key = jax.random.fold_in(jax.random.key(0), i)
      expected = jax.random.uniform(key, minval=-1, maxval=1)
      self.assertEqual(weights[f"{name}_l0"].item(), expected)

  def test_optax_takes_params(self):
    params, optimizer = cases.counter(), optax.sgd(0.5)
    loss = lambda p: rnn.apply(p, cases.column([1, 2]))[0].sum()
    updates, _ = optimizer.update(
      jax.grad(loss)(params), optimizer.init(params)
    )
    weights = optax.apply_updates(params, updates).weights
    self.assertEqual(weights, {"weight_ih_l0": -1, "weight_hh_l0": 0.5})

  @parameterized.parameters(
    (("LSTM", 2, 3), {}, "cell='LSTM' is not one of .*'gru_reset_before'"),
    (("gru", 0, 3), {}, "input_size=0 must be at least 1"),
    (("gru", 2, 3.0), {}, "hidden_size=3.0 must be an integer"),
    (("gru", 2, 3), {"num_layers": -1}, "num_layers=-1"),
    (("gru", 2, 3), {"proj_size": 2}, "proj_size=2 needs cell='lstm'"),
    (("lstm", 2, 3), {"proj_size": 0}, "proj_size=0"),
    (("gru", 2, 3), {"dtype": jnp.int32}, "dtype int32"),
    (("gru", 2, 3), {"reverse": True, "bidirectional": True}, "reverse=True"),
  )
  def test_error(self, args, options, message):
    with self.assertRaisesRegex(
      (TypeError, ValueError), f"rnn.init: .*{message}"
    ):
      _init(*args, **options)


class DropoutTest(test_util.TestCase):
  def test_stream_is_fixed(self):
    key, shape = jax.random.key(3), (2, 3, 5, 40)
    expected = oracle.keep_mask(key, 0.3, shape)
    self.assert_close(dropout.keep_mask(key, 0.3, shape, False), expected)
    self.assert_close(
      dropout.keep_mask(key, 0.3, shape, True), expected.swapaxes(1, 2)
    )

  def test_rate_holds_and_neighbours_are_independent(self):
    keep = dropout.keep_mask(jax.random.key(0), 0.25, (4, 16, 128, 128), False)
    centred = (np.asarray(keep) - 0.75) / np.sqrt(0.75 * 0.25)
    five_sigma = 5 / np.sqrt(keep.size)
    self.assertLess(abs(centred.mean()), five_sigma)
    for axes in (0, 1, 2, 3, (2, 3)):
      product = centred * np.roll(centred, 1, axes)
      self.assertLess(abs(product.mean()), five_sigma, axes)


class ApplyTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    (self.params, self.x, self.state), _ = cases.Case().arguments(self.rng)

  def assert_refuses(self, message, *args, **options):
    with self.assertRaisesRegex(
      (TypeError, ValueError), f"^rnn.*: .*{message}"
    ):
      rnn.apply(*args, **options)

  def test_bad_x(self):
    params, x = self.params, self.x
    message = "x has 3 features, but params expect input_size=4"
    self.assert_refuses(message, params, x[..., :3])
    self.assert_refuses(r"x has shape \(5, 4\), but must be", params, x[0])
    self.assert_refuses("x has dtype int32", params, x.astype(np.int32))
    self.assert_refuses("x has dtype complex64", params, x.astype(np.complex64))
    self.assert_refuses("x=None is not an array", params, None)
    self.assert_refuses("x is not an array", params, [[[1.0]], [[1.0], [2.0]]])

  def test_bad_state(self):
    args, (h, c) = (self.params, self.x), self.state
    self.assert_refuses(r"takes a pair \(h, c\)", *args, h)
    self.assert_refuses(r"state h has shape \(3, 6\)", *args, (h[0], c))
    self.assert_refuses(r"state c .* = \(1, 3, 6\)", *args, (h, c[:, :2]))
    self.assert_refuses("state c has dtype bool", *args, (h, c > 0))
    self.assert_refuses("takes one array", _init("gru", 4, 6), self.x, (h, c))

  @parameterized.parameters(
    ({"lengths": [1, 6, 2]}, r"lengths\[1\]=6 is outside 0..5"),
    ({"lengths": [-1, 0, 0]}, r"lengths\[0\]=-1"),
    ({"lengths": np.array([0, 0, 2**32 + 1])}, r"lengths\[2\]=4294967297"),
    ({"lengths": [1, 2]}, r"lengths has shape \(2,\)"),
    ({"lengths": [1.0, 2.0, 3.0]}, "lengths has dtype float64"),
    ({"mask": np.ones((5, 3))}, r"mask has shape \(5, 3\).*\[batch, time\]"),
    ({"reset": np.ones(3)}, r"reset has shape \(3,\)"),
    ({"dropout": 1.5}, "dropout=1.5 is outside"),
    ({"dropout": float("nan")}, "dropout=nan is outside"),
    ({"dropout": 0.5}, "needs a key"),
    ({"dropout": 0.5, "key": 42}, "key=42"),
    ({"dropout": "0.5"}, "dropout='0.5' must be a Python number"),
    ({"precision": "best"}, "precision='best'"),
    ({"implementation": "fast"}, "implementation='fast' is not None or one of"),
  )
  def test_bad_option(self, options, message):
    self.assert_refuses(message, self.params, self.x, **options)

  def test_concrete_lengths_are_checked_under_jit(self):
    lengths = jnp.array([1, 9, 2])
    with self.assertRaisesRegex(ValueError, r"lengths\[1\]=9"):
      jax.jit(lambda x: rnn.apply(self.params, x, lengths=lengths))(self.x)

  @parameterized.parameters((np.int8, 127, 127), (np.uint32, 2**32 - 1, 200))
  def test_traced_lengths_of_any_integer_type(self, dtype, length, expected):
    x = np.ones((1, 200, 1), np.float32)
    final = jax.jit(lambda n: rnn.apply(cases.counter(), x, lengths=n)[1])
    self.assertEqual(final(np.array([length], dtype)), expected)

  def test_bad_params(self):
    def changed(drop=None, **weights):
      weights = self.params.weights | weights
      weights.pop(drop, None)
      return dataclasses.replace(self.params, weights=weights)

    self.assert_refuses("params is a dict", self.params.weights, self.x)
    for message, params in {
      "bias_hh_l0 is missing": changed(drop="bias_hh_l0"),
      r"bias_ih_l0 has shape \(23,\)": changed(bias_ih_l0=np.zeros(23)),
      "bias_ih_l0 has dtype int64": changed(bias_ih_l0=np.zeros(24, np.int64)),
      r"no weights named \['gain'\]": changed(gain=np.zeros(1)),
      "weight_ih_l1 is missing": changed(weight_hh_l1=np.zeros((24, 6))),
      "Use jax.vmap": jax.tree.map(lambda w: w[None], self.params),
      "cell='gru' with hidden_size=6 needs": rnn.Params(
        changed().weights, "gru"
      ),
      "cell='elman'": rnn.Params(changed().weights, "elman"),
    }.items():
      self.assert_refuses(message, params, self.x)

  def test_default_precision_is_read_where_the_call_is_made(self):
    def model(x):
      with jax.default_matmul_precision("highest"):
        return rnn.apply(self.params, x, implementation="xla")

    self.assertIn("HIGHEST", jax.jit(model).lower(self.x).as_text())

  def test_weights_of_mixed_dtypes(self):
    self.params.weights["bias_ih_l0"] = np.zeros(24, jnp.bfloat16)
    expected = oracle.apply(self.params, self.x)
    self.assert_close(_apply(self.params, self.x), expected, atol=1e-6)

  def test_float64_state_dtype_follows_the_input(self):
    with jax.enable_x64(True):
      y, (h, _) = _apply(self.params, self.x.astype(np.float64))
      self.assertEqual((y.dtype, h.dtype), (np.float64, np.float64))
      y, (h, _) = _apply(self.params, self.x, lengths=np.array([1, 2, 3]))
      self.assertEqual((y.dtype, h.dtype), (np.float32, np.float32))


if __name__ == "__main__":
  test_util.main()
