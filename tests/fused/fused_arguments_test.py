"""Arguments that are not arrays, JAX's debugging modes, and other processes."""

import dataclasses
import functools
import pickle
import types

from absl.testing import parameterized
from flax import linen
import jax
from jax.experimental import checkify
from jax.experimental import serialize_executable
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import fused
from tests.fused import cases
from tests.helpers import fresh_python
from tests.helpers import test_util

X = np.float32([1, 2])


class Box:
  def __init__(self, w):
    self.w = w

  def times(self, x):
    return self.w * x

  __call__ = times
  method = fused(times)


class NamedBox(Box):
  """It equals any other, whatever it holds."""

  __eq__ = lambda self, other: isinstance(other, NamedBox)
  __hash__ = lambda self: 0


class Wrapper(Box):
  """As `functools.update_wrapper` leaves an object."""

  def __init__(self, w):
    super().__init__(w)
    self.__name__ = "wrapper"


@dataclasses.dataclass
class Record:
  w: object


@dataclasses.dataclass(frozen=True)
class Settings:
  w: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
  x: object
  box: object = dataclasses.field(metadata={"static": True})


def _in_a_static_field(box):
  region = fused(lambda tree: tree.box.w * tree.x)
  return lambda x: region(Tree(x, box))


def _in_a_step(scan, box):
  step = lambda _, x: (None, box.w * x)
  return lambda x: scan(step, None, x[None])[1][0]


def _in_a_library_loop(box):
  looped = jax_ext.fuse_loops(lambda box, x: _in_a_step(jax.lax.scan, box)(x))
  return functools.partial(looped, box)


_ROUTES = dict(
  argument=lambda box: functools.partial(fused(lambda b, x: b.w * x), box),
  keyword=lambda box: functools.partial(fused(lambda x, b: b.w * x), b=box),
  inside_settings=lambda box: functools.partial(
    fused(lambda s, x: s.w.w * x), Settings(box)
  ),
  method=lambda box: box.method,
  bound_method=lambda box: fused(box.times),
  method_as_argument=lambda box: functools.partial(
    fused(lambda f, x: f(x)), box.times
  ),
  function_as_argument=lambda box: functools.partial(
    fused(lambda f, x: f(x)), lambda x: box.w * x
  ),
  transformed_function_as_argument=lambda box: functools.partial(
    fused(lambda f, x: f(x[None])[0]),
    jax.vmap(functools.partial(Box.times, box)),
  ),
  callable_object=fused,
  static_field=_in_a_static_field,
  partial=lambda box: fused(functools.partial(Box.times, box)),
  scan=functools.partial(_in_a_step, jax_ext.scan),
  fuse_loops=_in_a_library_loop,
)


