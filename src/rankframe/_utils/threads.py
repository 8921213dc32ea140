"""The thread pool that replaces BLAS's multithreading, with cancellation and progress bars."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import joblib
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController
from tqdm import tqdm

from rankframe._utils.memory import allocate_heap_reserve

PROGRESS_BAR_DELAY_SECONDS = 1

type _BlasLimits = dict[LibController, int]
"""The maximum thread count of each BLAS library."""


@functools.cache
def _find_blas_libraries() -> list[LibController]:
    # SciPy bundles a second BLAS, which threadpoolctl detects only once it is loaded.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _has_thread_local_limit(library: LibController) -> bool:
    """Whether a limit applies only to the thread that sets it, and not to the whole process."""
    if library.internal_api == "mkl":
        return True
    return isinstance(library, OpenBLASController) and library.threading_layer == "openmp"


def _set_blas_limits(limits: _BlasLimits) -> None:
    # threadpoolctl ignores every thread but the one that set OpenBLAS's limit last.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, thread_count in limits.items():
        library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread(force=True)


class _ProcessState:
    """State that all threads share, guarded by `lock`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.active_context_count = 0
        """The number of threads that are inside `use_thread_pool`."""
        self.original_limits: _BlasLimits = {}
        """The process-wide limits, which the last of those threads restores on exit."""
        self.pools_by_size: dict[int, ThreadPoolExecutor] = {}
        # Unlike os.cpu_count, joblib's respects a container's CPU quota.
        self.count_cores = functools.cache(joblib.cpu_count)


class _ThreadState(threading.local):
    pool_size = 0
    """The number of threads that `map_in_threads` uses; 0 outside `use_thread_pool`."""
    heap_reserve: object = None
    cancellation: threading.Event | None = None
    """None except in the pool's worker threads."""


_process_state = _ProcessState()
_thread_state = _ThreadState()
if hasattr(os, "register_at_fork"):
    # A forked child inherits the pools without their threads.
    os.register_at_fork(after_in_child=_process_state.reset)


def reserve_heap() -> None:
    """Keep the memory that this thread frees available for reuse until `use_thread_pool` exits."""
    if _thread_state.pool_size and _thread_state.heap_reserve is None:
        _thread_state.heap_reserve = allocate_heap_reserve()


@contextmanager
def use_thread_pool(n_jobs: int | None = None) -> Iterator[None]:
    """Limit BLAS to one thread, and set the number of threads that `map_in_threads` uses.

    Serial BLAS over fixed blocks gives bitwise identical results for any thread count. When calls
    are nested in one thread, only the outermost has an effect.

    Args:
        n_jobs: The thread count. None means as many as BLAS was allowed; -1 means all cores, -2
            all but one, and so on.
    """
    if _thread_state.pool_size:
        yield
        return
    with _process_state.lock:
        thread_local_limits = _limit_blas_to_one_thread()
        original_limits = thread_local_limits | _process_state.original_limits
    try:
        _thread_state.pool_size = _resolve_pool_size(n_jobs, original_limits)
        yield
    finally:
        _thread_state.pool_size = 0
        _thread_state.heap_reserve = None
        with _process_state.lock:
            _restore_blas_limits(thread_local_limits)


def _limit_blas_to_one_thread() -> _BlasLimits:
    """Return the calling thread's previous thread-local limits. The caller must hold the lock."""
    thread_local_limits = {}
    process_limits = {}
    for library in _find_blas_libraries():
        if _has_thread_local_limit(library):
            thread_local_limits[library] = library.num_threads
        else:
            process_limits[library] = library.num_threads
    if _process_state.active_context_count == 0:
        _process_state.original_limits = process_limits
    _set_blas_limits(dict.fromkeys(_find_blas_libraries(), 1))
    _process_state.active_context_count += 1
    return thread_local_limits


def _restore_blas_limits(thread_local_limits: _BlasLimits) -> None:
    """Undo `_limit_blas_to_one_thread`. The caller must hold the lock."""
    _process_state.active_context_count -= 1
    if _process_state.active_context_count == 0:
        _set_blas_limits(thread_local_limits | _process_state.original_limits)
    else:
        _set_blas_limits(thread_local_limits)


def _resolve_pool_size(n_jobs: int | None, blas_limits: _BlasLimits) -> int:
    if not n_jobs:
        return min([_process_state.count_cores(), *blas_limits.values()])
    if n_jobs < 0:
        return max(_process_state.count_cores() + 1 + n_jobs, 1)
    return n_jobs


def _initialize_worker() -> None:
    _thread_state.pool_size = 1
    reserve_heap()
    for library in filter(_has_thread_local_limit, _find_blas_libraries()):
        library.set_num_threads(1)


def _get_pool(size: int) -> ThreadPoolExecutor:
    with _process_state.lock:
        pools = _process_state.pools_by_size
        if size not in pools:
            pools[size] = ThreadPoolExecutor(size, initializer=_initialize_worker)
        return pools[size]


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to each item on the thread pool, in order. A nested call runs serially."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    cancellation = threading.Event()

    def run_in_worker(item: T) -> R:
        _thread_state.cancellation = cancellation
        return function(item)

    with use_thread_pool():
        reserve_heap()
        if _thread_state.pool_size == 1:
            return [function(item) for item in items]
        try:
            return list(_get_pool(_thread_state.pool_size).map(run_in_worker, items))
        finally:
            cancellation.set()


def raise_if_cancelled() -> None:
    """End a pool task whose caller has exited after Ctrl-C or an error. Call it in long loops."""
    if _thread_state.cancellation is not None and _thread_state.cancellation.is_set():
        raise KeyboardInterrupt


def create_progress_bar(description: str, total: int | None = None, unit: str = "fits") -> tqdm:
    """Create a bar that appears after a delay, only on a terminal, and never in a pool worker."""
    is_worker = _thread_state.cancellation is not None
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        delay=PROGRESS_BAR_DELAY_SECONDS,
        leave=False,
        # For tqdm, None means "disable unless the stream is a terminal".
        disable=True if is_worker else None,
    )
