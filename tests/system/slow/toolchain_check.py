"""Sets the toolchain up from nothing, as an ordinary user who meets mishaps."""

import os
import pwd
import shutil
import signal
import subprocess
import time

from tests.system.slow import support
from tools.toolchain import environments

_PATIENCE_SECONDS = 900


class ToolchainCheck(support.TestCase):
  def setUp(self):
    super().setUp()
    self.home = self.scratch / "home"
    self.home.mkdir()
    self.cache = self.home / ".cache/jax_ext"
    # A copy, because root's own Python may be where nobody else can read it.
    self.python = self.scratch / "python/bin/python"
    shutil.copytree(
      environments.conda("python3.11"), self.python.parents[1], symlinks=True
    )
    user = pwd.getpwuid(os.getuid())
    self.identity = {}
    if user.pw_uid == 0:
      user = pwd.getpwnam("nobody")
      self.identity = dict(user=user.pw_uid, group=user.pw_gid, extra_groups=[])
      self.call("chown", "-hR", user.pw_name, self.scratch)
    unset = ("JAX_EXT_CACHE", "XDG_CACHE_HOME")
    self.env = {k: v for k, v in support.ENV.items() if k not in unset}
    self.env |= {"HOME": str(self.home), "USER": user.pw_name}

  def start(self, name, *args):
    """Starts tools/bazel. Returns the process and a reader of its output."""
    log = self.scratch / f"{name}.log"
    with log.open("w") as stream:
      process = subprocess.Popen(
        [self.python, "tools/bazel", "--batch", *args],
        cwd=self.checkout,
        env=self.env,
        stdout=stream,
        stderr=stream,
        start_new_session=True,
        # A shell's background jobs would otherwise ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **self.identity,
      )
    self.addCleanup(self.stop, process, signal.SIGKILL)
    return process, log.read_text

  def stop(self, process, signal_number):
    if process.poll() is None:
      os.killpg(process.pid, signal_number)
    process.wait(_PATIENCE_SECONDS)

  def wait_until(self, condition, process, output):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
      self.assertIsNone(process.poll(), output())
      self.assertLess(time.monotonic(), deadline, output())
      time.sleep(0.05)

  def test_set_up_survives_interruptions_and_a_second_process(self):
    # Ctrl-C while downloading.
    process, output = self.start("interrupted", "version")
    unpacking = lambda: any(self.cache.glob("downloads/pkgs/*/*"))
    self.wait_until(unpacking, process, output)
    self.stop(process, signal.SIGINT)
    self.assertIn("Installing third_party/conda/base.lock", output())
    self.assertRegex(output(), r"Downloading and unpacking \d+ MB")
    self.assertIn("Run the same command to resume", output())
    self.assertNotIn("Traceback", output())

    # Killed with the environment half written.
    process, output = self.start("killed", "version")
    linking = lambda: any(self.cache.glob("conda-base-*/bin/*"))
    self.wait_until(linking, process, output)
    self.stop(process, signal.SIGKILL)
    self.assertFalse(any(self.cache.glob("conda-base-*/.done")))

    # Two at once: one installs, and the other waits for it.
    runs = [self.start(name, "version") for name in ("first", "second")]
    for process, output in runs:
      self.assertEqual(process.wait(_PATIENCE_SECONDS), 0, output())
      self.assertIn("Build label", output())
    both = "".join(output() for _, output in runs)
    self.assertEqual(both.count("Installed base.lock"), 1, both)
    self.assertEqual(both.count("Waiting for another process"), 1, both)

    process, output = self.start("test", "test", "//tests/cc:memory_test")
    self.assertEqual(process.wait(_PATIENCE_SECONDS), 0, output())
    self.assertNotIn("base.lock", output())
