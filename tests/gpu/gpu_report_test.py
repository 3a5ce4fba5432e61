"""tools/gpu_report.py, on a small made-up checkout and wheel."""

import contextlib
import io
import pathlib
import tempfile
from unittest import mock
import zipfile

from tests import test_util
from tools import gpu_report

_BUILD = """
load("//tools:defs.bzl", "jax_ext_test")
py_library(name = "helper", deps = [":a"] + py_deps("jax"))
jax_ext_test(name = "good_test")
jax_ext_test(name = "huge_check", tags = ["manual"])
jax_ext_test(name = "host_test", platforms = ["cpu"])
[jax_ext_test(name = f.removesuffix(".py"), platforms = ["cuda"])
 for f in glob(["*_test.py"], exclude = ["good_test.py", "host_test.py"])]
"""
_FILES = {
  "tests/area/BUILD": _BUILD,
  "tests/area/good_test.py": (
    "import jax_ext, os\n"
    "def test_it():\n"
    "  assert jax_ext.SOURCE == 'wheel'\n"
    "  assert os.environ['JAX_PLATFORMS'] == 'cuda,cpu'\n"
  ),
  "tests/area/bad_test.py": "def test_it(): assert 1 == 2\n",
  "tests/area/host_test.py": "",
  "tools/benchmarks/gpu.py": "print('a table')\n",
  "tools/benchmarks/fused.py": "print('a table')\n",
  "tools/benchmarks/matmul.py": "import time; time.sleep(999)\n",
  "jax_ext/__init__.py": "SOURCE = 'checkout'\n",
  "docs/page.md": "",
  "pyproject.toml": "",
  "README.md": "",
}


class GpuReportTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    self.root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    for name, text in _FILES.items():
      (self.root / name).parent.mkdir(parents=True, exist_ok=True)
      (self.root / name).write_text(text)
    self.wheel = self.root / "made_up.whl"
    with zipfile.ZipFile(self.wheel, "w") as archive:
      archive.writestr("jax_ext/__init__.py", "SOURCE = 'wheel'")
      archive.writestr("jax_ext/__main__.py", "print('all is well')")
      archive.writestr("jaxlib_ext/cuda/__init__.py", "")
    self.enter_context(mock.patch.object(gpu_report, "_ROOT", self.root))
    self.enter_context(contextlib.redirect_stdout(io.StringIO()))

  def report(self, *flags):
    output = self.root / "report.md"
    status = gpu_report.main([str(self.wheel), f"--output={output}", *flags])
    return status, output.read_text()

  def test_it_finds_the_tests_of_a_platform(self):
    found = lambda p: [f.stem for f in gpu_report.tests_for(p, self.root)]
    self.assertEqual(found("cuda"), ["good_test", "bad_test"])
    self.assertEqual(found("rocm"), ["good_test"])

  def test_it_tests_the_wheel_and_reports_failures(self):
    status, text = self.report("--only=_test")
    self.assertEqual(status, 1)
    self.assertRegex(text, r"good_test.py \| passed .* 1 passed")
    self.assertRegex(text, r"(?s)## tests/area/bad_test.py: FAILED.*1 == 2")
    self.assertIn("all is well", text)

  def test_benchmarks_are_in_the_report(self):
    status, text = self.report("--only=benchmarks.gpu")
    self.assertEqual(status, 0)
    self.assertIn("## tools.benchmarks.gpu: passed\n\n```\na table\n", text)

  def test_it_stops_what_overruns(self):
    status, text = self.report("--only=matmul", "--seconds=2")
    self.assertEqual(status, 1)
    self.assertIn("## tools.benchmarks.matmul: OUT OF TIME", text)

  def test_a_file_that_is_no_wheel_is_refused(self):
    with contextlib.redirect_stderr(io.StringIO()) as error:
      self.assertRaises(SystemExit, gpu_report.main, [str(self.root / "x.whl")])
    self.assertIn("x.whl is not a wheel", error.getvalue())


if __name__ == "__main__":
  test_util.main()
