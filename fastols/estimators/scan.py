"""`scan`: one target against each of many candidates.

The candidates are factored as targets, and the target as the last predictor, so they share one
factorisation. One rotation then swaps the last two columns of each state.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, Unpack, get_args

import numpy as np
import pyarrow as pa

from fastols.data.columns.text import is_text
from fastols.data.output import tables
from fastols.data.output.report import Report, grid
from fastols.engine import workers
from fastols.engine.buffers import empty, ranges
from fastols.engine.solving import solve
from fastols.engine.whitening import swap_last_columns
from fastols.errors import ArgumentError, ColumnError, FormulaError, check_choice
from fastols.fitting.estimates import read_only, statistic
from fastols.fitting.goodness import Goodness
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, Taken, model_numbers
from fastols.fitting.states import group_states
from fastols.inference.multiplicity import Adjustment, adjusted
from fastols.results import model_tables as results
from fastols.results.regression import Estimated
from fastols.spec.arguments import Request, make_request
from fastols.spec.checks import check_level
from fastols.spec.formula.parse import Atom, Parsed
from fastols.spec.formula.rounding import ErrorModel
from fastols.spec.formula.syntax import Node
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import N_COUNTS, Floats, Ints
from fastols_kernels.linear.solve import Settings, Solution

_FIRST_CANDIDATES = 10
_TASK_CELLS = 2**17


@dataclass
class ScanModels(Goodness):
    """A row for each regression, with only its candidate's estimate and how well it fits."""

    values: Floats  # the estimate, its error, the counts, and then the summary
    settings: Settings
    threads: int
    df_absorbed: None = None

    @property
    def counts(self) -> Floats:
        """The counts that begin each state."""
        return self.values[:, 2 : 2 + N_COUNTS]

    @property
    def summary(self) -> Floats:
        """Each solution's status, rank and sums of squares."""
        return self.values[:, 2 + N_COUNTS :]

    @statistic
    def params(self) -> Floats:
        """The candidates' estimates, in one column."""
        return self.values[:, :1].copy()

    @statistic
    def bse(self) -> Floats:
        """Their standard errors."""
        return self.values[:, 1:2].copy()

    @statistic
    def df_inference(self) -> Floats:
        """The degrees of freedom of tests and intervals."""
        return self.df_resid

    @statistic
    def partial_r2(self) -> Floats:
        """The share that a candidate explains of what the controls leave: t² / (t² + df_resid)."""
        shares = 1 / (1 + self.df_resid * (self.bse / self.params)[:, 0] ** 2)
        return np.where(np.isnan(self.r2), np.nan, shares)


