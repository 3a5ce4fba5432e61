"""A pytest plugin with which several processes share the tests of one file.

A process claims a test by creating a file, and notes the result in the journal
at once. So a crash or a hang costs that test alone.
"""

import hashlib
import json
import os
import pathlib
import re
import time
from typing import Any

from tools.report import journal

SETTINGS = "JAX_EXT_REPORT"


def claim_of(claims: pathlib.Path, test: str) -> pathlib.Path:
  return claims / hashlib.sha256(test.encode()).hexdigest()


def missing_package(output: str) -> str | None:
  """Returns why a file cannot run, if `output` names a missing package."""
  missing = re.search(r"No module named '(?!jax_ext)(\w+)", output)
  return f"it needs {missing[1]}" if missing else None


class _Worker:
  """The hooks of one process."""

  def __init__(self, job: str, file: str, claims: str, status: str) -> None:
    self._job, self._file = job, pathlib.Path(file)
    self._claims, self._status = pathlib.Path(claims), pathlib.Path(status)
    self._reports: list[Any] = []

  def _say(self, test: str, left: int) -> None:
    """Tells the parent what is running, and how many tests come after it."""
    fresh = self._status.with_suffix(".new")
    fresh.write_text(json.dumps([test, left]))
    fresh.replace(self._status)

  def _note(self, *fields: Any) -> None:
    journal.append(self._file, journal.Result(self._job, *fields))

  def pytest_collectreport(self, report: Any) -> None:
    if report.failed:
      text = report.longreprtext
      if reason := missing_package(text):
        self._note("", journal.NOT_RUN, 0, reason)
      else:
        self._note("", journal.FAILED, 0, text)

  def pytest_runtest_logreport(self, report: Any) -> None:
    self._reports.append(report)

  def pytest_runtestloop(self, session: Any) -> bool:
    for n, item in enumerate(session.items, 1):
      try:
        claim_of(self._claims, item.nodeid).touch(exist_ok=False)
      except FileExistsError:
        continue
      self._say(item.nodeid, len(session.items) - n)
      start, self._reports = time.monotonic(), []
      item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
      failures = [r.longreprtext for r in self._reports if r.failed]
      skipped = any(r.skipped for r in self._reports)
      verdict = journal.SKIPPED if skipped else journal.PASSED
      self._note(
        item.nodeid,
        journal.FAILED if failures else verdict,
        time.monotonic() - start,
        "\n".join(failures),
      )
    self._say("", 0)
    return True


def pytest_configure(config: Any) -> None:
  config.pluginmanager.register(_Worker(*json.loads(os.environ[SETTINGS])))
