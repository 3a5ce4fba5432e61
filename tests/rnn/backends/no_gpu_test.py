"""The GPU back ends where there is no GPU, or no GPU module."""

import dataclasses
import functools
import os
import sys
from unittest import mock

from absl.testing import parameterized
import jax

from jax_ext import rnn
from jax_ext._src import diagnostics
from jax_ext._src import native
from jax_ext._src.rnn.backends import vendor
from tests.helpers import test_util
from tests.rnn.cases import Case


@parameterized.parameters(vendor.CUDNN, vendor.MIOPEN)
class NoGpuTest(test_util.TestCase):
  def lower(self, library, implementation):
    if test_util.platform() != "cpu":
      self.skipTest("needs a machine with no GPU")
    args, _ = Case().arguments(self.rng)
    run = functools.partial(rnn.apply, implementation=implementation)
    step = jax.jit(jax.grad(lambda *args: run(*args)[0].sum()))
    lowered = step.trace(*args).lower(lowering_platforms=(library.platform,))
    return lowered.as_text()

  def test_lowering_without_a_device_uses_xla(self, library):
    self.enter_context(mock.patch.dict(os.environ, JAX_EXT_ALLOW=library.name))
    self.assertNotIn("@jax_ext_", self.lower(library, None))

  def test_an_unknown_name_lists_the_known_ones(self, library):
    setting = f"{library.name},cudnnn"
    self.enter_context(mock.patch.dict(os.environ, JAX_EXT_ALLOW=setting))
    with self.assertRaisesRegex(
      ValueError, r"JAX_EXT_ALLOW=.* names \['cudnnn'\].*'cudnn', .*'miopen'"
    ):
      self.lower(library, None)

  def test_asking_by_name_gives_the_reason(self, library):
    reason = f"scratch sizes must be asked of a {library.platform} device"
    with self.assertRaisesRegex(ValueError, reason):
      self.lower(library, library.name)

  def test_a_wheel_of_another_variant_says_which_to_install(self, library):
    library = dataclasses.replace(library, find_device=lambda platform: 0)
    module = f"jaxlib_ext.{library.platform}._{library.platform}"
    self.enter_context(mock.patch.dict(sys.modules, {module: None}))
    self.enter_context(
      mock.patch.object(native, "_load", native._load.__wrapped__)
    )
    diagnostics.warn_once.cache_clear()
    with self.assertWarnsRegex(UserWarning, library.platform):
      self.assertIn(module, library.unavailable())


if __name__ == "__main__":
  test_util.main()