class ObjectsTest(test_util.TestCase):
  @parameterized.product(route=list(_ROUTES), kind=[Box, NamedBox, Wrapper])
  def test_an_objects_arrays_are_never_stale(self, route, kind):
    box = kind(jnp.array([2.0, 2]))
    function = _ROUTES[route](box)
    self.assert_close(function(X), np.array([2, 4]))
    box.w = jnp.array([3.0, 3])
    self.assert_close(function(X), np.array([3, 6]))

    def loss(w):
      box.w = w
      return function(X).sum()

    self.assert_close(jax.grad(loss)(box.w), X)

  def test_nor_are_its_numbers_and_it_compiles_once(self):
    box, region = Box(2.0), fused(lambda box, x: box.w * x)
    region(box, X)
    box.w = 3.0
    self.assert_close(region(box, X), 3 * X)
    first, second, x = Box(jnp.ones(2)), Box(jnp.zeros(2)), jnp.asarray(X)
    region(first, x)
    count = self.compilations()
    self.assert_close(region(second, x), 0 * X)
    self.assertEqual(count(), 0)
    self.assert_runs_on("cpu", functools.partial(region, first), x)

  @parameterized.parameters((2.0, 3.0), (X, 3 * X))
  def test_a_class_or_module_as_a_namespace(self, first, second):
    region = fused(lambda c, x: c.w * x)
    for config in type("Config", (), {}), types.ModuleType("config"):
      for config.w in first, second:
        self.assert_close(region(config, X), config.w * X)

  def test_settings_that_compare_equal_but_differ(self):
    region, x = fused(lambda s, x: s.w * x), np.int32([1, 2])
    self.assertEqual(region(Settings(1), x).dtype, np.int32)
    self.assertEqual(region(Settings(1.0), x).dtype, np.float32)
    for w in 2.0, 3.0:
      self.assert_close(region(NamedBox(w), X), w * X)

  def test_settings_are_traced_once(self):
    seen = []

    @fused
    def region(settings, activation, x):
      seen.append(settings)
      return activation(x) * len(settings.w)

    for w in ("a", 1), ("a", 1), ("a",):
      self.assert_close(region(Settings(w), jax.nn.relu, X), X * len(w))
    self.assertLen(seen, 2)

  @parameterized.parameters(Record, Settings)
  def test_dataclasses_of_arrays(self, kind):
    for w in X, jnp.asarray(X):
      self.assert_close(fused(lambda d, x: d.w * x)(kind(w), X), X * X)

  def test_a_linen_method(self):
    class Scale(linen.Module):
      @linen.compact
      @fused
      def __call__(self, x):
        return x * self.param("w", lambda _: jnp.array([1.0, 2]))

    y, variables = Scale().init_with_output(jax.random.key(0), X)
    self.assert_close((y, Scale().apply(variables, X)), (X * X,) * 2)
    gradient = jax.grad(lambda v: Scale().apply(v, X).sum())
    self.assert_close(jax.jit(gradient)(variables), {"params": {"w": X}})
    self.assert_runs_on("cpu", Scale().apply, variables, X)

  def test_a_linen_method_may_not_write_a_variable(self):
    class Total(linen.Module):
      @linen.compact
      @fused
      def __call__(self, x):
        total = self.variable("totals", "x", jnp.zeros, 2)
        total.value += x
        return x

    variables = Total().init(jax.random.key(0), X)
    with self.assertRaisesRegex(jax_ext.FusionError, "writes a Linen variable"):
      Total().apply(variables, X, mutable=["totals"])


class DebuggingTest(test_util.TestCase):
  def test_without_jit_the_function_sees_arrays(self):
    with jax.disable_jit():
      y = fused(lambda x: x.at[:].mul(float(x[1])))(X)
    self.assert_close(y, 2 * X)

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_checkify_sees_inside(self, wrap):
    checked = wrap(checkify.checkify(fused(jnp.log), checkify.float_checks))
    self.assertRegex(checked(-X)[0].get(), "nan generated by primitive: log")
    self.assertIsNone(checked(X)[0].get())


_IN_ONE_THREAD = """
import os, pickle, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, jax_ext
from jax.experimental import serialize_executable
from tests.fused import cases
saved, args, expected = pickle.load(open(sys.argv[1], "rb"))
loaded = serialize_executable.deserialize_and_load(
  *saved, execution_devices=jax.devices()[:1]
)
region = jax_ext.fused(lambda *a: (cases.layer_norm_vjp(*a), a[0].sum()))
for results in loaded(*args), region(*args):
  for a, b in zip(jax.tree.leaves(results), expected, strict=True):
    np.testing.assert_array_equal(a, b)
"""


class ProcessTest(test_util.TestCase):
  def test_one_thread_and_a_serialized_executable_give_the_same_bits(self):
    x, dy = self.rng.standard_normal((2, 700, 333), np.float32)
    args = x, x[0], x[1], dy
    region = fused(lambda *a: (cases.layer_norm_vjp(*a), a[0].sum()))
    compiled = jax.jit(region).lower(*args).compile()
    expected = list(map(np.asarray, jax.tree.leaves(compiled(*args))))
    saved = serialize_executable.serialize(compiled), args, expected
    file = self.create_tempfile(content=pickle.dumps(saved))
    fresh_python.run("-c", _IN_ONE_THREAD, file.full_path)


if __name__ == "__main__":
  test_util.main()
