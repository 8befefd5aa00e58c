"""One command's inputs and outputs, checked before any work is done."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastols.errors import ArgumentError, DataError, missing_extra

if TYPE_CHECKING:
    from fastols.data.sources.locations import Location

_SHOWN_ROWS = 40
_CONNECT_SECONDS = 10
_USABLE = {"ok", "rank_deficient", "saturated"}


class Session:
    """Takes the options that name places out of `options`, and leaves a function's arguments."""

    def __init__(
        self, files: Sequence[str], options: dict[str, Any], *others: str, may_replace: bool = False
    ) -> None:
        """`others` are further inputs. `--save` can name one only with `may_replace`."""
        from fastols.data.output.files import Pipe, check_output

        self._piped, self._is_strict = options.pop("piped", None), options.pop("strict", False)
        self.adjust = options.pop("adjust", None)
        self.contrasts = list(options.pop("contrasts", ()))
        self.anova_type = options.pop("anova_type", None)
        self.average_lags = options.pop("average_lags", None)
        table = click.get_current_context().params.get("table", "coefficients")
        for flag, is_given, tables in (
            ("--adjust", self.adjust, ("coefficients", "average")),
            ("--contrast", self.contrasts, ("coefficients", "average")),
            ("--anova-type", self.anova_type, ("anova",)),
            ("--average-lags", self.average_lags is not None, ("average",)),
        ):
            if is_given and table not in tables:
                raise click.UsageError(f"{flag} goes with --table {tables[0]}.")
        self.data = self.find(files) if files else []
        output, kind, save = (options.pop(name, None) for name in ("output", "to", "save"))
        if kind and output not in (None, "-"):
            raise click.UsageError("--to is for standard output. A file's format is its extension.")
        self.is_asked = bool(output or kind or self.adjust or self.contrasts)
        self._is_to_file = output not in (None, "-")
        kept = _files_in([*self.data, *(() if may_replace else others)])
        self.save = save and check_output(save, kept, ())
        self.output: Any = None
        if self._is_to_file:
            self.output = check_output(output, _files_in([*self.data, *others]))
            if self.save and self.save.is_same_file(self.output):
                raise ArgumentError(f"--save and --output both name {self.output}.")
        elif output or kind or not sys.stdout.isatty():
            suffix = ".arrows" if kind == "arrow" else f".{kind or 'csv'}"
            self.output = Pipe(sys.stdout.buffer, suffix)
        if address := options.pop("scheduler", None):
            options["client"] = _connect(address)
        self.options = {
            name: value for name, value in options.items() if value is not None and value != ()
        }

    def find(self, files: Sequence[str]) -> list["Location"]:
        """Locate the paths and URIs in some arguments. Standard input is first copied to a file."""
        from fastols.data.sources.locations import failing_as
        from fastols.data.sources.paths import locate_all

        if "-" not in files:
            return locate_all(files)
        with failing_as("Cannot copy standard input to a temporary file"):
            folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
            with Path(folder, f"standard-input.{self._piped}").open("wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        return locate_all([copy.name if file == "-" else file for file in files])

    def check(self, statistics: Any, is_rolling: bool = False) -> None:
        """Say how many models came out null, and refuse a job that has no other."""
        import pyarrow.compute as pc

        statuses = statistics["status"]
        if is_rolling:  # a window that has yet to fill is no fault
            is_filling = pc.and_(
                pc.equal(statuses, "too_few_rows"), pc.equal(statistics["n_dropped"], 0)
            )
            statuses = statuses.filter(pc.invert(is_filling))
        counts = {row["values"]: row["counts"] for row in pc.value_counts(statuses).to_pylist()}
        faults = ", ".join(
            f"{count:,} {status}" for status, count in counts.items() if status != "ok"
        )
        if not counts.keys() & _USABLE:
            cause = faults or ("no window is full" if statistics.num_rows else "there are no rows")
            raise DataError(f"No model could be fitted: {cause}.")
        if faults:
            share = f"{len(statuses) - counts.get('ok', 0):,} of {len(statuses):,}"
            finding = f"{share} models came out null, wholly or in part: {faults}."
            if self._is_strict:
                raise DataError(f"{finding} With --strict, that is an error.")
            click.echo(finding, err=True)

    def stream_rows(
        self, make: Callable[..., Any], endings: Sequence[str], copied: Sequence[str]
    ) -> None:
        """Deliver a table of rows, and say how many have a null in a column with such an ending."""
        from fastols.data.output.nulls import CountedOutput

        counted = CountedOutput(self.output, endings, copied, self._is_strict)
        self._stream(lambda output: make(output=counted))
        if counted.n_null:
            click.echo(counted.finding, err=True)

    def _stream(self, make: Callable[..., Any]) -> None:
        """Deliver the table of a method that takes `output=`."""
        table = make(output=self.output)
        if self._is_to_file:
            click.echo(f"Wrote {self.output}.", err=True)
        elif table is not None:
            _show(table)

    def write(self, table: Any) -> None:
        """Deliver a table."""
        from fastols.data.output.files import deliver

        self._stream(lambda output: deliver([table], output, ()))

    def keep(self, model: Any) -> None:
        """Save a model, if that was asked for."""
        if self.save:
            model.save(self.save)
            click.echo(f"Saved {self.save}.", err=True)

    def say(self, text: object) -> None:
        """Print a summary, out of the way of a table that goes to standard output."""
        click.echo(text, err=self.is_asked and not self._is_to_file)


def _files_in(inputs: Sequence[Any]) -> Iterator["Location"]:
    """List the files behind some inputs. This is lazy, as only an output that exists needs it."""
    from fastols.data.sources.paths import find_files, is_delta_folder, locate_all

    for place in locate_all(inputs) if inputs else ():
        if not is_delta_folder([place]):  # the fit itself guards a Delta table's files
            yield from (found.location for found in find_files([place]))


def _show(table: Any) -> None:
    from fastols.data.output.report import Report, grid

    n_more = table.num_rows - _SHOWN_ROWS
    rest = [[f"and {n_more:,} more rows. Use -o, or a pipe, for all."]] if n_more > 0 else []
    click.echo(Report.of([grid(table[:_SHOWN_ROWS], is_data=True), *rest]))


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise missing_extra("--scheduler needs Dask", "dask", "distributed") from error
    try:
        return click.get_current_context().with_resource(Client(address, timeout=_CONNECT_SECONDS))
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
