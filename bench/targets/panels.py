"""Absorbed effects, from a data frame to clustered errors."""

from bench.targets.layout import Target

PLACE = 62

ONE = "one effect, 2,000,000 × 5"
TWO = "worker and year effects"
THREE = "worker, year and random firm effects"
HARD = "worker, year and firm effects, badly connected"
UNTUNED = "three effects, 700,000 × 11, weighted and shuffled, with text keys"
SPLIT = "two effects in each of 1,000 groups of 2,000 rows"

SECTIONS = {
    "Absorbed effects": [
        *(Target(case, "", 3) for case in (ONE, TWO, THREE, HARD, UNTUNED)),
        Target(SPLIT, "", 20),
    ]
}
UNGUARDED = {ONE, TWO, THREE, HARD, UNTUNED, SPLIT}
