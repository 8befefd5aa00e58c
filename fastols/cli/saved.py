"""The commands that take model files of any kind."""

from typing import Any

import click
from click.core import ParameterSource

import fastols
from fastols.cli import options as shared
from fastols.cli.results import TABLES, finish, table_of
from fastols.cli.session import Session
from fastols.errors import ArgumentError, DataError


def _given_options() -> list[str]:
    """List the options that the user typed."""
    context = click.get_current_context()
    return [
        param.opts[-1]
        for param in context.command.params
        if isinstance(param, click.Option)
        and context.get_parameter_source(str(param.name)) == ParameterSource.COMMANDLINE
    ]


@click.command()
@click.argument("model")
@shared.output
@shared.table(*TABLES, "anova", "vif", "first_stage", "fixed_effects", "population", "average")
@shared.inference
def show(model: str, table: str, level: float, **options: Any) -> None:
    """Print a saved MODEL's summary, or give one of its tables.

    \b
    Examples:
      fastols show model.parquet
      fastols show model.parquet --table statistics
      fastols show model.parquet --adjust bh -o slopes.csv
      fastols show model.parquet --contrast "price + rival_price"
    """
    session = Session((), options, model)
    loaded: Any = fastols.load(model)
    if _given_options():
        session.write(table_of(session, loaded, table, level))
    else:
        session.say(loaded.summary())


@click.command()
@click.argument("model")
@shared.files
@click.option("--weights", metavar="COLUMN", help="Weight the rows by this column.")
@click.option(
    "--scale",
    type=click.Choice(["model", "response"]),
    help="With response, compare in the units of a target before its logarithm.",
)
@shared.output
@shared.reading
def score(model: str, files: tuple[str, ...], **options: Any) -> None:
    """Compare a saved MODEL's predictions with targets in FILES.

    \b
    Example:
      fastols score model.parquet last_week.parquet -o errors.csv
    """
    is_strict = options["strict"]
    session, loaded = Session(files, options, model), fastols.load(model)
    scores = loaded.score(session.data, **session.options)
    counts, n_unscored = scores["n"].to_numpy(), scores["n_unscored"].to_numpy().sum()
    if not counts.any():
        raise DataError("No row could be scored: each lacks a target, a predictor or a model.")
    if n_unscored or not counts.all():
        finding = (
            f"{n_unscored:,} predictions were not scored, and {(counts == 0).sum():,} of "
            f"{len(counts):,} models have no score."
        )
        if is_strict:
            raise DataError(f"{finding} With --strict, that is an error.")
        click.echo(finding, err=True)
    session.write(scores)


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--save",
    metavar="MODEL",
    required=True,
    help="The file for the merged models. It may be one of MODELS.",
)
@click.option("--allow-repeats", is_flag=True, help="Count twice a batch that two of them hold.")
@shared.output
@shared.table(*TABLES, "average")
@shared.inference
@shared.strict
def merge(models: tuple[str, ...], table: str, level: float, **options: Any) -> None:
    """Join saved least-squares MODELS into the fit to all their rows.

    \b
    Example:
      fastols merge model.parquet tuesday.parquet --save model.parquet
    """
    session = Session((), options, *models, may_replace=True)
    finish(session, fastols.merge(models, **session.options), table, level)


@click.command()
@click.argument("model")
@click.option(
    "--term",
    "terms",
    multiple=True,
    metavar="TERM",
    help="A term that varies between groups; the others are shared. Repeat for several.",
)
@shared.results(*TABLES, "population")
@shared.strict
def pool(model: str, table: str, level: float, **options: Any) -> None:
    """Draw the groups of a saved MODEL toward each other.

    \b
    Examples:
      fastols pool model.parquet --save pooled.parquet
      fastols pool model.parquet --term Intercept --term price -o slopes.csv
    """
    session, loaded = Session((), options, model), fastols.load(model)
    if not hasattr(loaded, "pool"):
        raise ArgumentError(
            f"Only a plain least-squares fit can be pooled, not a {type(loaded).__name__}."
        )
    finish(session, loaded.pool(**session.options), table, level)


@click.command()
@click.argument("model")
@click.argument("keys")
@click.option("--save", metavar="MODEL", required=True, help="The file for the chosen models.")
def take(model: str, keys: str, **options: Any) -> None:
    """Keep the models of MODEL whose keys are in the file KEYS.

    \b
    Example:
      fastols take model.parquet open_stores.csv --save open.parquet
    """
    session = Session([keys], options, model)
    if len(session.data) > 1:
        raise click.UsageError("KEYS is one file.")
    chosen = fastols.load(model).take(session.data[0])
    session.keep(chosen)
    session.say(repr(chosen))


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--title", "titles", multiple=True, metavar="TEXT", help="A model's title. Repeat for each."
)
@click.option(
    "--term", "terms", multiple=True, metavar="TERM", help="A term to show. Repeat for several."
)
@click.option("--digits", type=click.IntRange(1, 17), default=3, help="3 by default.")
@click.option("--stars/--no-stars", default=True, help="Whether to mark small p-values.")
@click.option(
    "--to",
    "kind",
    type=click.Choice(["text", "latex", "markdown", "html"]),
    default="text",
    help="The format; text by default.",
)
def table(
    models: tuple[str, ...],
    titles: tuple[str, ...],
    terms: tuple[str, ...],
    kind: str,
    **options: Any,
) -> None:
    """Print saved MODELS side by side.

    \b
    Example:
      fastols table plain.parquet within.parquet --term price --to latex > table.tex
    """
    if titles and not len(models) == len(titles) == len(set(titles)):
        raise click.UsageError("Give each model a --title of its own, or none.")
    fits: Any = list(map(fastols.load, models))
    fits = dict(zip(titles, fits, strict=True)) if titles else fits
    shown = fastols.table(fits, terms or None, **options)
    click.echo(shown if kind == "text" else getattr(shown, f"to_{kind}")().rstrip())


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="MODEL | FILES... FORMULA")
@shared.grouping
@shared.absorb
@shared.covariance
@click.option(
    "-o",
    "--output",
    "page",
    metavar="PAGE",
    default="report.html",
    help="The HTML file; report.html by default.",
)
@shared.reading
@shared.running
@shared.scheduler
def report(inputs: tuple[str, ...], page: str, **options: Any) -> None:
    """Write an HTML page of the summary, the checks and the plots.

    It is of a saved MODEL of any kind, or of FORMULA fitted to FILES. Only the second has the rows
    that most checks need.

    \b
    Examples:
      fastols report sales/ "units ~ price + promo" --by store -o stores.html
      fastols report model.parquet -o model.html
    """
    from fastols.data.output.files import check_output
    from fastols.results.plots.figures import load_pyplot

    *files, last = inputs
    if files:
        options["formula"] = shared.check_formula(None, None, last)
    elif unused := [flag for flag in _given_options() if flag != "--output"]:
        raise click.UsageError(f"{unused[0]} goes with files and a formula, not a saved model.")
    session = Session(files, options)
    place = check_output(page, session.data or [last], (".html", ".htm"))
    load_pyplot().switch_backend("agg")
    fitted: Any = fastols.ols(session.data, **session.options) if files else fastols.load(last)
    if files:
        session.check(fitted.statistics())
    fitted.report(place)
    click.echo(f"Wrote {place}.", err=True)
