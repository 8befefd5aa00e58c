"""Whether anyone would see a note on standard error."""

import functools
import sys


def is_watched() -> bool:
    """Tell whether this is a notebook, or standard error is a terminal."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@functools.cache
def announce_compiling() -> None:
    """Explain the wait, once."""
    if is_watched():
        print("fastols is compiling for this processor. Later runs skip this.", file=sys.stderr)
