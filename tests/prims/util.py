"""What the primitives' tests share."""

import contextlib
import re

from absl.testing import parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec
import numpy as np

from tests.helpers import test_util

FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
BACK_ENDS = ("cpu", "xla") if test_util.platform() == "cpu" else ("xla",)

each_back_end = parameterized.parameters(*BACK_ENDS)


def x64_for(dtype):
  return jax.enable_x64(np.dtype(dtype).itemsize == 8)


def eps(dtype):
  return float(jnp.finfo(dtype).eps)


class TestCase(test_util.TestCase):
  def results(self, implementation, fn, *args):
    """Returns `fn(*args)` for each instruction set that the back end has."""
    self.assert_runs_on(implementation, fn, *args)
    contexts = [contextlib.nullcontext()]
    if implementation == "cpu":
      contexts = map(test_util.instruction_set, test_util.instruction_sets())
    compiled, results = jax.jit(fn), []
    for context in contexts:
      with context:
        results.append(jax.device_get(compiled(*args)))
    return results

  def assert_one_call(self, implementation, fn, *args):
    """Checks that a `vmap` in `fn` became one kernel call, and no loop."""
    if implementation == "cpu":
      hlo = test_util.compiled_text(fn, *args)
      self.assertLen(test_util.native_calls(hlo), 1)
      self.assertNotIn(" while(", hlo)

  def assert_shards(self, fn, *args, rtol=0.0, atol=0.0):
    """Checks that `fn` splits over its arrays' first axes, with no traffic."""
    if test_util.platform() != "cpu":
      self.skipTest("Needs several devices.")
    expected = jax.device_get(jax.jit(fn)(*args))
    spec = PartitionSpec("data")
    manual = jax.shard_map(fn, in_specs=spec, out_specs=spec)
    for kind, function in (
      (AxisType.Auto, fn),
      (AxisType.Explicit, fn),
      (AxisType.Explicit, manual),
    ):
      mesh = test_util.mesh(data=(4, kind))
      with jax.set_mesh(mesh):
        placed = jax.device_put(args, NamedSharding(mesh, spec))
        compiled = jax.jit(function).lower(*placed).compile()
        results = compiled(*placed)
      self.assert_no_traffic(compiled)
      for result in jax.tree.leaves(results):
        self.assertLen(result.addressable_shards[0].data, len(result) // 4)
      self.assert_close(results, expected, rtol=rtol, atol=atol)

  def assert_no_traffic(self, compiled):
    pattern = r"all-gather|all-reduce|all-to-all|collective-permute"
    self.assertEmpty(re.findall(pattern, compiled.as_text()))
