"""Transactional output: a run writes all of its files or none, and replaces only its results."""

import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.tables.manifest import (
    MANIFEST_NAME,
    ManifestEntry,
    compute_digest,
    format_manifest,
    is_safe_relative_path,
    list_files,
    read_manifest,
)
from rankframe.tables.writing import write_csv

STAGING_DIRECTORY_NAME = ".rankframe-run"
# rankframe 0.1 staged its files in a temporary directory with a random suffix.
_LEGACY_STAGING_GLOB = f"{MANIFEST_NAME}-????????/new"


class OutputDirectory:
    """A context manager that stages files, and moves them into `path` if the block succeeds.

    Entering locks the directory, and checks that `names` would replace only unmodified results of
    the same `writer`. Enter it before the fit, so that a conflict is reported early:

        with OutputDirectory(path, ["totals.csv"], inputs=[counts_path]) as output_directory:
            output_directory.write_csv("totals.csv", trends(counts).totals)

    Previous results of the same writer that are not written again are deleted.

    Args:
        path: The directory. It is created if necessary.
        names: The relative paths of the files that will be written.
        inputs: The paths that the run reads, which must not be overwritten. None is ignored.
        writer: The name of the command, as the manifest records it.

    Attributes:
        written_paths: The files that were written, once the block has succeeded.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        names: Iterable[str] = (),
        *,
        inputs: Iterable[str | os.PathLike[str] | None] = (),
        writer: str = "rankframe",
    ) -> None:
        self.path = Path(path)
        self.written_paths: list[Path] = []
        self._declared_names = list(names)
        self._writer = writer
        self._input_paths = [Path(source).resolve() for source in inputs if source is not None]
        self._staging_directory = self.path / STAGING_DIRECTORY_NAME
        self._pending_directory = self._staging_directory / "new"
        self._backup_directory = self._staging_directory / "old"

    def __enter__(self) -> OutputDirectory:
        with ExitStack() as cleanup:
            try:
                self._acquire_lock(cleanup)
                # A killed run leaves its staged files, and may have committed some of them.
                self._roll_back()
                for legacy_directory in self.path.glob(_LEGACY_STAGING_GLOB):
                    shutil.rmtree(legacy_directory.parent)
                self._previous_manifest = read_manifest(self.path)
                self._previous_results = [
                    name
                    for name, entry in self._previous_manifest.items()
                    if entry.writer == self._writer
                ]
                self.validate_targets([*self._declared_names, *self._previous_results])
            except Timeout:
                raise _build_error(f"Another run is writing to {self.path}. Wait for it") from None
            except OSError as error:
                message = f"Cannot write to {self.path}: {error.strerror}. Make it writable"
                raise _build_error(message) from error
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if exception_type is None:
                self._commit()

    def validate_targets(self, names: Iterable[str]) -> None:
        """Raise `InputError` if writing these relative paths would destroy data."""
        names = list(dict.fromkeys(names))
        for name in names:
            self._validate_name(name)
        parents = map(Path, {os.path.dirname(name) for name in names})
        directories = {self.path / path for parent in parents for path in (parent, *parent.parents)}
        for directory in sorted(directories):
            _reject_regular_file(directory)
        for name in names:
            if not os.path.lexists(os.path.join(self.path, name)):
                continue
            target = self.path / name
            if target.is_dir() and target.suffix == ".parquet":
                # All Parquet files in a directory are read as one table.
                self.validate_targets(f"{name}/{part.name}" for part in target.glob("*.parquet"))
            else:
                self._require_replaceable(target, self._previous_manifest.get(name))

    def stage_output(self, name: str) -> Path:
        """Return the staging path of the file or directory that will become `path / name`."""
        self._validate_name(name)
        staged_path = self._pending_directory / name
        staged_path.parent.mkdir(parents=True, exist_ok=True)
        return staged_path

    def write_csv(self, name: str, frame: pd.DataFrame, *, index: bool | None = None) -> None:
        """Stage a frame as CSV, by default with its index if that is named or not integer."""
        write_csv(frame, self.stage_output(name), index=index)

    def write_text(self, name: str, text: str) -> None:
        """Stage text or HTML as UTF-8."""
        self.stage_output(name).write_text(text, encoding="utf-8")

    def _acquire_lock(self, cleanup: ExitStack) -> None:
        """Create and lock the staging directory. The system releases a dead process's lock."""
        for directory in reversed([self._staging_directory, *self._staging_directory.parents]):
            _reject_regular_file(directory)
            if directory == self._staging_directory or not directory.exists():
                directory.mkdir(exist_ok=True)
                cleanup.callback(_remove_file_or_empty_directory, directory)
        lock_path = self._staging_directory / "lock"
        cleanup.enter_context(FileLock(lock_path, timeout=0))
        cleanup.callback(_remove_file_or_empty_directory, lock_path)
        cleanup.callback(self._roll_back)

    def _validate_name(self, name: str) -> None:
        if not is_safe_relative_path(name):
            raise InputError(f"{name!r} cannot be the name of a file in {self.path}.")

    def _require_replaceable(self, target: Path, entry: ManifestEntry | None) -> None:
        for source in self._input_paths:
            is_same_file = source.exists() and target.exists() and target.samefile(source)
            if is_same_file or target.resolve().is_relative_to(source):
                raise _build_error(f"Writing {target} would overwrite the input {source}. Move it")
        if entry is None or target.is_symlink() or target.is_dir():
            raise _build_error(f"{target} is in the way, and no earlier run wrote it. Move it")
        if entry.writer != self._writer:
            raise _build_error(f"{target} is a result of `{entry.writer}`. Move it")
        if entry.digest != compute_digest(target):
            raise _build_error(f"{target} has changed since rankframe wrote it. Move or delete it")

    def _commit(self) -> None:
        """Move the staged files into `path`.

        The manifest moves last. Until it has, `_roll_back` can undo every step.
        """
        names = list_files(self._pending_directory)
        if not names:
            return
        self.validate_targets([*names, *self._previous_results])
        manifest = {
            name: entry
            for name, entry in self._previous_manifest.items()
            if entry.writer != self._writer
        }
        for name in names:
            digest = compute_digest(self._pending_directory / name)
            manifest[name] = ManifestEntry(self._writer, digest)
        existing_results = [name for name in self._previous_results if (self.path / name).exists()]
        for name in existing_results:
            _link_or_copy(self.path / name, self._backup_directory / name)
        self.write_text(MANIFEST_NAME, format_manifest(manifest))
        for name in sorted(set(existing_results) - set(names)):
            self._delete_result(name)
        for name in (*names, MANIFEST_NAME):
            _move_file(self._pending_directory / name, self.path / name)
        self.written_paths = [self.path / name for name in names]

    def _roll_back(self) -> None:
        """Undo an incomplete commit, and empty the staging directory."""
        pending_manifest_path = self._pending_directory / MANIFEST_NAME
        if pending_manifest_path.exists():
            committed_manifest = read_manifest(self.path)
            for name, entry in read_manifest(self._pending_directory).items():
                target = self.path / name
                is_new_entry = entry != committed_manifest.get(name)
                was_moved = is_new_entry and not (self._pending_directory / name).exists()
                if was_moved and target.is_file() and compute_digest(target) == entry.digest:
                    self._delete_result(name)
            for name in list_files(self._backup_directory):
                if not os.path.lexists(self.path / name):
                    _move_file(self._backup_directory / name, self.path / name)
            pending_manifest_path.unlink()
        for directory in (self._pending_directory, self._backup_directory):
            shutil.rmtree(directory, ignore_errors=True)

    def _delete_result(self, name: str) -> None:
        """Delete a file, and the subdirectories that become empty."""
        (self.path / name).unlink()
        for parent in Path(name).parents[:-1]:
            _remove_file_or_empty_directory(self.path / parent)


def _build_error(message: str) -> InputError:
    """Append the advice that applies to every conflict."""
    return InputError(
        f"{message}, or choose another ", Option("out", python_equivalent="directory"), "."
    )


def _reject_regular_file(directory: Path) -> None:
    if directory.is_file():
        raise _build_error(f"{directory} is not a directory. Move it")


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        # FAT and some network drives have no hard links.
        shutil.copy2(source, target)


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _remove_file_or_empty_directory(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()