class Scan(Estimated):
    """A regression for each group, target and candidate, in that order.

    Arrays have an axis for the candidates, after one for the groups and targets if it is a batch.
    A key names a group and a target, and `len` counts the regressions.
    """

    _models: ScanModels

    def __init__(
        self,
        labels: Labels,
        terms: list[str],
        models: ScanModels,
        is_grouped: bool,
        whole: tuple["Scan", Ints] | None = None,
    ) -> None:
        self._labels, self._terms, self._models = labels, terms, models
        self._is_grouped = is_grouped
        self._whole = whole  # the scan that these were taken from, and their rows in it
        self._adjustments: dict[Adjustment, Floats] = {}

    def _is_batch(self) -> bool:
        return self._is_grouped or len(self._labels.targets) > 1

    def _shaped(self, values: Floats) -> Floats:
        return super()._shaped(values.reshape(len(self._labels), len(self._terms)))

    def _select(self, key: Any) -> "Scan":
        models, labels = self._labels.select(key)
        numbers = model_numbers(models)
        rows = ranges(numbers * len(self._terms), np.full(len(numbers), len(self._terms)))
        chosen = replace(self._models, values=self._models.values[rows])
        is_grouped = self._is_grouped and isinstance(key, Taken)
        return Scan(labels, self._terms, chosen, is_grouped, (self, rows))

    def _headline(self) -> str:
        return f"of {len(self._terms):,} candidates"

    @property
    def terms(self) -> list[str]:
        """The names of the candidates."""
        return list(self._terms)

    def _adjusted(self, method: Adjustment) -> Floats:
        if self._whole:
            return read_only(self._whole[0]._adjusted(method)[self._whole[1]])
        check_choice("adjust", method, get_args(Adjustment))
        if method not in self._adjustments:
            families = self._models.pvalues.reshape(
                -1, len(self._terms) * len(self._labels.targets)
            )
            self._adjustments[method] = read_only(adjusted(families, method).ravel())
        return self._adjustments[method]

    @property
    def adjusted_pvalues(self) -> Floats:
        """The p-values, adjusted for false discoveries over a group's candidates and targets."""
        return self._shaped(self._adjusted("bh"))

    @property
    def rsquared(self) -> Floats:
        """R² of each candidate's whole model, controls and all."""
        return self._shaped(self._models.r2)

    def coefficients(self, level: float = 0.95, *, adjust: Adjustment = "bh") -> pa.Table:
        """Give a row for each candidate: the usual columns, then `p_adjusted, r2, partial_r2, n`.

        `adjust` is ``"bh"`` or ``"holm"``, over all of a group's candidates and targets.

        Examples
        --------
        >>> import fastols
        >>> row = fastols.scan(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).coefficients().to_pylist()[0]
        >>> row["term"], round(row["p_adjusted"], 6), round(row["r2"], 6)
        ('x0', 0.2, 0.64)
        """
        models, level = self._models, check_level(level)
        more = {
            "p_adjusted": tables.floats(self._adjusted(adjust)),
            "r2": tables.floats(models.r2),
            "partial_r2": tables.floats(models.partial_r2),
            "n": tables.integers(models.n),
        }
        return results.coefficient_table(models, self._labels, self._terms, level, **more)

    def statistics(self) -> pa.Table:
        """Give `term` and the columns of `Fit.statistics`, for each candidate's whole model."""
        terms = {"term": tables.cycled(self._terms, 1, len(self._labels))}
        columns = terms | results.statistics_columns(self._models)
        return self._labels.table(columns, len(self._terms))

    def summary(self) -> Report:
        """List the candidates with the smallest p-values."""
        table = self.coefficients().drop_columns(["conf_low", "conf_high", "partial_r2"])
        rows = np.argsort(self._models.pvalues[:, 0], kind="stable")[:_FIRST_CANDIDATES]
        strongest = tables.some_rows(table, rows)
        n_found = np.count_nonzero(self.adjusted_pvalues < 0.05)
        opening = [self._outcome(), f"{n_found:,} have an adjusted p below 0.05"]
        return Report.of([opening, ["The strongest:"], grid(strongest)])

    def __len__(self) -> int:
        return len(self._models.status)


def _candidate(term: tuple[Atom, ...], request: Request) -> Atom:
    for node, name, _ in term:
        kind = request.source.types(node.value)[0] if node.operation == "column" else pa.null()
        is_factor = (is_text(kind) or pa.types.is_dictionary(kind)) and not request.text.were_given
        if is_factor or not node.is_one_number:
            raise FormulaError(
                f"{name} cannot be a candidate, which is one column of numbers. A factor can be a "
                "control. For numbers stored as text, pass decimal= or missing=."
            )
    if len(term) == 1:
        return term[0]
    product = functools.reduce(lambda *pair: Node("multiply", None, pair), (a.node for a in term))
    return Atom(product, ":".join(atom.name for atom in term))


def _solve(job: Job, states: Floats) -> Solution:
    """Solve swapped states, judging each candidate's rank by its rounding.

    All are solved under the coarsest rounding. Those that it aliases are solved again under theirs.
    """
    design, settings, errors = job.design, job.settings(), ErrorModel(job.design.learnt)
    roundings = [errors.of(atom.node) for atom in design.target_atoms]
    widths = [len(atom.labels or "x") for atom in design.target_atoms]
    # The last predictor is the real target, which has half the rounding, as in `target_rounding`.
    settings.precision[-1], settings.noise[-1] = design.precision[-1] / 2, design.noise[-1] / 2
    settings.precision[-2], settings.noise[-2] = map(max, zip(*roundings, strict=True))
    solution = solve(states, settings, job.threads)
    if len(set(roundings)) == 1:
        return solution
    distinct, kinds = np.unique(np.repeat(roundings, widths, axis=0), axis=0, return_inverse=True)
    aliased = np.flatnonzero(np.isnan(solution.estimates[:, -1]))
    aliased_kinds = kinds[aliased % len(kinds)]
    for kind in np.unique(aliased_kinds):
        models = aliased[aliased_kinds == kind]
        settings.precision[-2], settings.noise[-2] = distinct[kind]
        again = solve(states[models], settings, job.threads)
        for whole, part in zip(solution[:-1], again, strict=False):
            whole[models] = part
    return solution


