"""The tables of a fit with absorbed effects: the effects, predictions and residuals."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.kinds import canonical_type, kind_of
from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.columns.values import spellings
from fastols.data.output import tables
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.progress import Progress
from fastols.engine.whitening import Whitener
from fastols.errors import ArgumentError
from fastols.fitting.absorbing.effects import Effects
from fastols.fitting.absorbing.levels import CodedView
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import quietly
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import check_unchanged
from fastols.inference.rowwise import DIAGNOSTICS, RowTables, copied_columns, kept_columns, prefixes
from fastols_kernels.inference.projection import N_TALLIES, ROWS_SEEN, SQUARES_SEEN
from fastols_kernels.layout import Columns, Floats, Ints

_TASK_CELLS = 2**19
_DIAGNOSTICS = ("fitted", "residual")


def _slopes(models: Models) -> Floats:
    """Give the estimates, with 0 for an aliased term and NaN where there is no model."""
    return np.nan_to_num(models.solution.estimates) + 0 * models.rank[:, None]


def _as_text(key: pa.Array, job: Job, name: str) -> pa.Array:
    kind = job.design.learnt.kinds.get(name) or kind_of(canonical_type(key.type))
    if kind == kind_of(pa.int64()) and pa.types.is_integer(key.type):
        return key.cast(pa.string())
    if pa.types.is_string(key.type) or pa.types.is_large_string(key.type):
        return key.cast(pa.string())
    spelt = pa.array(spellings(key.drop_null(), kind), pa.string())
    return pc.replace_with_mask(pa.nulls(len(key), pa.string()), key.is_valid(), spelt)


def effects_table(analysis: Analysis, effects: Effects) -> pa.Table:
    """Give a row for each model and each level that has rows in it."""
    job, models, labels = analysis
    levels, slopes, n_targets = effects.levels, _slopes(models), len(labels.targets)
    listed = [levels.columns.index(names) for names in dict.fromkeys(job.spec.parsed.absorbed)]
    order = np.concatenate([np.arange(*levels.starts[effect, [0, -1]]) for effect in listed])
    found: list[tuple[Ints, Ints, Floats]] = []
    place_of = {name: place for place, name in enumerate(labels.targets)}
    for each in effects.of_targets:
        used = order[each.explained.has_rows()[order]]
        for target in filter(place_of.__contains__, each.explained.targets):
            place = place_of[target]
            estimates = each.estimates(levels, analysis.terms, target, slopes[place::n_targets])
            found.append((levels.groups[used] * np.int64(n_targets) + place, used, estimates[used]))
    numbers, codes, estimates = map(np.concatenate, zip(*found, strict=True))
    rows = np.argsort(numbers, kind="stable")
    texts = [
        pc.binary_join_element_wise(
            *(
                _as_text(key, job, name)
                for name, key in zip(names, keys[-len(names) :], strict=True)
            ),
            ":",
        )
        for names, keys in zip(levels.columns, levels.keys, strict=True)
    ]
    effect_names = pa.array([":".join(names) for names in levels.columns])
    columns = {
        "effect": effect_names.take(np.searchsorted(levels.starts[:, -1], codes[rows], "right")),
        "level": pa.concat_arrays(texts).take(codes[rows]),
        "estimate": tables.floats(estimates[rows]),
    }
    return labels.table_of(numbers[rows], columns)


class _Ties:
    """The relations among the terms and the effects that a model's own rows all obeyed."""

    def __init__(self, models: Models, slack: Floats) -> None:
        def relations(whitener: Whitener, _: Any) -> Floats:
            scale = whitener.scale[:, 1:]
            return whitener.relations[:, 1:, 1:] * scale[:, :, None] / scale[:, None, :]

        deficient = np.flatnonzero(models.rank < slack.shape[1])
        self._places = np.full(len(slack), -1)
        self._places[deficient] = np.arange(len(deficient))
        self._relations = models.for_whiteners(relations, deficient)
        self._slack = np.einsum("mij,mi->mj", abs(self._relations), slack[deficient])
        self._aliased = np.flatnonzero(self._relations.any(axis=(0, 1)))

    def blank_broken(self, models: Ints, terms: Floats, out: Floats) -> None:
        """Make NaN the rows that break one."""
        rows = np.flatnonzero(self._places[models] >= 0) if len(self._aliased) else ()
        for term in self._aliased if len(rows) else ():
            places = self._places[models[rows]]
            gaps = np.einsum("rt,tr->r", self._relations[places, :, term], terms[:, rows])
            out[rows[abs(gaps) > self._slack[places, term]]] = np.nan


