"""Subsets and penalties."""

from bench.targets.layout import Target

PLACE = 30

SUBSETS = [
    "p 30",
    "p 40",
    "IbkTemperature",
    "p 50",
    "p 50, correlated",
    "diabetes64 to 8",
    "p 44, untuned",
]
WITHIN_LEAPS = ["p 30", "IbkTemperature"]  # it takes too long on the others
BY_BIC = [name for name in SUBSETS if not name.endswith("to 8")]
GROUPS = "best subsets of 10,000 × 100 × 12"


SECTIONS = {
    "Selection": [
        *(Target(f"all sizes, {case}", "lmSubsets", 2) for case in SUBSETS),
        *(Target(f"all sizes, {case}", "leaps") for case in WITHIN_LEAPS),
        *(
            Target(f"BIC, {case}", "", 2 if case in ("IbkTemperature", "p 50, correlated") else 0)
            for case in BY_BIC
        ),
        Target("all 2^30 subsets", "leaps", 0, 5),
        Target(GROUPS, "leaps, with summary", 100),
        Target(GROUPS, "leaps, RSS only"),
        Target("a lasso per group", "", 10),
        Target("a lasso path", "", 2),
    ],
}
CHARTED = {"all sizes, p 50": "best subsets of 50", "a lasso per group": "a lasso per group"}
