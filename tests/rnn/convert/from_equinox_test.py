"""rnn.from_equinox, against Equinox."""

from absl.testing import parameterized
import equinox as eqx
import jax
import jax.numpy as jnp

from jax_ext import rnn
from tests.helpers import test_util
from tests.rnn.convert import import_case
from tests.rnn.convert.import_case import FEATURES
from tests.rnn.convert.import_case import UNITS


def _run(cell, sequence):
  zeros = jnp.zeros(UNITS)
  lstm = isinstance(cell, eqx.nn.LSTMCell)

  def step(state, x):
    state = cell(x, state)
    return state, state[0] if lstm else state

  return jax.lax.scan(step, (zeros, zeros) if lstm else zeros, sequence)


class FromEquinoxTest(import_case.ImportCase):
  @parameterized.product(kind=["LSTMCell", "GRUCell"], use_bias=[True, False])
  def test_values_and_gradients(self, kind, use_bias):
    key = jax.random.key(0)
    cell = getattr(eqx.nn, kind)(FEATURES, UNITS, use_bias, key=key)
    cell = self.randomized(cell)
    theirs = lambda cell: jax.vmap(_run, (None, 0))(cell, self.x)
    state, y = theirs(cell)
    params = rnn.from_equinox(cell)
    self.assertEqual("bias_hh_l0" in params.weights, use_bias)
    self.assert_computes(params, y, jax.tree.map(lambda s: s[None], state))
    ours = lambda cell: rnn.apply(rnn.from_equinox(cell), self.x)[0].sum()
    self.assert_close(
      jax.jit(jax.grad(ours))(cell),
      jax.jit(jax.grad(lambda cell: theirs(cell)[1].sum()))(cell),
      atol=5e-5,
    )

  def test_refuses_other_modules(self):
    class Doubled(eqx.nn.GRUCell):
      def __call__(self, x, hidden):
        return 2 * super().__call__(x, hidden)

    for cls in (eqx.nn.Linear, Doubled):
      with self.assertRaisesRegex(TypeError, f"cell is a {cls.__name__}"):
        rnn.from_equinox(cls(2, 2, key=jax.random.key(0)))


if __name__ == "__main__":
  test_util.main()
