"""The tables that have a row for each input row: predictions and diagnostics."""

import functools
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, decoded, one_array
from fastols.data.output import tables
from fastols.engine.buffers import empty
from fastols.engine.distributions import t_critical
from fastols.engine.projecting import Fitted, row_results
from fastols.engine.whitening import lengths
from fastols.errors import ColumnError, suggestion
from fastols.fitting.analysis import Analysis
from fastols.fitting.cell_passes import CellPass, cells_for_pass
from fastols.fitting.cells import ByCell
from fastols.fitting.job import Job
from fastols.fitting.passes import Pass, Visit
from fastols.inference.unchosen import UnchosenTerms, unchosen_columns
from fastols_kernels.inference import rowwise as kinds
from fastols_kernels.inference.assumptions import HIGH_LEVERAGE, OUTLIER
from fastols_kernels.layout import Floats

# Tables, and at their end the pass's tallies if it went over the fit's own rows.
RowTables = Generator[pa.Table, None, Floats | None]

DIAGNOSTICS = {
    "fitted": kinds.FITTED,
    "residual": kinds.RESIDUAL,
    "leverage": kinds.LEVERAGE,
    "std_residual": kinds.STD_RESIDUAL,
    "student_residual": kinds.STUDENT_RESIDUAL,
    "cooks_distance": kinds.COOKS_DISTANCE,
    "dffits": kinds.DFFITS,
    "loo_residual": kinds.LOO_RESIDUAL,
    "outlier": kinds.STUDENT_RESIDUAL,
    "high_leverage": kinds.RELATIVE_LEVERAGE,
}
_LIMITS = {"outlier": OUTLIER, "high_leverage": HIGH_LEVERAGE}
_DFBETAS = "dfbetas"
_MOVED_BY_OFFSETS = (kinds.FITTED, kinds.LOWER, kinds.UPPER)


def add_offsets(job: Job, rows: Rows, results: Sequence[int], out: Floats) -> None:
    """Add the formula's offsets to those results that they move."""
    if job.design.offsets:
        offset = job.design.offset(rows)
        for index in np.flatnonzero(np.isin(results, _MOVED_BY_OFFSETS)):
            out[:, index] += np.where(np.isfinite(offset), offset, np.nan)


def diagnostic_column(name: str, values: Floats) -> pa.Array:
    """Make a diagnostic's column from the result behind it."""
    return tables.flags(values, _LIMITS[name]) if name in _LIMITS else tables.floats(values)


def _open_pass(analysis: Analysis, purpose: str, cells: ByCell | None, with_meats: bool) -> Pass:
    if cells:
        return CellPass(analysis, cells, purpose, with_meats)
    return Pass(analysis.job, analysis.models, analysis.keys_for(analysis.job), purpose)


def _chunks_of_results(
    second: Pass,
    results: Sequence[int],
    n_values: int,
    matrices: Callable[[Visit, Fitted], Floats | None],
    more: Sequence[str] = (),
    with_noise: bool = False,
) -> Iterator[tuple[Rows, Floats]]:
    """Give each chunk's rows and results in input order, shaped (targets, values, rows)."""
    job = second.job
    is_unchosen = unchosen_columns(second.models) if job.predicting else None

    def fill(out: Floats, unchosen: UnchosenTerms | None, visit: Visit) -> None:
        fitted = second.fitted(visit)
        if unchosen:
            fitted = unchosen.hidden(visit, fitted)
        tallies = row_results(
            fitted,
            results,
            out[visit.target],
            visit.part.first_row,
            matrices=matrices(visit, fitted),
            predicting=job.predicting,
            with_noise=with_noise,
        )
        if isinstance(second, CellPass) and not job.predicting:
            second.rebalance(visit, fitted, tallies)
        second.note(visit, tallies)

    for chunk, visits in second.chunks(more):
        out = empty(len(job.design.targets), n_values, chunk.n_rows)
        visited = {(visit.part.first_row, visit.target) for visit in visits}
        for part, target in itertools.product(chunk.parts, range(len(out))):
            if (part.first_row, target) not in visited:
                out[target, :, part.span] = np.nan
        unchosen = None if is_unchosen is None else UnchosenTerms(job, is_unchosen, chunk)
        second.run(functools.partial(fill, out, unchosen), visits)
        out = chunk.to_input_order(out, job.threads)
        add_offsets(job, chunk.rows, results, out)
        rows = chunk.rows
        del chunk, visits
        yield rows, out
        del rows, out


