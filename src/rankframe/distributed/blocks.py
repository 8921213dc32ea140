"""The `Blocks` protocol on a Dask cluster.

A partition is a list of consecutive blocks, stored as the result of one Dask task. Dask therefore
spills it to disk under memory pressure, and recomputes it if its worker dies. A pass over the table
is one task for each partition.
"""

import math
import pickle
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from distributed import Client, Future

from rankframe._linalg.blocks import Block, Task, add_sums, run_task
from rankframe._linalg.storage import SparseLayout
from rankframe._utils.memory import allocate_heap_reserve
from rankframe._utils.threads import use_thread_pool
from rankframe.distributed.row_store import RowHandle, RowStore, TaskContext
from rankframe.distributed.scheduling import list_round_robin_workers, reduce_in_tree
from rankframe.errors import InputError

# Large enough to amortise the few milliseconds of overhead per task, and still fast to spill.
TARGET_PARTITION_BYTES = 48_000_000
# Partitions that are smaller on average are merged.
MIN_MEAN_PARTITION_BYTES = TARGET_PARTITION_BYTES / 4
# With this many partitions per thread, Dask's default placement is balanced enough.
SELF_BALANCING_PARTITIONS_PER_THREAD = 8
# Partitions are not moved if no thread has more than this multiple of the mean load.
MAX_LOAD_IMBALANCE = 1.1
# The maximum number of partial sums that one task, or the client, adds.
MAX_FAN_IN = 16
ALIGNMENT_BYTES = 64

type LayerFutures = list[Future]
"""One partition as futures of `PackedBlocks`: a base layer, and then any delta layers."""

type _PackedState = tuple[bool, bytes, list[slice], np.ndarray]


