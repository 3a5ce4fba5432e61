"""tools/gpu_report.py, on a small made-up checkout and wheel."""

import contextlib
import io
import os
import pathlib
import shutil
import sys
import tempfile
import time
from unittest import mock
import zipfile

from tests.helpers import test_util
from tools import gpu_report
from tools.report import jobs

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
  "tests/area/bad_test.py": (
    "import ctypes, time\n"
    "def test_wrong(): assert 1 == 2\n"
    "def test_crash(): ctypes.string_at(0)\n"
    "def test_hang(): time.sleep(999)\n"
    "def test_fine(): pass\n"
  ),
  "tests/area/many_test.py": (
    "import os, pytest, time\n"
    "@pytest.mark.parametrize('n', range(40))\n"
    "def test_it(n):\n"
    "  time.sleep(0.1)\n"
    "  print(n, os.getpid(), file=open(os.environ['RUNS'], 'a'))\n"
  ),
  "tests/area/needy_test.py": "import absent\ndef test_it(): pass\n",
  "tests/area/host_test.py": "",
  "tools/benchmarks/gpu.py": "import sys; print('a table', *sys.argv[1:])\n",
  "tools/benchmarks/fused.py": "import os; os.abort()\n",
  "tools/benchmarks/matmul.py": "import time; time.sleep(999)\n",
  "jax_ext/__init__.py": "SOURCE = 'checkout'\n",
  "docs/page.md": "",
  "pyproject.toml": "",
  "CHANGELOG.md": "",
  "README.md": "",
}


class GpuReportTest(test_util.TestCase):
  def setUp(self):
    super().setUp()
    self.root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    for name, text in _FILES.items():
      (self.root / name).parent.mkdir(parents=True, exist_ok=True)
      (self.root / name).write_text(text)
    shutil.copytree(
      pathlib.Path(jobs.__file__).parent, self.root / "tools/report"
    )
    self.runs = self.root / "runs"
    paths = os.pathsep.join(sys.path)
    self.enter_context(
      mock.patch.dict(os.environ, RUNS=str(self.runs), PYTHONPATH=paths)
    )
    self.wheel = self.root / "made_up.whl"
    with zipfile.ZipFile(self.wheel, "w") as archive:
      archive.writestr("jax_ext/__init__.py", "SOURCE = 'wheel'")
      archive.writestr("jax_ext/__main__.py", "print('all is well')")
      archive.writestr("jaxlib_ext/cuda/__init__.py", "")
    self.enter_context(mock.patch.object(gpu_report, "_ROOT", self.root))
    self.enter_context(contextlib.redirect_stdout(io.StringIO()))

  def report(self, only, *flags):
    output = self.root / "report.md"
    flags = *flags, f"--output={output}", f"--only={only}"
    return gpu_report.main([str(self.wheel), *flags]), output.read_text()

  def test_it_finds_the_tests_of_a_platform(self):
    found = lambda p: [f.stem for f in jobs.tests_for(p, self.root)]
    self.assertEqual(found("cuda")[:2], ["good_test", "bad_test"])
    self.assertEqual(found("rocm"), ["good_test"])

  def test_contracts_come_before_timings_and_those_before_the_rest(self):
    (self.root / "tests/area/vendor_contract_test.py").touch()
    (self.root / "tests/area/hardware_test.py").touch()
    names = [job.name for job in jobs.plan("cuda", self.root, None)]
    self.assertRegex(
      " ".join(names),
      "^python.*vendor_.*benchmark scan.*bad_.*hardware_test.py$",
    )

  def test_a_failure_a_crash_or_a_hang_costs_one_test(self):
    status, text = self.report("check|good|bad", "--patience=3")
    self.assertEqual(status, 1)
    self.assertIn("good_test.py | 1 passed |", text)
    self.assertIn("bad_test.py | 1 FAILED, 1 CRASHED, 1 HUNG, 1 passed |", text)
    self.assertRegex(text, r"(?s)test_wrong: FAILED.*1 == 2")
    self.assertRegex(text, r"(?s)test_crash: CRASHED.*Segmentation fault")
    self.assertIn("all is well", text)

  def test_it_goes_on_where_it_stopped_and_shares_a_long_file(self):
    def stop_soon(*args):
      text = real(*args)
      if "passed, unfinished" in text:
        clock.side_effect = lambda: float("inf")
      return text

    real = gpu_report.journal.markdown
    with (
      mock.patch.object(gpu_report.runner, "time", wraps=time) as spy,
      mock.patch.object(gpu_report.journal, "markdown", stop_soon),
    ):
      clock = spy.monotonic
      status, text = self.report("many")
    self.assertEqual(status, 3)
    self.assertRegex(text, r"many_test.py \| \d+ passed, unfinished")
    first = self.runs.read_text().splitlines()
    with mock.patch.object(os, "sched_getaffinity", lambda _: range(2)):
      status, text = self.report("many")
    self.assertEqual(status, 0)
    self.assertIn("many_test.py | 40 passed |", text)
    later = [
      x.split() for x in self.runs.read_text().splitlines()[len(first) :]
    ]
    self.assertNotIn("0", [number for number, _ in later])
    self.assertLen({process for _, process in later}, 2)

  def test_another_wheel_starts_afresh(self):
    self.report("good")
    self.assertIn("good_test.py | 1 passed", self.report("check")[1])
    with zipfile.ZipFile(self.wheel, "a") as archive:
      archive.writestr("jax_ext/new.py", "")
    self.assertIn("good_test.py | unfinished", self.report("check")[1])

  def test_a_package_that_conftest_lacks_is_named(self):
    (self.root / "tests/conftest.py").write_text("import absent")
    status, text = self.report("good")
    self.assertEqual(status, 3)
    self.assertIn("good_test.py | not run: it needs absent |", text)

  def test_a_missing_package_can_come_as_another_wheel(self):
    status, text = self.report("needy")
    self.assertEqual(status, 3)
    self.assertIn("needy_test.py | not run: it needs absent |", text)
    with zipfile.ZipFile(extra := self.root / "absent.whl", "w") as archive:
      archive.writestr("absent.py", "")
    status, text = self.report("needy", str(extra))
    self.assertEqual(status, 0)
    self.assertIn("needy_test.py | 1 passed |", text)

  def test_benchmarks_are_in_the_report(self):
    status, text = self.report("shapes long", "--peer_python=sh")
    self.assertEqual(status, 0)
    table = f"a table --shapes long large --peer_python {shutil.which('sh')}"
    self.assertIn(f"long large: passed\n\n```\n{table}\n", text)

  def test_benchmarks_may_crash_or_hang_too(self):
    status, text = self.report("matmul|fused|long", "--patience=0.7")
    self.assertEqual(status, 1)
    self.assertRegex(text, r"(?s)8192 \| CRASHED.*large \| passed.*mul \| HUNG")

  def test_a_file_that_is_no_wheel_is_refused(self):
    with contextlib.redirect_stderr(io.StringIO()) as error:
      self.assertRaises(SystemExit, gpu_report.main, [str(self.root / "x.whl")])
    self.assertIn("x.whl is not a wheel", error.getvalue())


if __name__ == "__main__":
  test_util.main()
