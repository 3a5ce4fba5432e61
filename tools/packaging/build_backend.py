"""The PEP 517 back end: `pip install .` builds //jaxlib_ext:wheel."""

from collections.abc import Mapping
import pathlib
import shutil
import subprocess
import sys
import tempfile

_ROOT = pathlib.Path(__file__).resolve().parents[2]


def build_wheel(
  wheel_directory: str,
  config_settings: Mapping[str, str] | None = None,
  metadata_directory: str | None = None,
) -> str:
  """Builds the wheel for the calling interpreter and returns its name."""
  del config_settings, metadata_directory
  version = f"{sys.version_info.major}.{sys.version_info.minor}"
  with tempfile.TemporaryDirectory() as scratch:
    # Batch mode and a scratch output base leave no server and no files behind.
    command = [sys.executable, "tools/bazel", "--batch"]
    command += [f"--output_base={scratch}/base", "build", "//jaxlib_ext:wheel"]
    command += [f"--symlink_prefix={scratch}/"]
    command += [f"--repo_env=HERMETIC_PYTHON_VERSION={version}"]
    command += ["--repo_env=JAX_EXT_NO_PACKAGES=1"]
    subprocess.run(command, cwd=_ROOT, check=True)
    (wheel,) = pathlib.Path(scratch, "bin", "jaxlib_ext").glob("*.whl")
    shutil.copyfile(wheel, pathlib.Path(wheel_directory, wheel.name))
    return wheel.name
