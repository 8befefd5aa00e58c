"""How time grows with the job, and how far it can shrink with more cores."""

from bench.targets.layout import Figures, Target

PLACE = 90

FORMULA_TARGETS = "20,000 targets in a formula"
STEPWISE = {f"{way} stepwise, 600 terms": way for way in ("backward", "forward", "mixed")}
CLUSTERED_TARGETS = "clustered errors, 21 targets on 400,000 rows"


SERIAL = {
    f"{order} rows with {keys} keys": (order, keys)
    for order in ("sorted", "shuffled")
    for keys in ("whole", "text")
}

# The work grows tenfold with the targets, and with the cube of the terms.
SECTIONS = {
    "Growth": [
        Target(FORMULA_TARGETS, "2,000 targets", 0, 12),
        Target(FORMULA_TARGETS, "y="),
        *(Target(case, "200 terms", 0, 27) for case in STEPWISE),
        Target(CLUSTERED_TARGETS, "HC2", 0, 3),
    ],
}
FIGURES = {
    "More cores": Figures(
        "The coefficient table, from",
        list(SERIAL),
        {
            **dict.fromkeys(("Holds the GIL", "Alone without it", "Serial share"), "{:.1%}"),
            **dict.fromkeys(("Most on 16 cores", "Most on 64 cores"), "{:.1f}x"),
            **dict.fromkeys(("Serial ms", "On 16 threads"), "{:.1f}"),
            "Samples": "{:,}",
        },
        {"Serial share": 0.05},
    ),
}
UNGUARDED = {FORMULA_TARGETS, *STEPWISE}  # the release is too slow for them
