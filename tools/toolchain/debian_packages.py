"""Locks and unpacks packages of Debian sid, from the mirror that apt uses.

    debian_packages.py lock SPECS LOCK
    debian_packages.py install LOCK FOLDER

SPECS has one name per line; dependencies are not followed. A lock has one
`name version sha256` per line. Nothing is installed on the system, and apt's
own state is left alone.
"""

from __future__ import annotations

import hashlib
import pathlib
import subprocess
import sys
import tempfile

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _output(*command: object, cwd: pathlib.Path | None = None) -> str:
  return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)


def _mirror() -> str:
  query = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
  for uri in _output("apt-get", *query).split():
    if uri.endswith("/debian/"):
      return uri
  sys.exit("apt has no Debian mirror among its sources.")


def _download(specs: list[str], scratch: pathlib.Path) -> list[pathlib.Path]:
  (scratch / "lists" / "partial").mkdir(parents=True)
  sources = scratch / "sid.list"
  sources.write_text(f"deb [signed-by={_KEYRING}] {_mirror()} sid main\n")
  options = {
    "Acquire::Languages": "none",
    "APT::Architecture": "amd64",
    "APT::Update::Error-Mode": "any",
    "Dir::Cache": scratch,
    "Dir::Etc::SourceList": sources,
    "Dir::Etc::SourceParts": "-",
    "Dir::State::Lists": scratch / "lists",
    "Dir::State::status": "/dev/null",
  }
  apt = ["apt-get", "-qq", *(f"-o{k}={v}" for k, v in options.items())]
  _output(*apt, "update")
  _output(*apt, "download", *specs, cwd=scratch)
  return sorted(scratch.glob("*.deb"))


def _pin(package: pathlib.Path) -> str:
  fields = "--showformat=${Package} ${Version}"
  digest = hashlib.sha256(package.read_bytes()).hexdigest()
  return f"{_output('dpkg-deb', '--show', fields, package)} {digest}"


def lock(
  specs: pathlib.Path, lock_file: pathlib.Path, scratch: pathlib.Path
) -> None:
  lines = [line.partition("#")[0] for line in specs.read_text().splitlines()]
  packages = _download(" ".join(lines).split(), scratch)
  lock_file.write_text("".join(f"{_pin(p)}\n" for p in packages))


def install(
  lock_file: pathlib.Path, folder: pathlib.Path, scratch: pathlib.Path
) -> None:
  pins = lock_file.read_text().splitlines()
  for package in _download(["=".join(p.split()[:2]) for p in pins], scratch):
    if _pin(package) not in pins:
      sys.exit(f"{package.name} does not have the hash in {lock_file.name}.")
    _output("dpkg-deb", "--extract", package, folder)


def main(command: str, source: str, target: str) -> None:
  action = {"lock": lock, "install": install}[command]
  with tempfile.TemporaryDirectory() as scratch:
    try:
      action(*map(pathlib.Path, (source, target, scratch)))
    except FileNotFoundError as error:
      sys.exit(f"Debian's packages need apt-get and dpkg-deb: {error}")
    except subprocess.CalledProcessError:
      sys.exit(
        "apt failed. Sid keeps only its newest version of a package: if the "
        "locked one is gone, run tools/update_locks."
      )


if __name__ == "__main__":
  main(*sys.argv[1:])
