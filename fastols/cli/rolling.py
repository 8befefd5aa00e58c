"""The command for rolling windows."""

from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.options import number_or_text
from fastols.cli.results import table_of
from fastols.cli.session import Session


@click.command()
@shared.model
@click.option(
    "--window",
    required=True,
    metavar="LENGTH",
    callback=number_or_text,
    help="A count of rows, a duration such as 30d or 60mo, or expanding.",
)
@click.option("--order-by", metavar="COLUMN", help="The rows' order; input order by default.")
@click.option("--min-rows", type=click.IntRange(min=0), help="The fewest usable rows in a model.")
@click.option(
    "--half-life",
    metavar="LENGTH",
    callback=number_or_text,
    help="The age at which a weight is halved.",
)
@click.option(
    "--every", metavar="LENGTH", callback=number_or_text, help="One model a period: 20, 1w, 1mo."
)
@click.option(
    "--gap",
    metavar="LENGTH",
    callback=number_or_text,
    help="End each window this long before its row: 1, 5d, 1mo.",
)
@click.option(
    "--cov",
    type=click.Choice(["classical", "HC0", "HC1", "HC2", "HC3", "HAC"]),
    default="classical",
    help="The covariance behind the errors; classical by default.",
)
@click.option("--lags", type=click.IntRange(min=0), help="With --cov HAC, the lags to allow for.")
@shared.unit
@shared.results("wide", "coefficients", "statistics", "diagnostics")
@shared.reading
@shared.running
def roll(files: tuple[str, ...], window: Any, table: str, level: float, **options: Any) -> None:
    """Fit FORMULA to the window that ends at each row. --save keeps the latest.

    \b
    Examples:
      fastols roll returns/ "ret ~ mkt" --by ticker --order-by day --window 252 -o betas.parquet
      fastols roll returns.csv "ret ~ mkt" --order-by day --window 365d --every 1mo
      fastols roll returns.csv "ret ~ mkt" --order-by month --window 60mo --gap 1 --cov HC1
    """
    session = Session(files, options)
    length = None if window == "expanding" else window
    fitted = fastols.rolling(session.data, window=length, **session.options)
    session.check(fitted.statistics(), is_rolling=True)
    session.keep(fitted.latest() if session.save else None)
    session.write(table_of(session, fitted, table, level))
