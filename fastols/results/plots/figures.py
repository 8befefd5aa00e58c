"""New figures, in one style."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

from fastols.errors import FastOLSError, missing_extra

# Users' names are never read as mathematics.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def load_pyplot() -> Any:
    """Import Matplotlib, or say how to install it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise missing_extra("Plots need Matplotlib", "plot", "matplotlib") from error
    return pyplot


@contextlib.contextmanager
def new_figure(
    title: str, layout: Any, size: tuple[float, float], ax: Any = None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give a figure and its axes, named as in the rows of `layout`; or those of `ax`, if given."""
    pyplot = load_pyplot()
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


@contextlib.contextmanager
def panels(title: str, count: int, is_wide: bool, ax: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Give a figure with some axes: one above another if they are wide, and else two abreast."""
    across = 1 if is_wide or count == 1 else 2
    names = [*map(str, range(count)), *["."] * (-count % across)]
    layout = [names[first : first + across] for first in range(0, len(names), across)]
    size = (10, 0.5 + len(layout) * (2.8 if is_wide else 4.5)) if count > 1 else (8, 5)
    with new_figure(title, layout, size, ax) as (figure, axes):
        yield figure, [axes[name] for name in names[:count]]
