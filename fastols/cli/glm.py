"""The commands for generalised linear models and Huber's loss."""

from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.results import finish
from fastols.cli.session import Session

TABLES = ("coefficients", "wide", "statistics", "diagnostics", "average")


@click.command()
@shared.model
@click.option(
    "--family",
    type=click.Choice(["binomial", "poisson", "gamma"]),
    help="For a yes or no (the default), a count, or a positive amount.",
)
@click.option(
    "--link",
    type=click.Choice(["logit", "probit", "log"]),
    help="By default logit for the binomial family, and else log.",
)
@click.option("--trials", metavar="COLUMN", help="The trials whose successes the target counts.")
@shared.covariance
@shared.results(*TABLES, "anova")
@shared.reading
@shared.running
@shared.scheduler
def glm(files: tuple[str, ...], table: str, level: float, **options: Any) -> None:
    """Fit a logistic, probit, Poisson or gamma model to FILES.

    \b
    Examples:
      fastols glm visits.csv "bought ~ price + member" --family binomial
      fastols glm sales/ "units ~ price + offset(log(days))" --family poisson --by store
    """
    session = Session(files, options)
    finish(session, fastols.glm(session.data, **session.options), table, level)


@click.command()
@shared.model
@click.option(
    "--tuning",
    type=float,
    help="The residual, in scales, beyond which a row has less weight; 1.345 by default.",
)
@shared.periods
@shared.results(*TABLES)
@shared.reading
@shared.running
@shared.scheduler
def huber(files: tuple[str, ...], table: str, level: float, **options: Any) -> None:
    """Fit FORMULA to FILES, with less weight for outliers.

    \b
    Examples:
      fastols huber sales/ "units ~ price + promo" --by store -o slopes.parquet
      fastols huber sales.csv "units ~ price" --table diagnostics -o weights.csv
    """
    session = Session(files, options)
    finish(session, fastols.huber(session.data, **session.options), table, level)
