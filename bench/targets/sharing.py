"""Models that share their work: rolling windows, many targets and scans."""

from typing import NamedTuple

from bench.targets.layout import Target
from bench.workloads import Shape

PLACE = 40


class Roll(NamedTuple):
    shape: Shape
    window: int | str | None
    layout: str = ""

    def __str__(self):
        return f"rolling {self.shape}, window {self.window}{self.layout}"


LONG_SERIES = Roll(Shape(1, 1_000_000, 5), 252)
PANEL = Roll(Shape(2_000, 2_500, 5), 252)
DAILY = Roll(Shape(500, 2_600, 3), 250)
ROLLING_RESULTS = {f"{DAILY}, with {name}": name for name in ("residuals", "statistics")}
ROLLS = {
    DAILY: 20,
    LONG_SERIES: 8,
    PANEL: 0,
    # Not tuned to.
    PANEL._replace(layout=", by date"): 0,
    Roll(Shape(1, 700_000, 1), 20): 0,
    Roll(Shape(30, 9_000, 14), 3_000): 0,
    LONG_SERIES._replace(layout=", nearly collinear"): 0,
}


class Wide(NamedTuple):
    rows: int
    shared: int  # predictors, or controls
    columns: int  # targets, or candidates
    interface: str = "arrays"

    def __str__(self):
        return f"{self.rows:,} × {self.shared} with {self.columns:,}, from {self.interface}"


MANY_TARGETS = {
    Wide(1_000, 10, 20_000): 1.5,
    Wide(1_000, 10, 20_000, "Arrow"): 0,
    Wide(1_000, 10, 20_000, "pandas"): 0,
    Wide(1_000, 10, 20_000, "Parquet"): 0,
    Wide(70_000, 3, 300): 0,
    Wide(2_500, 45, 6_000): 0,
}
SCANS = {
    Wide(2_000, 5, 20_000): 2,
    Wide(2_000, 5, 20_000, "Arrow"): 0,
    Wide(300, 0, 150_000): 0,
    Wide(40_000, 22, 900): 0,
}


SECTIONS = {
    "Rolling windows, many targets and scans": [
        *(Target(str(roll), "", least) for roll, least in ROLLS.items()),
        *(Target(f"{roll}, with errors", "", 100) for roll in (LONG_SERIES, PANEL)),
        *(Target(case, "the fit alone", 0, 2) for case in ROLLING_RESULTS),
        *(Target(f"targets, {case}", "", least) for case, least in MANY_TARGETS.items()),
        *(Target(f"scan, {case}", "", least) for case, least in SCANS.items()),
    ],
}
WORK = {
    **{
        f"{kind}, {wide}": (
            8 * wide.rows * wide.columns,
            wide.rows * wide.columns * (wide.shared + 2),
        )
        for kind, cases in (("targets", MANY_TARGETS), ("scan", SCANS))
        for wide in cases
    },
    **{
        str(roll): (24 * groups * rows * (p + 1), groups * rows * (p + 2) ** 3 / 2)
        for roll in ROLLS
        for groups, rows, p in [roll.shape]
    },
}
CHARTED = {
    str(LONG_SERIES): "a million rolling windows",
    f"targets, {Wide(1_000, 10, 20_000)}": "20,000 targets",
    f"scan, {Wide(2_000, 5, 20_000)}": "a scan of 20,000",
}
QUICK = set(CHARTED)
