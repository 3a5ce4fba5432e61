"""`python -m jax_ext check`."""

import contextlib
import io
import runpy
import sys
from unittest import mock

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._src.check import cases
from jax_ext._src.check import command
from jax_ext._src.check import compare
from tests.helpers import test_util


def _planted(fault, backend="cpu"):
  """Returns a case whose fast back end applies `fault` to the right answer."""

  def function(x, implementation):
    return jnp.sin(x) if implementation == "xla" else fault(jnp.sin(x))

  ones = lambda: (np.ones(3, np.float32),)
  return cases.Case("planted", {backend: "cpu"}, function, ones)


def _raise(y):
  raise RuntimeError("out of order\nand more")


class CheckTest(test_util.TestCase):
  def test_the_command_passes_on_every_back_end_here(self):
    with (
      contextlib.redirect_stdout(io.StringIO()) as output,
      mock.patch.object(sys, "argv", ["jax_ext", "check"]),
      self.assertRaises(SystemExit) as raised,
    ):
      runpy.run_module("jax_ext", run_name="__main__")
    text = output.getvalue()
    self.assertEqual(raised.exception.code, 0, text)
    self.assertIn(f"jax_ext {jax_ext.__version__}, jax {jax.__version__}", text)
    self.assertIn(f"{test_util.instruction_sets()[0]} kernels", text)
    for case in cases.CASES:
      if "cpu" in case.backends:
        self.assertRegex(text, f"cpu:0 +cpu +{case.name} +ok: error")

  @parameterized.parameters(
    (lambda y: y * 1.001, "error 1e-03, over 2e-05"),
    (lambda y: y * np.nan, "error nan"),
    (jax.lax.stop_gradient, "error 1e+00"),
    (_raise, "RuntimeError: out of order"),
  )
  def test_a_planted_fault_fails(self, fault, detail):
    with (
      contextlib.redirect_stdout(io.StringIO()) as output,
      mock.patch.object(cases, "CASES", [_planted(fault)]),
    ):
      self.assertEqual(command.check(), 1)
    self.assertIn(f"FAILED: {detail}", output.getvalue())
    self.assertIn("0 ok, 0 declined, 1 failed", output.getvalue())

  @parameterized.parameters(
    ("miopen", 1, True), ("miopen", 2, False), ("cudnn", 1, False)
  )
  def test_it_names_the_switch_once_an_opt_in_passes(self, name, factor, says):
    case = _planted(lambda y: y * factor, name)
    with (
      contextlib.redirect_stdout(io.StringIO()) as output,
      mock.patch.object(cases, "CASES", [case]),
    ):
      command.check()
    self.assertEqual(f"set JAX_EXT_ALLOW={name}" in output.getvalue(), says)

  def test_a_back_end_that_declines_gives_its_reason(self):
    outcome = compare.compare(cases.CASES[0], "cudnn", jax.devices("cpu")[0])
    self.assertEqual(outcome, ("declined", "it runs on cuda, not on cpu."))

  def test_the_cases_list_every_back_end_of_their_ops(self):
    for case in cases.CASES:
      function = lambda *a, f=case.function: f(*a, implementation="xla")
      report = jax_ext.explain(function, *case.arguments())
      offered = {name for op in report.ops for name in op.declined}
      self.assertEqual(offered, set(case.backends), case.name)


if __name__ == "__main__":
  test_util.main()
