"""Writes the measured part of docs/performance.md, and its chart."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import threadpoolctl

from bench.measuring import Timing, machine_limits
from bench.targets import CHARTED, SECTIONS, WORK, Target

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- scripts/bench writes all that follows. -->\n"
PACKAGES = (
    "numba numpy pyarrow duckdb statsmodels polars polars-ds scikit-learn scipy "
    "pykdtree pynanoflann distributed"
)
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
    ours: Timing
    rival: str
    theirs: Timing
    statsmodels: Timing | None

    @property
    def speedup(self):
        return self.theirs.seconds / self.ours.seconds

    @property
    def is_met(self):
        most = self.target.most_slowdown
        return self.speedup >= (1 / most if most else self.target.least_speedup)


def rows_of(targets, timings):
    for target in targets:
        found = {key: own for key, own in timings.items() if target.against(target.case, *key)}
        if found and (target.case, "fastols") in timings:
            _, name = best = min(found, key=lambda key: found[key].seconds)
            others = (
                own
                for (case, who), own in timings.items()
                if case == target.case and who.startswith("statsmodels")
            )
            rival = "the plain case" if name == "fastols" else name
            yield Row(
                target, timings[target.case, "fastols"], rival, found[best], next(others, None)
            )


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header, rows, n_text=1):
    sides = ["---"] * n_text + ["--:"] * (len(header) - n_text)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, sides, *rows]) + "\n"


def cells(row, limits):
    target, ours = row.target, row.ours
    wanted = (
        f"within {target.most_slowdown}x"
        if target.most_slowdown
        else f"{target.least_speedup}x" * (target.least_speedup > 0)
    )
    floor = max(np.divide(WORK[target.case], limits)) if target.case in WORK else None
    return [
        target.case,
        figure(1e3 * ours.seconds),
        figure(1e3 * row.statsmodels.seconds) if row.statsmodels else "",
        row.rival,
        figure(1e3 * row.theirs.seconds),
        figure(row.speedup),
        wanted + " **missed**" * (not row.is_met),
        "" if ours.gap is None else f"{-np.log10(max(ours.gap, 1e-16)):.0f}",
        " / ".join(
            "?" if own.memory is None else f"{own.memory / 2**20:,.0f}"
            for own in (ours, row.theirs)
        )
        * (max(ours.memory or 0, row.theirs.memory or 0) > 2**20),
        f"{ours.seconds / floor:.1f}x" if floor else "",
    ]


def machine(limits):
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = info.partition("model name")[2].partition("\n")[0].strip("\t: ") or platform.processor()
    blas = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    versions = ", ".join(f"{own} {metadata.version(own)}" for own in PACKAGES.split())
    return (
        f"{os.cpu_count()} cores of an {name}{' with AVX-512' * ('avx512f' in info)}, which read "
        f"{limits[0] / 1e9:.0f} GB and do {limits[1] / 1e9:.0f} billion multiply-adds a second. "
        f"OpenBLAS uses its {', '.join(blas)} kernel.\nPython {platform.python_version()}, "
        f"{versions}.\n"
    )


def draw_chart(rows):
    from matplotlib.figure import Figure

    shown = [
        min((row for row in rows if row.target.case == case), key=lambda row: row.speedup)
        for case in CHARTED
        if any(row.target.case == case for row in rows)
    ]
    chart = Figure(figsize=(9, 0.3 * len(shown) + 1), layout="constrained")
    axes, names = chart.subplots(), [CHARTED[row.target.case] for row in shown]
    bars = axes.barh(names, [row.speedup - 1 for row in shown], left=1, color="#3b6ea5")
    axes.bar_label(
        bars, [f"{figure(row.speedup)}x {row.rival}" for row in shown], padding=3, fontsize="small"
    )
    axes.set(
        xscale="log",
        xlim=(1, 8 * max(row.speedup for row in shown)),
        xlabel="Times as fast as the fastest peer",
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(DOCS / "speed.png", dpi=90)


def report(timings, notes, is_whole):
    """Give the results as Markdown. After a whole run, put them in the page too."""
    limits, parts, everything = machine_limits(), [], []
    for title, targets in SECTIONS.items():
        if rows := list(rows_of(targets, timings)):
            rows = sorted(rows, key=lambda row: row.speedup) if title == "Real data" else rows
            parts += [f"## {title}\n", table(HEADER, [cells(row, limits) for row in rows])]
            everything += rows
    for header in dict.fromkeys(header for header, *_ in notes):
        title, *names = header
        parts += [f"## {title}\n", table(names, [rest for own, *rest in notes if own == header])]
    losses = [
        [
            row.target.case,
            row.rival,
            figure(row.speedup),
            "a missed target" if not row.is_met else "",
        ]
        for row in everything
        if not row.is_met or (row.speedup < 1 and not row.target.most_slowdown)
    ]
    parts = [
        "## The machine\n",
        machine(limits),
        "## Where fastols loses, or misses a target\n",
        table(["Work", "Against", "Speed-up", "Note"], losses, 2),
        *parts,
    ]
    text = "\n".join(parts)
    if is_whole:
        page = DOCS / "performance.md"
        page.write_text(f"{page.read_text('utf-8').partition(MARK)[0]}{MARK}\n{text}", "utf-8")
        draw_chart(everything)
    return text
