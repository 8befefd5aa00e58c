"""Means over periods, and rolling windows with robust errors."""

from bench.targets.layout import Target

SECTIONS = {
    "Finance": [
        Target("Fama-MacBeth", "linearmodels", 20),
        Target("Fama-MacBeth, an untuned shape", "linearmodels"),
        Target("rolling HC0 errors", "statsmodels"),
    ],
}
UNGUARDED = {target.case for target in SECTIONS["Finance"]}
