"""`rankframe impute` and `rankframe trends` on a cluster."""

from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from rankframe._utils import memory
from rankframe.cli import app
from rankframe.distributed import clusters
from tests.distributed.sample_tables import simulate_counts, simulate_measurements, to_long_format

PENALTY_FLAGS = [
    "--interaction-penalty=30",
    "--effect-penalty=3",
    "--row-penalty=2",
    "--column-penalty=1",
]


def write_parquet_directory(frame, directory, file_count):
    directory.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), file_count)):
        frame.iloc[rows].to_parquet(directory / f"part.{index}.parquet", index=False)
    return directory


@pytest.fixture(autouse=True)
def few_diagnostic_draws(monkeypatch):
    """Each draw is a bootstrap refit of about 20 passes, and no test here checks the coverage."""
    monkeypatch.setattr("rankframe.impute.diagnostics.COVERAGE_DRAW_COUNT", 2)
    monkeypatch.setattr("rankframe.impute.diagnostics.DISPLAY_DRAW_COUNT", 1)


@pytest.fixture
def scheduler_flag(dask_client):
    return f"--scheduler={dask_client.scheduler.address}"


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr("rankframe.distributed.files.PARTITION_CELLS", 200)


@pytest.fixture
def insufficient_memory(monkeypatch):
    """3,000 cells appear to need 3 GB, and 2 GB appear to be available."""
    monkeypatch.setattr(clusters, "BYTES_PER_CELL", 1e6)
    for module in (clusters, memory):
        monkeypatch.setattr(module, "get_available_memory", lambda: 2_000_000_000)


@pytest.mark.usefixtures("small_partitions")
def test_wide_parquet_directory_on_cluster_matches_local_result(request, scheduler_flag, tmp_path):
    counts, sites = simulate_counts(24)
    table = counts.rename(columns=str).fillna(-1).reset_index()
    # With more than ten files, alphabetical order would permute the rows.
    directory = write_parquet_directory(table, tmp_path / "input", file_count=12)
    sites[::-1].to_csv(tmp_path / "sites.csv")
    arguments = ["impute", str(directory), f"--row-covariates={tmp_path / 'sites.csv'}", "--na=-1"]
    arguments += PENALTY_FLAGS

    output_directory = tmp_path / "cluster"
    result = CliRunner().invoke(
        app, [*arguments, scheduler_flag, f"--out={output_directory}"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    # The `command` fixture disables the slow report, so it is set up after the run that needs one.
    request.getfixturevalue("command")(*arguments)

    imputed = pd.read_parquet(output_directory / "imputed.parquet")
    expected = pd.read_csv("out/imputed.csv")
    assert list(imputed["site"]) == list(expected["site"]) == list(counts.index)
    assert np.allclose(imputed.iloc[:, 1:], expected.iloc[:, 1:], rtol=2e-2)
    assert len(pd.read_parquet(output_directory / "row_scores.parquet")) == len(counts)
    assert "area" in (output_directory / "report.html").read_text()


@pytest.mark.usefixtures("small_partitions")
def test_long_parquet_directory_on_cluster_matches_local_result(command, scheduler_flag, tmp_path):
    counts, sites = simulate_counts(24)
    records = to_long_format(counts).join(sites, on="site")
    directory = write_parquet_directory(records, tmp_path / "input", file_count=2)
    arguments = ["impute", directory, "--row-covariates=area", "--row-covariates=habitat"]
    command(*arguments, *PENALTY_FLAGS)
    expected = pd.read_csv("out/imputed.csv").sort_values(["site", "year"])
    command(*arguments, *PENALTY_FLAGS, scheduler_flag)
    imputed = pd.read_parquet("out/imputed.parquet").sort_values(["site", "year"])
    assert list(imputed["imputed"]) == list(expected["imputed"])
    assert np.allclose(imputed["count"], expected["count"], rtol=2e-2)


@pytest.mark.usefixtures("insufficient_memory")
def test_table_exceeding_memory_starts_cluster_on_loopback(command, monkeypatch, tmp_path):
    table = simulate_measurements()
    listening_addresses = set()
    previous_child_pids = {child.pid for child in psutil.Process().children()}
    original_close = distributed.Client.close

    def record_addresses_and_close(client, *arguments):
        workers = [
            child for child in psutil.Process().children() if child.pid not in previous_child_pids
        ]
        for process in (psutil.Process(), *workers):
            listening_addresses.update(
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == "LISTEN"
            )
        return original_close(client, *arguments)

    monkeypatch.setattr(distributed.Client, "close", record_addresses_and_close)
    directory = write_parquet_directory(table, tmp_path / "input", file_count=2)
    assert "does not fit in memory" in command("impute", directory, *PENALTY_FLAGS)
    imputed = pd.read_parquet("out/imputed.parquet")
    assert imputed.notna().all(axis=None)
    assert imputed.where(table.notna()).equals(table)
    assert listening_addresses == {"127.0.0.1"}


@pytest.mark.usefixtures("insufficient_memory")
def test_table_exceeding_memory_without_dask_is_rejected_before_fit(command, monkeypatch, tmp_path):
    monkeypatch.setattr(clusters, "find_spec", lambda _: None)
    directory = write_parquet_directory(simulate_measurements(), tmp_path / "input", file_count=2)
    message = command("impute", directory, code=2)
    assert "needs about 3.0 GB" in message
    assert "rankframe[dask]" in message
    assert not Path("out").exists()


def test_species_are_fitted_on_workers(command, dask_client, scheduler_flag):
    counts, _ = simulate_counts(20)
    records = pd.concat(
        [to_long_format(counts).assign(species="a"), to_long_format(2 * counts).assign(species="b")]
    )
    command("trends", records, "--model=trim")
    expected = Path("out/totals.csv").read_text()
    with distributed.get_task_stream(dask_client) as task_stream:
        command("trends", records, "--model=trim", scheduler_flag)
    assert len(task_stream.data) >= 1
    assert Path("out/totals.csv").read_text() == expected


@pytest.mark.usefixtures("small_partitions")
def test_total_row_and_unmatched_option_are_rejected(command, scheduler_flag, tmp_path):
    counts = pd.DataFrame(np.random.default_rng(0).poisson(9.0, (80, 6))).add_prefix("v")
    table = pd.concat([counts.rename("s{}".format), counts.sum().to_frame("Total").T])
    directory = write_parquet_directory(
        table.reset_index(names="site"), tmp_path / "input", file_count=4
    )
    arguments = ["impute", directory, scheduler_flag]
    assert "--drop-rows Total" in command(*arguments, code=2)
    assert "matches nothing" in command(*arguments, "--drop-rows=Total", "--drop-rows=Totl", code=2)
