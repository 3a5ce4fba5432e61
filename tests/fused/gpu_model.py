"""Runs the MLIR that the GPU back end emits, with NumPy.

All threads of the grid run in step, a value being an array with an element for
each. The model fails on what would be undefined on a GPU: an access out of
bounds, two threads writing one element, an element left unwritten, division by
zero, shared memory used without a barrier, and a barrier or shuffle that only
part of a block reaches.
"""

import fractions
import functools

import jax
from jax.extend.mlir import ir
import jax.numpy as jnp
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import func
import numpy as np
import scipy.special

from jax_ext._src.fused import gpu_scalars

_DTYPES = dict(
  f32="f4", f64="f8", f16="f2", bf16=jnp.bfloat16, i1=bool, i32="i4", i64="i8"
)


def _dtype(ir_type):
  return np.dtype(_DTYPES.get(str(ir_type), "i8"))


def _unsigned(x):
  return x.view(f"u{x.itemsize}")


def _signed(function):
  """Returns `function`, applied to the operands' bits as unsigned numbers."""
  return lambda *xs: function(*map(_unsigned, xs)).view(xs[0].dtype)


def _quotient(a, b):
  assert b.all() and not ((a == np.iinfo(a.dtype).min) & (b == -1)).any()
  return (a - np.fmod(a, b)) // b


def _shift(function):
  # Beyond the width the result is poison; anything but 0 shows its use.
  return _signed(lambda a, b: np.where(b < 8 * a.itemsize, function(a, b), 99))


@np.vectorize
def _fma(a, b, c):
  """Rounds to odd in float64, which is right for float32 after one more."""
  if not np.isfinite([a, b, c]).all():
    return float(a * b + c)
  a, b, c = (fractions.Fraction(float(x)) for x in (a, b, c))
  nearest = np.float64(a * b + c)
  if a * b + c == nearest.item() or nearest.view("i8") % 2:
    return nearest
  return np.nextafter(
    nearest, np.inf if a * b + c > nearest.item() else -np.inf
  )


_ARITHMETIC = {
  **dict.fromkeys(["addf", "addi"], np.add),
  **dict.fromkeys(["subf", "subi"], np.subtract),
  **dict.fromkeys(["mulf", "muli"], np.multiply),
  **dict.fromkeys(["minimumf", "minsi"], np.minimum),
  **dict.fromkeys(["maximumf", "maxsi"], np.maximum),
  **dict.fromkeys(
    "index_cast extsi trunci extf truncf sitofp fptosi".split(), lambda x: x
  ),
  **dict.fromkeys(["extui", "uitofp"], _unsigned),
  "fptoui": lambda x: np.where(
    x < 2.0**63, x.astype("i8"), x.astype("u8").view("i8")
  ),
  "divf": np.divide,
  "negf": np.negative,
  "andi": np.bitwise_and,
  "ori": np.bitwise_or,
  "xori": np.bitwise_xor,
  "minui": _signed(np.minimum),
  "maxui": _signed(np.maximum),
  "divsi": _quotient,
  "divui": _signed(_quotient),
  "remsi": lambda a, b: a - _quotient(a, b) * b,
  "remui": _signed(lambda a, b: a - _quotient(a, b) * b),
  "shli": _shift(np.left_shift),
  "shrui": _shift(np.right_shift),
  "select": np.where,
}
_MATH = dict(
  absf=np.abs,
  roundeven=np.rint,
  powf=np.power,
  erf=scipy.special.erf,
  erfc=scipy.special.erfc,
  fma=_fma,
)
_ORDERS = dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal)


