"""Merges fits, and adds rows to one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import plain_type
from fastols.data.grouping import keys as keying
from fastols.data.grouping.windows import Grouping
from fastols.data.sources.base import AbsentSource
from fastols.errors import ArgumentError, ColumnError, listing
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.labels import as_formula
from fastols.fitting.new_data import text_columns
from fastols.fitting.recoding import check_recodable, recode
from fastols.fitting.states import Groups, group_states, merge_groups
from fastols.spec.arguments import make_request
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.evaluate import Learnt
from fastols.spec.formula.levels import choose_levels, merge_seen
from fastols.spec.formula.moments import merge_moments
from fastols.spec.formula.parse import Parsed, unbundled


def _check_extensible(analysis: Analysis) -> None:
    job, models, labels = analysis
    if models.robust:
        raise ArgumentError(
            f"Robust errors ({models.robust.name}) depend on every row's residual, which more rows "
            "would change. Fit all the rows again, or keep a fit with classical errors to add to."
        )
    if models.is_selected:
        raise ArgumentError(
            "A search chose these terms, and on more rows it might choose others. Search again, "
            "or fit the chosen terms with ols."
        )
    n_targets = sum(len(atom.labels or "y") for atom in job.parsed.targets)
    if len(labels.fields) != len(job.grouping.names) or len(labels.targets) != n_targets:
        raise ArgumentError("This is one model out of a batch. Use the whole batch.")
    check_recodable(job.design)


def _check_same_model(first: Job, other: Job) -> None:
    def outline(job: Job) -> dict[str, Any]:
        parsed = unbundled(job.parsed)
        terms = [
            [(atom.node, atom.labels) for atom in term] for term in (parsed.targets, *parsed.terms)
        ]
        return {
            "formulas": (terms, parsed.intercept),
            "keys": job.grouping.names,
            "weights": (job.weights is None, job.frequency),
        }

    def spelt(job: Job) -> str:
        kind = "frequency " * job.frequency
        return (
            as_formula(job.design, job.design.targets)
            + f" by {listing(job.grouping.names)}" * bool(job.grouping.names)
            + f" with {kind}weights" * (job.weights is not None)
        )

    for (what, own), theirs in zip(outline(first).items(), outline(other).values(), strict=True):
        if own != theirs:
            raise ArgumentError(
                f"Fits with different {what} cannot be joined: {spelt(first)}, and {spelt(other)}."
            )
    for node in first.design.learnt.levels.keys() ^ other.design.learnt.levels.keys():
        raise ColumnError(f"{node.columns()[0]!r} is a factor in some rows, and numbers in others.")


def _common_design(parsed: Parsed, designs: Sequence[Design]) -> Design:
    """Give the design that all the rows together would have had."""
    everything = [design.learnt for design in designs]
    learnt = Learnt(everything[0].text)
    for node in everything[0].moments:
        parts = [own.moments[node] for own in everything]
        learnt.moments[node] = merge_moments(parts, max(max(len(own.spreads) for own in parts), 1))
    for atom in designs[0].factors:
        seen = merge_seen([own.levels[atom.node].seen for own in everything])
        learnt.levels[atom.node] = choose_levels(atom.name, atom.node.coding, seen)
    return make_design(parsed, lambda _: [pa.float64()], learnt)


def _joined(jobs: Sequence[Job], pieces: Sequence[Groups], design: Design) -> Analysis:
    """Merge the groups of several jobs, in a design that has learnt from all of them."""
    first, threads = jobs[0], jobs[-1].threads
    nothing = [pa.int8()]
    floor = make_design(first.parsed, lambda _: nothing, design.learnt).precision
    worst: dict[str, float] = {}
    for job in jobs:
        predictors = np.array([0.0] * job.design.intercept + job.design.precision)
        for effect in job.design.effects:
            worst[effect.name] = max(
                worst.get(effect.name, 0), predictors[effect.places].max(initial=0)
            )
    precision = [worst[effect.name] for effect in design.effects for _ in effect.places]
    design = replace(design, precision=np.maximum(precision, floor).tolist())
    columns = [
        keying.alike(f"Key column {name!r}", [piece.keys[at] for piece in pieces])
        for at, name in enumerate(first.grouping.names)
    ]
    fields = [
        field if plain_type(field.type) == own[0].type else field.with_type(own[0].type)
        for field, own in zip(first.key_fields, columns, strict=True)
    ]
    source = AbsentSource("this fit was joined from others", *(job.source for job in jobs))
    job = replace(
        first,
        source=source,
        design=design,
        grouping=Grouping(first.grouping.names),
        key_fields=fields,
        threads=threads,
        cluster=None,
    )
    recoded = []
    for at, (own, (_, states)) in enumerate(zip(jobs, pieces, strict=True)):
        flat = recode(states.reshape(-1, states.shape[2]), own.design, design, threads)
        shaped = flat.reshape(*states.shape[:2], flat.shape[1])
        recoded.append(Groups([column[at] for column in columns], shaped))
    keys, states = merge_groups(recoded, job)
    return Analysis(job, job.models(states.reshape(-1, states.shape[2])), job.labels(keys))


def _groups(analysis: Analysis) -> Groups:
    labels, states = analysis.labels, analysis.models.states
    return Groups(
        labels.keys, states.reshape(labels.n_groups, len(labels.targets), states.shape[1])
    )


def merge_analyses(analyses: Sequence[Analysis]) -> Analysis:
    """Give the analysis of all the rows of several."""
    if len(analyses) == 1:
        return analyses[0]
    jobs = [analysis.job for analysis in analyses]
    for analysis in analyses:
        _check_extensible(analysis)
        _check_same_model(jobs[0], analysis.job)
    design = _common_design(jobs[0].parsed, [job.design for job in jobs])
    return _joined(jobs, list(map(_groups, analyses)), design)


def update(analysis: Analysis, data: Any, options: dict[str, Any]) -> Analysis:
    """Give the analysis with some more rows."""
    _check_extensible(analysis)
    old, learnt = analysis.job, analysis.job.design.learnt
    settled: dict[str, Any] = {
        "weight_kind": "frequency" if old.frequency else "variance",
        "intercept": old.parsed.intercept,
    }
    if data is not None:
        settled |= {
            "model": unbundled(old.parsed),
            "by": old.grouping.names,
            "weights": old.weights,
        }
        settled |= {"roles": old.roles, "texts": text_columns(old)}
        if any(
            atom.labels for term in (settled["model"].targets, *old.parsed.terms) for atom in term
        ):
            raise ArgumentError("This fit was made from arrays, so pass the new rows as x= and y=.")
    for argument in options.keys() & {
        *settled,
        "cov",
        "formula",
        *(("x", "y") * (data is not None)),
    }:
        raise ArgumentError(f"update keeps the fit's model, so it takes no {argument}=.")
    marks: dict[str, Any] = {
        "missing": list(learnt.text.missing) if learnt.text.has_marks else None
    }
    text: dict[str, Any] = (
        {**marks, "decimal": learnt.text.decimal} if learnt.text.were_given else {}
    )
    job = make_request(data, None, **(text | options), **settled).job(learnt)
    _check_same_model(old, job)
    if job.design.terms != old.design.terms:
        job = job.without_unused_levels(learnt) or job
    return _joined([old, job], [_groups(analysis), group_states(job)], job.design)
