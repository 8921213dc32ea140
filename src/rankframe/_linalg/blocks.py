"""A table as blocks of rows, and the map-reduce over them on which every solver is written."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from rankframe._linalg.arrays import Array, divide_or_default, hash_to_uniform
from rankframe._linalg.storage import DenseLayout, Layout
from rankframe._utils.threads import map_in_threads, raise_if_cancelled, reserve_heap

# Blocks are reduced in at most this many fixed, contiguous chunks. That bounds the memory of the
# partial sums, and makes the rounding independent of the number of threads.
MAX_CHUNKS = 8


class Subjects(NamedTuple):
    """The longitudinal structure of rows that are repeated measurements of people or sites."""

    codes: Array
    """The index of each row's subject, or -1 if it has none."""
    neighbour_features: Array
    """Features from the subject's other times, shape `(n_rows, 3, n_columns)`, or NaN if none.

    0. The linear interpolation between the two adjacent times, or the value at the nearest time.
    1. What linear extrapolation from the two nearest times would add to that.
    2. The distance in time to those neighbours.
    """

    def take(self, rows: Array | slice) -> Subjects:
        return Subjects(self.codes[rows], self.neighbour_features[rows])


@dataclass(frozen=True)
class Block:
    """Consecutive rows of the table. A missing cell has weight 0 and value 0.

    The values, the offset and all weights are cell arrays of `layout`.
    """

    layout: Layout
    first_row: int
    """The index of the block's first row in the table."""
    values: Array
    weights: Array
    offset: Array | None
    row_features: Array
    """Features with one coefficient each, shape `(n_rows, k)`. The first is the constant 1."""
    by_column_features: Array
    """Features with one coefficient per column, shape `(n_rows, k)`. The first is the constant."""
    cell_features: Any = None
    """A sparse matrix of shape `(n_cells, k)`, in the order of `values.ravel()`, or None."""
    held_out_weights: Array | None = None
    """The weights of the cells that are held out for validation."""
    original_weights: Array | None = None
    """The weights before each row's were divided by its dispersion, or None if they were not."""
    subjects: Subjects | None = None

    def take(self, rows: Array) -> Block:
        """Select the rows of a dense block at which the boolean mask `rows` is true."""

        def take_optional(cells: Array | None) -> Array | None:
            return None if cells is None else cells[:, rows]

        cell_features = None
        if self.cell_features is not None:
            cell_features = self.cell_features[np.tile(rows, self.layout.n_columns)]
        return Block(
            layout=DenseLayout(int(rows.sum()), self.layout.n_columns),
            first_row=self.first_row,
            values=self.values[:, rows],
            weights=self.weights[:, rows],
            offset=take_optional(self.offset),
            row_features=self.row_features[rows],
            by_column_features=self.by_column_features[rows],
            cell_features=cell_features,
            held_out_weights=take_optional(self.held_out_weights),
            original_weights=take_optional(self.original_weights),
            subjects=None if self.subjects is None else self.subjects.take(rows),
        )

    @classmethod
    def concatenate(cls, blocks: Sequence[Block]) -> Block:
        """Stack the rows of dense blocks."""
        values = np.concatenate([block.values for block in blocks], axis=1)
        column_count, row_count = values.shape
        return cls(
            layout=DenseLayout(row_count, column_count),
            first_row=blocks[0].first_row,
            values=values,
            weights=np.concatenate([block.weights for block in blocks], axis=1),
            offset=_concatenate_optional([block.offset for block in blocks]),
            row_features=np.concatenate([block.row_features for block in blocks]),
            by_column_features=np.concatenate([block.by_column_features for block in blocks]),
            cell_features=_concatenate_cell_features(blocks),
            held_out_weights=_concatenate_optional([block.held_out_weights for block in blocks]),
            original_weights=_concatenate_optional([block.original_weights for block in blocks]),
            subjects=_concatenate_subjects(blocks),
        )

    def sample_rows(self, fraction: float, seed: int = 0) -> Block | None:
        """Keep each row with probability `fraction`, or return None if no row is kept.

        A sparse block is kept or dropped as a whole, and the table's first is always kept.
        """
        uniforms = hash_to_uniform(self.first_row + np.arange(self.layout.n_rows), seed)
        is_sampled = uniforms < fraction
        if not isinstance(self.layout, DenseLayout):
            return self if self.first_row == 0 or is_sampled[0] else None
        if is_sampled.all():
            return self
        return self.take(is_sampled) if is_sampled.any() else None

    @property
    def user_weights(self) -> Array:
        """The cell weights before any division by the rows' dispersions."""
        return self.weights if self.original_weights is None else self.original_weights

    @property
    def row_weights(self) -> Array:
        """The mean of each row's positive `user_weights`, or 0 if it has none."""
        weights = self.user_weights
        observed_counts = self.layout.sum_by_row(weights > 0)
        return divide_or_default(self.layout.sum_by_row(weights), observed_counts)

    @property
    def is_empty_row(self) -> Array:
        """For each row, whether all of its cells have weight 0."""
        if isinstance(self.layout, DenseLayout):
            return np.logical_not(self.weights.any(axis=0))
        return self.layout.sum_by_row(self.weights) == 0


