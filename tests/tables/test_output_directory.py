"""An output directory never loses a file, and never contains the results of two runs."""

import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rankframe import InputError
from rankframe.tables.manifest import MANIFEST_NAME
from rankframe.tables.output_directory import OutputDirectory

OLD_FILES = {"a.csv": "old a", "b.csv": "old b", "draws/1.csv": "old 1", "stale/2.csv": "old 2"}
NEW_FILES = {"a.csv": "new a", "added/c.csv": "new c", "b.csv": "new b", "draws/1.csv": "new 1"}


def write_results(path, files, **options):
    with OutputDirectory(path, files, **options) as output_directory:
        for name, text in files.items():
            output_directory.write_text(name, text)
    return output_directory


def write_unmanaged_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_tree(directory):
    """Map each file to its text, and each empty directory to None."""
    return {
        path.relative_to(directory).as_posix(): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
        if path.is_file() or not any(path.iterdir())
    }


def read_tree_without_manifest(directory):
    return {name: text for name, text in read_tree(directory).items() if name != MANIFEST_NAME}


def test_files_appear_only_on_exit(tmp_path):
    path = tmp_path / "new" / "results"
    with OutputDirectory(path, ["a.csv"]) as output_directory:
        output_directory.write_text("a.csv", "a")
        assert not (path / "a.csv").exists()
    assert read_tree_without_manifest(path) == {"a.csv": "a"}
    assert output_directory.written_paths == [path / "a.csv"]


def test_manifest_has_path_writer_and_sha256(tmp_path):
    write_results(tmp_path, {"draws/1.csv": "a"}, writer="rankframe impute")
    digest = hashlib.sha256(b"a").hexdigest()
    assert (tmp_path / ".rankframe").read_text() == f"draws/1.csv\trankframe impute\t{digest}\n"


def test_rerun_replaces_previous_results_and_keeps_user_files(tmp_path):
    user_files = {"notes.txt": "user notes", "draws/pooled.R": "user script"}
    write_results(tmp_path, OLD_FILES)
    write_unmanaged_files(tmp_path, user_files)
    write_results(tmp_path, NEW_FILES)
    assert read_tree_without_manifest(tmp_path) == NEW_FILES | user_files


@pytest.mark.parametrize(
    ("name", "message"),
    [("added/c.csv", "is in the way"), ("a.csv", "has changed"), ("stale/2.csv", "has changed")],
)
@pytest.mark.parametrize("is_written_during_run", [False, True])
def test_conflicting_file_is_reported_and_kept(tmp_path, name, message, is_written_during_run):
    user_files = {name: "user data"}

    def run_writer():
        with OutputDirectory(tmp_path, NEW_FILES) as output_directory:
            assert is_written_during_run, "An existing conflict must be reported on entry."
            write_unmanaged_files(tmp_path, user_files)
            for result_name, text in NEW_FILES.items():
                output_directory.write_text(result_name, text)

    write_results(tmp_path, OLD_FILES)
    if not is_written_during_run:
        write_unmanaged_files(tmp_path, user_files)
    with pytest.raises(InputError, match=f"{Path(name).name} {message}"):
        run_writer()
    assert read_tree_without_manifest(tmp_path) == OLD_FILES | user_files


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("relative_path", [".", "new/results"])
def test_exception_leaves_directory_unchanged(tmp_path, exception_type, relative_path):
    def run_failing_writer():
        with OutputDirectory(tmp_path / relative_path) as output_directory:
            output_directory.write_text("a.csv", "new")
            raise exception_type

    write_results(tmp_path, OLD_FILES)
    expected = read_tree(tmp_path)
    with pytest.raises(exception_type):
        run_failing_writer()
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("locked_name", [*NEW_FILES, "stale/2.csv", MANIFEST_NAME])
@pytest.mark.parametrize("supports_links", [True, False])
def test_locked_file_rolls_back_commit(tmp_path, monkeypatch, locked_name, supports_links):
    """On Windows, a file cannot be replaced while another program has it open."""

    def wrap_with_lock(function):
        def call_unless_locked(*paths, **options):
            is_locked = tmp_path / locked_name in map(Path, paths)
            if is_locked or (function.__name__ == "link" and not supports_links):
                raise PermissionError(13, "The file is in use")
            return function(*paths, **options)

        return call_unless_locked

    write_results(tmp_path, OLD_FILES)
    expected = read_tree(tmp_path)
    for name in ("replace", "unlink", "link"):
        monkeypatch.setattr(os, name, wrap_with_lock(getattr(os, name)))
    with pytest.raises(PermissionError):
        write_results(tmp_path, NEW_FILES)
    files = {name: text for name, text in read_tree(tmp_path).items() if text is not None}
    assert files == expected


@pytest.mark.parametrize("completed_move_count", [0, 3])
def test_next_run_rolls_back_killed_commit(tmp_path, completed_move_count):
    script = f"""
import itertools
import os
from rankframe.tables.output_directory import OutputDirectory

original_replace = os.replace
move_counter = itertools.count()

def replace_or_exit(*paths):
    if next(move_counter) == {completed_move_count}:
        os._exit(9)
    original_replace(*paths)

os.replace = replace_or_exit
with OutputDirectory({str(tmp_path)!r}) as output_directory:
    for name, text in {NEW_FILES}.items():
        output_directory.write_text(name, text)
"""
    write_results(tmp_path, OLD_FILES)
    expected = read_tree(tmp_path)
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert read_tree(tmp_path) != expected
    with OutputDirectory(tmp_path):
        pass
    assert read_tree(tmp_path) == expected


