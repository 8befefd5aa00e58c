"""The command for subset searches."""

from functools import partial
from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.session import Session


@click.command()
@shared.model
@click.option(
    "--method",
    type=click.Choice(["best", "all", "forward", "backward", "mixed"]),
    default="best",
    help="An exact search (the default), every subset, or a stepwise direction.",
)
@click.option(
    "--criterion",
    type=click.Choice(["aic", "bic", "cp", "adj_r2", "p_value"]),
    help="What ranks the subsets. Without it, an exact search gives the best of each size.",
)
@click.option("--n-best", type=click.IntRange(min=1), help="How many subsets to keep.")
@click.option("--min-size", type=click.IntRange(min=0), help="The fewest terms.")
@click.option("--max-size", type=click.IntRange(min=0), help="The most terms.")
@click.option(
    "--include", multiple=True, metavar="TERM", help="A term for every subset. Repeat for several."
)
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="When to cut an exact search short."
)
@shared.save
@shared.output
@shared.table("models", "coefficients", "statistics", "inclusion")
@shared.reading
@shared.running
@shared.scheduler
def select(files: tuple[str, ...], method: Any, table: str, **options: Any) -> None:
    """Search the subsets of FORMULA's terms. --save keeps the best.

    \b
    Examples:
      fastols select players.csv "salary ~ ." --max-size 8
      fastols select sales/ "units ~ ." --by store --criterion bic --save best.parquet
    """
    if table == "inclusion" and method != "all":
        raise click.UsageError("--table inclusion goes with --method all.")
    session = Session(files, options)
    searches: dict[str, Any] = {"best": fastols.best_subset, "all": fastols.all_subsets}
    search = searches.get(method, partial(fastols.stepwise, direction=method))
    found = search(session.data, **session.options)
    is_of_best, best = table in ("coefficients", "statistics"), found.best()
    session.check(best.statistics())
    session.keep(best)
    session.write(getattr(best if is_of_best else found, table)())
