"""Says in plain words which assumptions failed, and the usual remedy."""

from typing import NamedTuple

import numpy as np

from fastols.engine.distributions import t_p_values
from fastols.errors import DataError
from fastols.fitting.analysis import Analysis
from fastols.inference.checks import row_checks
from fastols.inference.collinearity import inflation_factors
from fastols_kernels.layout import Floats

_LEVEL = 0.01
_HIGH_VIF = 10
_HIGH_COOKS = 1


class _Problem(NamedTuple):
    name: str
    measure: str
    values: Floats
    shows: np.ndarray
    remedy: str


def _row_problems(analysis: Analysis) -> list[_Problem]:
    models, checks = analysis.models, row_checks(analysis, None, 1)
    order = analysis.job.roles.get("order_by", "the input")
    farthest = t_p_values(
        checks["max_student_residual"][:, None], models.df_resid - 1, models.threads
    )[:, 0]
    robust = " The errors above are robust already." if models.robust else ""
    tests = [
        (
            "Non-linearity",
            "RESET p",
            checks["reset_p_value"],
            "Add a transform, such as log(x) or poly(x, 2), or an interaction.",
        ),
        (
            f"Correlated errors, in the order of {order}",
            "Breusch-Godfrey p",
            checks["breusch_godfrey_p_value"],
            f"Use cov='HAC' for a time series, or cov='cluster'.{robust}",
        ),
        (
            "Non-constant variance",
            "Breusch-Pagan p",
            checks["breusch_pagan_p_value"],
            f"Use cov='HC3' or weights, or take the log of the target.{robust}",
        ),
        (
            "Non-normal errors",
            "Jarque-Bera p",
            checks["jarque_bera_p_value"],
            "Distrust prediction intervals, and tests on few rows. A transformed target may help.",
        ),
        (
            "Outliers",
            "Bonferroni p",
            np.minimum(farthest * models.n, 1),
            "Find the rows with diagnostics(), and look for errors or a missing predictor.",
        ),
    ]
    problems = [
        _Problem(name, measure, p, p < _LEVEL, remedy) for name, measure, p, remedy in tests
    ]
    cooks = checks["max_cooks_distance"]
    remedy = "Find the row with diagnostics(), and compare a fit without it."
    return [
        *problems,
        _Problem(
            "A high-leverage row that steers the fit",
            "Cook's distance",
            cooks,
            cooks > _HIGH_COOKS,
            remedy,
        ),
    ]


def _collinearity(analysis: Analysis) -> _Problem:
    widths = np.array([max(len(effect.places), 1) for effect in analysis.job.design.effects])
    worst = np.fmax.reduce(inflation_factors(analysis) ** (1 / widths), axis=1, initial=np.nan)
    remedy = (
        "Find the terms with vif(). Drop or combine them, or centre those in powers and products."
    )
    return _Problem("Collinearity", "VIF", worst, worst > _HIGH_VIF, remedy)


def findings(analysis: Analysis) -> list[str]:
    """Give lines for a summary."""
    problems, lines, n_models = [_collinearity(analysis)], [], len(analysis.labels)
    try:
        problems = [*_row_problems(analysis), *problems]
    except DataError as error:
        lines.append(f"The residuals were not checked. {error}")
    shown = [problem for problem in problems if problem.shows.any()]
    n_checked = np.count_nonzero(analysis.models.rse > 0)
    if not shown:
        return lines or [
            "The checks showed no problem." if n_checked else "There are no residuals to check."
        ]
    chance = f" About {_LEVEL:.0%} of models fail each test by chance." if n_models > 1 else ""
    lines.append(f"Problems that the checks showed, at the {_LEVEL:.0%} level:{chance}")
    for problem in shown:
        count = np.count_nonzero(problem.shows)
        evidence = (
            f"{count:,} of {n_models:,} models"
            if n_models > 1
            else f"{problem.measure} {problem.values[0]:.3g}"
        )
        lines += [f"- {problem.name} ({evidence}).", f"  {problem.remedy}"]
    return lines
