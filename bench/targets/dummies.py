"""Factors with many levels, as dummies, and columns from other periods."""

from bench.targets.layout import Target

ONE_FACTOR = "1,000,000 × 3 and C(k) with 400 levels"
TWO_FACTORS = "the same, and a second factor with 20 levels"
SLOPES = "the same, with a slope for each of the 400 levels"
ROBUST = "1,000,000 × 3 and C(k) with 400 levels, with robust errors"
LAGGED = "2,000,000 shuffled rows, with a lag and a difference"

SECTIONS = {
    "Dummies and lags": [
        *(Target(case, "5 levels", 0, 5) for case in (ONE_FACTOR, TWO_FACTORS, SLOPES, ROBUST)),
        Target(LAGGED, "pandas", 1),
    ],
}
# The release takes seconds over dummies.
UNGUARDED = {ONE_FACTOR, TWO_FACTORS, SLOPES, ROBUST, LAGGED}
