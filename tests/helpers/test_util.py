"""What the tests share. Import it before anything starts a JAX back end."""

import contextlib
import gc
import importlib
import os
import re
import unittest
from unittest import mock
import warnings

from absl.testing import absltest
from absl.testing import parameterized
import jax
import numpy as np

from jax_ext._src import explain
from jax_ext._src import native

# Every test process has the same devices, so pytest can run all files in one.
NUM_CPU_DEVICES = 4
jax.config.update("jax_num_cpu_devices", NUM_CPU_DEVICES)

# The generator checks the result of each pass, in child processes too.
os.environ["JAX_EXT_VERIFY_PASSES"] = "1"

# Tracing makes many small objects. Collecting them less often saves time.
gc.set_threshold(50_000)

main = absltest.main

# Bazel sets this, unless it has --config=all_cases, to keep the tests quick.
SAMPLES_CASES = os.environ.get("JAX_EXT_SAMPLE_CASES") == "1"

# Without the library, kernels run on the runtime that the generator emits.
HAS_NATIVE = native.is_loaded("cpu")
needs_native = unittest.skipUnless(HAS_NATIVE, "It needs jaxlib_ext.")


def platform():
  """Returns the platform under test: "cpu", "cuda" or "rocm"."""
  return explain.explain(lambda: None).platform


def mesh(**axes):
  """Returns a mesh of CPU devices: `mesh(data=(4, AxisType.Auto))`."""
  sizes, types = zip(*axes.values())
  devices = jax.devices("cpu")[: np.prod(sizes)]
  return jax.make_mesh(sizes, tuple(axes), axis_types=types, devices=devices)


def seeds(count, quick=None):
  """Returns a random test's seeds. The environment can ask for others.

  Args:
    count: How many.
    quick: How many in a quick run, for a slow test.
  """
  if SAMPLES_CASES and quick:
    count = quick
  first = int(os.environ.get("JAX_EXT_FIRST_SEED", 0))
  return range(first, first + int(os.environ.get("JAX_EXT_FUZZ_TRIALS", count)))


def jit_oracle(fn):
  """`jax.jit` without LLVM's passes, which take longer than an oracle runs.

  Code under test goes through `jax.jit`, to be compiled as it is for users. The
  oracle runs on the CPU, since a GPU's XLA approximates quotients, lacks some
  types, and has other signs and pivots than LAPACK.
  """
  jitted = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})
  return jitted if platform() == "cpu" else on_cpu(jitted)


def on_cpu(fn):
  """Returns `fn`, with the CPU as its default device."""
  return jax.default_device(jax.devices("cpu")[0])(fn)


def compiled_text(fn, *args):
  return jax.jit(fn).lower(*args).compile().as_text()


def native_calls(hlo):
  """Returns the jax_ext FFI targets that compiled HLO calls, with repeats."""
  return re.findall(r'custom_call_target="(jax_ext_\w+)"', hlo)


def _machine():
  # Some targets' builds have no generator.
  return importlib.import_module("jax_ext._src.codegen.llvm.machine")


def instruction_sets():
  """Returns the SIMD instruction sets that this machine has, best first."""
  if not HAS_NATIVE:
    return [x.name for x in _machine().host_targets()]
  return native.module("cpu").instruction_sets()


@contextlib.contextmanager
def instruction_set(name):
  """Runs the CPU kernels on one instruction set. Wait for results inside."""
  if not HAS_NATIVE:
    usable = _machine().host_targets()[instruction_sets().index(name) :]
    with mock.patch.object(_machine(), "host_targets", lambda: usable):
      yield
    return
  module = native.module("cpu")
  previous = module.instruction_set()
  assert module.use_instruction_set(name) and module.instruction_set() == name
  try:
    yield
  finally:
    module.use_instruction_set(previous)


class TestCase(parameterized.TestCase):
  """Makes warnings errors, and compares pytrees."""

  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings())
    warnings.simplefilter("error")
    self.rng = np.random.default_rng(0)

  def sample_one_in(self, step):
    """Skips most cases of a slow, parameterized test, in a quick run.

    Args:
      step: Every `step`th case runs, from the first. It should share no factor
        with the length of a product's last list.
    """
    name = self._testMethodName
    methods = next(vars(x) for x in type(self).__mro__ if name in vars(x))
    test = methods[name].__wrapped__
    cases = [
      k for k, v in methods.items() if getattr(v, "__wrapped__", None) is test
    ]
    if SAMPLES_CASES and cases.index(name) % step:
      self.skipTest("It runs with --config=all_cases.")

  def assert_close(self, actual, expected, *, rtol=0.0, atol=0.0):
    """Compares structure, shapes and values; exactly, unless told otherwise."""
    leaves, tree = jax.tree.flatten_with_path(actual)
    self.assertEqual(tree, jax.tree.structure(expected))
    for (path, a), e in zip(leaves, jax.tree.leaves(expected)):
      where = jax.tree_util.keystr(path)
      self.assertEqual(np.shape(a), np.shape(e), where)
      a, e = (np.asarray(v).astype(np.float64) for v in (a, e))
      np.testing.assert_allclose(a, e, rtol=rtol, atol=atol, err_msg=where)

  def compilations(self):
    """Returns a function that counts what XLA compiles from now on."""
    events = []
    listen = lambda name, *_, **__: events.append(name)
    jax.monitoring.register_event_duration_secs_listener(listen)
    self.addCleanup(jax.monitoring.unregister_event_duration_listener, listen)
    return lambda: sum("backend_compile" in name for name in events)

  def spy(self, owner, name):
    """Returns a list that gets the arguments and the result of each call."""
    calls, real = [], getattr(owner, name)

    def record(*args):
      result = real(*args)
      calls.append((args, result))
      return result

    self.enter_context(mock.patch.object(owner, name, record))
    return calls

  def assert_runs_on(self, implementation, fn, *args):
    """Checks that `fn` has jax_ext ops, and that all use this back end."""
    report = explain.explain(fn, *args)
    used = {op.implementation for op in report.ops}
    self.assertEqual(used, {implementation}, str(report))
