"""Runs the GPU tests and benchmarks against a wheel, and writes a report.

    python tools/gpu_report.py WHEEL [MORE_WHEELS] [--peer_python PYTHON]

The interpreter needs JAX with its GPU plugin, llvmlite and pytest. The wheels
are unpacked aside, not installed: add those of what else the tests import.

It stops within nine minutes. The same command then goes on where it stopped.
The exit status is 1 if anything has failed, and otherwise 3 until all has run.
"""

import argparse
from collections.abc import Sequence
import hashlib
import os
import pathlib
import re
import shutil
import sys
import tempfile
import time
import zipfile

_ROOT = pathlib.Path(__file__).resolve().parents[1]
sys.path.append(str(_ROOT))

from tools.report import jobs as jobs_lib  # noqa: E402
from tools.report import journal  # noqa: E402
from tools.report import runner  # noqa: E402

_UNFINISHED = 3
# Each process holds a GPU context and its libraries' memory.
_MAX_PROCESSES = 16


def _unpack(wheels: Sequence[pathlib.Path], folder: pathlib.Path) -> str:
  """Puts the wheels beside the tests and tools, and returns their platform."""
  for wheel in wheels:
    with zipfile.ZipFile(wheel) as archive:
      archive.extractall(folder)
  skip = shutil.ignore_patterns("__pycache__", "*.so")
  for name in ("docs", "tests", "tools"):
    shutil.copytree(_ROOT / name, folder / name, ignore=skip)
  for name in ("pyproject.toml", "README.md", "CHANGELOG.md"):
    shutil.copy(_ROOT / name, folder)
  has = lambda platform: (folder / "jaxlib_ext" / platform).is_dir()
  return next(filter(has, ("cuda", "rocm")), "cpu")


def _environment(folder: pathlib.Path, platform: str) -> dict[str, str]:
  paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
  return os.environ | {
    "PYTHONPATH": os.pathsep.join(paths),
    "JAX_PLATFORMS": ",".join(dict.fromkeys([platform, "cpu"])),
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The processes share the GPU.
  }


def _journal(args: argparse.Namespace) -> pathlib.Path:
  """Returns the journal, which starts afresh unless it is of the same wheel."""
  path = args.output.with_suffix(".jsonl").resolve()
  digest = hashlib.sha256(args.wheels[0].read_bytes()).hexdigest()
  heading = journal.Result(digest, "", journal.COMPLETE)
  if args.restart or not path.exists() or journal.read(path)[:1] != [heading]:
    path.unlink(missing_ok=True)
    journal.append(path, heading)
  return path


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  add = parser.add_argument
  add("wheels", type=pathlib.Path, nargs="+")
  add("--peer_python", help="an interpreter that has torch")
  add("--output", type=pathlib.Path, default="gpu_report.md")
  add("--only", type=re.compile, default="", help="a pattern for jobs' names")
  add("--seconds", type=float, default=520, help="the limit for this part")
  add("--patience", type=float, default=90, help="the limit for one test")
  add("--restart", action="store_true", help="forget the earlier parts")
  args = parser.parse_args(argv)
  for wheel in args.wheels:
    if not zipfile.is_zipfile(wheel):
      parser.error(f"{wheel} is not a wheel")
  if not args.output.resolve().parent.is_dir():
    parser.error(f"--output={args.output} is in no folder that exists")
  if args.peer_python:
    if not (program := shutil.which(args.peer_python)):
      parser.error(f"--peer_python={args.peer_python} is not a program")
    args.peer_python = os.path.abspath(program)
  return args


def main(argv: Sequence[str] | None = None) -> int:
  args, start = _arguments(argv), time.monotonic()
  file = _journal(args)
  with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
    folder = pathlib.Path(name)
    platform = _unpack(args.wheels, folder)
    print(f"Testing the {platform} variant", flush=True)
    jobs = jobs_lib.plan(platform, _ROOT, args.peer_python)
    names, title = (
      [job.name for job in jobs],
      f"Report on {args.wheels[0].name}",
    )

    def write() -> None:
      args.output.write_text(journal.markdown(title, names, journal.read(file)))

    chosen = [job for job in jobs if args.only.search(job.name)]
    workers = min(_MAX_PROCESSES, len(os.sched_getaffinity(0)))
    env = _environment(folder, platform)
    part = runner.Runner(folder, file, env, workers, args.patience)
    part.run(chosen, start + args.seconds, write)
    write()
  wanted = {job.name for job in chosen}
  results = [r for r in journal.read(file) if r.job in wanted]
  left = wanted - journal.finished(results)
  print(f"Wrote {args.output} after {time.monotonic() - start:.0f} s.")
  if left:
    print(f"{len(left)} jobs are left. Run this again to go on.")
  failed = any(result.verdict in journal.FAULTS for result in results)
  return 1 if failed else _UNFINISHED * bool(left)


if __name__ == "__main__":
  sys.exit(main())
