"""Merges fits, and adds rows to one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastols.data.columns.kinds import DATE, NUMBER, TIME, Kind
from fastols.data.columns.rows import plain_type
from fastols.data.columns.values import are_same_clock
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.base import AbsentSource
from fastols.errors import ArgumentError, ColumnError, listing
from fastols.fitting import batches
from fastols.fitting.analysis import Analysis
from fastols.fitting.batches import Batch
from fastols.fitting.estimation import estimate
from fastols.fitting.fading import faded
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, as_formula
from fastols.fitting.new_data import with_remembered
from fastols.fitting.recoding import check_recodable, check_same_zones, recode, unit_ratio
from fastols.fitting.states import Groups, merge_groups
from fastols.spec.arguments import make_request
from fastols.spec.execution import Execution
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.learning import check_degrees, levels_of, note_moments
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.moments import Moments
from fastols.spec.formula.parse import unbundled
from fastols.spec.formula.rounding import ROUNDOFF, ErrorModel
from fastols.spec.formula.shifts import first_shifted
from fastols.spec.formula.survey import Findings, merge_findings
from fastols.spec.options import ModelArguments, WeightKind
from fastols_kernels.layout import N_DROPPED, N_ROWS, WEIGHT_SUM, Floats

_SAMPLE_CELLS = 2**18
_MOST_DAYS = 4e6  # from 1970 to any date; a timestamp counts that many seconds in 46 days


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
    n_targets = sum(len(atom.labels or [atom.name]) for atom in job.spec.parsed.targets)
    if len(labels.fields) != len(job.spec.grouping.names) or len(labels.targets) != n_targets:
        raise ArgumentError("This is one model out of a batch. Use the whole batch.")
    if atom := first_shifted(job.spec.parsed.atoms()):
        raise ArgumentError(
            f"{atom.name} may join a row of one batch to a row of another, and a fit keeps no "
            "rows. Fit all the rows again, or add the shifted column to the data."
        )
    check_recodable(job.design)


def _check_same_model(first: Job, other: Job) -> None:
    def outline(job: Job) -> dict[str, Any]:
        parsed = unbundled(job.spec.parsed)
        terms = [
            [(atom.node, atom.labels) for atom in term] for term in (parsed.targets, *parsed.terms)
        ]
        return {
            "formulas": (terms, parsed._replace(targets=(), terms=())),
            "keys": job.spec.grouping.names,
            "weights": (job.spec.weights is None, job.spec.frequency),
        }

    def spelt(job: Job) -> str:
        kind = "frequency " * job.spec.frequency
        return (
            as_formula(job.design, job.design.targets)
            + f" by {listing(job.spec.grouping.names)}" * bool(job.spec.grouping.names)
            + f" with {kind}weights" * (job.spec.weights is not None)
        )

    for (what, ours), theirs in zip(outline(first).items(), outline(other).values(), strict=True):
        if ours != theirs:
            raise ArgumentError(
                f"Fits with different {what} cannot be joined: {spelt(first)}, and {spelt(other)}."
            )
    for node in first.design.learnt.levels.keys() ^ other.design.learnt.levels.keys():
        raise ColumnError(f"{node.columns()[0]!r} is a factor in some rows, and numbers in others.")


def _counts_repeats(analysis: Analysis) -> bool | None:
    """Tell whether the transforms counted frequency weights, or None if it makes no difference.

    Those of a version 1 model file counted each row once, as the number of their values shows.
    """
    job, models, labels = analysis
    if not job.spec.frequency or not job.design.learnt.moments:
        return None
    counts = models.counts[:: labels.per_group].sum(axis=0)
    n_values = [moments.n_values.sum() for moments in job.design.learnt.moments.values()]
    if min(n_values) < counts[WEIGHT_SUM]:
        return False
    return True if max(n_values) > counts[N_ROWS] + counts[N_DROPPED] else None


def _common_kind(name: str, kinds: Sequence[Kind]) -> Kind:
    """Give a column's kind in the first fit that knows it, if the others can be converted."""
    first = next((kind for kind in kinds if kind.name), kinds[0])
    for kind in kinds:
        is_timed = kind.unit or first.unit
        is_convertible = kind.is_dated and first.is_dated and are_same_clock(kind, first)
        has_local_days = {kind.name, first.name} == {"date", "time"} and not are_same_clock(
            TIME, kind if kind.zone else first
        )
        if kind.name and is_timed and kind != first and (not is_convertible or has_local_days):
            raise ColumnError(
                f"Column {name!r} held {first} in one fit, and {kind} in another. Convert it, and "
                "fit again."
            )
    return first


