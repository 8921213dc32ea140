"""The tables, the cluster and the memory monitor of benchmarks/scale.py."""

import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq

from rankframe.distributed.clusters import LOOPBACK_OPTIONS

COLUMNS = 100
RANK = 5
MISSING = 0.2
NOISE = 1.0
ROWS_PER_FILE = 25_000


def simulate_signal(number):
    """The noiseless values of one file."""
    loadings = np.random.default_rng(0).normal(size=(RANK, COLUMNS))
    return np.random.default_rng([1, number]).normal(size=(ROWS_PER_FILE, RANK)) @ loadings


def write_table_files(directory, n_rows):
    """Rank 5 plus noise, with a fifth of the cells missing. Files that are absent are written."""
    files = [f"{directory}/part.{number:04}.parquet" for number in range(n_rows // ROWS_PER_FILE)]
    for number, file in enumerate(files):
        if not Path(file).exists():
            rng = np.random.default_rng([2, number])
            values = simulate_signal(number)
            values += NOISE * rng.standard_normal(values.shape)
            values[rng.random(values.shape) < MISSING] = np.nan
            frame = pd.DataFrame(values).add_prefix("v")
            Path(directory).mkdir(parents=True, exist_ok=True)
            frame.to_parquet(file, index=False, use_dictionary=False)
    return files


def count_observed_cells(files):
    groups = [pq.read_metadata(file).row_group(0) for file in files]
    return sum(group.column(j).statistics.num_values for group in groups for j in range(COLUMNS))


def compute_noise_penalty(n_rows):
    """Somewhat above the operator norm of the standardised noise, so that the rank found is 5."""
    return 0.7 * (np.sqrt(n_rows) + np.sqrt(COLUMNS))


@contextmanager
def start_cluster(memory_limit=None):
    """Two worker processes of one thread each, on loopback."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=memory_limit, **LOOPBACK_OPTIONS
        ) as local_cluster,
        Client(local_cluster) as client,
    ):
        yield client


def _measure_cpu_seconds():
    process = psutil.Process()
    return sum(
        sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True))
    )


class Gauge:
    """The peak resident memory of this process, and of its children together, in bytes.

    `busy` is the processor time that they all took.
    """

    def __enter__(self):
        self.client = self.workers = 0
        self.busy = -_measure_cpu_seconds()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self.busy += _measure_cpu_seconds()

    def _watch(self):
        process = psutil.Process()
        while not self._stop.wait(0.1):
            self.client = max(self.client, process.memory_info().rss)
            with suppress(psutil.NoSuchProcess):
                children = process.children(recursive=True)
                self.workers = max(self.workers, sum(c.memory_info().rss for c in children))
