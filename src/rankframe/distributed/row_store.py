"""Versioned storage of row parameters on the workers, outside the task graph.

As task results, the row parameters of each pass would depend on those of all earlier passes, and
Dask retains the whole graph of a result in use. Instead, each worker writes them to files under its
local directory, as `store_id/partition_index/version`. There they use no memory, and Dask deletes
them with the worker.
"""

import itertools
import pickle
import shutil
import threading
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client, Worker, get_client, get_worker


@dataclass(frozen=True)
class RowHandle:
    """Identifies the row parameters of one pass. They are deleted after it is garbage-collected."""

    store_id: str
    version: int


@dataclass(frozen=True)
class TaskContext:
    """The version that the tasks of one pass read, the one they write, and those they must keep."""

    store_id: str
    source_version: int | None
    target_version: int
    live_versions: frozenset[int]

    def read_rows(self, partition_index: int) -> list[Any] | None:
        """Return each block's row parameters, or None if there are none or their worker died."""
        if self.source_version is None:
            return None
        relative_path = f"{self.store_id}/{partition_index}/{self.source_version}"
        content = _read_worker_file(relative_path, get_worker())
        if content is None:
            # Dask moves a task to another worker if its worker is busy or low on memory.
            copies = get_client().run(_read_worker_file, relative_path, on_error="ignore")
            content = next((copy for copy in copies.values() if copy is not None), None)
        return None if content is None else pickle.loads(content)

    def write_rows(self, partition_index: int, rows: list[Any]) -> None:
        """Write the target version, and delete this partition's versions that are not live."""
        directory = Path(get_worker().local_directory, self.store_id, str(partition_index))
        directory.mkdir(parents=True, exist_ok=True)
        for path in directory.iterdir():
            version = int(path.name)
            # A higher version belongs to a pass that another thread has started since.
            if version < self.target_version and version not in self.live_versions:
                path.unlink(missing_ok=True)
        with open(directory / str(self.target_version), "wb") as file:
            pickle.dump(rows, file, protocol=5)


class RowStore:
    """The client side of the storage. It allocates versions and tracks which are still live."""

    def __init__(self, client: Client) -> None:
        self._store_id = f"rankframe-rows-{uuid.uuid4().hex}"
        self._version_counter = itertools.count()
        self._lock = threading.Lock()
        self._live_handles: weakref.WeakSet[RowHandle] = weakref.WeakSet()
        finalizer = weakref.finalize(self, _schedule_store_deletion, client, self._store_id)
        finalizer.atexit = False

    def allocate_version(self, source: RowHandle | None) -> tuple[RowHandle, TaskContext]:
        """Return the output handle and the task context of a pass that reads `source`."""
        with self._lock:
            handle = RowHandle(self._store_id, next(self._version_counter))
            self._live_handles.add(handle)
            live_versions = frozenset(live_handle.version for live_handle in self._live_handles)
        source_version = None
        if source is not None and source.store_id == self._store_id:
            source_version = source.version
        return handle, TaskContext(self._store_id, source_version, handle.version, live_versions)


def _read_worker_file(relative_path: str, dask_worker: Worker) -> bytes | None:
    try:
        return Path(dask_worker.local_directory, relative_path).read_bytes()
    except FileNotFoundError:
        return None


def _delete_worker_directory(store_id: str, dask_worker: Worker) -> None:
    shutil.rmtree(Path(dask_worker.local_directory, store_id), ignore_errors=True)


def _schedule_store_deletion(client: Client, store_id: str) -> None:
    async def delete_store() -> None:
        # The cluster may be closing, and then deletes the files itself.
        with suppress(Exception):
            await client.run(_delete_worker_directory, store_id, on_error="ignore")

    # The garbage collector calls this function from any thread, so it must not block.
    if client.status == "running" and client.loop is not None:
        client.loop.add_callback(delete_store)
