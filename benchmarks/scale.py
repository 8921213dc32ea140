"""LORIS on Dask: speed against one process, growth with the rows, and a table beyond memory.

    python benchmarks/scale.py speed | growth | sweep | large | killed

Tables are generated into a temporary directory, or into $SCALE_FOLDER, where they are kept for the
next run. Each comparison runs in a process of its own.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import nullcontext

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import scale_tables as tables
from common import time_call

import rankframe as rf
from rankframe.distributed.blocks import ClusterBlocks
from rankframe.loris.solvers.passes import run_row_pass

LARGE_ROWS = 2_525_000
LARGE_LIMIT = 950_000_000


def fit_table(table, n_rows):
    return rf.Loris(interaction_penalty=tables.compute_noise_penalty(n_rows)).fit(table)


def warm_up(files, read):
    """Load the libraries and the compiled kernels in every process."""
    first = pd.read_parquet(files[0])[:2000]
    fit_table(
        first if read is pd.read_parquet else dd.from_pandas(first, npartitions=4), len(first)
    )


def measure_fit(directory, n_rows, where, repeats):
    """The median seconds to read and fit, and the first fit's peak memory, also above idle."""
    files = tables.write_table_files(directory, n_rows)
    runs = []
    read = pd.read_parquet if where == "local" else dd.read_parquet
    with nullcontext() if where == "local" else tables.start_cluster():
        warm_up(files, read)
        with tables.ResourceMonitor() as idle:
            time.sleep(0.3)
        for _ in range(repeats):
            with tables.ResourceMonitor() as monitor:
                seconds, model = time_call(lambda: fit_table(read(files), n_rows))
            runs.append((seconds, monitor))
            fit_summary = {"objective": model.objective_, "rank": model.interaction_.rank}
            del model
            gc.collect()
    print(where, n_rows, *(f"{seconds:.2f}" for seconds, _ in runs), file=sys.stderr)
    seconds = np.median([seconds for seconds, _ in runs])
    monitor = runs[0][1]
    peak = monitor.client + monitor.workers
    added = peak - idle.client - idle.workers
    busy = np.median([monitor.busy for _, monitor in runs])
    return {
        "seconds": seconds,
        "CPU seconds": busy,
        "peak MB": peak / 1e6,
        "added MB": added / 1e6,
        **fit_summary,
    }


