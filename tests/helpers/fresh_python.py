"""Runs code in a new interpreter that sees this one's packages."""

import json
import os
import pathlib
import subprocess
import sys

_PROBE = pathlib.Path(__file__).with_name("probe.py")


def attempt(*args, first=()):
  """Returns the finished `python *args`, with `first` leading its path."""
  path = os.pathsep.join([*map(str, first), *sys.path])
  return subprocess.run(
    [sys.executable, "-P", *map(str, args)],
    env={**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"},
    capture_output=True,
    text=True,
  )


def run(*args, first=()):
  """Returns the output of an `attempt` that must succeed."""
  done = attempt(*args, first=first)
  assert done.returncode == 0, done.stdout + done.stderr
  return done.stdout


def probe(*first):
  """Returns what probe.py finds when these folders lead the path."""
  return json.loads(run(_PROBE, first=first))
