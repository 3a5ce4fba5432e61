"""rnn.from_haiku, against Haiku's equations, and Haiku itself if present."""

import importlib
import importlib.util
import warnings

from absl.testing import parameterized
import jax
import numpy as np
from scipy.special import expit

from jax_ext import rnn
from tests.helpers import test_util
from tests.rnn.convert import import_case
from tests.rnn.convert.import_case import BATCH
from tests.rnn.convert.import_case import FEATURES
from tests.rnn.convert.import_case import UNITS


def _lstm(params, x, h, c):
  linear = params["lstm/linear"]
  i, g, f, o = np.split(np.hstack([x, h]) @ linear["w"] + linear["b"], 4, 1)
  c = expit(f + 1) * c + expit(i) * np.tanh(g)
  return expit(o) * np.tanh(c), c


def _gru(params, x, h, c):
  w = params["gru"]
  x_z, x_r, x_a = np.split(x @ w["w_i"] + w["b"], 3, 1)
  w_z, w_r, w_a = np.split(w["w_h"], 3, 1)
  z, r = expit(x_z + h @ w_z), expit(x_r + h @ w_r)
  return (1 - z) * h + z * np.tanh(x_a + (r * h) @ w_a), c


def _relu(params, x, h, c):
  first, second = (params[f"vanilla_rnn/linear{end}"] for end in ("", "_1"))
  sums = x @ first["w"] + first["b"] + h @ second["w"] + second.get("b", 0)
  return np.maximum(sums, 0), c


class FromHaikuTest(import_case.ImportCase):
  def model(self):
    """Returns the params of a model with each core, and a head."""
    linear = lambda *shape: {
      "w": self.random(*shape),
      "b": self.random(shape[1]),
    }
    return {
      "lstm/linear": linear(FEATURES + UNITS, 4 * UNITS),
      "gru": {
        "w_i": self.random(FEATURES, 3 * UNITS),
        "w_h": self.random(UNITS, 3 * UNITS),
        "b": self.random(3 * UNITS),
      },
      "vanilla_rnn/linear": linear(FEATURES, UNITS),
      "vanilla_rnn/linear_1": linear(UNITS, UNITS),
      "head/linear": linear(UNITS, 4),
    }

  @parameterized.parameters(("lstm", _lstm), ("gru", _gru), ("relu", _relu))
  def test_cores(self, cell, step):
    params, outputs = self.model(), []
    h = c = np.zeros((BATCH, UNITS))
    for x in self.x.swapaxes(0, 1):
      h, c = step(params, x, h, c)
      outputs.append(h)
    imported = jax.jit(lambda params: rnn.from_haiku(params, cell))(params)
    self.assert_computes(imported, np.stack(outputs, 1))

  def test_prefix_picks_one_of_several(self):
    one, other = self.model(), self.model()
    both = one | {"agent/~/memory/linear": other["lstm/linear"]}
    self.assert_close(
      rnn.from_haiku(both, "lstm", prefix="agent/~/memory"),
      rnn.from_haiku(other, "lstm"),
    )

  def test_says_what_is_wrong(self):
    model = self.model()
    for params, cell, message in (
      (model, "tanh", "cell='tanh' must be"),
      (
        model | {"gru_1": model["gru"]},
        "gru",
        r"prefix=None.*\['gru', 'gru_1'\]",
      ),
      (model | {"decoder": model["gru"]}, "gru", r"\['gru', 'decoder'\]"),
      (model, type("LSTM", (), {}), "cell=<class .* must be"),
      ({"head": model["head/linear"]}, "gru", r"are \[\].*head/w"),
      (
        model | {"lstm/layer_norm": {"scale": self.x}},
        "lstm",
        "layer_norm/scale",
      ),
      ({"gru": {"w_h": model["gru"]["w_h"]}}, "gru", r"\['b', 'w_i'\]"),
      ({"lstm/linear": model["vanilla_rnn/linear"]}, "lstm", "with 4 gates"),
    ):
      with self.assertRaisesRegex(ValueError, message):
        rnn.from_haiku(params, cell)
    with self.assertRaisesRegex(TypeError, "params is a list"):
      rnn.from_haiku([], "lstm")

  @parameterized.parameters(
    ("LSTM", {}),
    ("GRU", {}),
    ("VanillaRNN", {}),
    ("VanillaRNN", {"double_bias": False}),
  )
  def test_against_haiku(self, name, options):
    if not importlib.util.find_spec("haiku"):
      self.skipTest("Haiku is not installed.")
    warnings.simplefilter("ignore", DeprecationWarning)
    hk = importlib.import_module("haiku")

    def unroll(x):
      core = getattr(hk, name)(UNITS, **options)
      return hk.static_unroll(
        core, x, core.initial_state(BATCH), time_major=False
      )[0]

    model = hk.transform(unroll)
    params = self.randomized(model.init(jax.random.key(0), self.x))
    y = model.apply(params, None, self.x)
    self.assert_computes(rnn.from_haiku(params, getattr(hk, name)), y)


if __name__ == "__main__":
  test_util.main()
