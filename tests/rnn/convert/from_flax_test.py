"""rnn.from_flax, against Flax NNX and Linen."""

import warnings

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp

from jax_ext import rnn
from tests.helpers import test_util
from tests.rnn.convert import import_case
from tests.rnn.convert.import_case import FEATURES
from tests.rnn.convert.import_case import UNITS

_KINDS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"]
# The default initialisers are slow to compile, and are overwritten anyway.
_ZEROS = dict(
  kernel_init=nn.zeros_init(), recurrent_kernel_init=nn.zeros_init()
)


def _state(carry):
  """Flax's `(c, h)` or `h`, as `rnn.apply` has it."""
  if isinstance(carry, tuple):
    return carry[1][None], carry[0][None]
  return carry[None]


class NnxTest(import_case.ImportCase):
  def cell(self, kind, **kwargs):
    make = getattr(nnx.nn.recurrent, kind)
    cell = make(FEATURES, UNITS, rngs=nnx.Rngs(0), **_ZEROS, **kwargs)
    nnx.update(cell, self.randomized(nnx.state(cell, nnx.Param)))
    return cell

  def flax_run(self, module, **kwargs):
    with warnings.catch_warnings():  # Flax's scan uses what JAX deprecates.
      warnings.simplefilter("ignore", DeprecationWarning)
      return module(self.x, **kwargs)

  @parameterized.parameters(_KINDS)
  def test_cells(self, kind):
    cell = self.cell(kind)
    carry, y = self.flax_run(nnx.RNN(cell), return_carry=True)
    params = rnn.from_flax(cell)
    self.assert_computes(params, y, _state(carry))
    self.assert_close(rnn.from_flax(nnx.state(cell)), params)

  def test_relu_in_reverse(self):
    cell = self.cell("SimpleCell", activation_fn=nnx.relu)
    layer = nnx.RNN(cell, reverse=True, keep_order=True)
    self.assert_computes(rnn.from_flax(layer), self.flax_run(layer))

  def test_bidirectional(self):
    layer = nnx.Bidirectional(*(nnx.RNN(self.cell("GRUCell")) for _ in "fb"))
    self.assert_computes(rnn.from_flax(layer), self.flax_run(layer))

  def test_gradients_reach_the_cell(self):
    def theirs(cell):
      h, total = jnp.zeros((len(self.x), UNITS)), 0
      for x in self.x.swapaxes(0, 1):
        h, y = cell(h, x)
        total += y.sum()
      return total

    ours = lambda cell: rnn.apply(rnn.from_flax(cell), self.x)[0].sum()
    cell = self.cell("GRUCell")
    self.assert_close(
      *(jax.jit(jax.grad(f))(cell) for f in (ours, theirs)), atol=5e-5
    )

  @parameterized.parameters(
    ("LSTMCell", dict(gate_fn=jax.nn.hard_sigmoid), "gate_fn=hard_sigmoid"),
    ("GRUCell", dict(activation_fn=nnx.relu), "activation_fn=relu"),
    ("SimpleCell", dict(activation_fn=jax.nn.relu6), "must be tanh or relu"),
    ("SimpleCell", dict(residual=True), "residual=True"),
  )
  def test_refuses_settings(self, kind, settings, message):
    with self.assertRaisesRegex(ValueError, message):
      rnn.from_flax(self.cell(kind, **settings))

  def test_warns_of_what_params_cannot_hold(self):
    cell, adapted = self.cell("GRUCell"), self.cell("GRUCell")
    adapted.dense_i = nnx.LoRALinear(
      FEATURES, 3 * UNITS, lora_rank=1, rngs=nnx.Rngs(0)
    )
    layer = nnx.RNN(cell)
    for module, message in (
      (nnx.RNN(cell, time_major=True), "time_major=True"),
      (nnx.Bidirectional(layer, layer, time_major=True), "time_major=True"),
      (nnx.RNN(cell, reverse=True), "keep_order=False"),
      (self.cell("LSTMCell", dtype=jnp.bfloat16), "dtype=bfloat16"),
      (self.cell("GRUCell", promote_dtype=lambda x, dtype: x), "promote_dtype"),
      (adapted, "dense_i is a LoRALinear"),
      (nnx.state(adapted), r"\['lora'\] in dense_i"),
    ):
      with self.assertWarnsRegex(UserWarning, message):
        rnn.from_flax(module)

  def test_refuses_other_modules(self):
    gru, lstm = nnx.RNN(self.cell("GRUCell")), nnx.RNN(self.cell("LSTMCell"))
    with self.assertRaisesRegex(ValueError, "merge_fn="):
      rnn.from_flax(nnx.Bidirectional(gru, gru, merge_fn=jnp.add))
    with self.assertRaisesRegex(ValueError, r"\['gru', 'lstm'\]"):
      rnn.from_flax(nnx.Bidirectional(gru, lstm))
    with self.assertRaisesRegex(TypeError, "got a Dropout"):
      rnn.from_flax(nnx.Dropout(0.5))


