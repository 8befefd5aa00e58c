"""The commands for least squares, and for saved models."""

import inspect
from functools import partial
from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.session import Session
from fastols.errors import ArgumentError

TABLES = ("coefficients", "wide", "statistics")
_NEEDS = {
    "first_stage": 'instruments, as in "y ~ x + [a ~ z]"',
    "fixed_effects": 'absorbed effects, as in "y ~ x | firm"',
    "population": "a model from fastols pool",
}


def table_of(fitted: Any, table: str, level: float, adjust: str | None = None) -> Any:
    """Give one of a fit's tables."""
    method = "coefficients" if table == "wide" else table
    if not hasattr(fitted, method):
        raise ArgumentError(
            f"--table {table} needs {_NEEDS[table]}."
            if table in _NEEDS
            else f"A {type(fitted).__name__} has no table of {method}. Try --table statistics."
        )
    if method != "coefficients":
        return getattr(fitted, method)()
    if hasattr(fitted, "bse"):
        return fitted.coefficients(level, table == "wide", adjust=adjust)
    if adjust:
        raise ArgumentError(f"A {type(fitted).__name__} has no p-values to adjust.")
    return fitted.coefficients(wide=table == "wide")


def finish(
    session: Session, fitted: Any, table: str, level: float, checks: bool = False, lags: int = 0
) -> None:
    """Check, save and deliver a fit. A table that cannot be made leaves the model file alone."""
    session.check(fitted.statistics())
    shown, table = (fitted.average(lags), TABLES[0]) if table == "average" else (fitted, table)
    is_by_row = table == "diagnostics"
    is_whole = session.is_asked and not is_by_row
    wanted = table_of(shown, table, level, session.adjust) if is_whole else None
    session.keep(fitted)
    if wanted is not None:
        session.write(wanted)
    elif session.is_asked:
        session.stream_rows(fitted.diagnostics, ["fitted"], [])
    takes_checks = "checks" in inspect.signature(shown.summary).parameters
    session.say(shown.summary(checks) if takes_checks else shown.summary())


@click.command()
@shared.model
@shared.absorb
@shared.covariance
@click.option("--min-rows", type=click.IntRange(min=0), help="The fewest usable rows in a model.")
@click.option(
    "--average-lags",
    type=click.IntRange(min=0),
    help="With --table average, the periods over which estimates stay correlated.",
)
@click.option("--checks", is_flag=True, help="Read the rows again, and say which assumptions fail.")
@shared.save
@shared.output
@shared.table(*TABLES, "anova", "vif", "first_stage", "fixed_effects", "average")
@shared.level
@shared.adjust
@shared.reading
@shared.running
@shared.scheduler
def fit(files: tuple[str, ...], table: str, level: float, checks: bool, **options: Any) -> None:
    """Fit FORMULA to FILES, and print a summary.

    FILES are Parquet, Arrow, CSV or JSON Lines files, globs or folders, or - for standard input.

    \b
    Examples:
      fastols fit sales.csv "units ~ price + promo"
      fastols fit sales/ "units ~ price" --by store --by year -o slopes.parquet
      fastols fit sales/ "units ~ price" --by store --filter "year >= 2020" --save model.parquet
      fastols fit panel.csv "y ~ x + [price ~ cost] | firm + year" --cluster firm
    """
    lags = options.pop("average_lags")
    if lags is not None and table != "average":
        raise click.UsageError("--average-lags goes with --table average.")
    session = Session(files, options)
    fitted = fastols.ols(session.data, **session.options)
    finish(session, fitted, table, level, checks, lags or 0)


@click.command()
@click.argument("model")
@shared.files
@click.option("--interval", type=click.Choice(["confidence", "prediction"]), help="Add intervals.")
@click.option(
    "--scale",
    type=click.Choice(["response", "link"]),
    help="For a glm, link gives the linear predictor.",
)
@shared.level
@shared.keep
@shared.output
@shared.reading
@shared.scheduler
def predict(model: str, files: tuple[str, ...], level: float, **options: Any) -> None:
    """Predict each row of FILES from a saved MODEL of any kind.

    \b
    Examples:
      fastols predict model.parquet next_week.parquet --keep store -o forecast.parquet
      cat next_week.csv | fastols predict model.parquet - --interval prediction
    """
    session, loaded = Session(files, options, model), fastols.load(model)
    if "interval" in session.options:
        from fastols.results.regression import Regression

        if not isinstance(loaded, Regression):
            raise ArgumentError(f"{session.find([model])[0]} is a model that has no intervals.")
        session.options["level"] = level
    if "scale" in session.options and "scale" not in inspect.signature(loaded.predict).parameters:
        raise ArgumentError(f"{session.find([model])[0]} is a model that takes no --scale.")
    predicting = partial(loaded.predict, session.data, **session.options)
    session.stream_rows(predicting, ["prediction"], options["keep"])


@click.command()
@click.argument("model")
@shared.files
@click.option(
    "--save",
    metavar="MODEL",
    required=True,
    help="The file for the updated models. It may be MODEL.",
)
@click.option(
    "--decay",
    type=click.FloatRange(0, 1, min_open=True),
    help="Multiply the old rows' weights by this.",
)
@click.option("--no-filter", is_flag=True, help="Add all the rows, though the fit had a filter.")
@click.option("--allow-repeats", is_flag=True, help="Add a batch that the fit already holds.")
@shared.output
@shared.table(*TABLES)
@shared.level
@shared.adjust
@shared.reading
@shared.running
@shared.scheduler
def update(model: str, files: tuple[str, ...], table: str, level: float, **options: Any) -> None:
    """Add the rows of FILES to a saved MODEL.

    \b
    Example:
      fastols update model.parquet sales/day=tuesday --save model.parquet
    """
    if options.pop("no_filter"):
        if options["filter"] is not None:
            raise click.UsageError("Choose --filter or --no-filter, not both.")
        options["filter"] = False
    session, loaded = Session(files, options, model, may_replace=True), fastols.load(model)
    if not isinstance(loaded, fastols.Fit):
        raise ArgumentError(
            f"{session.find([model])[0]} is not a plain least-squares fit, so rows cannot be added "
            f"to it. {loaded._REFUSALS.get('update', '')}"
        )
    finish(session, loaded.update(session.data, **session.options), table, level, False)


@click.command()
@shared.model
@shared.absorb
@shared.covariance
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME",
    help="A diagnostic, or a column of the data. Repeat for several. By default, all diagnostics "
    "but dfbetas.",
)
@click.option("--checks", is_flag=True, help="Give each model's tests of assumptions instead.")
@shared.output
@shared.reading
@shared.running
@shared.scheduler
def diagnose(
    files: tuple[str, ...], columns: tuple[str, ...], checks: bool, **options: Any
) -> None:
    """Give each row's residual, leverage and influence.

    \b
    Examples:
      fastols diagnose sales/ "units ~ price" --by store -o rows.parquet
      fastols diagnose sales.csv "units ~ price" --column store --column cooks_distance
    """
    session = Session(files, options)
    fitted = fastols.ols(session.data, **session.options)
    session.check(fitted.statistics())
    if checks:
        session.write(fitted.checks())
    else:
        from fastols.inference.rowwise import DIAGNOSTICS

        copied = [name for name in columns if name not in DIAGNOSTICS]
        session.stream_rows(
            partial(fitted.diagnostics, columns or None),
            list(DIAGNOSTICS) if columns else ["fitted"],
            copied,
        )
