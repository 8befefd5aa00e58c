"""Whether anyone would see a note on standard error."""

import sys


def is_watched() -> bool:
    """Tell whether this is a notebook, or standard error is a terminal."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
