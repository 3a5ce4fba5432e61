"""A plan's operations on one thread's scalars, as MLIR."""

from collections.abc import Callable, Sequence
import dataclasses
import math as pymath
from typing import Any

from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm
from jaxlib.mlir.dialects import math
from jaxlib.mlir.dialects import scf
import numpy as np

from ..prims import streams
from . import graph
from .graph import BOOL
from .graph import I64
from .graph import U32

# MLIR replaces these with builders that its type stubs do not describe.
_constant: Any = arith.constant
_If: Any = scf.IfOp
_For: Any = scf.ForOp

_DTYPES = {name: dtype for dtype, name in graph.TYPE_NAMES.items()}
_FLOAT_OPS: dict[str, Any] = {
  "add": arith.addf,
  "sub": arith.subf,
  "mul": arith.mulf,
  "div": arith.divf,
  "min": arith.minimumf,
  "max": arith.maximumf,
  "neg": arith.negf,
  "abs": math.absf,
  "rint": math.roundeven,
  "pow": math.powf,
}
# For signed and for unsigned operands.
_INTEGER_OPS: dict[str, Any] = {
  "add": (arith.addi, arith.addi),
  "sub": (arith.subi, arith.subi),
  "mul": (arith.muli, arith.muli),
  "and": (arith.andi, arith.andi),
  "or": (arith.ori, arith.ori),
  "xor": (arith.xori, arith.xori),
  "shl": (arith.shli, arith.shli),
  "shr": (arith.shrui, arith.shrui),
  "min": (arith.minsi, arith.minui),
  "max": (arith.maxsi, arith.maxui),
  "div": (arith.divsi, arith.divui),
  "rem": (arith.remsi, arith.remui),
}
# For float, signed and unsigned operands.
_PREDICATES = {
  "eq": ("OEQ", "eq", "eq"),
  "ne": ("UNE", "ne", "ne"),
  "lt": ("OLT", "slt", "ult"),
  "le": ("OLE", "sle", "ule"),
}


def _is_float(dtype: np.dtype) -> bool:
  return dtype.kind not in "iub"


def ir_type(dtype: np.dtype) -> ir.Type:
  if _is_float(dtype):
    return ir.Type.parse(graph.TYPE_NAMES[dtype])
  return ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class Scalar:
  """An MLIR value with its dtype. `//` and `%` are for positions only."""

  value: ir.Value
  dtype: np.dtype

  def __add__(self, other: Any) -> "Scalar":
    return _plain("add", self, other)

  def __sub__(self, other: Any) -> "Scalar":
    return _plain("sub", self, other)

  def __mul__(self, other: Any) -> "Scalar":
    return _plain("mul", self, other)

  def __and__(self, other: Any) -> "Scalar":
    return _plain("and", self, other)

  def __xor__(self, other: Any) -> "Scalar":
    return _plain("xor", self, other)

  def __rshift__(self, other: int) -> "Scalar":
    return _plain("shr", self, other)

  def __lt__(self, other: Any) -> "Scalar":
    return _plain("lt", self, other)

  def __floordiv__(self, other: int) -> "Scalar":
    divisor = const(other, self.dtype).value
    return Scalar(arith.divui(self.value, divisor), self.dtype)

  def __mod__(self, other: int) -> "Scalar":
    return self - self // other * other


def const(value: Any, dtype: np.dtype) -> Scalar:
  number = np.asarray(value).astype(dtype)
  if dtype.kind == "u":
    number = number.view(f"i{dtype.itemsize}")
  literal = float(number) if _is_float(dtype) else int(number)
  return Scalar(_constant(ir_type(dtype), literal), dtype)


def _scalars(operands: Sequence[Any]) -> list[Scalar]:
  dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
  return [x if isinstance(x, Scalar) else const(x, dtype) for x in operands]


def select(condition: Scalar, yes: Any, no: Any) -> Scalar:
  a, b = _scalars([yes, no])
  return Scalar(arith.select(condition.value, a.value, b.value), a.dtype)


