"""Tests `standard_primitive` and the dtype helpers, beside JAX's own."""

import itertools

from absl.testing import parameterized
import jax
from jax._src import core as jax_core
from jax._src.lax import utils as theirs
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.sharding import AxisType
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

from jax_ext import lax_utils
from tests.helpers import test_util

_Space = jax.memory.Space
_EXPLICIT, _AUTO, _MANUAL = (
  AbstractMesh((2, 2), ("x", "y"), (kind, kind))
  for kind in (AxisType.Explicit, AxisType.Auto, AxisType.Manual)
)
_OTHER = AbstractMesh((4,), ("z",), (AxisType.Explicit,))
_OTHER_AUTO = AbstractMesh((4,), ("z",), (AxisType.Auto,))
_NO_MESH = AbstractMesh((), ())


def _array(mesh=None, spec=None, shape=(4, 4), **options):
  sharding = mesh and NamedSharding(mesh, P() if spec is None else spec)
  return ShapedArray(shape, np.float32, sharding=sharding, **options)


def _manual(**axes):
  axes = {kind: frozenset(names) for kind, names in axes.items()}
  return _array(_MANUAL, manual_axis_type=jax_core.ManualAxisType(**axes))


def _first_shape(x, *_, **__):
  return x.shape


def _first_sharding(x, *_, **__):
  return x.sharding


def _duplicate(x, *_):
  return NamedSharding(x.sharding.mesh, P("x", "x"))


def _ours(**rules):
  return lax_utils.standard_primitive(
    _first_shape, lax_utils.input_dtype, "blend", **rules
  )


def _theirs(**rules):
  vma_rule = lambda *avals: jax_core.standard_vma_rule("blend", *avals)
  return theirs.standard_primitive(
    _first_shape, theirs.input_dtype, "blend", vma_rule=vma_rule, **rules
  )


def _result(prim, *avals, mesh=_NO_MESH, **params):
  with jax.sharding.use_abstract_mesh(mesh):
    return prim.abstract_eval(*avals, **params)[0]


