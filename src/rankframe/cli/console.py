"""Terminal output: messages with flags instead of Python arguments, warnings and errors."""

import logging
import shlex
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from rankframe._utils.messages import Message, Option
from rankframe.errors import InputError

if TYPE_CHECKING:
    from rankframe.tables.output_directory import OutputDirectory

EXIT_SYSTEM_ERROR = 1
EXIT_INVALID_INPUT = 2
# By shell convention, a process that is stopped by signal n exits with 128 + n.
EXIT_SIGNAL_OFFSET = 128
# The Python arguments whose flag has another name.
_FLAG_NAMES = {"n_jobs": "jobs", "random_state": "seed", "changepoints": "changepoint"}


def _format_flag(option: Option) -> str:
    """Spell a Python argument and its value as they are typed in a shell."""
    value = option.value
    if option.name == "columns":
        return ", ".join(f"--{role} {shlex.quote(name)}" for role, name in value.items())
    flag = "--" + _FLAG_NAMES.get(option.name, option.name).replace("_", "-")
    if value is ... or value is True:
        return flag
    if isinstance(value, tuple):
        return " ".join([flag, *map(str, value)])
    if isinstance(value, list):
        return " ".join(f"{flag} {shlex.quote(str(item))}" for item in value)
    if isinstance(value, dict):
        value = ",".join(f"{key}={item}" for key, item in value.items())
    return f"{flag} {shlex.quote(str(value))}"


def print_message(*parts: str, to_stderr: bool = False) -> None:
    """Print the concatenated parts, with each `Option` in them spelled as a flag."""
    typer.echo(str(Message(*parts).format_parts(Option, _format_flag)), err=to_stderr)


def print_written_files(output_directory: OutputDirectory) -> None:
    """Print the top-level files and directories that a completed run wrote."""
    root = output_directory.path
    names = dict.fromkeys(
        path.relative_to(root).parts[0] for path in output_directory.written_paths
    )
    typer.echo(f"Wrote to {root}: {', '.join(names)}.")


@contextmanager
def print_log_records() -> Iterator[None]:
    logger = logging.getLogger("rankframe")
    handler = logging.StreamHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct warning once, without its source location."""
    printed_texts = set()

    def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        text = str(message)
        if text not in printed_texts:
            printed_texts.add(text)
            print_message("Warning: ", getattr(message, "message", text), to_stderr=True)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


@contextmanager
def handle_errors() -> Iterator[None]:
    """Convert the failures that a user can correct into a message and an exit code."""
    try:
        yield
    except InputError as error:
        print_message("Error: ", error.message, to_stderr=True)
        raise typer.Exit(EXIT_INVALID_INPUT) from error
    except BrokenPipeError:
        # The process that reads stdout has exited, as `head` does. Typer then exits silently.
        raise
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        print_message(f"Error: {location}{error.strerror or error}.", to_stderr=True)
        raise typer.Exit(EXIT_SYSTEM_ERROR) from error
    except MemoryError as error:
        message = "Error: out of memory. Use a smaller table, or a machine with more memory."
        print_message(message, to_stderr=True)
        raise typer.Exit(EXIT_SYSTEM_ERROR) from error
    except KeyboardInterrupt as error:
        print_message("Stopped.", to_stderr=True)
        raise typer.Exit(EXIT_SIGNAL_OFFSET + signal.SIGINT) from error
