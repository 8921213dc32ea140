"""Interrupted runs and unwritable output directories."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

import rankframe as rf
from rankframe.cli import app

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs process groups and permissions"
)
COMMAND_LINES = {
    "trends": ["trends", "counts.csv"],
    "species": ["trends", "species.csv", "--jobs", "2"],
    "impute": ["impute", "counts.csv"],
    "regress": ["regress", "x.csv", "y.csv"],
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Input files that are large enough to interrupt each command during its fit."""
    directory = tmp_path_factory.mktemp("inputs")
    rng = np.random.default_rng(0)
    counts = rf.datasets.waterbirds(9000, 30).counts
    counts.to_csv(directory / "counts.csv")
    counts.assign(species=np.arange(len(counts)) % 10).to_csv(directory / "species.csv")
    x = pd.DataFrame(rng.integers(100, size=(400, 600))).add_prefix("x")
    x.to_csv(directory / "x.csv", index=False)
    (x @ rng.standard_normal((600, 30))).add_prefix("y").to_csv(directory / "y.csv", index=False)
    return directory


def wait_until_fitting(process, uses_workers):
    """Wait until the process, or its workers, have used enough CPU time to be in the fit."""

    def measure_cpu_seconds():
        processes = process.children() if uses_workers else [process]
        return sum(member.cpu_times().user for member in processes)

    # Workers first have to import the libraries.
    target_seconds = measure_cpu_seconds() + (2 if uses_workers else 0.7)
    while process.poll() is None and measure_cpu_seconds() < target_seconds:
        time.sleep(0.02)


@requires_posix
@pytest.mark.parametrize(
    ("name", "signal_number"),
    [*((name, signal.SIGINT) for name in COMMAND_LINES), ("impute", signal.SIGTERM)],
)
def test_signal_stops_all_processes_and_leaves_output_directory_unchanged(
    input_directory, tmp_path, name, signal_number
):
    (tmp_path / "notes.txt").write_text("earlier")
    # The libraries are imported first, so that the CPU time after the line "Read" is the fit's.
    script = "from rankframe import trends, compare_regressions, cli; cli.main()"
    with psutil.Popen(
        [sys.executable, "-u", "-c", script, *COMMAND_LINES[name], "--out", tmp_path],
        cwd=input_directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline().startswith("Read")
            wait_until_fitting(process, uses_workers=name == "species")
            os.killpg(process.pid, signal_number)
            # The pipes close only when the workers have exited too.
            _, stderr = process.communicate(timeout=20)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 128 + signal_number
    if signal_number == signal.SIGINT:
        assert "Stopped." in stderr.splitlines()
    assert "Traceback" not in stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "earlier"}


@pytest.mark.parametrize("name", ["trends", "impute", "regress"])
@pytest.mark.parametrize("parent_kind", ["file", pytest.param("read-only", marks=requires_posix)])
def test_unwritable_output_directory_is_reported_before_input_is_read(
    input_directory, tmp_path, monkeypatch, name, parent_kind
):
    monkeypatch.chdir(input_directory)
    parent = tmp_path / "parent"
    if parent_kind == "file":
        parent.write_text("")
    elif os.geteuid() == 0:
        pytest.skip("root may write anywhere")
    else:
        parent.mkdir(0o500)
    result = CliRunner().invoke(app, [*COMMAND_LINES[name], "--out", str(parent / "out")])
    assert result.exit_code == 2
    assert result.output.startswith("Error:")
    assert "choose another --out" in result.output
