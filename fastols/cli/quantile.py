"""The command for quantile regression."""

from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.glm import TABLES
from fastols.cli.results import finish
from fastols.cli.session import Session


def _quantiles(_: Any, __: Any, texts: tuple[str, ...]) -> float | list[float]:
    values = [click.FLOAT(part) for text in texts for part in text.split(",")]
    return values if len(values) > 1 else values[0]


@click.command()
@shared.model
@click.option(
    "-q",
    "--q",
    multiple=True,
    default=["0.5"],
    callback=_quantiles,
    metavar="Q",
    help="The quantile; 0.5 by default. Repeat for several, or list them with commas.",
)
@shared.periods
@shared.results(*TABLES)
@shared.reading
@shared.running
def quantile(files: tuple[str, ...], table: str, level: float, **options: Any) -> None:
    """Fit the median, or other quantiles, of FORMULA to FILES.

    \b
    Examples:
      fastols quantile sales.csv "units ~ price + promo"
      fastols quantile sales/ "units ~ price" --by store -q 0.1 -q 0.9 --save bands.parquet
    """
    session = Session(files, options)
    finish(session, fastols.quantile(session.data, **session.options), table, level)