class StandardPrimitiveTest(test_util.TestCase):
  def test_runs_eagerly_and_under_jit(self):
    prim = _ours()
    mlir.register_lowering(
      prim, mlir.lower_fun(lambda x, *, by: x * by, multiple_results=False)
    )
    triple = lambda x: prim.bind(x, by=3)
    self.assertEqual((triple(2.0), jax.jit(triple)(2.0)), (6, 6))

  def test_types_equal_jaxs(self):
    weak, host = _array(weak_type=True), _array(memory_space=_Space.Host)
    by_x = _array(_EXPLICIT, P("x"))
    for mesh, avals in [
      (_NO_MESH, [_array(), weak]),
      (_NO_MESH, [weak, weak]),
      (_NO_MESH, [host, _array(shape=())]),
      (_NO_MESH, [_array(shape=(), memory_space=_Space.Host)]),
      (_NO_MESH, [_array(memory_space=_Space.Any)]),
      (_NO_MESH, [by_x, _array()]),
      (_NO_MESH, [_array(_AUTO), _array(_OTHER_AUTO)]),
      (_NO_MESH, [_array(shape=jax.export.symbolic_shape("b, 4"))]),
      (_EXPLICIT, [by_x, _array(_EXPLICIT)]),
      (_AUTO, [_array()]),
      (_MANUAL, [_array(_MANUAL)]),
    ]:
      ours, expected = (
        _result(make(sharding_rule=_first_sharding), *avals, mesh=mesh)
        for make in (_ours, _theirs)
      )
      self.assertEqual(ours, expected, avals)

  def test_errors_are_jaxs_kinds_and_name_the_operands(self):
    ref = jax.typeof(jax.new_ref(jnp.zeros((4, 4))))
    by_x, unreduced = _array(_EXPLICIT, P("x")), P(unreduced={"x"})
    sharded = {"sharding_rule": _first_sharding}
    for message, rules, avals in [
      ("operand 1 is a Ref", {}, [_array(), ref]),
      ("operand 1 is not an array", {}, [_array(), jax_core.abstract_token]),
      ("one mesh", sharded, [by_x, _array(_OTHER)]),
      ("memory spaces", sharded, [_array(), _array(memory_space=_Space.Host)]),
      ("no sharding_rule", {}, [by_x]),
      ("no unreduced_rule", sharded, [_array(_EXPLICIT, unreduced)]),
      ("no reduced_rule", sharded, [_array(_EXPLICIT, P(reduced={"x"}))]),
      ("one mesh axis twice", {"sharding_rule": _duplicate}, [by_x]),
    ]:
      with self.subTest(message):
        with self.assertRaises(Exception) as expected:
          _result(_theirs(**rules), *avals)
        with self.assertRaisesRegex(type(expected.exception), message) as ours:
          _result(_ours(**rules), *avals)
        self.assertStartsWith(str(ours.exception), "blend: ")
        self.assertIn(avals[0].str_short(), str(ours.exception))

  def test_a_ref_is_refused_under_jit(self):
    with self.assertRaisesRegex(ValueError, r"blend.*Ref.*ref\[\.\.\.\]"):
      jax.jit(lambda x: _ours().bind(jax.new_ref(x)))(jnp.ones(2))

  def test_operand_off_the_current_mesh_is_refused(self):
    prim = _ours(sharding_rule=_first_sharding)
    with self.assertRaisesRegex(ValueError, "blend.*one mesh"):
      _result(prim, _array(_OTHER), mesh=_EXPLICIT)

  def test_varying_axes(self):
    avals = _manual(varying="x"), _manual(varying="y")
    self.assertEqual(_result(_ours(), *avals).mat.varying, {"x", "y"})
    prim = _ours(vma_rule=lambda x, _: x.mat.varying)
    self.assertEqual(_result(prim, *avals).mat.varying, {"x"})

  @parameterized.parameters("unreduced", "reduced")
  def test_unreduced_and_reduced_axes(self, kind):
    rules = {"sharding_rule": lambda _: P("y"), f"{kind}_rule": lambda _: {"x"}}
    aval = _array(_EXPLICIT, P("y", **{kind: {"x"}}))
    self.assertEqual(_result(_ours(**rules), aval), aval)
    aval = _manual(**{kind: "x"})
    self.assertEqual(_result(_ours(**rules), aval), aval)
    with self.assertRaisesRegex(NotImplementedError, f"no {kind}_rule"):
      _result(_ours(), aval)

  def test_no_operands(self):
    prim = lax_utils.standard_primitive(
      lambda *, size: (size,), lambda *, size: np.int32, "count"
    )
    self.assertEqual(_result(prim, size=3), ShapedArray((3,), np.int32))

  def test_multiple_results(self):
    prim = lax_utils.standard_primitive(
      lambda x: [x.shape, x.shape[:1]],
      lambda x: [x.dtype, np.int32],
      "pair",
      weak_type_rule=lambda x: [True, False],
      sharding_rule=lambda x: [x.sharding, P("y")],
      memory_space_rule=lambda x: _Space.Host,
      multiple_results=True,
    )
    first, second = _result(prim, _array(_EXPLICIT, P("x")))
    host = {"memory_space": _Space.Host}
    self.assertEqual(first, _array(_EXPLICIT, P("x"), weak_type=True, **host))
    expected = _array(_EXPLICIT, P("y"), (4,), **host).update(dtype=np.int32)
    self.assertEqual(second, expected)

  def test_abstract_evaluation_on_its_own(self):
    prim, x, defaults = Primitive("own"), _array(), [None] * 6
    rules = _first_shape, lax_utils.input_dtype, *defaults
    self.assertEqual(lax_utils.standard_abstract_eval(prim, *rules, x), x)
    several = lax_utils.standard_multi_result_abstract_eval
    twice = lambda x: [x.shape] * 2
    self.assertEqual(several(prim, twice, *rules[1:], x), [x, x])
    with self.assertRaisesRegex(ValueError, "own: dtype_rule gave 1 answers"):
      several(prim, twice, lambda x: [x.dtype], *defaults, x)


class DtypeTest(test_util.TestCase):
  @parameterized.product(signed=(False, True), x64=(False, True))
  def test_index_types_equal_jaxs(self, signed, x64):
    sizes = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32]
    (symbol,) = jax.export.symbolic_shape("b")
    shapes = [
      (),
      (3, symbol),
      (2**40, symbol),
      *itertools.product(sizes, [1, 2**31]),
    ]
    self.enter_context(jax.enable_x64(x64))
    for name, values in {"dim": [*sizes, symbol], "shape": shapes}.items():
      for value in values:
        ours, expected = (
          getattr(module, f"int_dtype_for_{name}")(value, signed=signed)
          for module in (lax_utils, theirs)
        )
        self.assertEqual(ours, expected, value)

  def test_a_symbol_does_not_hide_a_large_dimension(self):
    shape = jax.export.symbolic_shape(f"b, {2**40}")
    self.assertEqual(
      lax_utils.int_dtype_for_shape(shape, signed=True), np.int64
    )

  def test_names_equal_jaxs(self):
    for dtype in (jnp.bfloat16, float, "i1", jax.random.key(0).dtype, "what"):
      self.assertEqual(
        lax_utils.dtype_to_string(dtype), theirs.dtype_to_string(dtype)
      )

  def test_rules(self):
    weak, strong = _array(weak_type=True), _array()
    self.assertEqual(lax_utils.input_dtype(strong, weak, axis=0), np.float32)
    self.assertEqual(lax_utils.input_dtype(weak, out_dtype=np.int64), np.int32)
    rule = lax_utils.argnum_weak_type(0, 2)
    self.assertTrue(rule(weak, strong, weak, axis=0))
    self.assertFalse(rule(weak, weak, strong))


if __name__ == "__main__":
  test_util.main()
