"""Gains over the last release."""

from bench.targets.layout import Target

PLACE = 80

RELEASE, RELEASE_COMMIT = "0.2.1", "6d6e34f"
RELEASED = f"version {RELEASE}"
LASSO_CV = "lasso with cross-validation, 20,000 × 90 × 2"
FIRST_SUMMARY = "a first run, with a formula, groups and a summary"
OVER_RELEASE = {
    "the whole coefficient table": 1.3,
    "the table from shuffled rows with text keys": 2,
    "the table with clustered errors": 1.5,
    "the table with Newey-West errors": 1.5,
}

SECTIONS = {
    f"Beside {RELEASED}": [
        *(Target(case, RELEASED, least) for case, least in OVER_RELEASE.items()),
        Target(LASSO_CV, RELEASED, 5),
        Target(FIRST_SUMMARY, RELEASED, 2),
    ],
}
# These repeat other cases, start a process, or take the release too long.
UNGUARDED = {*OVER_RELEASE, FIRST_SUMMARY, LASSO_CV}
