"""The best subsets so far: for each bucket, a heap with its worst score on top.

A bucket is a size, or there is one for all. Empty places score infinity. The subsets stay in
their slots, each followed by a byte that says whether it is new since that byte was cleared.
"""

from typing import NamedTuple

from fastols_kernels.compiler.jit import inner, kernel
from fastols_kernels.layout import Floats, Ints
from fastols_kernels.selection.subsets import Bytes


class Leaders(NamedTuple):
    """Flat arrays for one model, or with a leading axis for several."""

    scores: Floats
    slots: Ints
    members: Bytes
    n_best: int


@inner
def offer(leaders: Leaders, bucket: int, score: float, members: Bytes, n_terms: int) -> bool:
    """Keep a subset if it beats its bucket's worst, and tell whether it did."""
    scores, slots, top = leaders.scores, leaders.slots, bucket * leaders.n_best
    if not score < scores[top]:
        return False
    slot, place = slots[top], 0
    for term in range(n_terms):
        leaders.members[slot * (n_terms + 1) + term] = members[term]
    leaders.members[slot * (n_terms + 1) + n_terms] = 1
    while 2 * place + 1 < leaders.n_best:
        child = 2 * place + 1
        if child + 1 < leaders.n_best and scores[top + child + 1] > scores[top + child]:
            child += 1
        if not scores[top + child] > score:
            break
        scores[top + place], slots[top + place] = scores[top + child], slots[top + child]
        place = child
    scores[top + place], slots[top + place] = score, slot
    return True


@kernel
def merge_leaders(others: Leaders, n_terms: int, leaders: Leaders) -> None:
    """Offer the new subsets of each of the others, in order."""
    for other in range(len(others.scores)):
        for place in range(others.scores.shape[1]):
            members = others.members[other, others.slots[other, place] * (n_terms + 1) :]
            if members[n_terms]:
                offer(
                    leaders, place // leaders.n_best, others.scores[other, place], members, n_terms
                )