def _with_kinds(job: Job, others: Sequence[Job]) -> Job:
    """Settle the units of a fit that recorded none, where another fit shows that they are times."""
    learnt = job.design.learnt
    settled = {
        name: DATE if kind.typical < _MOST_DAYS else TIME
        for name, kind in learnt.kinds.items()
        if kind.typical
        and any(other.design.learnt.kinds.get(name, NUMBER).is_dated for other in others)
    }
    return replace(job, spec=job.spec.with_learnt(kinds=learnt.kinds | settled))


def _common_design(jobs: Sequence[Job], have_rows: Sequence[bool]) -> Design:
    """Give the design that all the rows together would have had."""
    parts, first = [job.design.learnt for job in jobs], jobs[0]
    learnt = Learnt(parts[0].text, key_names=parts[0].key_names)
    for name in parts[0].kinds:
        kinds = [part.kinds[name] for part in parts if name in part.kinds]
        is_label = name in first.spec.grouping.names or name in first.spec.roles.values()
        learnt.kinds[name] = kinds[0] if is_label else _common_kind(name, kinds)
        learnt.precisions[name] = max(part.precisions.get(name, 0.0) for part in parts)
    learnt.sizes = {
        node: size for part in reversed(parts) for node, size in part.sizes.items() if size
    }

    def findings(part: Learnt, has_rows: bool) -> Findings:
        ratios = {operand: unit_ratio(operand, part, learnt) for operand in part.moments}
        moments = {
            operand: Moments(count, centres * ratios[operand], spreads * ratios[operand])
            for operand, (count, centres, spreads) in part.moments.items()
        }
        # The levels of a fit with no usable rows are only those of dropped ones.
        is_counted = has_rows or not any(have_rows)
        return Findings(
            {node: levels.seen for node, levels in part.levels.items() if is_counted},
            moments,
            part.keys,
        )

    seen, moments, learnt.keys = merge_findings(list(map(findings, parts, have_rows)), learnt)
    note_moments(learnt, moments, ErrorModel(learnt))
    for atom in first.design.factors:
        learnt.levels[atom.node] = levels_of(atom, seen[atom.node], learnt)
    check_degrees(first.spec.parsed, learnt)
    design = make_design(first.spec.parsed, learnt)
    if learnt.levels or learnt.moments:  # restating a column rounds it, even one of whole numbers
        is_built = [
            effect.has_factor or len(effect.atoms) > 1
            for effect in design.effects
            for _ in effect.places
        ]
        precision = np.maximum(design.precision, 4 * ROUNDOFF * np.array(is_built))
        design = replace(design, precision=precision.tolist())
    return design


def _groups(analysis: Analysis) -> Groups:
    labels, states = analysis.labels, analysis.models.states
    return Groups(
        labels.keys, states.reshape(labels.n_groups, len(labels.targets), states.shape[1])
    )


def _in_plain_order(job: Job) -> Design:
    """Give a job's design with its levels sorted, which is the same from any source."""
    learnt = job.design.learnt
    levels = {
        node: levels._replace(places=np.arange(len(levels.places)), omitted=0)
        for node, levels in learnt.levels.items()
    }
    return replace(job.design, learnt=replace(learnt, levels=levels))


