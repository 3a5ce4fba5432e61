"""`python -m jax_ext check`: prints versions, and a table of back ends."""

import collections
from collections.abc import Iterator
import platform as host
import time
import warnings

import jax
import jaxlib

from ... import __version__
from .. import native
from ..codegen.cpu import host as generated
from ..lax_utils import kernels
from ..rnn import backends as rnn_backends
from ..rnn.backends import vendor
from . import cases
from . import compare

_PLATFORMS = ("cpu", "cuda", "rocm")


def _devices() -> Iterator[tuple[str, jax.Device]]:
  """Yields one device of each kind that this process has."""
  for platform in _PLATFORMS:
    try:
      devices = jax.local_devices(backend=platform)
    except RuntimeError:
      continue
    for device in {d.device_kind: d for d in reversed(devices)}.values():
      yield platform, device


def _library(platform: str) -> str:
  """Describes the native code behind a platform, or says why there is none."""
  with warnings.catch_warnings(action="ignore"):
    if platform == "cpu":
      if not (reason := native.unavailable("cpu")):
        return f"{native.module('cpu').instruction_set()} kernels"
      if cause := generated.unavailable():
        return f"{reason}, and {cause}"
      return f"{generated.current_target().name} kernels, without jaxlib_ext"
    library = vendor.CUDNN if platform == "cuda" else vendor.MIOPEN
    return library.unavailable() or f"{library.name} {library.version}"


def _print_row(device: object, backend: str, case: str, result: str) -> None:
  width = max(len(case.name) for case in cases.CASES)
  print(f"{device!s:8} {backend:8} {case:{width}}  {result}", flush=True)


def check() -> int:
  """Checks every back end, and returns the process's exit status."""
  start, devices = time.monotonic(), list(_devices())
  print(
    f"jax_ext {__version__}, jax {jax.__version__}, jaxlib "
    f"{jaxlib.__version__}, Python {host.python_version()}, {host.system()} "
    f"{host.machine()}"
  )
  for platform, device in devices:
    print(f"{platform}:{device.id}: {device.device_kind}; {_library(platform)}")
  print()
  _print_row("Device", "Back end", "Values and gradients of", "Against xla")
  counts: collections.Counter[str] = collections.Counter()
  by_backend = collections.defaultdict(set)
  for platform, device in devices:
    for case in cases.CASES:
      for backend in (k for k, v in case.backends.items() if v == platform):
        status, detail = compare.compare(case, backend, device)
        counts[status] += 1
        by_backend[backend].add(status)
        where = f"{platform}:{device.id}"
        _print_row(where, backend, case.name, f"{status}: {detail}")
  print(
    f"\n{counts['ok']} ok, {counts['declined']} declined, "
    f"{counts[compare.FAILED]} failed, in {time.monotonic() - start:.0f} s"
  )
  opt_in = {x.name for x in rnn_backends.KERNELS if not x.automatic}
  if passed := [
    name
    for name, statuses in by_backend.items()
    if name in opt_in and "ok" in statuses and compare.FAILED not in statuses
  ]:
    print(
      f"{passed} passed. To make them the default for the calls that they "
      f"take, set {kernels.ALLOW}={','.join(passed)}."
    )
  return int(counts[compare.FAILED] > 0)
