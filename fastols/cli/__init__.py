"""The command line. It imports the engine only once a command runs, so `--help` is quick."""

import re
import sys
from typing import Any

import click

import fastols
from fastols.cli import (
    glm,
    linear,
    neighbours,
    penalised,
    quantile,
    rolling,
    saved,
    scan,
    selection,
    setup,
)
from fastols.errors import FastOLSError

_INTERRUPTED = 130


class _Commands(click.Group):
    def _explained(self, error: FastOLSError, ctx: click.Context) -> str:
        """Give an error's message, with the options that stand for the arguments that it names."""
        command = self.commands[ctx.invoked_subcommand or ""]
        flags = {
            param.name: param.opts[-1]
            for param in command.params
            if isinstance(param, click.Option)
        }
        named = dict.fromkeys(name for name in re.findall(r"(\w+)=", str(error)) if name in flags)
        spelt = [f"{name}= is {flags[name]}" for name in named]
        hints = ", ".join(spelt + ["filter=False is --no-filter"] * ("filter=False" in str(error)))
        return f"{error} (Here, {hints}.)" if hints else str(error)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FastOLSError as error:
            raise click.ClickException(self._explained(error, ctx)) from error
        except MemoryError as error:
            raise click.ClickException("There is not enough memory for this job.") from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(_INTERRUPTED)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    name="fastols",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        linear.fit,
        linear.predict,
        linear.update,
        linear.diagnose,
        saved.show,
        saved.score,
        saved.merge,
        saved.pool,
        saved.take,
        saved.table,
        saved.report,
        glm.glm,
        glm.huber,
        quantile.quantile,
        selection.select,
        penalised.lasso,
        penalised.ridge,
        rolling.roll,
        scan.scan,
        neighbours.knn,
        setup.demo,
        setup.warmup,
    ],
)
@click.version_option(fastols.__version__, prog_name="fastols")
def main() -> None:
    """Fit one regression, or millions, from Parquet, Arrow and CSV files.

    \b
    Examples:
      fastols demo
      fastols fit sales/ "units ~ price + promo" --by store --save model.parquet
      fastols predict model.parquet next_week.csv -o forecast.csv

    The exit code is 1 for a fault in the job, 2 for one in the usage, and 130 after Ctrl-C.
    """
