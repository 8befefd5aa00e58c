"""Two-stage least squares, from a data frame to its errors."""

from bench.targets.layout import Target

PLACE = 36

ONE_EFFECT = "instruments, 2,000,000 rows, one effect, clustered"
SHUFFLED = "instruments, 500,000 shuffled rows, one effect, clustered in two ways"
NO_EFFECT = "instruments, 2,000,000 rows, classical errors"

SECTIONS = {"Instruments": [Target(ONE_EFFECT, "", 3), Target(SHUFFLED), Target(NO_EFFECT)]}
UNGUARDED = {ONE_EFFECT, SHUFFLED, NO_EFFECT}
