"""The memory available to this process, and reuse of freed heap memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from rankframe.errors import InputError

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
# For a smaller allocation, querying the system takes longer than the job itself.
MIN_CHECKED_BYTES = 1e6
# Enough for the temporary arrays of one pass over one block.
HEAP_RESERVE_BYTES = 24_000_000
# Below glibc's mmap threshold, so that the chunks are allocated on the heap.
HEAP_CHUNK_BYTES = 120_000


class _CgroupInterface(NamedTuple):
    limit_file: str
    usage_file: str
    reclaimable_cache_key: str
    """The entry of memory.stat that counts the page cache which the kernel can evict."""


# By controller name, which is empty in cgroup version 2.
_CGROUP_INTERFACES = {
    "": _CgroupInterface("memory.max", "memory.current", "inactive_file"),
    "memory": _CgroupInterface(
        "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
    ),
}


def _read_available_bytes(directory: Path, interface: _CgroupInterface) -> int | None:
    """Return the bytes available under one cgroup's limit, or None if it has no limit."""
    try:
        limit = int((directory / interface.limit_file).read_text())
        usage = int((directory / interface.usage_file).read_text())
        tokens = (directory / "memory.stat").read_text().split()
        reclaimable = int(tokens[tokens.index(interface.reclaimable_cache_key) + 1])
    except OSError, ValueError:
        # Without a limit, the file is absent or contains "max".
        return None
    return limit - usage + reclaimable


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the bytes available under each container or batch job limit, which psutil ignores."""
    if not PROCESS_CGROUP_FILE.exists():
        return
    for entry in PROCESS_CGROUP_FILE.read_text().splitlines():
        _, controller, group_name = entry.split(":", 2)
        if controller not in _CGROUP_INTERFACES:
            continue
        for group in (Path(group_name), *Path(group_name).parents):
            directory = CGROUP_ROOT / controller / group.relative_to("/")
            available_bytes = _read_available_bytes(directory, _CGROUP_INTERFACES[controller])
            if available_bytes is not None:
                yield available_bytes


def get_available_memory() -> int:
    """Return the bytes that this process can allocate under system, cgroup and `ulimit` limits."""
    available_by_limit = [psutil.virtual_memory().available, *_iter_cgroup_available_bytes()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        soft_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if soft_limit != psutil.RLIM_INFINITY:
            available_by_limit.append(soft_limit - process.memory_info().vms)
    return int(min(available_by_limit))


def require_memory(required_bytes: float, operation: str, hint: str) -> None:
    """Raise `InputError` before an operation starts if it cannot fit in memory.

    Args:
        required_bytes: The estimated peak allocation.
        operation: The subject of the error's first sentence, such as "This path".
        hint: A sentence that says how to reduce the requirement.
    """
    if required_bytes <= MIN_CHECKED_BYTES:
        return
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise InputError(
            f"{operation} needs about {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{available_bytes / 1e9:,.1f} GB is available. ",
            hint,
        )


def allocate_heap_reserve(byte_count: float = HEAP_RESERVE_BYTES) -> object:
    """Let this thread reuse `byte_count` bytes without page faults while the result is referenced.

    glibc returns free memory at the top of a heap to the system, so every temporary array of every
    block would cause new page faults. Its trim threshold could prevent that, but that setting
    belongs to the user or to Dask. Instead, this grows the heap by many chunks and frees all but
    the last, which keeps the top of the heap in use.
    """
    chunk_count = int(byte_count // HEAP_CHUNK_BYTES)
    chunks = [np.empty(HEAP_CHUNK_BYTES, np.uint8) for _ in range(chunk_count)]
    return chunks.pop()
