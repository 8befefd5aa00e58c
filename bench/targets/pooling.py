"""Pooling a batch, from the rows to each group's shrunken estimates."""

from bench.targets.layout import Figures, Target

PLACE = 68

MANY_GROUPS = "pooled, 20,000 groups of 2 to 49 rows, 3 terms"
FEW_GROUPS = "pooled, 300 groups of 2 to 199 rows, 6 terms"
MILLION = "pooled, 1,000,000 groups of 2 to 9 rows, 3 terms"
HELD_OUT = "20,000 groups of 2 to 19 rows, 3 terms"
SHAPES = {
    MANY_GROUPS: (20_000, 49, 3),
    FEW_GROUPS: (300, 199, 6),
    MILLION: (1_000_000, 9, 3),
    HELD_OUT: (20_000, 19, 3),
}
WAYS = ["Separate fits", "One common fit", "Pooled", "True coefficients"]

SECTIONS = {
    "Pooling": [
        Target(MANY_GROUPS, "lme4", 100),
        Target(FEW_GROUPS, "lme4", 2),
        Target(MILLION, "the fit alone"),
    ]
}
FIGURES = {
    "Root mean squared error on held-out rows": Figures(
        "Data", [HELD_OUT], dict.fromkeys(WAYS, "{:.3f}"), {}
    )
}
UNGUARDED = set(SHAPES)
