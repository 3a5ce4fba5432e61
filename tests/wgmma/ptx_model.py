"""Runs a branch-free PTX kernel of one warpgroup, in NumPy.

Threads move in lockstep. Besides the values, it tracks wgmma's two rules of
order: fence registers before an instruction reads them, and wait before
anything else reads its results. Unknown instructions are errors.
"""

import re

import numpy as np

from tests.wgmma import instruction_model
from tests.wgmma.instruction_model import THREADS

_LANES = THREADS % 32
_WARP_STARTS = THREADS - _LANES
# Not 0, so that a descriptor which ignores its buffer's address fails.
_SHARED_BASE = 3 * 1024
# All ones is a NaN in every float type.
_POISON = 0xFF

_ARITHMETIC = {
  "add": np.add,
  "and": np.bitwise_and,
  "bfe": lambda x, start, bits: x >> start & (1 << bits) - 1,
  "cvt": lambda x: x,
  "cvta": lambda x: x,
  "mad": lambda x, y, z: x * y + z,
  "mul": np.multiply,
  "or": np.bitwise_or,
  "selp": lambda x, y, flag: np.where(flag, x, y),
  "setp.eq": np.equal,
  "setp.ne": np.not_equal,
  "shl": np.left_shift,
  "shr": np.right_shift,
  "sub": np.subtract,
  "xor": np.bitwise_xor,
}


class OrderError(AssertionError):
  """A fence, commit or wait is missing."""


def _statements(ptx):
  """Yields each instruction's opcode and operands."""
  body = ptx[ptx.index("\n{\n") : ptx.index("ret;")]
  for statement in re.sub(r"//.*|\.loc.*|\$L__\w+:", "", body).split(";"):
    words = statement.lstrip("{} \t\n").split(maxsplit=1)
    if words and not words[0].startswith("."):
      operands = re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", "".join(words[1:]))
      yield words[0], operands


def _names(vector):
  return re.findall(r"[^\s,{}]+", vector)


def _bits(opcode):
  return int(re.search(r"\d+$", opcode)[0])