def measure_in_new_process(*arguments):
    command = [sys.executable, __file__, "measure", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare_backends(directory, sizes, repeats):
    records = {}
    for n_rows in sizes:
        cells = tables.count_observed_cells(tables.write_table_files(directory, n_rows))
        for where in ("local", "dask"):
            records[cells, where] = measure_in_new_process(directory, n_rows, where, repeats)
    results = pd.DataFrame(records).T.rename_axis(["observed cells", "where"])
    print(results.to_string(float_format="{:.2f}".format))
    return results[["seconds", "CPU seconds", "peak MB", "added MB"]]


def benchmark_speed(directory):
    seconds = compare_backends(directory, [300_000], 7)["seconds"]
    print(f"Dask takes {seconds.iloc[1] / seconds.iloc[0]:.2f} times as long.")


def benchmark_growth(directory):
    results = compare_backends(directory, [100_000, 1_000_000], 3)
    print("Ten times the rows multiply by:")
    print((results[2:].droplevel(0) / results[:2].droplevel(0)).round(1).to_string())


def benchmark_sweep(directory):
    """The last sweep of a fit again and again, with all that crosses the loopback interface."""
    original_map = ClusterBlocks.map
    calls = []

    def record_call(blocks, task, rows, *arguments):
        if task is run_row_pass and arguments[1].design is None:
            calls[:] = blocks, task, rows, *arguments
        return original_map(blocks, task, rows, *arguments)

    def measure_traffic(action, repeats):
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        start = time.perf_counter()
        seconds = time_call(action, repeats)[0]
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        return seconds, sent / repeats, sent / (time.perf_counter() - start)

    ClusterBlocks.map = record_call
    with tables.start_cluster():
        idle = measure_traffic(lambda: time.sleep(1), 2)[2]
        print(f"An idle cluster sends {idle / 1e3:.1f} kB a second, which is taken off below.")
        for n_rows in (2_000, 100_000, 500_000):
            table = dd.read_parquet(
                tables.write_table_files(directory, max(n_rows, tables.ROWS_PER_FILE))
            )
            table = table.head(n_rows, compute=False) if table.npartitions == 1 else table
            cells = table.count().sum().compute()
            fit_table(table, n_rows)
            seconds, sent, _ = measure_traffic(lambda: original_map(*calls), 15)
            partitions = len(calls[0]._partitions)
            sent = sent - idle * seconds
            print(
                f"{cells:>12,} cells, rank {calls[3].rank}, {partitions:2} parts: {seconds:.3f} s, "
                f"{sent / 1e3:,.0f} kB, {sent / partitions / 1e3:.0f} kB a partition"
            )
        repeated_blocks = ClusterBlocks(calls[0]._client, calls[0]._partitions * 50)
        seconds = time_call(
            lambda: original_map(repeated_blocks, lambda *_: (None, None), None), 3
        )[0]
        print(
            f"A task that does nothing: {1e3 * seconds / len(repeated_blocks._partitions):.2f} ms"
        )


def benchmark_large(directory, kill_after=None):
    """With the defaults: the penalty is tuned, and the chained model imputes."""
    cells = tables.count_observed_cells(files := tables.write_table_files(directory, LARGE_ROWS))
    size = 8 * LARGE_ROWS * tables.COLUMNS
    print(f"{cells:,} observed cells, {size / 1e9:.2f} GB in memory;", end=" ")
    print(f"the workers may take {2 * LARGE_LIMIT / 1e9:.2f} GB.", flush=True)
    with tables.start_cluster(LARGE_LIMIT) as client, tables.ResourceMonitor() as monitor:
        workers = client.run(os.getpid)
        if kill_after:
            threading.Timer(kill_after, psutil.Process(min(workers.values())).kill).start()
        seconds, model = time_call(lambda: rf.Loris().fit(dd.read_parquet(files)))
        fit_summary = f"rank {model.rank_}, objective {model.objective_:,.1f}, gap {model.gap_:.1e}"
        print(f"Fit: {seconds:.0f} s, {fit_summary}", flush=True)
        seconds = time_call(lambda: model.impute().to_parquet(f"{directory}/filled"))[0]
        print(f"Impute to Parquet: {seconds:.0f} s")
        print(f"Workers lost: {len(set(workers) - set(client.nthreads()))}")
    print(f"Peak: client {monitor.client / 1e6:.0f} MB, workers {monitor.workers / 1e6:.0f} MB")
    incomplete = pd.read_parquet(files[50]).to_numpy()
    errors = pd.read_parquet(
        f"{directory}/filled/part.50.parquet"
    ).to_numpy() - tables.simulate_signal(50)
    error = np.sqrt(np.mean(errors[np.isnan(incomplete)] ** 2))
    print(
        f"Error of one file's imputed values: {error:.2f}, "
        f"for a signal of {tables.simulate_signal(50).std():.2f}"
    )


def benchmark_killed(directory):
    """The same, with one worker killed in the middle of the fit."""
    benchmark_large(directory, kill_after=45)


if __name__ == "__main__":
    benchmarks = {
        run.__name__.removeprefix("benchmark_"): run
        for run in (
            benchmark_speed,
            benchmark_growth,
            benchmark_sweep,
            benchmark_large,
            benchmark_killed,
        )
    }
    if sys.argv[1:2] == ["measure"]:
        print(json.dumps(measure_fit(*json.loads(sys.argv[2]))))
    else:
        for name in sys.argv[1:] or benchmarks:
            with tempfile.TemporaryDirectory() as scratch:
                benchmarks[name](os.environ.get("SCALE_FOLDER", scratch))
