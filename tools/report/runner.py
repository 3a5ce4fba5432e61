"""Runs jobs in processes of their own until a deadline, whatever those do."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

from tools.report import journal
from tools.report import plugin
from tools.report.jobs import Job

_POLL_SECONDS = 0.05
# A process takes seconds to start, so it needs this many tests to be worth it.
_TESTS_PER_PROCESS = 8
# Importing a file's modules and a benchmark get this many times a test's limit.
_LONG = 3
# pytest's status if conftest.py cannot be imported, before the plugin starts.
_USAGE_ERROR = 4


@dataclasses.dataclass
class _Process:
  """A running job, or one of the processes that share its tests."""

  job: Job
  popen: subprocess.Popen[bytes]
  log: pathlib.Path
  # When the current test began or, without one, the process.
  since: float = dataclasses.field(default_factory=time.monotonic)
  test: str = ""
  left: int | None = None

  def refresh(self) -> None:
    with contextlib.suppress(FileNotFoundError):
      test, self.left = json.loads(self.log.with_suffix(".json").read_text())
      if test != self.test:
        self.test, self.since = test, time.monotonic()

  def stop(self) -> None:
    with contextlib.suppress(ProcessLookupError):
      # The group includes any peer that the process started.
      os.killpg(self.popen.pid, signal.SIGKILL)
    # A process that is stuck in the driver may never end.
    with contextlib.suppress(subprocess.TimeoutExpired):
      self.popen.wait(0.5)


@dataclasses.dataclass
class Runner:
  """One part of a report.

  Attributes:
    folder: Where the jobs run. It is empty of earlier parts' claims.
    file: The journal.
    patience: The seconds after which a test has hung.
  """

  folder: pathlib.Path
  file: pathlib.Path
  env: Mapping[str, str]
  workers: int
  patience: float

  def __post_init__(self) -> None:
    self._running: list[_Process] = []
    self._numbers = itertools.count()
    self._claims = self.folder / "claims"
    self._claims.mkdir()
    earlier = journal.read(self.file)
    for result in earlier:
      if result.test:
        plugin.claim_of(self._claims, result.test).touch()
    self._before = len(earlier)
    self._closed = journal.finished(earlier)

  def _start(self, job: Job) -> None:
    log = self.folder / f"process{next(self._numbers)}.log"
    settings = job.name, self.file, self._claims, log.with_suffix(".json")
    pytest = ["pytest", "-q", "--tb=short", "-p", plugin.__name__, job.name]
    with open(log, "wb") as output:
      popen = subprocess.Popen(
        [sys.executable, "-u", "-m", *(job.module or pytest)],
        cwd=self.folder,
        env={
          **self.env,
          **job.env,
          plugin.SETTINGS: json.dumps(settings, default=str),
        },
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
      )
    self._running.append(_Process(job, popen, log))

  def _fill(self, jobs: Sequence[Job]) -> None:
    left = [job for job in jobs if job.name not in self._closed]
    if left and left[0].module and not self._running:
      self._start(left[0])
    files = list(itertools.takewhile(lambda job: not job.module, left))
    # A second process for a file repeats its imports and its compilations, so
    # every file gets a first one before that.
    for may_share, job in itertools.product((False, True), files):
      own = [x for x in self._running if x.job is job]
      counts = [x.left for x in own if x.left is not None and may_share]
      wanted = min(counts, default=0) // _TESTS_PER_PROCESS
      room = self.workers - len(self._running)
      for _ in range(min(max(wanted, 1) - len(own), room)):
        self._start(job)

  def _end(self, process: _Process, hung: bool) -> None:
    """Notes what a process that has stopped could not."""
    name, status = process.job.name, process.popen.returncode
    results = journal.read(self.file)[self._before :]
    noted = {result.test for result in results if result.job == name}
    fault = journal.HUNG if hung else journal.CRASHED
    output = process.log.read_text(errors="replace")
    if process.job.module and not hung and status >= 0:
      verdict = journal.FAILED if status else journal.PASSED
    elif status == _USAGE_ERROR and (reason := plugin.missing_package(output)):
      verdict, output = journal.NOT_RUN, reason
    elif process.job.module or process.test or process.left is None:
      verdict = fault
    elif any(x.job is process.job for x in self._running):
      return
    else:
      verdict, output = journal.COMPLETE, ""
    if process.test not in noted:
      seconds = time.monotonic() - process.since
      result = journal.Result(name, process.test, verdict, seconds, output)
      journal.append(self.file, result)
    if not process.test:
      self._closed.add(name)
      print(f"Finished {name}", flush=True)

  def _reap(self) -> None:
    for process in list(self._running):
      has_ended = process.popen.poll() is not None
      process.refresh()
      limit = self.patience * (1 if process.test else _LONG)
      if has_ended or time.monotonic() - process.since > limit:
        process.stop()
        self._running.remove(process)
        self._end(process, hung=not has_ended)

  def run(
    self, jobs: Sequence[Job], deadline: float, on_result: Callable[[], None]
  ) -> None:
    """Runs what is left of `jobs`. What the deadline stops leaves no result."""
    size = 0
    try:
      while time.monotonic() < deadline:
        self._reap()
        self._fill(jobs)
        if size != (size := self.file.stat().st_size):
          on_result()
        if not self._running:
          return
        time.sleep(_POLL_SECONDS)
    finally:
      for process in self._running:
        process.stop()
