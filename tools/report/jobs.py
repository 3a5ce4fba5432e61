"""What the report runs, most valuable first."""

import ast
from collections.abc import Iterator, Mapping, Sequence
import pathlib
from typing import Any, NamedTuple

_PLATFORMS = ("cpu", "cuda", "rocm")
# These decide whether a back end can be trusted, so they precede the timings.
_FIRST = (
  "vendor_contract_test",
  "scan_cases_test",
  "fused_contract_test",
  "contract_test",
  "gpu_test",
  "nn_functions_test",
  "matmul_test",
)
# Its hundreds of kernels take minutes, and few users write such kernels.
_LAST = "hardware_test"


class Job(NamedTuple):
  """A file of tests, or else a module to run with the GPU to itself."""

  name: str
  module: Sequence[str] = ()
  env: Mapping[str, str] = {}


def tests_for(platform: str, root: pathlib.Path) -> Iterator[pathlib.Path]:
  """Yields the test files whose `jax_ext_test` has a target on `platform`."""
  for build in sorted(root.glob("tests/**/BUILD")):
    for name in _test_names(build, platform):
      yield build.with_name(f"{name}.py").relative_to(root)


def _test_names(build: pathlib.Path, platform: str) -> list[str]:
  names = []

  def jax_ext_test(
    name: str, platforms: Any = _PLATFORMS, tags: Any = (), **_: Any
  ) -> None:
    if platform in platforms and "manual" not in tags:
      names.append(name)

  def glob(patterns: Any, exclude: Any = (), **_: Any) -> list[str]:
    match = lambda ps: {f.name for p in ps for f in build.parent.glob(p)}
    return sorted(match(patterns) - match(exclude))

  # A BUILD file is valid Python, given that every other rule does nothing.
  text = build.read_text()
  scope: dict[str, Any] = {
    node.id: lambda *_, **__: []
    for node in ast.walk(ast.parse(text))
    if isinstance(node, ast.Name)
  }
  scope.update(jax_ext_test=jax_ext_test, glob=glob)
  exec(text, scope)
  return names


def _benchmark(command: str, *more: str, **env: str) -> Job:
  module, *args = command.split()
  name = " ".join([f"benchmark {command}", *env.values()])
  return Job(name, [f"tools.benchmarks.{module}", *args, *more], env)


def plan(platform: str, root: pathlib.Path, peer: str | None) -> list[Job]:
  """Returns the jobs for a variant of the wheel."""
  files = list(tests_for(platform, root))
  first = [x for name in _FIRST for x in files if x.stem == name]
  rest = [x for x in files if x not in first]
  rest.sort(key=lambda file: file.stem == _LAST)
  peers = ["--peer_python", peer] if peer else []
  timings = [_benchmark("gpu --shapes rl small speech lm", *peers)]
  later = [_benchmark("gpu --shapes long large", *peers)]
  if platform != "rocm":
    timings += [
      _benchmark("scan --without_unroll"),
      # A smaller region takes a GPU less time than Python takes to call it.
      _benchmark(f"fused --sizes {8192 if platform == 'cuda' else 4096}"),
    ]
  if platform == "cuda":
    later += map(_benchmark, ["matmul", "control", "prims"])
    later += [
      _benchmark(
        f"gpu --shapes rl speech --alone --dtype {dtype}",
        JAX_EXT_CUDNN_ALGORITHM=algorithm,
      )
      for dtype in ("float32", "bfloat16")
      for algorithm in ("standard", "static", "small_h")
    ]
  return [
    Job("python -m jax_ext check", ["jax_ext", "check"]),
    *(Job(str(file)) for file in first),
    *timings,
    *(Job(str(file)) for file in rest if file.stem != _LAST),
    *later,
    *(Job(str(file)) for file in rest if file.stem == _LAST),
  ]
