"""The test doubles refuse whatever the real cuDNN and MIOpen refuse."""

import json
import re

from tests.system.slow import support
from tools.toolchain import environments

_CUDNN_NOT_SUPPORTED = 3000
# What MIOpen links to, and its descriptor calls never reach.
_GPU_LIBRARIES = ("librocblas.so.4", "libamdhip64.so.6", "libroctx64.so.4")


class VendorsCheck(support.TestCase):
  def setUp(self):
    super().setUp()
    self.tools = environments.conda("base") / "bin"

  def probe(self, *args, loader=(), env=None):
    script = self.checkout / "tests/system/slow/descriptor_probe.py"
    command = *loader, (self.tools / "python").resolve(), script, *args
    return json.loads(self.call(*command, env=env).stdout)

  def double(self, name):
    path = f"tests/rnn/backends/doubles/lib{name}_double.so"
    bazel = self.checkout / "tools/bazel"
    self.addCleanup(self.call, bazel, "clean", "--expunge", cwd=self.checkout)
    self.call(bazel, "build", support.DISK_CACHE, path, cwd=self.checkout)
    return self.checkout / "bazel-bin" / path

  def test_cudnn(self):
    double = self.double("cudnn")
    for release in "oldest", "newest":
      folder = environments.pypi(f"cudnn_{release}") / "nvidia/cudnn/lib"
      env = {"LD_LIBRARY_PATH": str(folder)}
      real = self.probe("cudnn", folder / "libcudnn.so.9", env=env)
      ours = self.probe("cudnn", double, release)
      self.assertIn(_CUDNN_NOT_SUPPORTED, real.values())
      for call, status in real.items():
        self.assertEqual(bool(ours[call]), bool(status), (release, call))
        # The adapter tries something else after that status alone.
        if ours[call] == _CUDNN_NOT_SUPPORTED:
          self.assertEqual(status, _CUDNN_NOT_SUPPORTED, (release, call))

  def stand_ins(self, library):
    """Returns a folder of GPU libraries whose functions all trap."""
    tool = lambda name: self.tools / f"x86_64-conda-linux-gnu-{name}"
    symbols = self.call(tool("nm"), "-D", "--undefined-only", library).stdout
    names = re.findall(r" ((?:hip|roc)\w+)", symbols)
    source = self.scratch / "traps.c"
    for name in _GPU_LIBRARIES:
      source.write_text(
        "".join(f"void {x}(void) {{ __builtin_trap(); }}\n" for x in names)
      )
      self.call(tool("gcc"), "-shared", "-fPIC", source, "-o", name)
      names = []  # The others' symbols have versions, so they must hold none.
    return self.scratch

  def test_miopen(self):
    folder = environments.debian("miopen") / "usr/lib/x86_64-linux-gnu"
    library = folder / "libMIOpen.so.1"
    # Debian sid's libraries need its own glibc.
    path = f"{folder}:{self.stand_ins(library)}"
    loader = folder / "ld-linux-x86-64.so.2", "--library-path", path
    real = self.probe("miopen", library, loader=loader)
    ours = self.probe("miopen", self.double("miopen"))
    self.assertTrue(any(real.values()))
    for call, status in real.items():
      self.assertTrue(ours[call] or not status, call)
