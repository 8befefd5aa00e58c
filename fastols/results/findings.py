"""Says in plain words which assumptions failed, and the usual remedy."""

from typing import NamedTuple

import numpy as np

from fastols.data.output.report import Grid, figure
from fastols.engine.distributions import f_p_values, t_p_values
from fastols.errors import DataError
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models
from fastols.inference.checks import row_checks
from fastols.inference.collinearity import inflation_factors
from fastols.inference.covariance import Covariance, covariance_behind
from fastols_kernels.layout import Flags, Floats

PROBLEM, NOT_CHECKED = "Problem", "Not checked"
_LEVEL = 0.01
_SMALLEST_P = 0.001
_CRITICAL_Z = 2.5758  # two-sided, at that level
_HIGH_VIF = 10
_HIGH_COOKS = 1
# The tests are approximate, so in small groups chance fails more models than their level says.
_CHANCE_SHARE = 3 * _LEVEL
_BEYOND_CHANCE = 0.001


class _Problem(NamedTuple):
    name: str
    measure: str
    values: Floats  # NaN for a model that could not be checked
    fails: Flags
    remedy: str


def _of_test(name: str, test: str, p_values: Floats, remedy: str) -> _Problem:
    return _Problem(name, f"{test} p", p_values, p_values < _LEVEL, remedy)


def _serial_correlation(models: Models, checks: dict[str, Floats], order_by: str) -> _Problem:
    covariance = covariance_behind(models.robust) if models.robust else Covariance
    problem = _of_test(
        f"Correlated errors, in the order of {order_by}",
        "Breusch-Godfrey",
        checks["breusch_godfrey_p_value"],
        covariance.serial_advice,
    )
    if len(models.n) == 1:
        return problem
    # In short groups, n R² fails far too often. Scaling it by df_resid / n mends that.
    scaled = np.sqrt(checks["breusch_godfrey"] * models.df_resid / models.n)
    return problem._replace(fails=scaled > _CRITICAL_Z)


def _row_problems(analysis: Analysis, checks: dict[str, Floats]) -> list[_Problem]:
    models, order_by = analysis.models, analysis.job.spec.roles.get("order_by")
    students = checks["max_student_residual"][:, None]
    outlying = np.minimum(
        t_p_values(students, models.df_resid - 1, models.threads)[:, 0] * models.n, 1
    )
    cooks = checks["max_cooks_distance"]
    # In a short group, chance alone often gives some row a large Cook's distance.
    steers = (cooks > _HIGH_COOKS) & ((outlying < _LEVEL) | (len(cooks) == 1))
    return [
        _of_test(
            "Non-linearity",
            "RESET",
            checks["reset_p_value"],
            "Add a transform, such as log(x) or poly(x, 2), or an interaction.",
        ),
        # The order of the input may mean nothing, or follow the target.
        *([_serial_correlation(models, checks, order_by)] if order_by else []),
        _of_test(
            "Non-constant variance",
            "Breusch-Pagan",
            checks["breusch_pagan_p_value"],
            "The standard errors are robust already, but prediction intervals are not. Weights, "
            "or the log of the target, may fit better."
            if models.robust
            else "Use cov='HC3' or weights, or take the log of the target.",
        ),
        _of_test(
            "Non-normal errors",
            "Jarque-Bera",
            checks["jarque_bera_p_value"],
            "Distrust prediction intervals, and tests on few rows. A transformed target may help. "
            "For heavy tails use fastols.huber; for a yes or no, or a count, fastols.glm.",
        ),
        _of_test(
            "Outliers",
            "Bonferroni",
            outlying,
            "Find the rows with diagnostics(), and look for errors or a missing predictor. "
            "fastols.huber and fastols.quantile resist such rows.",
        ),
        _Problem(
            "A high-leverage row that steers the fit",
            "Cook's distance",
            cooks,
            steers,
            "Find the row with diagnostics(), and compare a fit without it.",
        ),
    ]