def _plain(op: str, *operands: Any) -> Scalar:
  """Emits the one MLIR operation called `op`, undefined cases and all."""
  scalars = _scalars(operands)
  dtype, values = scalars[0].dtype, [x.value for x in scalars]
  unsigned = dtype.kind in "ub"
  if op in _PREDICATES:
    if _is_float(dtype):
      order = getattr(arith.CmpFPredicate, _PREDICATES[op][0])
      return Scalar(arith.cmpf(order, *values), BOOL)
    order = getattr(arith.CmpIPredicate, _PREDICATES[op][1 + unsigned])
    return Scalar(arith.cmpi(order, *values), BOOL)
  if not _is_float(dtype):
    return Scalar(_INTEGER_OPS[op][unsigned](*values), dtype)
  return Scalar((_FLOAT_OPS.get(op) or getattr(math, op))(*values), dtype)


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
  """Converts as XLA does: floats saturate, NaN becomes 0 and integers wrap."""

  def using(op: Callable[..., ir.Value]) -> Scalar:
    return Scalar(op(ir_type(dtype), x.value), dtype)

  if ir_type(x.dtype) == ir_type(dtype):
    return Scalar(x.value, dtype)
  grows, unsigned = dtype.itemsize > x.dtype.itemsize, x.dtype.kind == "u"
  if not _is_float(x.dtype):
    if _is_float(dtype):
      return using(arith.uitofp if unsigned else arith.sitofp)
    extend = arith.extui if unsigned else arith.extsi
    return using(extend if grows else arith.trunci)
  if _is_float(dtype):
    return using(arith.extf if grows else arith.truncf)
  limits = np.iinfo(dtype)
  y = using(arith.fptoui if dtype.kind == "u" else arith.fptosi)
  y = select(x < float(limits.max), y, limits.max)
  y = select(_plain("le", x, float(limits.min)), limits.min, y)
  return select(_plain("ne", x, x), 0, y)


def bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
  if ir_type(x.dtype) == ir_type(dtype):
    return Scalar(x.value, dtype)
  return Scalar(arith.bitcast(ir_type(dtype), x.value), dtype)


def _divide_integers(op: str, a: Scalar, b: Scalar) -> Scalar:
  """XLA defines division by zero, and the division that overflows."""
  by_zero = undefined = _plain("eq", b, 0)
  if a.dtype.kind == "i":
    overflows = _plain("eq", a, np.iinfo(a.dtype).min) & _plain("eq", b, -1)
    undefined = _plain("or", by_zero, overflows)
  result = _plain(op, a, select(undefined, 1, b))
  return select(by_zero, -1 if op == "div" else a, result)


def _fmod(a: Scalar, b: Scalar) -> Scalar:
  """Calls libdevice, because Mosaic GPU cannot lower `arith.remf`."""
  name, kind = "__nv_fmod" + "f" * (a.dtype == graph.F32), a.value.type
  module: Any = ir.InsertionPoint.current.block.owner.operation
  while module.parent:
    module = module.parent
  if name not in ir.SymbolTable(module):
    signature = ir.Type.parse(f"!llvm.func<{kind} ({kind}, {kind})>")
    with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
      llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
  result: Any = llvm.call(kind, [a.value, b.value], [], [], callee=name)
  return Scalar(result, a.dtype)


def apply(op: str, *operands: Scalar) -> Scalar:
  """Emits one of a plan's elementwise operations."""
  x = operands[0]
  verb, _, target = op.partition("_")
  if op == "select":
    return select(*operands)
  if verb == "to":
    return convert(x, _DTYPES[target])
  if verb == "as":
    return bitcast(x, _DTYPES[target])
  if verb == "round":
    return convert(convert(x, _DTYPES[target]), x.dtype)
  if op == "logistic":
    return _plain("div", 1, _plain("exp", _plain("neg", x)) + 1)
  if op in ("shl", "shr"):
    count = Scalar(operands[1].value, np.dtype(f"u{x.dtype.itemsize}"))
    return select(count < 8 * x.dtype.itemsize, _plain(op, *operands), 0)
  if op in ("div", "rem") and not _is_float(x.dtype):
    return _divide_integers(op, *operands)
  return _fmod(*operands) if op == "rem" else _plain(op, *operands)


