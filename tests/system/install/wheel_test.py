"""The wheel that //jaxlib_ext:wheel builds."""

import base64
import csv
import email
import hashlib
import os
import pathlib
import sys
import zipfile

import jax_ext
from tests.helpers import fresh_python
from tests.helpers import test_util
from tests.system.install import elf

# The parts of glibc that PEP 600 lets a wheel link to.
_GLIBC = {
  "ld-linux-x86-64.so.2",
  "libc.so.6",
  "libdl.so.2",
  "libm.so.6",
  "libpthread.so.0",
  "librt.so.1",
}
_INFO = f"jax_ext-{jax_ext.__version__}.dist-info"


class WheelTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    if "WHEEL" not in os.environ:
      self.skipTest("Bazel provides the wheel.")
    self.path = pathlib.Path(os.environ["WHEEL"])
    self.wheel = self.enter_context(zipfile.ZipFile(self.path))
    self.names = self.wheel.namelist()

  def headers(self, name):
    return email.message_from_bytes(self.wheel.read(f"{_INFO}/{name}"))

  def test_is_tagged_for_this_python(self):
    abi = "cp{}{}".format(*sys.version_info)
    tag = f"{abi}-{abi}-manylinux_2_28_x86_64"
    self.assertEqual(self.path.name, f"jax_ext-{jax_ext.__version__}-{tag}.whl")
    self.assertEqual(self.headers("WHEEL")["Tag"], tag)
    self.assertEqual(self.headers("WHEEL")["Root-Is-Purelib"], "false")

  def test_holds_both_packages_and_nothing_else(self):
    tops = {name.split("/")[0] for name in self.names}
    self.assertEqual(tops, {"jax_ext", "jaxlib_ext", _INFO})
    wanted = ["jax_ext/py.typed", "jaxlib_ext/cpu/_cpu.so"]
    self.assertContainsSubset(wanted, self.names)
    for name in self.names:
      if name.endswith(".py"):
        parent = pathlib.PurePosixPath(name).with_name("__init__.py")
        self.assertIn(str(parent), self.names)

  def test_native_code_needs_only_glibc_2_28(self):
    for name in filter(lambda name: name.endswith(".so"), self.names):
      needs = elf.needs(self.wheel.read(name))
      self.assertIn("libc.so.6", needs.libraries, name)
      self.assertContainsSubset(needs.libraries, _GLIBC, name)
      self.assertEmpty(needs.search_paths, name)
      self.assertNotEmpty(needs.symbol_versions, name)
      for version in needs.symbol_versions:
        self.assertStartsWith(version, "GLIBC_2.", name)
        self.assertLessEqual(int(version.split(".")[1]), 28, name)

  def test_record_lists_every_file(self):
    record = f"{_INFO}/RECORD"
    expected = [[record, "", ""]]
    for name in set(self.names) - {record}:
      data = self.wheel.read(name)
      digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()
      expected.append([name, f"sha256={digest.rstrip('=')}", str(len(data))])
    rows = csv.reader(self.wheel.read(record).decode().splitlines())
    self.assertCountEqual(rows, expected)

  def test_only_jax_llvmlite_and_numpy_are_required(self):
    metadata = self.headers("METADATA")
    required = [
      requirement.split(";")[0]
      for requirement in metadata.get_all("Requires-Dist")
      if "extra" not in requirement
    ]
    self.assertEqual(required, ["jax>=0.10.2", "llvmlite>=0.45", "numpy"])
    extras = metadata.get_all("Provides-Extra")
    self.assertContainsSubset(["equinox", "flax", "onnx"], extras)

  def test_trains_natively_when_unpacked(self):
    folder = self.create_tempdir().full_path
    self.wheel.extractall(folder)
    result = fresh_python.probe(folder)
    self.assertStartsWith(result["file"], folder)
    self.assertEqual(result["implementations"], ["cpu"])
    self.assertEqual(result["scan"], "cpu")
    self.assertEmpty(result["warnings"])
    self.assertLess(result["losses"][-1], result["losses"][0] / 2)


if __name__ == "__main__":
  test_util.main()