def _collinearity(analysis: Analysis) -> _Problem:
    models = analysis.models
    widths = np.array([max(len(effect.places), 1) for effect in analysis.job.design.effects])
    worst = np.fmax.reduce(inflation_factors(analysis) ** (1 / widths), axis=1, initial=np.nan)
    fails = worst > _HIGH_VIF
    if len(worst) > 1:
        # In a short group, unrelated predictors may explain one another. So test that they do.
        df_others, df_rest = models.df_model - 1, models.df_resid + 1
        with np.errstate(all="ignore"):
            f = np.maximum(worst - 1, 0) * df_rest / df_others
        fails &= f_p_values(f, df_others, df_rest, models.threads) * models.df_model < _LEVEL
    remedy = (
        "Find the terms with vif(). Drop or combine them, or centre those in powers and products."
    )
    return _Problem("Collinearity", "VIF", worst, fails, remedy)


def _measured(problem: _Problem) -> str:
    """Give a lone model's measure."""
    value = problem.values[0]
    if problem.measure.endswith(" p") and value < _SMALLEST_P:
        return f"{problem.measure} < {_SMALLEST_P}"
    return f"{problem.measure} = {figure(float(value), 3)}"


def _evidence(problem: _Problem) -> str | None:
    """Give the evidence for a problem, unless chance could explain it."""
    n_failed, n_checked = (
        np.count_nonzero(problem.fails),
        np.count_nonzero(~np.isnan(problem.values)),
    )
    if not n_failed:
        return None
    if len(problem.values) == 1:
        return _measured(problem)
    from scipy.special import bdtrc

    if n_checked > 1 and bdtrc(n_failed - 1, n_checked, _CHANCE_SHARE) > _BEYOND_CHANCE:
        return None
    return f"{n_failed:,} of {n_checked:,} models"


class Verdict(NamedTuple):
    """How one check came out."""

    check: str
    verdict: str
    evidence: str
    remedy: str  # empty unless there is a problem


def _verdict(problem: _Problem) -> Verdict:
    n_checked, is_found = np.count_nonzero(~np.isnan(problem.values)), bool(_evidence(problem))
    if not n_checked:
        return Verdict(problem.name, NOT_CHECKED, "It is not defined for these rows and terms.", "")
    verdict = PROBLEM if is_found else "Within chance" if problem.fails.any() else "No sign"
    n_failed = np.count_nonzero(problem.fails)
    if len(problem.values) > 1:
        evidence = (
            f"{n_failed:,} of {n_checked:,} models fail ({problem.measure.removesuffix(' p')})"
        )
    else:
        evidence = _measured(problem)
    return Verdict(problem.name, verdict, evidence, problem.remedy if is_found else "")


def verdicts(analysis: Analysis, checked: dict[str, Floats] | None) -> list[Verdict]:
    """Judge each check, problems first. `checked` is from `row_checks`, if there are rows."""
    problems = _row_problems(analysis, checked) if checked else []
    found = list(map(_verdict, [*problems, _collinearity(analysis)]))
    if checked and "order_by" not in analysis.job.spec.roles:
        reason = "The rows have no order. Fit with order_by= to check this."
        found.append(Verdict("Correlated errors", NOT_CHECKED, reason, ""))
    return sorted(found, key=lambda one: (one.verdict != PROBLEM, one.verdict == NOT_CHECKED))


def findings(analysis: Analysis) -> tuple[list[str], Grid]:
    """Give lines for a summary, and the problems that they introduce."""
    collinearity, is_batch = _collinearity(analysis), len(analysis.labels) > 1
    problems, lines = [collinearity], []
    try:
        problems = [*_row_problems(analysis, row_checks(analysis, None, 1)), *problems]
    except DataError as error:
        lines.append(f"The residuals were not checked. {error}")
    rows = [[one.name, evidence, one.remedy] for one in problems if (evidence := _evidence(one))]
    if rows:
        scope = " and in more models than chance explains" * is_batch
        lines.append(f"Problems that the checks showed, at the {_LEVEL:.0%} level{scope}:")
    elif not lines:
        lines.append(_all_clear(problems[:-1], collinearity))
    return lines, Grid(["Problem", "Evidence", "Remedy"], rows, [True] * 3)


def _all_clear(of_rows: list[_Problem], collinearity: _Problem) -> str:
    if all(np.isnan(problem.values).all() for problem in of_rows):
        return "There are no residuals to check."
    if any(problem.fails.any() for problem in (*of_rows, collinearity)):
        return "The checks showed no problem in clearly more models than chance explains."
    return "The checks showed no problem."
