"""The commands for penalised fits."""

from typing import Any

import click

import fastols
from fastols.cli import options as shared
from fastols.cli.results import TABLES, finish
from fastols.cli.session import Session


def _alphas(_: Any, __: Any, text: str) -> str | list[float]:
    return text if text == "cv" else [click.FLOAT(part) for part in text.split(",")]


_penalised = shared.together(
    shared.model,
    click.option(
        "--alpha",
        default="1",
        callback=_alphas,
        metavar="ALPHA",
        help="The penalty's strength, 1 by default; a list with commas; or cv to choose one.",
    ),
    click.option(
        "--unpenalised",
        multiple=True,
        metavar="TERM",
        help="A term that gets no penalty. Repeat for several.",
    ),
    click.option("--scale", is_flag=True, help="Penalise in standard deviations of each term."),
    click.option("--positive", is_flag=True, help="Keep the penalised slopes from being negative."),
    click.option(
        "--folds",
        metavar="FOLDS",
        callback=shared.number_or_text,
        help="For cross-validation, the number of folds or a column that names them.",
    ),
    click.option(
        "--rule",
        type=click.Choice(["min", "1se"]),
        help="The least error (the default), or the largest alpha within one standard error of it.",
    ),
    click.option("--seed", type=int, help="The seed that assigns rows to folds."),
    shared.save,
    shared.output,
    shared.table(*TABLES, "path", "cross_validate"),
    shared.reading,
    shared.running,
    shared.scheduler,
)


@click.command()
@click.option(
    "--l1-ratio",
    type=click.FloatRange(0, 1),
    default=1.0,
    help="Below 1, the default, this is an elastic net.",
)
@_penalised
def lasso(files: tuple[str, ...], table: str, **options: Any) -> None:
    """Fit FORMULA to FILES with a penalty on the slopes' sizes.

    \b
    Example:
      fastols lasso sales/ "units ~ ." --by store --alpha cv --rule 1se --unpenalised price --scale
    """
    session = Session(files, options)
    finish(session, fastols.elastic_net(session.data, **session.options), table)


@click.command()
@_penalised
def ridge(files: tuple[str, ...], table: str, **options: Any) -> None:
    """Fit FORMULA to FILES with a penalty on the slopes' squares.

    \b
    Example:
      fastols ridge sales/ "units ~ ." --by store --alpha cv --scale --save model.parquet
    """
    session = Session(files, options)
    finish(session, fastols.ridge(session.data, **session.options), table)
