"""Keeps a subset's columns those of a fresh fit of its terms.

A term leaves out what earlier terms span: in `0 + a + b`, the factor b loses a level because a
spans the constant. A subset with b but not a would then lack a column that a fit of `0 + b` has.
If the rules allow such a subset, the search runs on a design in which no term loses a level.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastols.errors import ArgumentError
from fastols.estimators.selection import submodels
from fastols.estimators.selection.candidates import Candidates
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimation import estimate
from fastols.fitting.recoding import recode
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Flags


def _borrowings(design: Design) -> list[tuple[str, str]]:
    """Pair each term with each earlier one that spans a part of it, the intercept aside."""
    spanned_by: dict[frozenset[Node], str] = {}
    pairs: list[tuple[str, str]] = []
    for effect in design.effects if design.factors else ():
        factors = [node for node in effect.atoms if node in design.learnt.levels]
        for count in range(len(factors) + 1):
            for left_out in itertools.combinations(factors, count):
                part = effect.atoms.difference(left_out)
                if part or not design.intercept:
                    pairs.append((effect.name, spanned_by.setdefault(part, effect.name)))
    return [(term, lender) for term, lender in pairs if term != lender]


def needs_all_levels(design: Design, candidates: Candidates) -> bool:
    """Tell whether a subset could hold a term without one that spans a part of it."""
    names = np.array(candidates.names, object)
    needs = set(map(tuple, names[candidates.terms.needs.reshape(-1, 2)]))
    forced = set(names[candidates.forced])
    return any(pair not in needs and pair[1] not in forced for pair in _borrowings(design))


def with_all_levels(analysis: Analysis) -> Analysis:
    """Fit the model again with a column for every level in every term."""
    job = analysis.job
    job.source.check_rereadable("A search in which a factor's coding depends on the subset")
    parsed = job.spec.parsed._replace(keeps_levels=True)
    design = make_design(parsed, job.design.learnt)
    full, _ = estimate(job.with_spec(parsed=parsed, design=design), refine=False)
    return full


def _columns(design: Design, names: Sequence[str], chosen: Flags) -> Flags:
    """Mark the predictors of each subset of the named terms."""
    is_chosen = np.zeros((len(chosen), len(design.terms)), bool)
    for effect in design.effects:
        if effect.places:
            is_chosen[:, effect.places] = chosen[:, [names.index(effect.name)]]
    return is_chosen[:, design.intercept :]


def fresh_fits(usual: Analysis, full: Analysis, names: list[str], chosen: Flags) -> Analysis:
    """Give the chosen subsets from whichever design codes them as fresh fits would.

    `usual` has the formula's coding, and `full` has all the levels.
    """
    design = full.job.design
    is_usual = np.ones(len(chosen), bool)
    for term, lender in _borrowings(design):
        if term in names and lender in names:
            is_usual &= chosen[:, names.index(lender)] | ~chosen[:, names.index(term)]
    if is_usual.all():
        return submodels.of_columns(usual, _columns(usual.job.design, names, chosen))
    subsets = [set(itertools.compress(names, subset)) for subset in np.unique(chosen, axis=0)]
    if not any(_loses_a_level(design, subset) for subset in subsets):
        return submodels.of_columns(full, _columns(design, names, chosen))
    if len(subsets) == 1:
        recoded = _recoded(usual, subsets[0])
        return submodels.of_columns(recoded, _columns(recoded.job.design, names, chosen))
    terms = ["0"] * (not design.intercept) + list(
        itertools.compress(names, chosen[is_usual.argmin()])
    )
    raise ArgumentError(
        f"The subset {' + '.join(terms)} codes its factors in another way than the full model, "
        "and than other models of the batch. Take one model at a time, as in found[key].best(), "
        "or search with an intercept and with every lower term."
    )


def _recoded(usual: Analysis, subset: set[str]) -> Analysis:
    """Restate the full models with a subset's terms first, which codes them as if alone."""
    job, models, labels = usual
    atoms = {effect.atoms for effect in job.design.effects if effect.name in subset}
    terms = sorted(
        job.spec.parsed.terms, key=lambda term: frozenset(atom.node for atom in term) not in atoms
    )
    parsed = job.spec.parsed._replace(terms=tuple(terms))
    design = make_design(parsed, job.design.learnt)
    states = models.states.reshape(labels.n_groups, len(labels.targets), -1)
    states = recode(states, labels.keys, job.design, design, job.threads)
    job = job.with_spec(parsed=parsed, design=design)
    restated = replace(job.models(states.reshape(len(labels), -1)), snapshot=models.snapshot)
    return Analysis(job, restated, labels)


def _loses_a_level(design: Design, subset: set[str]) -> bool:
    """Tell whether a fresh fit of some terms would leave out a level of a factor."""
    effects = [effect for effect in design.effects if effect.name in subset]
    spans_constant = any(effect.atoms <= design.learnt.levels.keys() for effect in effects)
    return (design.intercept and spans_constant) or bool(
        _borrowings(replace(design, effects=effects))
    )
