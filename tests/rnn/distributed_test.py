"""Runs the data-parallel example as two processes on loopback."""

import os
import re
import socket
import subprocess
import sys

import numpy as np

from tests.helpers import test_util
from tools.examples import data_parallel


def _free_port():
  with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    return probe.getsockname()[1]


class DistributedTest(test_util.TestCase):
  def start(self, *args):
    process = subprocess.Popen(
      [sys.executable, data_parallel.__file__, "--updates=30", *args],
      env=os.environ | {"JAX_PLATFORMS": "cpu"},
      stdout=subprocess.PIPE,
      text=True,
    )
    self.enter_context(process)
    self.addCleanup(process.kill)
    return process

  def losses(self, process, heading):
    output = process.communicate(timeout=600)[0]
    self.assertEqual(process.returncode, 0, output)
    self.assertIn(heading, output)
    return np.array(re.findall(r"loss (\S+)", output), float)

  def test_two_processes_match_one(self):
    alone = self.losses(self.start(), "1 processes, 1 devices, on cpu")
    self.assertLen(alone, 3)
    self.assertLess(alone[-1], alone[0])
    shared = f"--coordinator=127.0.0.1:{_free_port()}", "--num_processes=2"
    pair = [self.start(*shared, f"--process_id={i}") for i in range(2)]
    for process in pair:
      together = self.losses(process, "2 processes, 2 devices, on cpu")
      self.assert_close(together, alone, rtol=1e-4)


if __name__ == "__main__":
  test_util.main()