def _residuals(
    analysis: Analysis, effects: Effects, more: Sequence[str], slack: Floats | None = None
) -> Iterator[tuple[Rows, Ints, Floats]]:
    """Give each block's rows, their groups, and each target less its fit, as (targets, rows)."""
    job, models, _ = analysis
    levels, design, slopes = effects.levels, job.design, _slopes(models)
    n_terms, n_targets = len(design.terms), len(design.targets)
    ties = None if slack is None else _Ties(models, slack)
    runs, place_of = [], {name: place for place, name in enumerate(design.targets)}
    for explained, connections in effects.of_targets:
        places = sorted(place_of[name] for name in explained.targets if name in place_of)
        columns = explained.places(design.terms, [design.targets[at] for at in places])
        runs.append((places, explained.projection.select(columns), connections))

    @quietly
    def fill(block: Rows, groups: Ints, out: Floats, span: slice) -> None:
        rows = block.take(span)
        numbers, codes = job.numbers(rows), levels.codes_in(rows)
        groups[span] = levels.groups[codes[0]]
        for places, projection, connections in runs:
            fields = [*range(1 + n_terms), *(1 + n_terms + place for place in places)]
            left = projection.residuals(Columns(numbers.columns.layout[fields], rows.n_rows), codes)
            is_known = connections.determine(codes) if job.predicting else True
            if job.spec.weights is not None:
                is_known = is_known & (as_floats(rows.columns[job.spec.weights]) > 0)
            for place, target in zip(places, left[n_terms:], strict=True):
                of_rows = groups[span] * n_targets + place
                for term in range(n_terms):
                    target -= left[term] * slopes[of_rows if levels.n_groups > 1 else place, term]
                if ties:
                    ties.blank_broken(of_rows, left[:n_terms], target)
                out[place, span] = np.where(is_known & np.isfinite(target), target, np.nan)

    coded = replace(job, source=CodedView(job.source, job.spec.grouping, levels))
    with Progress("Predicting", job.source.n_rows, job.execution.progress and None) as progress:
        for block in coded.blocks([*more, *levels.code_names]):
            groups, out = np.zeros(block.n_rows, np.int64), empty(n_targets, block.n_rows)
            if levels.n_groups:
                spans = block.cut(max(_TASK_CELLS // (n_terms + n_targets), 256))
                workers.run(functools.partial(fill, block, groups, out), spans, job.threads)
            else:
                out.fill(np.nan)
            yield block, groups, out
            progress.advance(block.n_rows)


def predictions(
    analysis: Analysis, effects: Effects, slack: Floats, keep: Sequence[str]
) -> RowTables:
    """Predict a job's rows. `slack` is how far rounding may move each model's terms."""
    job = analysis.job
    names = [*keep, *(f"{prefix}prediction" for prefix in prefixes(job))]
    for rows, _, residuals in _residuals(analysis, effects, keep, slack):
        offset = job.design.offset(rows) if job.design.offsets else 0.0
        values = np.where(np.isfinite(offset), offset, np.nan) - residuals  # the targets were zero
        yield tables.row_table(names, kept_columns(rows, keep) + list(map(tables.floats, values)))
    return None


def diagnostics(analysis: Analysis, effects: Effects, names: Sequence[str] | None) -> RowTables:
    """Give the fit's own rows their fitted values and residuals, and any of their columns."""
    job, models, _ = analysis
    job.source.check_rereadable("diagnostics()")
    wanted = [name for name in (_DIAGNOSTICS if names is None else names) if name in _DIAGNOSTICS]
    for name in names or ():
        if name in (*DIAGNOSTICS, "dfbetas") and name not in _DIAGNOSTICS:
            raise ArgumentError(
                f"{name!r} needs each row's leverage, which absorbed effects do not give. Ask for "
                "'fitted' or 'residual', or fit the effects as dummies, with C()."
            )
    copied = copied_columns(names or (), _DIAGNOSTICS, job)
    n_targets, seen = len(job.design.targets), np.zeros((N_TALLIES, len(models.rank)))
    for rows, groups, residuals in _residuals(analysis, effects, copied):
        weights = 1.0 if job.spec.weights is None else as_floats(rows.columns[job.spec.weights])
        for place, values in enumerate(residuals if len(models.rank) else ()):
            numbers, is_used = groups * n_targets + place, ~np.isnan(values)
            with np.errstate(all="ignore"):
                squares = np.where(is_used, weights * (values / models.rse[numbers]) ** 2, 0)
            seen[ROWS_SEEN] += np.bincount(numbers, is_used, seen.shape[1])
            seen[SQUARES_SEEN] += np.bincount(numbers, squares, seen.shape[1])
        results = {"residual": residuals}
        if "fitted" in wanted:
            results["fitted"] = job.design.target_values(rows) - residuals
        arrays = [tables.floats(results[name][at]) for at in range(n_targets) for name in wanted]
        headings = [prefix + name for prefix in prefixes(job) for name in wanted]
        yield tables.row_table([*copied, *headings], kept_columns(rows, copied) + arrays)
    if not job.source.is_shard:
        check_unchanged(models, seen, "diagnostics()")
    return seen