def to_words(x: Scalar) -> list[Scalar]:
  """Returns a number's bits as uint32 words, the low one first."""
  if x.dtype.itemsize == 4:
    return [bitcast(x, U32)]
  bits = bitcast(x, I64)
  return [convert(bits, U32), convert(bits >> 32, U32)]


def from_words(words: Sequence[Scalar], dtype: np.dtype) -> Scalar:
  if len(words) == 1:
    return bitcast(words[0], dtype)
  return bitcast(convert(words[0], I64) + convert(words[1], I64) * 2**32, dtype)


def _words(seed: Sequence[Scalar], index: Scalar, count: int) -> list[Scalar]:
  """Returns the words of item `index`, where each item takes 1, 2 or 4."""
  if count < 4:
    pair, odd = _words(seed, index >> 1, 2 * count), _plain("eq", index & 1, 1)
    return [select(odd, b, a) for a, b in zip(pair, pair[count:])]
  (c0, c1), c2 = to_words(index), const(0, U32)
  c3, (k0, k1) = c2, seed
  for _ in range(streams.ROUNDS):
    low0, high0 = to_words(convert(c0, I64) * streams.MULTIPLIERS[0])
    low1, high1 = to_words(convert(c2, I64) * streams.MULTIPLIERS[1])
    c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
    k0, k1 = k0 + streams.KEY_STEPS[0], k1 + streams.KEY_STEPS[1]
  return [c0, c1, c2, c3]


def _fraction(words: Sequence[Scalar], bits: int, dtype: np.dtype) -> Scalar:
  raw = from_words(words, I64) if len(words) == 2 else words[0]
  return convert(raw >> (32 * len(words) - bits), dtype) * 2.0**-bits


def draw(
  stream: graph.Stream, seed: Sequence[Scalar], index: Scalar, dtype: np.dtype
) -> Scalar:
  """Returns element `index` of a stream that docs/prims.md defines."""
  count = dtype.itemsize // 4
  if stream.name == "uniform":
    return _fraction(_words(seed, index, count), stream.parameter, dtype)
  if stream.name != "normal":
    return _words(seed, index, int(stream.name[-1]))[stream.parameter - 1]
  words, bits = _words(seed, index >> 1, 2 * count), np.finfo(dtype).nmant + 1
  u, v = (_fraction(w, bits, dtype) for w in (words[:count], words[count:]))
  radius = apply("sqrt", apply("abs", apply("log", _plain("sub", 1, u)) * 2))
  angle = (v - apply("rint", v)) * (2 * pymath.pi)
  odd = _plain("eq", index & 1, 1)
  return radius * select(odd, apply("sin", angle), apply("cos", angle))


def when(condition: Scalar, body: Callable[[], Any]) -> None:
  """Emits `body` for the threads where `condition` holds."""
  with ir.InsertionPoint(_If(condition.value).then_block):
    body()
    scf.YieldOp([])


def loop(
  count: Scalar,
  body: Callable[[Scalar, list[Scalar]], Sequence[Scalar]],
  state: Sequence[Scalar] = (),
) -> list[Scalar]:
  """Emits `state = body(i, state)` for each i below `count`."""

  def typed(values: Any) -> list[Scalar]:
    return [Scalar(value, x.dtype) for value, x in zip(values, state)]

  start, step = (const(n, count.dtype).value for n in (0, 1))
  op = _For(start, count.value, step, [x.value for x in state])
  with ir.InsertionPoint(op.body):
    i = Scalar(op.induction_variable, count.dtype)
    scf.YieldOp([x.value for x in body(i, typed(op.inner_iter_args))])
  return typed(op.results)
