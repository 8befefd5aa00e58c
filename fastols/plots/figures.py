"""New figures, in one style."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

from fastols.errors import FastOLSError

# Users' names are never read as mathematics.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextlib.contextmanager
def new_figure(
    title: str, layout: Any, size: tuple[float, float], ax: Any = None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give a figure and its axes, named as in the rows of `layout`; or those of `ax`, if given."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise FastOLSError(
            "Plots need Matplotlib. Install it with: pip install matplotlib"
        ) from error
    with pyplot.rc_context(_STYLE):
        if ax is not None:
            yield ax.figure, {layout[0][0]: ax}
            return
        figure, axes = pyplot.subplot_mosaic(layout, figsize=size, layout="constrained")
        figure.suptitle(textwrap.fill(title, 80), fontsize="medium")
        try:
            yield figure, axes
        except FastOLSError:
            pyplot.close(figure)
            raise
