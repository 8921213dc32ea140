"""The `rankframe` command.

Each subcommand parses its options, calls the library and writes the results. It imports the library
inside its functions, so that `--help` starts quickly.
"""

import gc
import io
import signal
import sys
from types import FrameType
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from rankframe import __version__
from rankframe.cli.console import (
    EXIT_SIGNAL_OFFSET,
    handle_errors,
    print_log_records,
    print_warnings,
)
from rankframe.cli.example import run_example
from rankframe.cli.impute import run_impute
from rankframe.cli.regress import regress
from rankframe.cli.trends import run_trends

# Importing the libraries creates many long-lived objects. At the default threshold, scanning them
# during the run and at exit would take about a seventh of a short run.
GC_THRESHOLD = 50_000


class _CommandGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with print_log_records(), handle_errors(), print_warnings():
            return super().invoke(ctx)


app = typer.Typer(
    name="rankframe",
    cls=_CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("trends")(run_trends)
app.command("impute")(run_impute)
app.command("regress")(regress)
app.command("example")(run_example)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"rankframe {__version__}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Imputation, species trends and regression for tables with low-rank structure."""


def _raise_system_exit(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Unwind the stack on a signal, so that the output directory is rolled back."""
    sys.exit(EXIT_SIGNAL_OFFSET + signal_number)


def main() -> None:
    """Run the command on the arguments of the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A site name that the terminal cannot encode must not abort the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(GC_THRESHOLD)
    signal.signal(signal.SIGTERM, _raise_system_exit)
    try:
        app(prog_name="rankframe")
    finally:
        # This skips the collection at exit.
        gc.freeze()
