"""Digits that agree with certified answers."""

from bench.targets.layout import Figures

PLACE = 110

NIST_SETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST_SETS += [f"Wampler{number}" for number in range(1, 6)]
NIST_SOLVERS = ["fastols", "statsmodels", "scikit-learn", "NumPy lstsq", "polars-ds, QR"]
FIGURES = {
    "NIST's certified digits": Figures("Set", NIST_SETS, dict.fromkeys(NIST_SOLVERS, "{:.1f}"), {}),
}