def _interleaved(pieces: list[Floats], n_groups: int) -> Floats:
    if len(pieces) == 1:
        return pieces[0]
    width = pieces[0].shape[1]
    blocks = [piece.reshape(n_groups, len(piece) // max(n_groups, 1), width) for piece in pieces]
    return np.stack(blocks, axis=1).reshape(-1, width)


def _values(job: Job, states: Floats) -> Floats:
    """Swap each state's candidate and target in place, and give the rows of `ScanModels`."""
    spans = workers.spans(len(states), max(_TASK_CELLS // states.shape[1], 1))
    workers.run(
        lambda span: swap_last_columns(states[span], job.design.n_columns), spans, job.threads
    )
    estimates, errors, summary, _ = _solve(job, states)
    parts = estimates[:, -1:], errors[:, -1:], states[:, :N_COUNTS], summary
    values = empty(len(states), sum(part.shape[1] for part in parts))

    def join(span: slice) -> None:
        np.concatenate([part[span] for part in parts], axis=1, out=values[span])

    workers.run(join, spans, job.threads)
    return values


def scan(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    controls: Columns = None,
    **options: Unpack[RunOptions],
) -> Scan:
    """Regress a target on each candidate in turn, beside the same controls, for each group.

    Each regression drops only its own null rows.

    Parameters
    ----------
    data, formula, y, x, by, weights, weight_kind, intercept, **options
        As for `ols`. Each column of `x`, or term of the formula, is a candidate.
    controls
        Column names, or a formula's right side such as ``"~ age + C(site)"``. Without `data`,
        an array.

    Examples
    --------
    >>> import fastols
    >>> data = {"a": [1, 2, 3, 4], "b": [4, 1, 2, 2], "y": [1, 3, 2, 4]}
    >>> fastols.scan(data, y="y", x=["a", "b"]).params.round(4).tolist()
    [0.8, -0.7368]
    """
    request = make_request(
        data,
        formula,
        ModelArguments(y, x, by, weights, weight_kind, intercept, controls=controls, many="x"),
        options,
    )
    parsed, held = request.parsed, request.controls or Parsed((), (), True)
    candidates = tuple(_candidate(term, request) for term in parsed.terms)
    if not candidates:
        raise ArgumentError("There are no candidates to scan. Name some in x= or the formula.")
    if any(atom.node.operation == "offset" for term in held.terms for atom in term):
        raise FormulaError("A scan takes no offset. Subtract it from the target, as in I(y - z).")
    targets = [
        atom if atom.labels is None else Atom(Node("pick", place, (atom.node,)), label)
        for atom in parsed.targets
        for place, label in enumerate(atom.labels or [atom.name])
    ]
    if len(targets) > 1:
        request.source.check_rereadable("A scan of several targets")
    pieces = []
    for target in targets:
        swapped = Parsed(candidates, (*held.terms, (target,)), parsed.intercept and held.intercept)
        job = Job.of(request._replace(parsed=swapped))
        if target in job.design.factors:
            raise ColumnError(f"The target {target.name} is a factor. Convert it to numbers.")
        keys, swapped_states = group_states(job)
        pieces.append(_values(job, swapped_states.reshape(-1, swapped_states.shape[2])))
    labels = Labels(
        job.spec.key_fields, keys, job.spec.key_orders, [target.name for target in targets]
    )
    models = ScanModels(_interleaved(pieces, labels.n_groups), job.settings(), job.threads)
    return Scan(labels, job.design.targets, models, bool(keys))