def _concatenate_optional(cell_arrays: Sequence[Array | None]) -> Array | None:
    """Stack the rows of dense cell arrays, of which all or none are present."""
    present_arrays = [cells for cells in cell_arrays if cells is not None]
    return np.concatenate(present_arrays, axis=1) if present_arrays else None


def _concatenate_cell_features(blocks: Sequence[Block]) -> sparse.csr_array | None:
    if blocks[0].cell_features is None:
        return None
    stacked = sparse.vstack([block.cell_features for block in blocks], format="csr")
    # The stacked cells are ordered by block, but a dense layout orders them by column first.
    cell_columns = [
        np.repeat(np.arange(block.layout.n_columns), block.layout.n_rows) for block in blocks
    ]
    return stacked[np.argsort(np.concatenate(cell_columns), kind="stable")]


def _concatenate_subjects(blocks: Sequence[Block]) -> Subjects | None:
    parts = [block.subjects for block in blocks if block.subjects is not None]
    if not parts:
        return None
    return Subjects(
        np.concatenate([part.codes for part in parts]),
        np.concatenate([part.neighbour_features for part in parts]),
    )


type Task[S] = Callable[..., tuple[Any, S]]
"""`task(block, rows, *arguments)` returns the block's new row parameters, or None, and its sums.

The size of the sums depends on the columns only. They are a number, an array, a list, None, or a
tuple of those, and are reduced over the blocks by `add_sums`.
"""


class Blocks(Protocol):
    """The blocks of a table, in this process or on a cluster.

    Row parameters are stored with their block, and callers hold only the opaque handle `rows`. A
    task receives None for them if there are none yet, or if they were lost with a worker.
    """

    def map[S](self, task: Task[S], rows: Any, *arguments: Any) -> tuple[Any, S]:
        """Run `task` on every block. Return a handle to the new row parameters, and the sums."""

    def derive(self, transform: Callable[..., Block | None], rows: Any, *arguments: Any) -> Blocks:
        """Return the blocks `transform(block, rows, *arguments)`, omitting any that are None."""


def _add_pair(left: Any, right: Any) -> Any:
    if left is None:
        return right
    if right is None:
        return left
    if isinstance(left, tuple):
        # `_make` preserves the type of a named tuple.
        make_tuple = getattr(left, "_make", tuple)
        return make_tuple(map(_add_pair, left, right, strict=True))
    return left + right


def add_sums(parts: Iterable[Any]) -> Any:
    """Add `parts` in order. Tuples are added by field, lists are concatenated, None is skipped."""
    return reduce(_add_pair, parts, None)


def _pair_with_rows(
    blocks: Sequence[Block], rows: Sequence[Any] | None
) -> Iterable[tuple[Block, Any]]:
    """Pair each block with its row parameters, or with None if there are none."""
    if not rows:
        rows = [None] * len(blocks)
    return zip(blocks, rows, strict=True)


def run_task[S](
    task: Task[S], blocks: Sequence[Block], rows: Sequence[Any] | None, arguments: tuple[Any, ...]
) -> tuple[list[Any], S | None]:
    """Run `task` serially on `blocks`. Return each block's new row parameters, and the sums."""
    new_rows = []
    total = None
    reserve_heap()
    for block, block_rows in _pair_with_rows(blocks, rows):
        raise_if_cancelled()
        # A trial step may overflow, and is then rejected because of its objective.
        with np.errstate(over="ignore", invalid="ignore"):
            new_block_rows, sums = task(block, block_rows, *arguments)
        new_rows.append(new_block_rows)
        total = _add_pair(total, sums)
    return new_rows, total


class LocalBlocks:
    """Blocks in this process, mapped on the thread pool. The handle `rows` is a list by block."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        block_count = len(self.blocks)
        chunk_count = min(MAX_CHUNKS, block_count)
        self._chunks = [
            slice(block_count * index // chunk_count, block_count * (index + 1) // chunk_count)
            for index in range(chunk_count)
        ]

    def map[S](self, task: Task[S], rows: Any, *arguments: Any) -> tuple[Any, S]:
        def run_chunk(chunk: slice) -> tuple[list[Any], S | None]:
            chunk_rows = None if rows is None else rows[chunk]
            return run_task(task, self.blocks[chunk], chunk_rows, arguments)

        results = map_in_threads(run_chunk, self._chunks)
        new_rows = [block_rows for chunk_rows, _ in results for block_rows in chunk_rows]
        return new_rows, add_sums(sums for _, sums in results)

    def derive(
        self, transform: Callable[..., Block | None], rows: Any, *arguments: Any
    ) -> LocalBlocks:
        pairs = _pair_with_rows(self.blocks, rows)
        new_blocks = map_in_threads(lambda pair: transform(*pair, *arguments), pairs)
        return LocalBlocks([block for block in new_blocks if block is not None])
