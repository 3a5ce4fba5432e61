"""Lets plain pytest run the tests, against an installed wheel if any."""

import os
import pathlib
import sys

from absl import flags

# The checkout's jaxlib_ext has no native code, so it must not hide the wheel's,
# here or in the interpreters that tests start.
_ROOT = pathlib.Path(__file__).resolve().parents[1]
sys.path[:] = [p for p in sys.path if pathlib.Path(p).resolve() != _ROOT]
sys.path.append(str(_ROOT))
os.environ["PYTHONSAFEPATH"] = "1"

flags.FLAGS.mark_as_parsed()  # absltest's temporary folders read a flag.

from tests.helpers import test_util  # noqa: E402, F401 - Sets the number of devices.
