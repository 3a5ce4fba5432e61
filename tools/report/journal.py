"""The results so far: a file of JSON lines, and the report made of it."""

import collections
from collections.abc import Sequence
import json
import pathlib
from typing import NamedTuple

PASSED, SKIPPED, NOT_RUN = "passed", "skipped", "not run"
FAILED, CRASHED, HUNG = "FAILED", "CRASHED", "HUNG"
FAULTS = (FAILED, CRASHED, HUNG)
# Not a result: the job has nothing more to give.
COMPLETE = "complete"

# The end of a longer output says the most.
_MAX_OUTPUT = 6000
_MAX_FAULTS_SHOWN = 5


class Result(NamedTuple):
  """What became of one test of a job or, if `test` is empty, of the job."""

  job: str
  test: str
  verdict: str
  seconds: float = 0
  output: str = ""


def append(path: pathlib.Path, result: Result) -> None:
  """Adds a line in one write, so that several processes may share the file."""
  text, half = result.output, _MAX_OUTPUT // 2
  if len(text) > _MAX_OUTPUT:  # A crash names its cause first, an error last.
    text = f"{text[:half]}\n[...]\n{text[-half:]}"
  line = json.dumps(result._replace(output=text))
  with open(path, "ab", buffering=0) as file:
    file.write(f"{line}\n".encode())


def read(path: pathlib.Path) -> list[Result]:
  *lines, _ = path.read_text().split("\n")  # The last may be under way.
  return [Result(*json.loads(line)) for line in lines]


def finished(results: Sequence[Result]) -> set[str]:
  """Returns the jobs that need not run again."""
  return {r.job for r in results if not r.test and r.verdict != NOT_RUN}


def markdown(title: str, jobs: Sequence[str], results: Sequence[Result]) -> str:
  done, details = finished(results), []
  lines = [f"# {title}", "", "| Job | Result | Seconds |", "|---|---|---|"]
  for job in jobs:
    # A test's last result stands.
    own = {r.test: r for r in results if r.job == job}.values()
    counts = collections.Counter(r.verdict for r in own if r.test)
    parts = [f"{count} {verdict}" for verdict, count in counts.items()]
    for r in own:
      if not r.test and r.verdict != COMPLETE:
        parts.append(r.verdict + f": {r.output}" * (r.verdict == NOT_RUN))
    if job not in done and not any(r.verdict == NOT_RUN for r in own):
      parts.append("unfinished")
    seconds = sum(r.seconds for r in own)
    lines.append(f"| {job} | {', '.join(parts)} | {seconds:.0f} |")
    shown = [r for r in own if r.output and r.verdict != NOT_RUN]
    for n, r in enumerate(shown):
      details += ["", f"## {r.test or r.job}: {r.verdict}"]
      if n < _MAX_FAULTS_SHOWN:
        details += ["", "```", r.output.strip(), "```"]
  return "\n".join(lines + details) + "\n"
