"""What importing the package does, with and without its native parts."""

import functools
import pathlib

from absl.testing import parameterized

from tests.helpers import fresh_python
from tests.helpers import test_util

_IMPORT_EVERYTHING = """
import pkgutil, sys
import jax, jax_ext
for module in pkgutil.iter_modules(jax_ext.__path__):
  # The Hopper helpers refuse an older JAX.
  try:
    if module.name != "__main__":
      getattr(jax_ext, module.name)
  except ImportError:
    assert module.name in ("hopper", "wgmma"), module.name
jax_ext.scan
heavy = {"equinox", "flax", "keras", "llvmlite", "onnx", "torch"}
print(sorted(heavy & set(sys.modules)))
# This is refused once a back end has started.
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count())
"""

_native_run = functools.cache(fresh_python.probe)


class ImportTest(test_util.TestCase):
  def test_starts_no_back_end_and_loads_no_optional_library(self):
    output = fresh_python.run("-W", "error", "-c", _IMPORT_EVERYTHING)
    self.assertEqual(output.split(), ["[]", "3"])

  @parameterized.named_parameters(
    ("missing", None, "No module named 'jaxlib_ext.cpu._cpu'"),
    ("damaged", b"Not a library." * 10, "invalid ELF header"),
  )
  def test_without_the_native_library(self, library, cause):
    folder = pathlib.Path(self.create_tempdir())
    (folder / "jaxlib_ext/cpu").mkdir(parents=True)
    (folder / "jaxlib_ext/__init__.py").touch()
    (folder / "jaxlib_ext/cpu/__init__.py").touch()
    if library:
      (folder / "jaxlib_ext/cpu/_cpu.so").write_bytes(library)
    result, native = fresh_python.probe(folder), _native_run()
    self.assertEqual(native["implementations"], ["cpu"])
    self.assertEqual(result["implementations"], ["xla"])
    self.assertEqual((native["scan"], result["scan"]), ("cpu", "xla"))
    self.assert_close(result["losses"], native["losses"], rtol=1e-4)
    (warning,) = result["warnings"]
    self.assertIn("through XLA", warning)
    self.assertIn(cause, warning)
    self.assertIn("install", warning)
    fresh_python.run("-W", "error", "-c", "import jax_ext", first=[folder])

  def test_without_llvmlite(self):
    folder = pathlib.Path(self.create_tempdir())
    (folder / "llvmlite.py").write_text("raise ImportError('It is hidden.')")
    result = fresh_python.probe(folder)
    self.assertEqual(result["implementations"], ["cpu"])
    self.assertEqual(result["scan"], "xla")
    (warning,) = result["warnings"]
    self.assertRegex(warning, "through XLA.*It is hidden.*install 'llvmlite")


if __name__ == "__main__":
  test_util.main()
