"""Decides whether a table needs a Dask cluster, and connects to one or starts one."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankframe._utils.memory import get_available_memory, require_memory
from rankframe._utils.messages import Message, Option
from rankframe.errors import InputError
from rankframe.tables import parquet
from rankframe.tables.error_context import prefix_errors_with_path

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("rankframe")
INSTALL_DASK_HINT = "Install Dask with `pip install 'rankframe[dask]'`"
# The peak memory of `rankframe impute` in one process, which also converts every cell to text.
BYTES_PER_CELL = 160
# A worker needs this much for Python, its libraries and the partition that it is processing.
MIN_WORKER_BYTES = 900_000_000
# The fraction of the available memory that the workers of a local cluster share.
WORKER_MEMORY_FRACTION = 0.8
CONNECT_TIMEOUT_SECONDS = 10
# Without a dashboard the scheduler still serves HTTP, and warns if the default port is in use.
LOOPBACK_OPTIONS: dict[str, Any] = {
    "host": "127.0.0.1",
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


def select_cluster(path: Path, scheduler: str | None) -> AbstractContextManager[Client] | None:
    """Return a context manager for the cluster on which to impute the table at `path`.

    Without the address of a `scheduler`, only a Parquet table that exceeds the available memory
    gets a cluster. Otherwise the result is None.
    """
    if scheduler is not None:
        return connect_to_scheduler(scheduler)
    if not (parquet.is_parquet(path) and path.exists()):
        return None
    with prefix_errors_with_path(path):
        required_bytes = BYTES_PER_CELL * parquet.count_cells(parquet.open_parquet(path))
    if not _is_dask_installed():
        hint = f"{INSTALL_DASK_HINT} and run this again, to process the table in partitions."
        require_memory(required_bytes, f"Imputing {path}", hint)
    return start_local_cluster() if required_bytes > get_available_memory() else None


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Client]:
    """Yield a Client of the scheduler at `address`, which Dask and joblib then use by default."""
    if not _is_dask_installed():
        raise InputError(Option("scheduler"), f" needs Dask. {INSTALL_DASK_HINT}.")
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r} ({error}). Pass the address that "
            "`dask scheduler` prints, such as tcp://127.0.0.1:8786."
        ) from error
    with client, _translate_killed_worker_error():
        if not client.nthreads():
            logger.info(f"Waiting for a worker. Start one with `dask worker {address}`.")
            client.wait_for_workers(1)
        logger.info(f"Using {len(client.nthreads())} worker(s) of the scheduler at {address}.")
        yield client


@contextmanager
def start_local_cluster() -> Iterator[Client]:
    """Yield a Client of workers that share the available memory and listen only on loopback."""
    from dask.system import CPU_COUNT
    from distributed import Client, LocalCluster

    require_memory(
        MIN_WORKER_BYTES,
        "Even one Dask worker",
        Message("Free some, or pass ", Option("scheduler"), "."),
    )
    total_bytes = max(WORKER_MEMORY_FRACTION * get_available_memory(), MIN_WORKER_BYTES)
    worker_count = int(min(CPU_COUNT, total_bytes // MIN_WORKER_BYTES))
    worker_bytes = total_bytes / worker_count
    logger.info(
        f"The table does not fit in memory, so {worker_count} Dask worker(s) of "
        f"{worker_bytes / 1e9:.1f} GB process it in partitions. "
        f"They spill to {tempfile.gettempdir()}."
    )
    with (
        tempfile.TemporaryDirectory(prefix="rankframe-", ignore_cleanup_errors=True) as directory,
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=int(worker_bytes),
            local_directory=directory,
            silence_logs=logging.ERROR,
            **LOOPBACK_OPTIONS,
        ) as cluster,
        Client(cluster) as client,
        _translate_killed_worker_error(),
    ):
        yield client


def _is_dask_installed() -> bool:
    return find_spec("dask") is not None and find_spec("distributed") is not None


@contextmanager
def _translate_killed_worker_error() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except KilledWorker as error:
        raise InputError(
            "Workers died repeatedly on the same partition of the table, probably for lack of "
            "memory. Save the table with smaller row groups, or give the workers more memory."
        ) from error
