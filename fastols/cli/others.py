"""The commands for selection, rolling windows, scans and neighbours."""

from functools import partial
from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.linear import table_of
from fastols.cli.options import number_or_text
from fastols.cli.session import Session

_READING = ("missing", "decimal", "separator", "skip_rows", "encoding", "date_format")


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
def select(files: tuple[str, ...], method: str, table: str, **options: Any) -> None:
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
    is_of_best = table in ("coefficients", "statistics")
    best = found.best() if session.save or is_of_best else None
    session.keep(best)
    session.write(getattr(best if is_of_best else found, table)())


@click.command()
@shared.model
@click.option(
    "--window",
    required=True,
    metavar="LENGTH",
    callback=number_or_text,
    help="A count of rows, a duration such as 30d, or expanding.",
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
@shared.save
@shared.output
@shared.table("wide", "coefficients", "statistics", "diagnostics")
@shared.level
@shared.reading
@shared.running
def roll(files: tuple[str, ...], window: Any, table: str, level: float, **options: Any) -> None:
    """Fit FORMULA to the window that ends at each row. --save keeps the latest.

    \b
    Examples:
      fastols roll returns/ "ret ~ mkt" --by ticker --order-by day --window 252 -o betas.parquet
      fastols roll returns.csv "ret ~ mkt" --order-by day --window 365d --every 1mo
    """
    session = Session(files, options)
    length = None if window == "expanding" else window
    fitted = fastols.rolling(session.data, window=length, **session.options)
    session.keep(fitted.latest() if session.save else None)
    session.write(table_of(fitted, table, level))


@click.command()
@shared.model
@click.option("--controls", metavar="TERMS", help='Terms in every regression: "age + C(site)".')
@shared.output
@shared.level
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
    session.write(fastols.scan(session.data, controls=held, **session.options).coefficients(level))


@click.command()
@shared.model
@click.option(
    "-k",
    "--k",
    default="5",
    callback=number_or_text,
    metavar="K",
    help="The number of neighbours, or cv to choose it; 5 by default.",
)
@click.option("--weighting", type=click.Choice(["uniform", "distance"]), help="uniform by default.")
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "manhattan", "chebyshev"]),
    help="euclidean by default.",
)
@click.option("--scale", is_flag=True, help="Divide each dimension by its standard deviation.")
@click.option(
    "--folds",
    metavar="FOLDS",
    callback=number_or_text,
    help="A number of folds, or their column. By default one row is left out at a time.",
)
@click.option("--predict", "new", multiple=True, metavar="FILE", help="Predict this file's rows.")
@shared.keep
@shared.save
@shared.output
@shared.table("statistics", "errors", "compare")
@shared.reading
@shared.running
def knn(
    files: tuple[str, ...],
    new: tuple[str, ...],
    keep: tuple[str, ...],
    table: str,
    folds: Any,
    **options: Any,
) -> None:
    """Predict from the nearest rows of FILES, or see how well that works.

    --table errors gives the cross-validated error of each k. --table compare sets the best k
    beside the linear model.

    \b
    Examples:
      fastols knn homes.csv "price ~ lat + lon" -k 10 --predict listings.csv -o prices.csv
      fastols knn homes.csv "price ~ area + age" -k cv --scale --save model.parquet
      fastols knn homes.csv "price ~ area + age" --scale --table compare
    """
    if new and table != "statistics":
        raise click.UsageError("Choose --predict or --table, not both.")
    session = Session(files, options, *(file for file in new if file != "-"))
    k = session.options.pop("k")
    if session.save or table != "compare":
        model = fastols.knn(
            session.data, k=k, folds=folds if k == "cv" else None, **session.options
        )
        session.keep(model)
    if table == "compare":
        formula = session.options.pop("formula")
        session.write(fastols.compare(session.data, formula, folds=folds, **session.options).best())
    elif new:
        reading = {name: value for name, value in session.options.items() if name in _READING}
        session.stream(partial(model.predict, session.find(new), keep=keep, **reading))
    else:
        session.write(
            model.cross_validate(folds=folds) if table == "errors" else model.statistics()
        )
