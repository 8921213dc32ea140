"""The options, messages and error handling that all commands share."""

import logging
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import rankframe
from rankframe._utils.messages import Option
from rankframe.cli import app
from rankframe.cli.console import print_written_files
from rankframe.cli.file_options import FileOptions, with_file_options
from rankframe.cli.option_types import OutputPathOption
from rankframe.errors import DataWarning, InputError
from rankframe.tables.output_directory import OutputDirectory


def run_as_subcommand(function, *arguments):
    test_app = typer.Typer(cls=app.info.cls)
    # Without a callback, Typer creates no group for a single command.
    test_app.callback()(lambda: None)
    test_app.command("job")(function)
    return CliRunner().invoke(test_app, ["job", *map(str, arguments)])


@with_file_options
def copy_table(table_path: Path, output_path: OutputPathOption, *, files: FileOptions):
    with OutputDirectory(output_path, ["copy.csv"], inputs=[table_path]) as output_directory:
        text = files.read_table(table_path).to_text_frame(pd.DataFrame())
        output_directory.write_csv("copy.csv", text)
    print_written_files(output_directory)


def test_version_flag_prints_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"rankframe {rankframe.__version__}\n"


def test_missing_argument_prints_usage():
    result = CliRunner().invoke(app, ["trends"])
    assert result.exit_code == 2
    assert "Missing argument" in result.output


def test_error_spells_option_as_argument_in_python_and_as_flag_in_command():
    error = InputError("Site '--x': pass ", Option("header_line", 2), ".")
    # Errors from worker processes are pickled.
    error = pickle.loads(pickle.dumps(error))

    def raise_error():
        raise error

    assert str(error) == "Site '--x': pass header_line=2."
    assert run_as_subcommand(raise_error).stderr == "Error: Site '--x': pass --header-line 2.\n"


def test_help_imports_no_numerical_library():
    command_line = [sys.executable, "-X", "importtime", "-m", "rankframe", "--help"]
    process = subprocess.run(command_line, capture_output=True, text=True, check=True)
    assert "Usage: rankframe" in process.stdout
    assert "typer" in process.stderr
    assert "numpy" not in process.stderr


def test_file_options_are_passed_to_reader(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("site;n\n007;1,234\n008;-1\n009;999\n")
    options = ["--na", "-1", "--na", "999", "--decimal", ","]
    result = run_as_subcommand(copy_table, path, "--out", tmp_path, *options)
    assert "3 rows, 2 columns (1 numeric), 2 cells missing" in result.stdout
    assert "semicolons" in result.stdout
    assert "copy.csv" in result.stdout
    assert (tmp_path / "copy.csv").read_text() == "site,n\n007,1.234\n008,\n009,\n"


def test_sheet_name_can_follow_workbook_path(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        for name in ["Counts", "Sites"]:
            pd.DataFrame({name: [1], "x": [2]}).to_excel(workbook, sheet_name=name, index=False)
    run_as_subcommand(copy_table, tmp_path / "book.xlsx#Sites", "--out", tmp_path)
    assert (tmp_path / "copy.csv").read_text() == "Sites,x\n1,2\n"


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (InputError("Pass --na -1."), 2, "Error: Pass --na -1.\n"),
        (OSError(28, "No space left", "a.csv"), 1, "Error: a.csv: No space left.\n"),
        (MemoryError(), 1, "Error: out of memory."),
        (KeyboardInterrupt(), 130, "Stopped.\n"),
    ],
)
def test_expected_failure_prints_one_line(error, exit_code, message):
    def raise_error():
        raise error

    result = run_as_subcommand(raise_error)
    assert result.exit_code == exit_code
    assert result.stderr.startswith(message)
    assert result.stderr.count("\n") == 1


@pytest.mark.filterwarnings("always::rankframe.errors.DataWarning")
def test_log_records_are_printed_and_warnings_are_deduplicated():
    def log_and_warn():
        logging.getLogger("rankframe").info("Working.")
        warnings.warn("Site 4 is empty.", DataWarning, stacklevel=1)
        warnings.warn("Site 4 is empty.", DataWarning, stacklevel=1)

    assert run_as_subcommand(log_and_warn).stderr == "Working.\nWarning: Site 4 is empty.\n"
