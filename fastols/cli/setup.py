"""The commands for a new installation."""

import tempfile
import time
from pathlib import Path

import click

import fastols


@click.command()
@click.option(
    "--stores", type=click.IntRange(1, 2_000_000), default=100_000, help="100,000 by default."
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="The same seed gives the same sales."
)
@click.option("--keep", metavar="FILE", help="Keep the sales in this .parquet file.")
def demo(stores: int, seed: int, keep: str | None) -> None:
    """Generate store sales in a Parquet file, and fit a regression for each store.

    \b
    Example:
      fastols demo --stores 1000 --keep sales.parquet
    """
    from fastols.data.output.files import check_output, write_tables
    from fastols.demo import FORMULA, WEEKS, store_sales

    with tempfile.TemporaryDirectory() as folder:
        path = check_output(
            keep or Path(folder, "sales.parquet"),
            [],
            (".parquet", ".pq", ".arrow", ".feather", ".ipc"),
        )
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


@click.command()
def warmup() -> None:
    """Compile every kernel now, so that no later call waits.

    Compiled code is kept beside the package, or in NUMBA_CACHE_DIR. It suits only this kind of
    processor.

    \b
    Example, in a container image:
      RUN fastols warmup
    """
    from fastols.cli.warmup import steps

    for name, step in steps().items():
        start = time.perf_counter()
        step()
        click.echo(f"Ready for {name}, in {time.perf_counter() - start:.1f} s.", err=True)