def test_concurrent_run_is_rejected_without_affecting_first(tmp_path):
    with OutputDirectory(tmp_path / "out") as output_directory:
        output_directory.write_text("a.csv", "first")
        # The second attempt shows that a rejected run does not remove the lock.
        for _ in range(2):
            with pytest.raises(InputError, match="Another run is writing"):
                write_results(tmp_path / "out", {"b.csv": "second"})
    assert read_tree_without_manifest(tmp_path / "out") == {"a.csv": "first"}


def test_results_of_another_writer_are_not_replaced(tmp_path):
    write_results(tmp_path, {"counts.csv": "example"}, writer="rankframe example")
    write_results(tmp_path, {"a.csv": "imputed"}, writer="rankframe impute")
    with pytest.raises(InputError, match="a result of `rankframe impute`"):
        write_results(tmp_path, {"a.csv": "trend"}, writer="rankframe trends")
    assert read_tree_without_manifest(tmp_path) == {"a.csv": "imputed", "counts.csv": "example"}


def test_parquet_directory_is_not_mixed_with_stale_or_user_files(tmp_path):
    for part in ("0", "1"):
        write_results(tmp_path, {f"t.parquet/{part}.parquet": part})
    assert read_tree_without_manifest(tmp_path) == {"t.parquet/1.parquet": "1"}
    write_unmanaged_files(tmp_path, {"t.parquet/user.parquet": "user data"})
    with pytest.raises(InputError, match=r"user\.parquet is in the way"):
        OutputDirectory(tmp_path, ["t.parquet"]).__enter__()


@pytest.mark.parametrize("create_link", [None, os.symlink, os.link])
def test_overwriting_input_is_rejected_on_entry(tmp_path, create_link):
    (result_path,) = write_results(tmp_path, {"a.csv": "x"}).written_paths
    input_path = result_path
    if create_link:
        input_path = tmp_path / "link.csv"
        create_link(result_path, input_path)
    with pytest.raises(InputError, match="overwrite the input"):
        OutputDirectory(tmp_path, ["a.csv"], inputs=[input_path, None]).__enter__()


def test_unwritable_directory_is_rejected_on_entry(tmp_path, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(13, "Permission denied")

    (tmp_path / "file").touch()
    for path, names in ((tmp_path / "file" / "out", []), (tmp_path, ["file/a.csv"])):
        with pytest.raises(InputError, match="not a directory"):
            OutputDirectory(path, names).__enter__()
    # File permissions do not apply to the superuser, who often runs the tests.
    monkeypatch.setattr(os, "mkdir", raise_permission_error)
    with pytest.raises(InputError, match="Permission denied"):
        OutputDirectory(tmp_path / "out").__enter__()


def test_names_and_manifest_entries_cannot_leave_directory(tmp_path):
    files = {"a.csv": "user data", f"out/{MANIFEST_NAME}": "../a.csv\trankframe"}
    write_unmanaged_files(tmp_path, files)
    with OutputDirectory(tmp_path / "out") as output_directory:
        output_directory.write_text("b.csv", "b")
        with pytest.raises(InputError, match="cannot be the name of a file"):
            output_directory.stage_output("../a.csv")
    assert (tmp_path / "a.csv").read_text() == "user data"


@pytest.fixture
def version_1_directory(tmp_path):
    """The results of rankframe 0.1, with the staging directory that it left after SIGTERM."""
    file_names = [
        "a.csv",
        "draws/imputed_01.csv",
        "species/13_rosp/totals.csv",
        "imputed.parquet/part.0.parquet",
        ".rankframe-k3x_9abc/new/a.csv",
        "counts.csv",
    ]
    write_unmanaged_files(tmp_path, dict.fromkeys(file_names, "old"))
    entries = [f"{name}\trankframe" for name in ("a.csv", "draws", "imputed.parquet", "species")]
    entries.append("counts.csv\trankframe example")
    write_unmanaged_files(tmp_path, {MANIFEST_NAME: "\n".join(entries)})
    return tmp_path


def test_rerun_replaces_version_1_results(version_1_directory):
    user_files = {"draws/imputed_mean.csv": "user data", "species/13_rosp/notes.txt": "user notes"}
    write_unmanaged_files(version_1_directory, user_files)
    expected = NEW_FILES | user_files
    write_results(version_1_directory, NEW_FILES)
    assert read_tree_without_manifest(version_1_directory) == expected | {"counts.csv": "old"}
    write_results(version_1_directory, {"counts.csv": "new"}, writer="rankframe example")
    assert read_tree_without_manifest(version_1_directory) == expected | {"counts.csv": "new"}


@pytest.mark.parametrize("name", ["a.csv", "draws/imputed_01.csv"])
def test_version_1_result_newer_than_manifest_is_kept(version_1_directory, name):
    future_time = time.time() + 60
    os.utime(version_1_directory / name, (future_time, future_time))
    with pytest.raises(InputError, match=f"{Path(name).name} has changed"):
        write_results(version_1_directory, NEW_FILES)
