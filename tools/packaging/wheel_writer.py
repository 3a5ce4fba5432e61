"""Writes a reproducible wheel: wheel_writer.py WHEEL PYPROJECT NAME=FILE..."""

import base64
from collections.abc import Mapping
import hashlib
import pathlib
import sys
import tomllib
from typing import Any
import zipfile


def read_project(pyproject: pathlib.Path) -> dict[str, Any]:
  return tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]


def core_metadata(pyproject: pathlib.Path) -> bytes:
  """Returns the METADATA file for the `[project]` table of `pyproject`."""
  project = read_project(pyproject)
  fields = [
    ("Metadata-Version", "2.4"),
    ("Name", project["name"]),
    ("Version", project["version"]),
    ("Summary", project["description"]),
    ("License-Expression", project["license"]),
    ("License-File", "LICENSE"),
    ("Requires-Python", project["requires-python"]),
    ("Description-Content-Type", "text/markdown"),
  ]
  fields += [("Requires-Dist", spec) for spec in project["dependencies"]]
  for extra, specs in project.get("optional-dependencies", {}).items():
    fields.append(("Provides-Extra", extra))
    fields += [("Requires-Dist", f'{s}; extra == "{extra}"') for s in specs]
  head = "".join(f"{key}: {value}\n" for key, value in fields) + "\n"
  return head.encode() + pyproject.with_name(project["readme"]).read_bytes()


def _record(name: str, data: bytes) -> str:
  digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest())
  return f"{name},sha256={digest.rstrip(b'=').decode()},{len(data)}\n"


def write_wheel(
  wheel: pathlib.Path,
  pyproject: pathlib.Path,
  files: Mapping[str, pathlib.Path],
) -> None:
  """Writes `files`, keyed by their installed names, into `wheel`."""
  name, version, tag = wheel.stem.split("-", 2)
  declared = read_project(pyproject)["version"]
  if version != declared:
    raise ValueError(f"{wheel.name} is not version {declared} of {pyproject}.")
  info = f"{name}-{version}.dist-info"
  contents = {key: files[key].read_bytes() for key in sorted(files)}
  licence = pyproject.with_name("LICENSE")
  contents[f"{info}/licenses/LICENSE"] = licence.read_bytes()
  contents[f"{info}/METADATA"] = core_metadata(pyproject)
  contents[f"{info}/WHEEL"] = (
    "Wheel-Version: 1.0\nGenerator: jax_ext\n"
    f"Root-Is-Purelib: {str(tag.endswith('-any')).lower()}\nTag: {tag}\n"
  ).encode()
  records = "".join(_record(*entry) for entry in contents.items())
  contents[f"{info}/RECORD"] = f"{records}{info}/RECORD,,\n".encode()
  with zipfile.ZipFile(wheel, "w") as archive:
    for key, data in contents.items():
      entry = zipfile.ZipInfo(key)  # Dated 1980, so that builds are equal.
      entry.external_attr = 0o100644 << 16
      archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def main(wheel: str, pyproject: str, *pairs: str) -> None:
  files = {}
  for pair in pairs:
    name, _, path = pair.partition("=")
    files[name] = pathlib.Path(path)
  write_wheel(pathlib.Path(wheel), pathlib.Path(pyproject), files)


if __name__ == "__main__":
  main(*sys.argv[1:])
