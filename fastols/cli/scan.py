"""The command for scans."""

from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.session import Session


@click.command()
@shared.model
@click.option("--controls", metavar="TERMS", help='Terms in every regression: "age + C(site)".')
@shared.output
@shared.level
@shared.adjust
@shared.reading
@shared.running
@shared.scheduler
def scan(files: tuple[str, ...], controls: str | None, level: float, **options: Any) -> None:
    """Regress the target on each of FORMULA's terms in turn.

    \b
    Example:
      fastols scan genes.parquet "height ~ ." --controls "age + sex" -o effects.csv
    """
    session, held = Session(files, options), controls and f"~ {controls}"
    found = fastols.scan(session.data, controls=held, **session.options)
    session.check(found.statistics())
    session.write(found.coefficients(level, adjust=session.adjust or "bh"))
