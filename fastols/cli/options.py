"""The arguments and options that commands share."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]
FORMATS = click.Choice(["csv", "tsv", "jsonl", "parquet", "arrow"])


def together(*decorators: Decorator) -> Decorator:
    """Join some arguments and options."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def check_formula(_: Any, __: Any, text: str) -> str:
    """Refuse a last argument that is no formula."""
    if "~" not in text:
        raise click.UsageError(
            f'The last argument must be a quoted formula such as "y ~ a + b", not {text!r}.'
        )
    return text


def number_or_text(_: Any, __: Any, text: str | None) -> Any:
    """Read an option that is a number, or else a word or a duration."""
    if text is None or not text.replace(".", "", 1).isdecimal():
        return text
    return int(text) if text.isdecimal() else float(text)


files = click.argument("files", nargs=-1, required=True)

strict = click.option("--strict", is_flag=True, help="Fail if any model or row comes out null.")

reading = together(
    click.option("--filter", metavar="CONDITION", help='Use only these rows: "year >= 2020".'),
    click.option(
        "--missing",
        multiple=True,
        metavar="MARK",
        help="Text or a number that means a missing value. Repeat for several.",
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark in text."),
    click.option("--separator", metavar="TEXT", help="What separates a CSV file's columns."),
    click.option(
        "--skip-rows", type=click.IntRange(min=0), help="Lines above a CSV file's header."
    ),
    click.option("--encoding", metavar="NAME", help="Such as cp1252; utf-8 by default."),
    click.option("--date-format", metavar="FORMAT", help="How text spells dates: %d/%m/%Y."),
    click.option(
        "--from",
        "piped",
        type=FORMATS,
        default="csv",
        help="The format of standard input, which the file - names; csv by default.",
    ),
    strict,
)

running = together(
    click.option("--threads", type=click.IntRange(min=1), help="All usable cores by default."),
    click.option(
        "--progress/--no-progress",
        default=None,
        help="A bar on standard error; by default, for long work at a terminal.",
    ),
)

scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers."
)

grouping = together(
    click.option(
        "--by",
        multiple=True,
        metavar="KEY",
        help="Fit a model for each value of this column. Repeat for several.",
    ),
    click.option("--weights", metavar="COLUMN", help="Weight the rows by this column."),
    click.option(
        "--weight-kind",
        type=click.Choice(["variance", "frequency"]),
        default="variance",
        help="Whether the weights are inverse variances (the default) or counts of rows.",
    ),
)

model = together(files, click.argument("formula", callback=check_formula), grouping)

unit = click.option(
    "--unit", metavar="COLUMN", help="Each row's unit in a panel, for lag() and HAC."
)

periods = together(
    click.option("--order-by", metavar="COLUMN", help="Each row's period, for lag()."), unit
)

covariance = together(
    click.option(
        "--cov",
        type=click.Choice(["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]),
        help="The covariance behind the errors; classical by default, or as --cluster implies.",
    ),
    click.option(
        "--cluster",
        multiple=True,
        metavar="COLUMN",
        help="Cluster the errors by this column. Repeat for up to three ways.",
    ),
    click.option(
        "--lags", type=click.IntRange(min=0), help="With --cov HAC, the lags to allow for."
    ),
    click.option(
        "--order-by", metavar="COLUMN", help="Each row's period, for lag(), HAC and the checks."
    ),
    unit,
)

absorb = click.option(
    "--absorb",
    multiple=True,
    metavar="COLUMN",
    help="Absorb an effect for each value of this column, or each pair in a:b. Repeat for several.",
)

output = together(
    click.option(
        "-o",
        "--output",
        metavar="OUT",
        help="Write the table to a .parquet, .arrow, .csv, .tsv or .jsonl file, or - for standard "
        "output.",
    ),
    click.option("--to", type=FORMATS, help="The format of standard output; csv by default."),
)

level = click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    help="The coverage of the intervals; 0.95 by default.",
)

adjust = click.option(
    "--adjust",
    type=click.Choice(["bh", "holm"]),
    help="Give the coefficients with p-values that allow for the number of models.",
)

save = click.option("--save", metavar="MODEL", help="Keep the models in this Parquet file.")

keep = click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="Copy this column to the table. Repeat for several.",
)


contrast = click.option(
    "--contrast",
    "contrasts",
    multiple=True,
    metavar="SUM",
    help='Give this combination of the terms, such as "b - a", as the table. Repeat for several.',
)

_OF_TABLES = {
    "anova": click.option(
        "--anova-type",
        type=click.IntRange(1, 3),
        help="With --table anova, test each term after the earlier ones (1, the default), those "
        "that do not contain it (2), or all the others (3).",
    ),
    "average": click.option(
        "--average-lags",
        type=click.IntRange(min=0),
        help="With --table average, the periods over which estimates stay correlated.",
    ),
}


def table(*kinds: str) -> Decorator:
    """Give the option that chooses among tables, the first by default, and those that they take."""
    choice = click.option(
        "--table",
        type=click.Choice(kinds),
        default=kinds[0],
        help=f"The table to write; {kinds[0]} by default.",
    )
    return together(choice, *(_OF_TABLES[kind] for kind in kinds if kind in _OF_TABLES))


inference = together(contrast, level, adjust)


def results(*kinds: str) -> Decorator:
    """Give the options of a command that saves a fit, or writes one of these kinds of table."""
    return together(save, output, table(*kinds), inference)