class _Warpgroup:
  """The state of the threads and of memory."""

  def __init__(self, buffers):
    flat = [np.frombuffer(x.tobytes(), np.uint8) for x in buffers]
    self.starts = np.cumsum([0, *map(len, flat)])
    self.memory = {
      "global": np.concatenate(flat),
      "shared": np.full(1 << 18, _POISON, np.uint8),
    }
    self.registers = {"%tid.x": THREADS.astype(np.uint64)}
    # A register's state is "unfenced", "open" (written by a product that has
    # no group yet), or "committed". Settled registers have none.
    self.states = {}
    self.issued = []

  def value(self, operand):
    if operand in self.registers:
      return self.registers[operand]
    if operand.startswith("__dynamic_shmem"):
      number = _SHARED_BASE
    elif parameter := re.search(r"_param_(\d+)$", operand):
      number = int(self.starts[int(parameter[1])])
    else:
      number = int(operand.replace("0f", "0x", 1).rstrip("U"), 0)
    return np.full(128, number % 2**64, np.uint64)

  def read(self, operand):
    if self.states.get(operand) in ("open", "committed"):
      raise OrderError(f"{operand} is read while its product may be running.")
    return self.value(operand)

  def write(self, name, value, bits=64, state="unfenced"):
    self.registers[name] = value.astype(np.uint64) & np.uint64(2**bits - 1)
    self.states[name] = state

  def uniform(self, operand):
    (value,) = set(self.read(operand).tolist())
    return value

  def address(self, operand):
    terms = operand.strip("[]").split("+")
    return sum(map(self.read, terms)).astype(np.int64)

  def advance(self, old, new):
    self.states = {k: new if v == old else v for k, v in self.states.items()}

  def transfer(self, opcode, vector, pointer):
    """Runs ld, st, ldmatrix or stmatrix."""
    space = "shared" if "shared" in opcode else "global"
    for i, name in enumerate(_names(vector)):
      address = self.address(pointer)
      if "matrix" in opcode:
        # Lane 8i + r addresses row r of matrix i; four lanes hold its data.
        size, rows = 4, address[_WARP_STARTS + 8 * i + _LANES // 4]
        address = rows + _LANES % 4 * size
      else:
        size = _bits(opcode) // 8
        address += i * size
      where = address[:, None] + np.arange(size)
      if opcode.startswith("st"):
        data = self.read(name).astype(f"u{size}").view(np.uint8)
        self.memory[space][where] = data.reshape(128, size)
      else:
        self.write(name, self.memory[space][where].view(f"u{size}")[:, 0])

  def move(self, opcode, target, source):
    """Copies, packs or unpacks. ptxas makes these renamings, not reads."""
    targets, sources = _names(target), _names(source)
    step = _bits(opcode) // len(sources)
    mask = np.uint64(2**step - 1)
    whole = sum(
      (self.value(x) & mask) << i * step for i, x in enumerate(sources)
    )
    step = _bits(opcode) // len(targets)
    state = self.states.get(sources[0], "unfenced")
    for i, name in enumerate(targets):
      self.write(name, whole >> i * step, step, state)

  def multiply(self, opcode, d, a, b, accumulate, *immediates):
    d_names, a_names = _names(d), _names(a) if a.startswith("{") else []
    for name in d_names + a_names:
      if self.states[name] == "unfenced":
        raise OrderError(f"{name} is written with no wgmma.fence after.")
    instruction = instruction_model.Instruction(
      opcode,
      None if a_names else self.uniform(a),
      self.uniform(b),
      bool(self.uniform(accumulate)),
      tuple(map(int, immediates)),
    )
    self.issued.append(instruction)
    results = instruction.execute(
      self.memory["shared"],
      list(map(self.value, d_names)),
      list(map(self.read, a_names)),
    )
    for name, result in zip(d_names, results, strict=True):
      self.write(name, result, state="open")

  def compute(self, opcode, target, *sources):
    parts = opcode.split(".")
    name = ".".join(parts[:2]) if parts[0] == "setp" else parts[0]
    # Only where a sign makes no difference are signed types modelled.
    kinds = "bus" if name in ("add", "sub") or "lo" in parts else "bu"
    types = [part for part in parts if re.fullmatch(r"[a-z]+\d+", part)]
    if name not in _ARITHMETIC or any(t[0] not in kinds for t in types):
      raise NotImplementedError(opcode)
    mask = np.uint64(2 ** _bits(types[-1]) - 1)
    wide = "wide" in parts
    values = [self.read(x) if wide else self.read(x) & mask for x in sources]
    self.write(target, _ARITHMETIC[name](*values), _bits(types[0]) << wide)

  def step(self, opcode, operands):
    match opcode.split("."):
      case ["fence", *_] | ["bar", "sync"]:
        pass
      case ["elect", "sync"]:
        self.write(operands[0].partition("|")[2], _LANES == 0)
      case ["wgmma", "fence", *_]:
        self.advance("unfenced", None)
      case ["wgmma", "commit_group", *_]:
        self.advance("open", "committed")
      case ["wgmma", "wait_group", *_]:
        if operands == ["0"]:
          self.advance("committed", None)
      case ["wgmma", "mma_async", *_]:
        self.multiply(opcode, *operands)
      case ["ld", "param" | "param::entry", _]:
        self.write(operands[0], self.address(operands[1]))
      case ["ld" | "ldmatrix", *modifiers] if "trans" not in modifiers:
        self.transfer(opcode, *operands)
      case ["st" | "stmatrix", *modifiers] if "trans" not in modifiers:
        self.transfer(opcode, *reversed(operands))
      case ["shfl", "sync", "idx", "b32"]:
        lanes = self.read(operands[2]).astype(np.int64) % 32
        self.write(operands[0], self.read(operands[1])[_WARP_STARTS + lanes])
      case ["mov", _]:
        self.move(opcode, *operands)
      case _:
        self.compute(opcode, *operands)


def run(ptx, inputs, like):
  """Returns the kernel's output, and the wgmma instructions that it issued.

  Args:
    ptx: The kernel.
    inputs: Its leading parameters, as arrays.
    like: An array with the shape and dtype of its last one, the output.
  """
  warpgroup = _Warpgroup([*inputs, np.full(like.nbytes, _POISON, np.uint8)])
  for opcode, operands in _statements(ptx):
    warpgroup.step(opcode, operands)
  output = warpgroup.memory["global"][warpgroup.starts[-2] :]
  return output.view(like.dtype).reshape(like.shape), warpgroup.issued
