"""The commands for least squares, and for saved models."""

import inspect
from functools import partial
from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.results import TABLES, finish
from fastols.cli.session import Session
from fastols.errors import ArgumentError


@click.command()
@shared.model
@shared.absorb
@shared.covariance
@click.option("--min-rows", type=click.IntRange(min=0), help="The fewest usable rows in a model.")
@click.option("--checks", is_flag=True, help="Read the rows again, and say which assumptions fail.")
@shared.results(*TABLES, "anova", "vif", "first_stage", "fixed_effects", "average")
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
    session = Session(files, options)
    fitted = fastols.ols(session.data, **session.options)
    finish(session, fitted, table, level, checks)


@click.command()
@click.argument("model")
@shared.files
@click.option("--interval", type=click.Choice(["confidence", "prediction"]), help="Add intervals.")
@click.option(
    "--scale",
    type=click.Choice(["response", "link"]),
    help="With response, undo a target's logarithm. For a glm, link gives the linear predictor.",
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
@shared.table(*TABLES, "average")
@shared.inference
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
