"""Nearest neighbours."""

from typing import NamedTuple

from bench.targets.layout import Target

PLACE = 50


class Cloud(NamedTuple):
    points: int
    dims: int
    queries: int
    kind: str = "uniform"
    k: int = 10

    def __str__(self):
        return (
            f"KNN, {self.points:,} × {self.dims}, {self.queries:,} queries, {self.kind}, k {self.k}"
        )


CLOUDS = {
    Cloud(1_000_000, 3, 200_000): 2,
    Cloud(200_000, 8, 20_000): 2,
    Cloud(50_000, 20, 10_000): 2,
    Cloud(200_000, 8, 20_000, "normal"): 2,
    Cloud(1_000_000, 3, 200_000, "clustered"): 1,
    Cloud(200_000, 4, 20_000, "discrete"): 1,
    Cloud(1_000_000, 1, 200_000): 1,
    Cloud(1_000_000, 3, 200_000, k=1): 1,
    Cloud(1_000_000, 3, 50_000, k=200): 1,
    # Not tuned to.
    Cloud(70_000, 13, 7_000, "normal", 25): 1,
    Cloud(9_000, 150, 3_000, "normal", 5): 1,
    Cloud(3_000, 5, 400_000, "clustered", 3): 1,
}
SMALL_TREES = {f"KNN, 10,000 groups of 200 × 3, {count} queries each": count for count in (20, 200)}


SECTIONS = {
    "Nearest neighbours": [
        *(Target(str(cloud), "", least) for cloud, least in CLOUDS.items()),
        *(Target(case, "groupby", 15 if n == 20 else 20) for case, n in SMALL_TREES.items()),
        *(Target(case, "loop", 20) for case in SMALL_TREES),
    ],
}
WORK = {
    str(cloud): (8 * cloud.points * cloud.dims, cloud.points * cloud.queries * cloud.dims)
    for cloud in CLOUDS
    if cloud.dims > 12
}
CHARTED = {str(Cloud(1_000_000, 3, 200_000)): "KNN, a million points"}
QUICK = set(CHARTED)
