"""How the predictors relate to one another: variance inflation, correlations and condition."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.engine.whitening import Whitener, lengths
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import STATUSES
from fastols_kernels.layout import Floats


def inflation_factors(analysis: Analysis) -> Floats:
    """Give each model's variance inflation by term: 1 / (1 - R²) of its column on the others.

    For several columns it is Fox and Monette's (1992) det(R₁₁) det(R₂₂) / det(R), where R holds the
    predictors' correlations, and the blocks are those of the term and of the rest.
    """
    models, design = analysis.models, analysis.job.design

    def log_volume(vectors: Floats, is_aliased: Any) -> Floats:
        vectors = np.where(is_aliased[:, :, None], 0, vectors)
        gram = (
            vectors @ vectors.transpose(0, 2, 1)
            + np.eye(is_aliased.shape[1]) * is_aliased[:, None, :]
        )
        return np.linalg.slogdet(gram)[1]

    def compute(whitener: Whitener, rows: Any) -> Floats:
        columns = (
            whitener.factor(centred=design.intercept)[:, :, :-1] * whitener.scale[:, None, :]
        ).transpose(0, 2, 1)
        singles = (lengths(columns) * lengths(whitener.inverse)) ** 2
        factors = np.full((len(columns), len(design.effects)), np.nan)
        for index, effect in enumerate(design.effects):
            places = slice(
                whitener.first_term + effect.places.start, whitener.first_term + effect.places.stop
            )
            is_aliased = whitener.is_aliased[:, places]
            if len(effect.places) == 1:
                factors[:, index] = singles[:, places.start]
            elif effect.places:
                factors[:, index] = np.exp(
                    log_volume(columns[:, places], is_aliased)
                    + log_volume(whitener.inverse[:, places], is_aliased)
                )
            factors[is_aliased.all(axis=1) | np.isnan(models.rank[rows]), index] = np.nan
        return factors

    return models.for_whiteners(compute)


def vif_table(analysis: Analysis) -> pa.Table:
    """Give a row for each model and each term of its formula."""
    names = [effect.name for effect in analysis.job.design.effects]
    columns = {
        "term": tables.cycled(names, 1, len(analysis.labels)),
        "vif": tables.floats(inflation_factors(analysis)),
    }
    return analysis.labels.table(columns, len(names))


def condition_numbers(analysis: Analysis) -> Floats:
    """Give each weighted design's ratio of extreme singular values, aliased columns aside."""
    models = analysis.models

    def compute(whitener: Whitener, rows: Any) -> Floats:
        rank = np.nan_to_num(models.rank[rows]).astype(np.int64)
        is_used = ~whitener.is_aliased & (rank > 0)[:, None]
        design = np.where(is_used[:, None, :], whitener.factor(centred=False)[:, :, :-1], 0)[
            :, :, whitener.first_term :
        ]
        values = np.linalg.svd(design, compute_uv=False)
        return np.where(rank > 0, values[:, 0] / values[np.arange(len(rank)), rank - 1], np.nan)

    return models.for_whiteners(compute)


def correlation_matrices(analysis: Analysis) -> Floats:
    """Give each model's weighted correlations among its predictors and, last, its target."""
    models = analysis.models

    def compute(whitener: Whitener, rows: Any) -> Floats:
        columns = whitener.factor(centred=True)[:, :, 1:].transpose(0, 2, 1)
        columns = columns / abs(columns).max(axis=2, keepdims=True)
        columns /= lengths(columns)[:, :, None]
        columns[models.status[rows] == STATUSES.index("non_finite")] = np.nan
        return np.clip(columns @ columns.transpose(0, 2, 1), -1, 1)

    return models.for_whiteners(compute)


def correlation_table(analysis: Analysis) -> pa.Table:
    """Give a row for each model and each pair of its columns."""
    design, labels = analysis.job.design, analysis.labels
    predictors = design.terms[design.intercept :]
    first, second = np.triu_indices(len(predictors) + 1, 1)
    others = [[*predictors, target][place] for target in labels.targets for place in second]
    columns = {
        "term": tables.cycled([predictors[place] for place in first], 1, len(labels)),
        "other": tables.cycled(others, 1, labels.n_groups),
        "correlation": tables.floats(correlation_matrices(analysis)[:, first, second]),
    }
    return labels.table(columns, len(first))
