"""The command line. It imports the engine only once a command runs, so `--help` is quick."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

import fastols
from fastols.errors import FastOLSError

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FastOLSError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(_INTERRUPTED)


@click.group(
    cls=_Commands, name="fastols", context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(fastols.__version__, prog_name="fastols")
def main() -> None:
    """Fit one regression, or millions, from Parquet and Arrow files."""


@main.command()
@click.argument("files", nargs=-1, required=True)
@click.argument("formula")
@click.option(
    "--by",
    multiple=True,
    metavar="KEY",
    help="Fit a model for each value of this column. Repeat for several.",
)
@click.option("--weights", metavar="COLUMN", help="Weight the rows by this column.")
@click.option(
    "--weight-kind",
    type=click.Choice(["variance", "frequency"]),
    default="variance",
    help="Whether the weights are inverse variances (the default) or counts of rows.",
)
@click.option(
    "--cov",
    type=click.Choice(["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]),
    default="classical",
    help="The covariance behind the errors; classical by default.",
)
@click.option("--cluster", metavar="COLUMN", help="With --cov cluster, each row's cluster.")
@click.option("--lags", type=click.IntRange(min=0), help="With --cov HAC, the lags to allow for.")
@click.option("--order-by", metavar="COLUMN", help="The rows' order, for HAC and the checks.")
@click.option(
    "--missing",
    multiple=True,
    metavar="MARK",
    help="Text that means a missing value. Repeat for several.",
)
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="Read text as numbers with this decimal mark."
)
@click.option("--checks", is_flag=True, help="Read the rows again, and say which assumptions fail.")
@click.option(
    "-o", "--output", metavar="OUT", help="Write a table to this .parquet or .arrow file."
)
@click.option(
    "--table",
    type=click.Choice(["coefficients", "wide", "statistics"]),
    default="coefficients",
    help="The table to write: a row per term (the default), the estimates side by side, or a row "
    "of statistics per model.",
)
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    help="The coverage of the intervals in the output; 0.95 by default.",
)
@click.option("--threads", type=click.IntRange(min=1), help="All usable cores by default.")
def fit(
    files: tuple[str, ...],
    formula: str,
    by: tuple[str, ...],
    output: str | None,
    table: str,
    level: float,
    missing: tuple[str, ...],
    checks: bool,
    **options: Any,
) -> None:
    """Fit FORMULA to FILES, and print a summary.

    FILES are Parquet or Arrow files, globs or folders.

    \b
    Examples:
      fastols fit sales.parquet "units ~ price + promo"
      fastols fit sales/ "units ~ price" --by store --by year -o slopes.parquet
    """
    from fastols.data.paths import find_files
    from fastols.output import check_output, write_tables

    if "~" not in formula:
        raise click.UsageError(
            f'The last argument must be a quoted formula such as "y ~ a + b", not {formula!r}.'
        )
    paths = find_files(files)
    path = None if output is None else check_output(output, paths)
    fitted = fastols.ols(paths, formula, by=by, missing=missing or None, **options)
    if path is not None:
        results = (
            fitted.statistics()
            if table == "statistics"
            else fitted.coefficients(level, table == "wide")
        )
        write_tables([results], path)
        click.echo(f"Wrote {len(results):,} rows to {path}.", err=True)
    click.echo(fitted.summary(checks))


@main.command()
@click.option(
    "--stores", type=click.IntRange(1, 2_000_000), default=100_000, help="100,000 by default."
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="The same seed gives the same sales."
)
@click.option("--keep", metavar="FILE", help="Keep the sales in this .parquet file.")
def demo(stores: int, seed: int, keep: str | None) -> None:
    """Generate store sales in a Parquet file, and fit a regression for each store."""
    from fastols.demo import FORMULA, WEEKS, store_sales
    from fastols.output import check_output, write_tables

    with tempfile.TemporaryDirectory() as folder:
        path = check_output(keep or Path(folder, "sales.parquet"), [])
        click.echo(f"Generating {WEEKS} weeks of sales for {stores:,} stores...", err=True)
        sales = store_sales(stores, seed)
        write_tables([sales], path)
        click.echo("Warming up. The very first run compiles the kernels...", err=True)
        fastols.ols(path, FORMULA, by="store", progress=False)
        seconds = {}
        for origin, data in (("memory", sales), ("the Parquet file", path)):
            start = time.perf_counter()
            fitted = fastols.ols(data, FORMULA, by="store")
            seconds[origin] = time.perf_counter() - start
    click.echo(f"\n{fitted.summary(checks=False)}\n")
    for origin, taken in reversed(seconds.items()):
        click.echo(
            f"From {origin}: {stores:,} regressions in {taken * 1000:,.0f} ms, or "
            f"{stores / taken:,.0f} a second."
        )
