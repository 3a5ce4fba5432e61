"""Runs the GPU tests and benchmarks against a wheel, and writes a report.

    python tools/gpu_report.py WHEEL [--peer_python PYTHON] [--output FILE]

Run it with an interpreter that has JAX with its GPU plugin, and the packages of
third_party/pypi/tests.txt. The wheel is unpacked aside, not installed. Whatever
is still running when its share of the time ends is stopped, and fails.
"""

import argparse
import ast
from collections.abc import Iterator, Sequence
import concurrent.futures
import dataclasses
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any
import zipfile

_ROOT = pathlib.Path(__file__).resolve().parents[1]
_PLATFORMS = ("cpu", "cuda", "rocm")
# The benchmarks that have something to time on each platform.
_BENCHMARKS = {"cuda": ("gpu", "fused", "matmul"), "rocm": ("gpu",), "cpu": ()}
# Of the time limit. The benchmarks then have the GPU to themselves.
_SHARE_FOR_TESTS = 0.6
# Each process holds a GPU context and its libraries' memory.
_MAX_PROCESSES = 12


@dataclasses.dataclass(frozen=True)
class Result:
  """What one command did. `status` is None if it ran out of time."""

  name: str
  status: int | None
  seconds: float
  output: str

  @property
  def verdict(self) -> str:
    if self.status is None:
      return "OUT OF TIME"
    return "FAILED" if self.status else "passed"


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


def _run(
  name: str, args: Sequence[str], folder: str, platform: str, deadline: float
) -> Result:
  start = time.monotonic()
  if start >= deadline:
    return Result(name, None, 0, "Not started.")
  paths = filter(None, [folder, os.environ.get("PYTHONPATH")])
  env = os.environ | {
    "PYTHONPATH": os.pathsep.join(paths),
    "JAX_PLATFORMS": ",".join(dict.fromkeys([platform, "cpu"])),
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The processes share the GPU.
  }
  status = None
  with subprocess.Popen(
    [sys.executable, "-u", "-m", *args],
    cwd=folder,
    env=env,
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
    errors="replace",
    start_new_session=True,
  ) as process:
    try:
      output = process.communicate(timeout=deadline - start)[0]
      status = process.returncode
    except subprocess.TimeoutExpired:
      os.killpg(process.pid, signal.SIGKILL)  # With any peer that it started.
      output = process.communicate()[0]
  result = Result(name, status, time.monotonic() - start, output.strip())
  print(f"{result.verdict}: {name}, {result.seconds:.0f} s", flush=True)
  return result


def _unpack(wheel: pathlib.Path, folder: str) -> str:
  """Puts the wheel beside the tests and tools, and returns its platform."""
  with zipfile.ZipFile(wheel) as archive:
    archive.extractall(folder)
  skip = shutil.ignore_patterns("__pycache__", "*.so")
  for name in ("docs", "tests", "tools"):
    shutil.copytree(_ROOT / name, pathlib.Path(folder, name), ignore=skip)
  for name in ("pyproject.toml", "README.md"):
    shutil.copy(_ROOT / name, folder)
  has = lambda platform: pathlib.Path(folder, "jaxlib_ext", platform).is_dir()
  return next(filter(has, ("cuda", "rocm")), "cpu")


def _markdown(
  wheel: pathlib.Path, tests: Sequence[Result], shown: Sequence[Result]
) -> str:
  lines = [f"# Report on {wheel.name}", ""]
  lines += ["| Tests | Result | Seconds | Summary |", "|---|---|---|---|"]
  for r in tests:
    last = r.output.rpartition("\n")[2]
    lines.append(f"| {r.name} | {r.verdict} | {r.seconds:.0f} | {last} |")
  for r in [*shown, *(r for r in tests if r.status != 0)]:
    lines += ["", f"## {r.name}: {r.verdict}", "", "```", r.output, "```"]
  return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("wheel", type=pathlib.Path)
  parser.add_argument("--peer_python", help="an interpreter that has torch")
  parser.add_argument("--output", type=pathlib.Path, default="gpu_report.md")
  parser.add_argument("--only", default="", help="a part of the names to run")
  parser.add_argument("--seconds", type=float, default=470, help="time limit")
  args = parser.parse_args(argv)
  if not zipfile.is_zipfile(args.wheel):
    parser.error(f"{args.wheel} is not a wheel")
  if not args.output.resolve().parent.is_dir():
    parser.error(f"--output={args.output} is in no folder that exists")

  start = time.monotonic()
  with tempfile.TemporaryDirectory() as folder:
    platform = _unpack(args.wheel, folder)
    print(f"Testing the {platform} variant", flush=True)
    jobs = {"python -m jax_ext check": ["jax_ext", "check"]}
    for file in map(str, tests_for(platform, _ROOT)):
      if args.only in file:
        jobs[file] = ["pytest", "-q", "-rfEs", file]
    deadline = start + _SHARE_FOR_TESTS * args.seconds
    workers = min(_MAX_PROCESSES, os.cpu_count() or 1)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
      run = lambda name: _run(name, jobs[name], folder, platform, deadline)
      check, *tests = pool.map(run, jobs)

    names = [f"tools.benchmarks.{name}" for name in _BENCHMARKS[platform]]
    names = [name for name in names if args.only in name]
    shown = [check]
    for i, name in enumerate(names):
      command = [name]
      if args.peer_python and name.endswith(".gpu"):
        command += ["--peer_python", os.path.abspath(args.peer_python)]
      now = time.monotonic()
      share = (start + args.seconds - now) / (len(names) - i)
      shown.append(_run(name, command, folder, platform, now + share))
  args.output.write_text(_markdown(args.wheel, tests, shown))
  print(f"Wrote {args.output} after {time.monotonic() - start:.0f} s")
  return int(any(result.status != 0 for result in tests + shown))


if __name__ == "__main__":
  sys.exit(main())