class PackedBlocks:
    """One layer of a partition, with all of its arrays in a single allocation.

    Spilling a single allocation returns its memory to the system, which is where Dask measures
    it. Many small arrays would only fragment the heap.

    Attributes:
        items: In a base layer, the blocks. In a delta layer, a dictionary for each block with the
            fields that `ClusterBlocks.derive` changed.
    """

    def __init__(self, items: list[Any], *, is_base_layer: bool = True) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled_items = pickle.dumps(items, protocol=5, buffer_callback=buffers.append)
        spans = []
        offset = 0
        for buffer in buffers:
            size = buffer.raw().nbytes
            spans.append(slice(offset, offset + size))
            offset += math.ceil(size / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        allocation = np.zeros(offset, np.uint8)
        for span, buffer in zip(spans, buffers, strict=True):
            allocation[span] = np.frombuffer(buffer.raw(), np.uint8)
        self.__setstate__((is_base_layer, pickled_items, spans, allocation))

    def __getstate__(self) -> _PackedState:
        return self._state

    def __setstate__(self, state: _PackedState) -> None:
        is_base_layer, pickled_items, spans, allocation = state
        # A deserialised buffer may be read-only, or misaligned for float64.
        if allocation.ctypes.data % 8 or not allocation.flags.writeable:
            allocation = allocation.copy()
        self._state = (is_base_layer, pickled_items, spans, allocation)
        self.is_base_layer = is_base_layer
        buffers = [allocation[span] for span in spans]
        self.items: list[Any] = pickle.loads(pickled_items, buffers=buffers)

    def __sizeof__(self) -> int:
        return sum(map(_estimate_item_bytes, self.items))


class ClusterBlocks:
    """Blocks that are stored on the workers of a cluster."""

    def __init__(
        self, client: Client, partitions: list[LayerFutures], row_store: RowStore | None = None
    ) -> None:
        self._client = client
        self._partitions = partitions
        self._row_store = row_store or RowStore(client)

    @classmethod
    def from_futures(cls, client: Client, futures: list[Future]) -> ClusterBlocks:
        """Build from futures of base layers, in row order."""
        return cls(client, _rebalance_partitions(client, [[future] for future in futures]))

    def __getstate__(self) -> dict[str, None]:
        """A pickled model contains neither the blocks nor the connection."""
        return {"_client": None}

    def map[S](self, task: Task[S], rows: RowHandle | None, *arguments: Any) -> tuple[RowHandle, S]:
        handle, partition_sums = self._submit_pass(_map_partition, task, rows, arguments)
        partial_sums = reduce_in_tree(
            partition_sums,
            partial(_submit_tasks, self._client, "add_sums", add_sums),
            fan_in=MAX_FAN_IN,
            max_result_count=MAX_FAN_IN,
        )
        return handle, add_sums(self._client.gather(partial_sums))

    def derive(
        self, change: Callable[..., Block | None], rows: RowHandle | None, *arguments: Any
    ) -> ClusterBlocks:
        client = self._client
        _, new_layers = self._submit_pass(_derive_partition, change, rows, arguments)
        base_flags = client.gather(_submit_tasks(client, "is_base", _is_base_layer, new_layers))
        partitions = [
            [new_layer] if is_base else [*layers, new_layer]
            for layers, new_layer, is_base in zip(
                self._partitions, new_layers, base_flags, strict=True
            )
        ]
        if any(base_flags):
            # Blocks were dropped, so the balance and the stored row parameters no longer apply.
            return ClusterBlocks(client, _rebalance_partitions(client, partitions))
        return ClusterBlocks(client, partitions, self._row_store)

    def _submit_pass(
        self,
        run_partition: Callable[..., Any],
        block_function: Callable[..., Any],
        rows: RowHandle | None,
        arguments: tuple[Any, ...],
    ) -> tuple[RowHandle, list[Future]]:
        """Return the handle of the pass's row parameters, and a future for each partition."""
        if self._client is None or self._client.status != "running":
            raise InputError(
                "This needs the cluster that the model was fitted on, and the connection to it "
                "is closed. Fit the model again, and keep the Client open."
            )
        handle, context = self._row_store.allocate_version(rows)
        # As bytes, the arguments are pickled only once, and Dask does not search them for futures.
        pickled_call = cloudpickle.dumps((block_function, arguments))
        futures = _submit_tasks(
            self._client,
            getattr(block_function, "__name__", "pass"),
            partial(run_partition, context=context, pickled_call=pickled_call),
            self._partitions,
            range(len(self._partitions)),
        )
        return handle, futures


def _submit_tasks(
    client: Client,
    name: str,
    function: Callable[..., Any],
    *argument_lists: Sequence[Any],
    **options: Any,
) -> list[Future]:
    """Call `client.map` with unique keys. Dask estimates task durations by `name`."""
    task_group = f"{name.strip('_')}-{uuid.uuid4().hex}"
    keys = [(task_group, index) for index in range(len(argument_lists[0]))]
    return client.map(function, *argument_lists, key=keys, pure=False, **options)


def _rebalance_partitions(client: Client, partitions: list[LayerFutures]) -> list[LayerFutures]:
    """Regroup the blocks into partitions of equal size, with the same number for each thread.

    A pass takes as long as its most loaded worker, and the input partitions may have any size.
    """
    block_sizes = client.gather(
        _submit_tasks(client, "block_sizes", _estimate_block_sizes, partitions)
    )
    partitions = [layers for layers, sizes in zip(partitions, block_sizes, strict=True) if sizes]
    block_sizes = [sizes for sizes in block_sizes if sizes]
    workers = list_round_robin_workers(client.nthreads())
    if not workers or not partitions:
        return partitions
    if _is_balanced(client, partitions, list(map(sum, block_sizes)), len(workers)):
        return partitions

    old_boundaries = np.cumsum([0, *map(len, block_sizes)]).tolist()
    new_boundaries = _compute_balanced_boundaries(np.concatenate(block_sizes), len(workers))
    balanced_partitions = []
    for index, (new_start, new_stop) in enumerate(pairwise(new_boundaries)):
        overlaps = [
            (layers, max(new_start - start, 0), new_stop - start)
            for layers, (start, stop) in zip(partitions, pairwise(old_boundaries), strict=True)
            if start < new_stop and new_start < stop
        ]
        slices = _submit_tasks(client, "slice", _slice_partition, *zip(*overlaps, strict=True))
        merged = _submit_tasks(
            client,
            "blocks",
            _concatenate_base_layers,
            [slices],
            workers=[workers[index % len(workers)]],
            allow_other_workers=True,
        )
        balanced_partitions.append(merged)
    return balanced_partitions


def _is_balanced(
    client: Client, partitions: list[LayerFutures], partition_sizes: list[int], thread_count: int
) -> bool:
    total_size = sum(partition_sizes)
    if total_size < len(partitions) * MIN_MEAN_PARTITION_BYTES:
        return False
    if len(partitions) >= SELF_BALANCING_PARTITIONS_PER_THREAD * thread_count:
        return True
    max_load = _compute_max_thread_load(client, partitions, partition_sizes)
    return max_load * thread_count <= MAX_LOAD_IMBALANCE * total_size


def _compute_max_thread_load(
    client: Client, partitions: list[LayerFutures], partition_sizes: list[int]
) -> float:
    """Return the maximum number of bytes that one thread processes in a pass."""
    base_layers = [layers[0] for layers in partitions]
    addresses_by_key = client.who_has(base_layers)
    thread_counts = client.nthreads()
    worker_loads: Counter[str] = Counter()
    for base_layer, size in zip(base_layers, partition_sizes, strict=True):
        for address in addresses_by_key[base_layer.key]:
            worker_loads[address] += size
    thread_loads = [load / thread_counts.get(address, 1) for address, load in worker_loads.items()]
    # Threads cannot share a partition.
    return max([*partition_sizes, *thread_loads])


def _compute_balanced_boundaries(block_sizes: np.ndarray, thread_count: int) -> list[int]:
    """Return the block index at which each new partition starts, and then the block count."""
    block_ends = np.cumsum(block_sizes)
    total_size = block_ends[-1]
    partitions_per_thread = math.ceil(total_size / (TARGET_PARTITION_BYTES * thread_count))
    byte_boundaries = np.linspace(0, total_size, partitions_per_thread * thread_count + 1)
    block_midpoints = block_ends - block_sizes / 2
    return np.unique(np.searchsorted(block_midpoints, byte_boundaries)).tolist()


def _merge_layers(layers: Sequence[PackedBlocks]) -> list[Block]:
    """Return the blocks of the base layer, with the changes of all delta layers."""
    blocks = layers[0].items
    for layer in layers[1:]:
        blocks = [
            replace(block, **changes) for block, changes in zip(blocks, layer.items, strict=True)
        ]
    return blocks


@cache
def _reserve_thread_heap(thread_id: int) -> object:
    """Keep one heap reserve per thread. A task is too short to amortise its page faults."""
    return allocate_heap_reserve()


def _map_partition(
    layers: list[PackedBlocks], partition_index: int, context: TaskContext, pickled_call: bytes
) -> Any:
    task, arguments = pickle.loads(pickled_call)
    _reserve_thread_heap(threading.get_ident())
    with use_thread_pool():
        new_rows, sums = run_task(
            task, _merge_layers(layers), context.read_rows(partition_index), arguments
        )
    context.write_rows(partition_index, new_rows)
    return sums


def _derive_partition(
    layers: list[PackedBlocks], partition_index: int, context: TaskContext, pickled_call: bytes
) -> PackedBlocks:
    """Return a delta layer, or a new base layer if the change drops any block."""
    change, arguments = pickle.loads(pickled_call)
    blocks = _merge_layers(layers)
    rows_by_block = context.read_rows(partition_index) or [None] * len(blocks)
    with use_thread_pool():
        new_blocks = [
            change(block, rows, *arguments)
            for block, rows in zip(blocks, rows_by_block, strict=True)
        ]
    if any(block is None for block in new_blocks):
        return PackedBlocks([block for block in new_blocks if block is not None])
    changed_fields = [
        {name: value for name, value in vars(new).items() if value is not getattr(old, name)}
        for old, new in zip(blocks, new_blocks, strict=True)
    ]
    return PackedBlocks(changed_fields, is_base_layer=False)


def _is_base_layer(layer: PackedBlocks) -> bool:
    return layer.is_base_layer


def _slice_partition(layers: list[PackedBlocks], start: int, stop: int) -> PackedBlocks:
    blocks = _merge_layers(layers)
    if len(layers) == 1 and start == 0 and stop >= len(blocks):
        return layers[0]
    return PackedBlocks(blocks[start:stop])


def _concatenate_base_layers(layers: list[PackedBlocks]) -> PackedBlocks:
    if len(layers) == 1:
        return layers[0]
    return PackedBlocks([block for layer in layers for block in layer.items])


def _estimate_block_sizes(layers: list[PackedBlocks]) -> list[int]:
    return [_estimate_item_bytes(block) for block in _merge_layers(layers)]


def _estimate_item_bytes(item: Block | dict[str, Any]) -> int:
    fields = vars(item) if isinstance(item, Block) else item
    # A sparse layout stores a 4-byte column index for each cell.
    return sum(
        4 * value.shape[0] if isinstance(value, SparseLayout) else sizeof(value)
        for value in fields.values()
    )
