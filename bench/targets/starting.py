"""The start of a process, and the smallest fits."""

from bench.targets.layout import Target

PLACE = 70

WARM_START, FIRST_FIT = "a process, with a warm cache", "a process, with nothing compiled"
SMALL_ARRAYS, SMALL_FORMULA = "100 × 3 with errors, from arrays", "100 × 3 with errors, by formula"

SECTIONS = {
    "Starting": [
        Target(WARM_START, "", 1.3),
        Target(FIRST_FIT, "", 0, 10),
        Target(SMALL_ARRAYS, "", 2),
        Target(SMALL_FORMULA, "", 5),
    ],
}
CHARTED = {SMALL_ARRAYS: "one small fit"}
QUICK = {SMALL_ARRAYS, SMALL_FORMULA, WARM_START}
UNGUARDED = {WARM_START, FIRST_FIT, SMALL_ARRAYS, SMALL_FORMULA}
