"""Adds the file path to errors from the readers, which only know lines and columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankframe.errors import InputError


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Re-raise an `InputError` as "path: message". The readers' messages start in lower case."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: ", error.message) from error.__cause__
