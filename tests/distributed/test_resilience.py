"""Fits survive the loss of a worker, and do not accumulate state on the cluster."""

import gc
import os
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import rankframe as rf
from rankframe._linalg.blocks import LocalBlocks
from rankframe.distributed.blocks import ClusterBlocks
from rankframe.distributed.clusters import LOOPBACK_OPTIONS
from rankframe.distributed.row_store import RowStore
from rankframe.preprocessing.dataset import LocalDataset
from tests.distributed.sample_tables import (
    FIXED_SETTINGS,
    partition_frame,
    simulate_counts,
    simulate_measurements,
)


def install_pass_callback(monkeypatch, callback):
    """Call `callback(pass_number)` after each pass on a cluster. Return the list of numbers."""
    pass_numbers = []
    original_map = ClusterBlocks.map

    def map_and_notify(*arguments):
        result = original_map(*arguments)
        pass_numbers.append(len(pass_numbers) + 1)
        callback(pass_numbers[-1])
        return result

    monkeypatch.setattr(ClusterBlocks, "map", map_and_notify)
    return pass_numbers


def list_row_files(client):
    """Return the row parameter files of each worker, by its address."""
    directories = client.run(lambda dask_worker: dask_worker.local_directory)
    return {
        address: list(Path(directory).glob("rankframe-rows-*/*/*"))
        for address, directory in directories.items()
    }


def list_store_directories(client):
    return {path.parents[1] for paths in list_row_files(client).values() for path in paths}


def measure_stored_bytes(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.nbytes).values())


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_killed_worker_does_not_change_optimum(monkeypatch, tmp_path):
    counts, sites = simulate_counts()
    counts = counts.rename(columns=str)
    partition_frame(counts, 60).to_parquet(tmp_path)
    model = rf.Loris(interaction_penalty=25.0, **FIXED_SETTINGS)
    expected_objective = model.fit(counts, row_covariates=sites).objective_
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        pids_by_address = client.run(os.getpid)

        def kill_worker_with_rows(pass_number):
            if pass_number == 15:
                row_files = list_row_files(client)
                address = next(address for address, paths in row_files.items() if paths)
                psutil.Process(pids_by_address[address]).kill()

        pass_numbers = install_pass_callback(monkeypatch, kill_worker_with_rows)
        start_time = time.monotonic()
        model.fit(dd.read_parquet(tmp_path), row_covariates=sites)
        assert time.monotonic() - start_time < 120
        assert len(set(pids_by_address) - set(client.nthreads())) == 1
        assert model.impute().compute().notna().all(axis=None)
    assert len(pass_numbers) > 25
    assert model.converged_
    assert model.objective_ == pytest.approx(expected_objective, rel=2e-6)


@pytest.mark.parametrize(
    ("solver", "tol", "trial_count"), [("newton", 1e-6, 25), ("mcgd", 2e-2, 6)]
)
def test_row_parameters_can_be_lost_after_any_pass(solver, tol, trial_count, monkeypatch):
    """Simulate a dead worker: one of two blocks loses all versions of its row parameters."""
    counts, sites = simulate_counts(60)
    monkeypatch.setattr("rankframe.preprocessing.encoder.BLOCK_CELLS", 300)
    monkeypatch.setattr("rankframe.preprocessing.encoder.MIN_BLOCK_ROWS", 30)
    # Like `DaskDataset`, do not rely on the row parameters of the last pass.
    monkeypatch.setattr(LocalDataset, "store_row_parameters", lambda *_: None)
    monkeypatch.setattr(LocalDataset, "build_numeric_table", lambda *_: None)
    model = rf.Loris(interaction_penalty=40.0, solver=solver, **FIXED_SETTINGS | {"tol": tol})
    original_map = LocalBlocks.map

    def fit_with_failure(failing_pass):
        """Return the number of passes."""
        handles = []

        def map_with_failure(*arguments):
            handle, sums = original_map(*arguments)
            handles.append(handle)
            if len(handles) == failing_pass:
                for rows_by_block in handles:
                    rows_by_block[0] = None
            return handle, sums

        monkeypatch.setattr(LocalBlocks, "map", map_with_failure)
        model.fit(counts, row_covariates=sites)
        return len(handles)

    pass_count = fit_with_failure(None)
    expected_objective = model.objective_
    assert model.interaction_.rank > 0
    for failing_pass in range(1, pass_count, max(pass_count // trial_count, 1)):
        fit_with_failure(failing_pass)
        assert model.converged_
        assert model.objective_ == pytest.approx(expected_objective, rel=2 * tol)


def test_tasks_memory_and_files_do_not_grow_with_passes(dask_client, monkeypatch):
    usage_samples = []

    def record_usage(pass_number):
        if pass_number % 5 == 0:
            task_count = dask_client.run_on_scheduler(
                lambda dask_scheduler: len(dask_scheduler.tasks)
            )
            file_count = sum(map(len, list_row_files(dask_client).values()))
            usage_samples.append((task_count, measure_stored_bytes(dask_client), file_count))

    previous_stores = list_store_directories(dask_client)
    install_pass_callback(monkeypatch, record_usage)
    model = rf.Loris(interaction_penalty=8.0, solver="mcgd", max_iter=20, **FIXED_SETTINGS)
    with pytest.warns(UserWarning, match="stopped after"):
        model.fit(partition_frame(simulate_measurements(), 100, 200))
    assert len(usage_samples) >= 12
    early_sample_count = len(usage_samples) // 3
    early_usage = np.max(usage_samples[:early_sample_count], axis=0)
    late_usage = np.max(usage_samples[early_sample_count:], axis=0)
    # Dask may not yet have released the sums of the last passes.
    assert (late_usage <= early_usage + np.array([4, 20_000, 4])).all()

    assert list_store_directories(dask_client) - previous_stores
    del model
    gc.collect()
    assert wait_until(lambda: list_store_directories(dask_client) <= previous_stores, 10)


def test_row_parameters_are_readable_from_another_worker(dask_client):
    store = RowStore(dask_client)
    writer, reader = dask_client.nthreads()
    handle, write_context = store.allocate_version(None)
    dask_client.submit(write_context.write_rows, 0, [np.arange(3)], workers=[writer]).result()
    _, read_context = store.allocate_version(handle)
    (rows,) = dask_client.submit(read_context.read_rows, 0, workers=[reader]).result()
    assert list(rows) == [0, 1, 2]
    assert dask_client.submit(read_context.read_rows, 1, workers=[reader]).result() is None


def test_derived_blocks_store_only_changed_fields(dask_client):
    table = simulate_measurements(20_000, 20)
    model = rf.Loris(interaction_penalty=np.inf, **FIXED_SETTINGS).fit(partition_frame(table, 9000))
    initial_bytes = measure_stored_bytes(dask_client)
    inverted_blocks = model.convex_fit_.problem.blocks.derive(
        lambda block, _: type(block)(**vars(block) | {"weights": ~block.weights}), None
    )
    assert initial_bytes > 8 * table.size
    assert measure_stored_bytes(dask_client) - initial_bytes < 1.5 * table.size
    _, missing_count = inverted_blocks.map(lambda block, _: (None, block.weights.sum()), None)
    assert missing_count == table.isna().to_numpy().sum()