class LinenTest(import_case.ImportCase):
  def variables(self, module):
    shapes = jax.eval_shape(module.init, jax.random.key(0), self.x)
    return self.randomized(shapes)

  @parameterized.parameters(_KINDS)
  def test_cells(self, kind):
    layer = nn.RNN(getattr(nn, kind)(UNITS), return_carry=True)
    variables = self.variables(layer)
    carry, y = jax.jit(layer.apply)(variables, self.x)
    own = variables["params"]["cell"]
    params = rnn.from_flax(own)
    self.assert_computes(params, y, _state(carry))
    model = {"Dense_0": {"kernel": self.x}, f"{kind}_0": own}
    for form in (variables, nn.FrozenDict(model), layer.bind(variables)):
      self.assert_close(rnn.from_flax(form), params)

  def test_bidirectional(self):
    layer = nn.Bidirectional(*(nn.RNN(nn.LSTMCell(UNITS)) for _ in "fb"))
    variables = self.variables(layer)
    params = rnn.from_flax(variables)
    self.assert_computes(params, jax.jit(layer.apply)(variables, self.x))
    self.assert_close(rnn.from_flax(layer.bind(variables)), params)

  def test_a_bound_module_tells_its_activation(self):
    layer = nn.RNN(nn.SimpleCell(UNITS, activation_fn=nn.relu))
    variables = self.variables(layer)
    params = rnn.from_flax(layer.bind(variables))
    self.assert_computes(params, jax.jit(layer.apply)(variables, self.x))

  @parameterized.parameters(_KINDS)
  def test_warns_of_a_carry_that_is_not_zero(self, kind):
    layer = nn.RNN(getattr(nn, kind)(UNITS, carry_init=nn.ones_init()))
    with self.assertWarnsRegex(UserWarning, "carry_init is not zero"):
      rnn.from_flax(layer.bind(self.variables(layer)))

  def test_in_a_compact_method(self):
    class Model(nn.Module):
      calls_first: bool

      @nn.compact
      def __call__(self, x):
        cell = nn.GRUCell(UNITS, **_ZEROS)
        if self.calls_first and self.is_initializing():
          cell(jnp.zeros((len(x), UNITS)), x[:, 0])
        return rnn.apply(rnn.from_flax(cell), x)[0]

    with self.assertRaisesRegex(ValueError, "no weights yet. Call it once"):
      self.variables(Model(False))
    variables = self.variables(Model(True))
    self.assert_computes(
      rnn.from_flax(variables), Model(True).apply(variables, self.x)
    )

  def test_partitioned_params(self):
    variables = self.variables(nn.RNN(nn.GRUCell(UNITS)))
    boxed = jax.tree.map(
      lambda a: nn.Partitioned(a, (None,) * a.ndim), variables
    )
    self.assert_close(rnn.from_flax(boxed), rnn.from_flax(variables))

  def test_says_what_is_wrong(self):
    cell = self.variables(nn.RNN(nn.GRUCell(UNITS)))["params"]["cell"]
    for params, message in [
      ({"a": cell, "b": {"c": cell}}, r"prefixes \['a/', 'b/c/'\]"),
      ({"Dense_0": {"kernel": self.x}}, r"entries \['Dense_0'\]"),
      ({k: v for k, v in cell.items() if k != "hz"}, r"lacks \['hz'\]"),
      (cell | {"norm": {"scale": self.x}}, r"unknown entries \['norm'\]"),
      (cell | {"hz": cell["iz"]}, r"hz/kernel has shape \(3, 5\)"),
      (cell | {"hz": {}}, "hz/kernel is missing"),
      (self.variables(nn.RNN(nn.MGUCell(UNITS))), "MGUCell is not supported"),
      (nn.GRUCell(UNITS), "holds no weights"),
    ]:
      with self.assertRaisesRegex(ValueError, message):
        rnn.from_flax(params)


if __name__ == "__main__":
  test_util.main()
