"""`python -m jax_ext check`."""

import sys

from ._src.check import command

if __name__ == "__main__":
  sys.exit(command.main())
