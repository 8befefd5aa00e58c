"""The command for nearest neighbours."""

from functools import partial
from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.options import number_or_text
from fastols.cli.session import Session

_READING = ("missing", "decimal", "separator", "skip_rows", "encoding", "date_format")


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
        session.check(model.statistics())
        session.keep(model)
    if table == "compare":
        formula = session.options.pop("formula")
        session.write(fastols.compare(session.data, formula, folds=folds, **session.options).best())
    elif new:
        reading = {name: value for name, value in session.options.items() if name in _READING}
        predicting = partial(model.predict, session.find(new), keep=keep, **reading)
        session.stream_rows(predicting, ["prediction"], keep)
    else:
        session.write(
            model.cross_validate(folds=folds) if table == "errors" else model.statistics()
        )
