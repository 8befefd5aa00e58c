"""The rows and tables of the page."""

from typing import NamedTuple


class Target(NamedTuple):
    case: str
    against: str = ""  # how a rival's name begins. The fastest such rival counts
    least_speedup: float = 0
    most_slowdown: float | None = None

    def is_against(self, rival):
        return rival.startswith(self.against)


class Figures(NamedTuple):
    """A table of figures other than times."""

    heading: str
    cases: list[str]
    columns: dict[str, str]  # the format of each
    most: dict[str, float]  # the targets, by column
