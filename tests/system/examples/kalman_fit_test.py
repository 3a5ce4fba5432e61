"""The Kalman filter example, against statsmodels.

The reference numbers are from statsmodels 0.15.0, whose parameters are the
variances of the noises, in the example's order:

    model = sm.tsa.UnobservedComponents(
      sm.datasets.co2.load().data["co2"].to_numpy(),
      "local linear trend",
      freq_seasonal=[{"period": 365.25 / 7, "harmonics": 3}],
    )
    model.initialize_known(315 * np.eye(8)[0], 10 * np.eye(8))
    model.loglikelihood_burn = 0
    # L-BFGS stops 0.0006 short of the top, so Nelder-Mead finishes.
    rough = model.fit(maxiter=500).params
    best = model.fit(rough, method="nm", xtol=1e-9, ftol=1e-13, maxiter=2000)
"""

import contextlib
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from tests.helpers import test_util
from tools.examples import kalman_fit

# np.sqrt(best.params) and best.llf.
_BEST = (0.301527778539, 0.113221203629, 2.03281178695e-4, 3.27649106696e-3)
_BEST_VALUE = -964.7134865757
# With v = np.full(4, 0.1**2): model.loglike(v), and 2 * v * model.score(v),
# which is the gradient for the logarithms of the standard deviations.
_START = (0.1, 0.1, 0.1, 0.1)
_START_VALUE = -2196.1449321245
_START_GRADIENT = (1141.98472745, 414.766323195, 28.1332109577, 1139.62047101)

_log_likelihood = functools.partial(kalman_fit.log_likelihood, jax_ext.scan)


def _named(values):
  return dict(zip(kalman_fit.NOISES, values))


def _params(deviations):
  return _named(jnp.log(jnp.array(deviations)))


class KalmanFitTest(test_util.TestCase):
  def test_likelihood_and_gradient(self):
    # In float32 the slope's gradient has two digits, with either scan.
    self.enter_context(jax.enable_x64())
    co2 = kalman_fit.load_co2()
    fn = jax.jit(jax.value_and_grad(_log_likelihood))
    self.assert_runs_on("cpu", fn, _params(_START), co2)
    self.assert_close(
      fn(_params(_START), co2),
      (_START_VALUE, _named(_START_GRADIENT)),
      rtol=1e-9,
    )
    value, _ = fn(_params(_BEST), co2)
    self.assert_close(value, _BEST_VALUE, rtol=1e-9)

  def test_fit_in_float64(self):
    self.enter_context(jax.enable_x64())
    co2 = kalman_fit.load_co2()
    fit = jax.jit(functools.partial(kalman_fit.fit, jax_ext.scan))
    self.assert_runs_on("cpu", fit, co2)
    params, value = fit(co2)
    self.assert_close(params, _params(_BEST), atol=1e-3)
    self.assert_close(value, _BEST_VALUE, atol=1e-4)

  def test_prints_the_best_fit_for_both_scans(self):
    co2 = kalman_fit.load_co2()
    self.assert_runs_on("cpu", kalman_fit.fit, jax_ext.scan, co2)
    with contextlib.redirect_stdout(io.StringIO()) as output:
      kalman_fit.main()
    first, *lines = output.getvalue().splitlines()
    self.assertStartsWith(first, "2284 weeks, 59 missing")
    figures = dict(line.split(": ") for line in lines)
    for scan in ("lax", "jax_ext"):
      noises = [figures[f"{scan} {name} noise"] for name in kalman_fit.NOISES]
      self.assert_close(np.float64(noises), np.array(_BEST), rtol=5e-3)
      value = float(figures[f"{scan} log-likelihood"])
      self.assert_close(value, _BEST_VALUE, atol=0.05)


if __name__ == "__main__":
  test_util.main()