def kept_columns(rows: Rows, names: Sequence[str]) -> list[pa.Array]:
    """Give some of the data's own columns, in types that are the same for every chunk."""
    return [decoded(one_array(rows.columns[name])) for name in names]


def copied_columns(names: Sequence[str], known: Collection[str], job: Job) -> list[str]:
    """List the names that are no `known` diagnostics, and so must be columns of the data."""
    copied, stored = [name for name in names if name not in known], job.source.names
    for name in copied:
        if name not in stored and name not in job.inputs:
            advice = suggestion(name, [*known, *stored])
            raise ColumnError(f"There is no diagnostic or column {name!r}. {advice}")
    return copied


def prefixes(job: Job) -> list[str]:
    """Give what leads the names of each target's columns in a table of rows."""
    targets = job.design.targets
    return [f"{target}_" for target in targets] if len(targets) > 1 else [""]


def predictions(
    analysis: Analysis, interval: str | None, level: float, keep: Sequence[str] = ()
) -> RowTables:
    """Give the predictions for the rows of an analysis's job, a chunk at a time."""
    job, models = analysis.job, analysis.models
    second = _open_pass(analysis, "Predicting", cells_for_pass(analysis), bool(interval))
    columns = {"prediction": kinds.FITTED}
    if interval:
        columns |= {"std_error": kinds.STD_ERROR, "lower": kinds.LOWER, "upper": kinds.UPPER}
        second.constants[:, kinds.CRITICAL] = t_critical(level, models.df_inference)

    def meats(visit: Visit, _: Fitted) -> Floats | None:
        if not interval:
            return None
        return second.meats(visit) if isinstance(second, CellPass) else models.meats(visit.models)

    names = [prefix + name for prefix in prefixes(job) for name in columns]
    for rows, out in _chunks_of_results(
        second, list(columns.values()), len(columns), meats, keep, interval == "prediction"
    ):
        makers = [functools.partial(tables.floats, values) for target in out for values in target]
        arrays = tables.side_by_side(makers, rows.n_rows, job.threads)
        yield tables.row_table([*keep, *names], kept_columns(rows, keep) + arrays)
        del rows, out, makers, arrays
    return None


def diagnostics(analysis: Analysis, names: Sequence[str] | None) -> RowTables:
    """Give the wanted diagnostics, and any of the data's own columns, a chunk at a time."""
    job, models = analysis.job, analysis.models
    names = list(DIAGNOSTICS) if names is None else names
    job.source.check_rereadable("diagnostics()")
    cells = None if _DFBETAS in names else cells_for_pass(analysis)
    second = _open_pass(analysis, "diagnostics()", cells, False)
    copied = copied_columns(names, [*DIAGNOSTICS, _DFBETAS], job)
    results = list(dict.fromkeys(DIAGNOSTICS[name] for name in names if name in DIAGNOSTICS))
    places = {name: results.index(DIAGNOSTICS[name]) for name in names if name in DIAGNOSTICS}
    n_values = len(results)
    if _DFBETAS in names:
        places |= {
            f"{_DFBETAS}_{term}": n_values + index for index, term in enumerate(job.design.terms)
        }
        results, n_values = [*results, kinds.DFBETAS], n_values + len(job.design.terms)

    def to_dfbetas(visit: Visit, fitted: Fitted) -> Floats | None:
        if _DFBETAS not in names:
            return None
        whitener = models.whitener(fitted.whiteners, visit.models)
        rows = whitener.inverse[:, whitener.first_term :]
        with np.errstate(all="ignore"):
            return (
                rows
                / np.where(np.isnan(models.params[visit.models]), np.nan, lengths(rows))[:, :, None]
            )

    column_names = [prefix + name for prefix in prefixes(job) for name in places]
    for rows, out in _chunks_of_results(second, results, n_values, to_dfbetas, copied):
        makers = [
            functools.partial(diagnostic_column, name, target[place])
            for target in out
            for name, place in places.items()
        ]
        arrays = kept_columns(rows, copied)
        yield tables.row_table(
            [*copied, *column_names], arrays + tables.side_by_side(makers, rows.n_rows, job.threads)
        )
        del rows, out, makers, arrays
    return second.seen