def batches_of(analysis: Analysis) -> list[Batch]:
    """List the batches of rows that some models hold. Those that cannot be added to list none."""
    job, (keys, states) = analysis.job, _groups(analysis)
    if job.batches is not None:
        return list(job.batches)
    try:
        _check_extensible(analysis)
    except ArgumentError:
        return []
    design, learnt = job.design, job.design.learnt
    n_sampled = max(_SAMPLE_CELLS // (states.shape[1] * design.n_columns**2), 1)
    sample = np.arange(0, len(states), len(states) // n_sampled + 1)
    sampled_keys = keying.take(keys, sample)
    plain = recode(states[sample], sampled_keys, design, _in_plain_order(job), job.threads)
    moments = [(found.centres[0], found.spreads[0]) for found in learnt.moments.values()]
    sums, tolerances = batches.statistics_of(
        plain.reshape(-1, plain.shape[2]), design.n_columns, moments
    )
    labels = [*keys, *(levels.values for levels in learnt.levels.values())]
    digest, n_rows = (
        batches.digest_of(labels, analysis.models.states),
        int(states[:, :1, N_ROWS].sum()),
    )
    return [
        Batch(
            digest,
            sums.tolist(),
            tolerances.tolist(),
            n_rows,
            job.source.filter,
            job.source.identities,
        )
    ]


def merge_analyses(analyses: Sequence[Analysis], allow_repeats: bool = False) -> Analysis:
    """Give the analysis of all the rows of several."""
    if len(analyses) == 1:
        return analyses[0]
    held: list[Batch] = []
    for analysis in analyses:
        _check_extensible(analysis)
        _check_same_model(analyses[0].job, analysis.job)
        check_same_zones(analyses[0].job.design, analysis.job.design.learnt)
        added = batches_of(analysis)
        batches.check_new(added, () if allow_repeats else held)
        held += added
    if {True, False} <= set(map(_counts_repeats, analyses)):
        raise ArgumentError(
            "One of these fits comes from fastols 0.2, whose center, scale and poly ignored "
            "frequency weights. Add the other's rows to it with update, or fit all the rows again."
        )
    jobs = [analysis.job for analysis in analyses]
    jobs, pieces = [_with_kinds(job, jobs) for job in jobs], list(map(_groups, analyses))
    first, threads = jobs[0], jobs[-1].threads
    design = _common_design(jobs, [bool(states[:, :, N_ROWS].any()) for _, states in pieces])
    columns = [
        keying.alike(f"Key column {name!r}", [piece.keys[at] for piece in pieces])
        for at, name in enumerate(first.spec.grouping.names)
    ]
    fields = [
        field if plain_type(field.type) == arrays[0].type else field.with_type(arrays[0].type)
        for field, arrays in zip(first.spec.key_fields, columns, strict=True)
    ]
    spec = first.spec._replace(
        design=design,
        grouping=Grouping(first.spec.grouping.names),
        key_fields=fields,
        min_rows=max(job.spec.min_rows for job in jobs),
    )
    source = AbsentSource("this fit was joined from others", *(job.source for job in jobs))
    job = Job(spec, source, Execution(threads), batches=held)
    recoded = [
        Groups(
            [column[at] for column in columns], recode(states, keys, part.design, design, threads)
        )
        for at, (part, (keys, states)) in enumerate(zip(jobs, pieces, strict=True))
    ]
    keys, states = merge_groups(recoded, job)
    return Analysis(job, job.models(states.reshape(-1, states.shape[2])), job.labels(keys))


def aligned(values: Floats, part: Labels, whole: Labels) -> Floats:
    """Give a row for each of a merged fit's models, from those of a part. The others get 0."""
    groups = np.zeros(part.n_groups, np.int64)
    if part.keys and part.n_groups:
        groups = keying.find([field.name for field in part.fields], part.keys, whole.keys)
    rows = np.zeros((len(whole), *values.shape[1:]))
    rows[(groups[:, None] * whole.per_group + np.arange(whole.per_group)).ravel()] = values
    return rows


def update(
    analysis: Analysis, data: Any, options: dict[str, Any], allow_repeats: bool, decay: float = 1.0
) -> tuple[Analysis, Job]:
    """Add some rows, after multiplying the old rows' weights by `decay`. Give their job too."""
    _check_extensible(analysis)
    earlier = faded(analysis, decay)
    old, learnt = replace(analysis.job, batches=batches_of(analysis)), analysis.job.design.learnt
    if options.get("filter") is None:
        batches.check_filter_given(old.batches or ())
    spec, array_names = old.spec, ("y", "x", "by", "weights", *old.spec.roles)
    fixed = {
        "weight_kind",
        "intercept",
        "cov",
        "formula",
        "min_rows",
        *(() if data is None else array_names),
    }
    for argument in options.keys() & fixed:
        raise ArgumentError(f"update keeps the fit's model, so it takes no {argument}=.")
    kind: WeightKind = "frequency" if spec.frequency else "variance"
    parsed = None if data is None else unbundled(spec.parsed)
    if parsed is None:
        y, x, by, weights, *others = (options.pop(name, None) for name in array_names)
        roles = dict(zip(spec.roles, others, strict=True))
    elif any(atom.labels for atom in parsed.atoms()):
        raise ArgumentError("This fit was made from arrays, so pass the new rows as x= and y=.")
    else:
        y, x, by, weights, roles = None, None, spec.grouping.names, spec.weights, dict(spec.roles)
    model = ModelArguments(y, x, by, weights, kind, spec.parsed.intercept, roles)
    request = make_request(data, parsed, model, with_remembered(options, learnt.text), learnt)
    if _counts_repeats(analysis) is False:  # the new rows' centres must be of the same kind
        job = Job.of(request._replace(frequency=False)).with_spec(frequency=True)
    else:
        job = Job.of(request)
    _check_same_model(old, job)
    added, _ = estimate(job, refine=False, is_part=True)
    return merge_analyses([earlier._replace(job=old), added], allow_repeats), added.job
