"""Writes the measured parts of the two pages, and the chart, from saved runs.

Usage: python -m bench.page [RUN.json ...]
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import results
from bench.markdown import figure, table
from bench.targets import CASES, CHARTED, FIGURES, SECTIONS, WORK, Target

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- scripts/bench writes all that follows. -->\n"
HEADER = [
    "Work",
    "fastols, ms",
    "statsmodels, ms",
    "Against",
    "Its ms",
    "Speed-up",
    "Target",
    "Digits",
    "MiB, ours / its",
    "Over the limit",
]


class Row(NamedTuple):
    target: Target
    label: str
    seconds: float
    info: dict  # the case's `extra_info`
    rival: str

    @property
    def theirs(self):
        return self.info["rivals"][self.rival]

    @property
    def speedup(self):
        return self.theirs["seconds"] / self.seconds

    @property
    def is_met(self):
        most = self.target.most_slowdown
        return self.speedup >= (1 / most if most else self.target.least_speedup)


def version_mark(info, run):
    return f" (measured on {info['version']})" * (info["version"] != run["fastols"])


def rows_of(targets, run):
    """Give a row for each target that was measured, with those of one case together."""
    entries = results.by_case(run)
    for case in dict.fromkeys(target.case for target in targets if target.case in entries):
        info, seconds = entries[case]["extra_info"], entries[case]["stats"]["median"]
        for target in (target for target in targets if target.case == case):
            if names := list(filter(target.is_against, info["rivals"])):
                fastest = min(names, key=lambda name: info["rivals"][name]["seconds"])
                yield Row(target, case + version_mark(info, run), seconds, info, fastest)


def cells(row, rows, limits):
    """Give a row's cells. What belongs to the whole case stands only in the case's first row."""
    target, info = row.target, row.info
    siblings = [other for other in rows if other.target.case == target.case]
    is_first, shown = row is siblings[0], {other.rival for other in siblings}
    statsmodels = [
        figure(1e3 * rival["seconds"])
        for name, rival in info["rivals"].items()
        if name.startswith("statsmodels") and name not in shown
    ]
    wanted = (
        f"within {target.most_slowdown}x"
        if target.most_slowdown
        else f"{target.least_speedup}x" * (target.least_speedup > 0)
    )
    memory = [info["memory"], row.theirs["memory"]]
    our_size, their_size = ("?" if size is None else f"{size / 2**20:,.0f}" for size in memory)
    floor = max(np.divide(WORK[target.case], limits)) if target.case in WORK else None
    digits = "" if info["gap"] is None else f"{-np.log10(max(info['gap'], 1e-16)):.0f}"
    return [
        row.label if is_first else "the same",
        figure(1e3 * row.seconds) * is_first,
        "".join(statsmodels) * is_first,
        row.rival,
        figure(1e3 * row.theirs["seconds"]),
        figure(row.speedup),
        wanted + " **missed**" * (not row.is_met),
        digits * is_first,
        f"{our_size if is_first else '...'} / {their_size}"
        * any((size or 0) > 2**20 for size in memory),
        f"{row.seconds / floor:.1f}x" if floor and is_first else "",
    ]


def figure_rows(layout, run):
    """Give each measured case of a table of figures: its label, its figures, and if it missed."""
    entries = results.by_case(run)
    for case in (case for case in layout.cases if case in entries):
        info = entries[case]["extra_info"]
        is_missed = any(info["figures"][name] > most for name, most in layout.most.items())
        yield case + version_mark(info, run), info["figures"], is_missed


def full_tables(run):
    parts = []
    for title, targets in SECTIONS.items():
        if rows := list(rows_of(targets, run)):
            rows = sorted(rows, key=lambda row: row.speedup) if title == "Real data" else rows
            lines = [cells(row, rows, run["limits"]) for row in rows]
            parts += [f"## {title}\n", table(HEADER, lines)]
    for title, layout in FIGURES.items():
        lines = [
            [
                label + " **missed**" * is_missed,
                *(form.format(figures[name]) for name, form in layout.columns.items()),
            ]
            for label, figures, is_missed in figure_rows(layout, run)
        ]
        if lines:
            parts += [f"## {title}\n", table([layout.heading, *layout.columns], lines)]
    return "\n".join(parts)


def _link(title):
    anchor = "".join(char for char in title.lower() if char.isalnum() or char in " -")
    return f"[{title}](benchmarks.md#{anchor.replace(' ', '-')})"


def _shortfall(row):
    if not row.is_met:
        is_ahead = row.speedup >= 1
        return "faster, but short of its target" if is_ahead else "slower than its target allows"
    if row.speedup >= 1 or row.target.most_slowdown:
        return None
    return "slower" if row.speedup >= 0.5 else "over twice as slow"


def losses(run):
    """Name each loss. Its figures are in the table that it links to."""
    alike = defaultdict(list)
    for title, targets in SECTIONS.items():
        for row in rows_of(targets, run):
            if shortfall := _shortfall(row):
                alike[row.rival, shortfall, _link(title)].append(row.label)
    for title, layout in FIGURES.items():
        for label, _, is_missed in figure_rows(layout, run):
            if is_missed:
                alike["", "short of its target", _link(title)].append(label)
    lines = [["<br>".join(labels), *rest] for rest, labels in alike.items()]
    header = ["Work", "Against", "fastols is", "Figures"]
    return "## Where fastols loses, or misses a target\n\n" + table(header, lines, len(header))


def machine(run):
    info, (reading, multiplying) = run["machine_info"], run["limits"]
    versions = ", ".join(f"{name} {version}" for name, version in info["versions"].items())
    return (
        f"## The machine\n\n{info['cores']} cores of an {info['processor']}, which read "
        f"{reading / 1e9:.0f} GB and do {multiplying / 1e9:.0f} billion multiply-adds a second. "
        f"OpenBLAS uses its {info['blas']} kernel.\nfastols {run['fastols']}, {versions}.\n"
    )


def draw_chart(run, path):
    from matplotlib.figure import Figure

    rows = [row for targets in SECTIONS.values() for row in rows_of(targets, run)]
    shown = {
        name: min(found, key=lambda row: row.speedup)
        for case, name in CHARTED.items()
        if (found := [row for row in rows if row.target.case == case])
    }
    speedups = [row.speedup for row in shown.values()]
    labels = [
        f"{figure(row.speedup)}x {row.rival}{version_mark(row.info, run)}" for row in shown.values()
    ]
    chart = Figure(figsize=(9, 0.3 * len(shown) + 1), layout="constrained")
    axes = chart.subplots()
    bars = axes.barh(list(shown), np.subtract(speedups, 1), left=1, color="#3b6ea5")
    axes.bar_label(bars, labels, padding=3, fontsize="small")
    axes.set(
        xscale="log",
        xlim=(min([1, *speedups]), 8 * max([1, *speedups])),
        xlabel="Times as fast as the fastest peer",
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=90)


def publish(paths, saved=results.SAVED, docs=DOCS):
    """Join runs to the saved results, and rewrite the pages. Say which cases lack figures."""
    run = results.join([results.read(path) for path in (saved, *paths)])
    measured = {
        "performance.md": losses(run),
        "benchmarks.md": f"{machine(run)}\n{full_tables(run)}",
    }
    results.write(run, saved)
    for name, text in measured.items():
        introduction = (docs / name).read_text("utf-8").partition(MARK)[0]
        (docs / name).write_text(f"{introduction}{MARK}\n{text}", "utf-8")
    draw_chart(run, docs / "speed.png")
    missing = sorted(CASES - set(results.by_case(run)))
    return "Rewrote the pages." + f" Never measured: {'; '.join(missing)}." * bool(missing)


if __name__ == "__main__":
    try:
        print(publish(sys.argv[1:]))
    except (results.ResultsError, OSError) as error:
        sys.exit(str(error))