class _Grid:
  def __init__(self, blocks, threads):
    self.blocks = blocks
    self.block, self.thread = np.divmod(np.arange(blocks * threads), threads)
    self.values = {}
    # For each written array, the thread that wrote each element, or -1.
    self.writers = {}
    self.shared = self.shared_use = None

  def run(self, block, active):
    """Runs the threads that are `active`, and returns what the block yields."""
    for op in block.operations:
      op = op.operation
      args = [self.values[operand] for operand in op.operands]
      if op.name in ("scf.yield", "func.return"):
        return args
      handler = getattr(self, op.name.replace(".", "_"), self.elementwise)
      self.values.update(zip(op.results, handler(op, active, *args) or ()))

  def elementwise(self, op, active, *args):
    dialect, name = op.name.split(".")
    if dialect == "math":
      function = _MATH.get(name) or getattr(np, name)
      result = function(*map(np.float64, args))
    else:
      result = _ARITHMETIC[name](*args)
    return [result.astype(_dtype(op.result.type))]

  def arith_constant(self, op, active):
    value = np.array(op.attributes["value"].value)
    return [np.broadcast_to(value.astype(_dtype(op.result.type)), active.shape)]

  def arith_bitcast(self, op, active, x):
    return [x.view(_dtype(op.result.type))]

  def arith_cmpf(self, op, active, a, b):
    name = arith.CmpFPredicate(op.attributes["predicate"].value).name
    assert name in ("OEQ", "UNE", "OLT", "OLE")
    return [_ORDERS[name[1:].lower()](a, b)]

  def arith_cmpi(self, op, active, *args):
    name = arith.CmpIPredicate(op.attributes["predicate"].value).name
    return [
      _ORDERS[name[-2:]](*(map(_unsigned, args) if name[0] == "u" else args))
    ]

  def llvm_call(self, op, active, a, b):
    assert op.attributes["callee"].value.startswith("__nv_fmod")
    return [np.fmod(a, b)]

  def gpu_block_id(self, op, active):
    return [self.block]

  def gpu_thread_id(self, op, active):
    return [self.thread]

  def _converged(self, active):
    by_block = active.reshape(self.blocks, -1)
    assert (by_block == by_block[:, :1]).all(), "a block has diverged"

  def gpu_barrier(self, op, active):
    self._converged(active)
    self.shared_use = None

  def gpu_shuffle(self, op, active, x, distance, width):
    self._converged(active)
    assert "xor" in str(op) and (distance < width).all() and (width == 32).all()
    return [x[np.arange(x.size) ^ distance], active]

  def scf_if(self, op, active, condition):
    self.run(op.regions[0].blocks[0], active & condition)

  def scf_for(self, op, active, start, stop, step, *state):
    body = op.regions[0].blocks[0]
    for i in range(start[0], stop[0], step[0]):
      self.values.update(zip(body.arguments, [np.full_like(start, i), *state]))
      state = self.run(body, active)
    return state

  def _positions(self, use, active, array, index):
    size = array.size
    if array is self.shared:
      assert self.shared_use in (None, use), "a barrier is missing"
      self.shared_use, size = use, size // self.blocks
    assert ((0 <= index) & (index < size))[active].all(), "out of bounds"
    index = index + (self.block * size if array is self.shared else 0)
    return np.where(active, index, 0)

  def memref_load(self, op, active, array, index):
    loaded = array[self._positions("load", active, array, index)]
    return [loaded.view(_dtype(op.result.type))]

  def memref_store(self, op, active, x, array, index):
    positions = self._positions("store", active, array, index)[active]
    writers, threads = self.writers[id(array)], np.flatnonzero(active)
    assert (
      np.equal(writers[positions], -1) | (writers[positions] == threads)
    ).all()
    writers[positions], array[positions] = threads, x[active]
    assert (writers[positions] == threads).all(), "threads write one element"


def _execute(function, grid, block, out_types, shared_type, *inputs):
  model = _Grid(grid[0], block[0])
  model.shared = np.full(grid[0] * shared_type.size, 77, shared_type.dtype)
  outputs = [np.full(t.shape, 77, t.dtype) for t in out_types]
  for array in [*outputs, model.shared]:
    model.writers[id(array)] = np.full(array.size, -1)
  arrays = [*map(np.asarray, inputs), *outputs, model.shared]
  model.values.update(zip(function.arguments, arrays, strict=True))
  with np.errstate(all="ignore"):
    model.run(function.entry_block, np.ones(grid[0] * block[0], bool))
  assert all((model.writers[id(array)] >= 0).all() for array in outputs)
  return outputs


def as_gpu_kernel(body, grid, block, in_types, out_types, shared_type):
  """Stands in for Mosaic GPU's."""
  refs = [
    ir.MemRefType.get(t.shape, gpu_scalars.ir_type(t.dtype))
    for t in [*in_types, *out_types, shared_type]
  ]
  module = ir.Module.create()
  with ir.InsertionPoint(module.body):
    function = func.FuncOp("kernel", (refs, []))
    with ir.InsertionPoint(function.add_entry_block()):
      body(None, *function.arguments)
      func.ReturnOp([])
  module.operation.verify()
  run = functools.partial(
    _execute, function, grid, block, out_types, shared_type
  )

  def callback(*inputs, keep_alive=module):
    return [
      x.view("u1")
      for x in run(
        *(x.view(t.dtype) for x, t in zip(map(np.asarray, inputs), in_types))
      )
    ]

  def kernel(*inputs):
    # As bytes, because the callback's thread may not have 64-bit types.
    types = [
      jax.ShapeDtypeStruct((t.size * t.dtype.itemsize,), "u1")
      for t in out_types
    ]
    results = jax.pure_callback(
      callback, types, *(x.view("u1") for x in inputs)
    )
    return [x.view(t.dtype) for x, t in zip(results, out_types)]

  return kernel
