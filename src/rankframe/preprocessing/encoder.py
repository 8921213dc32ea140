"""The fitted encoder, which converts labelled partitions to the numeric blocks of the solvers."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block, Subjects
from rankframe._linalg.simd import FLOAT64_WIDTH
from rankframe._linalg.storage import DenseLayout, Layout, SparseLayout, get_cell_indices
from rankframe._utils.threads import map_in_threads
from rankframe.errors import InputError
from rankframe.loris.objective.design import Design
from rankframe.preprocessing.cell_values import CellValues
from rankframe.preprocessing.cells import Cells, format_cell_location, to_dense_rows
from rankframe.preprocessing.covariates import CovariateNote, FeatureCoding
from rankframe.preprocessing.dataset import Partition
from rankframe.preprocessing.effect_design import build_design, select_terms
from rankframe.preprocessing.panel import Panel
from rankframe.preprocessing.profile import TableProfile, get_statistic
from rankframe.preprocessing.schema import Schema
from rankframe.preprocessing.terms import CellIndices, CovariateTerm, Effect, Side, Term

# A block's cell arrays should fit in the CPU cache, but be much larger than its column sums.
BLOCK_CELLS = 256_000
MIN_BLOCK_ROWS = 192
# Each block returns sums for all columns, so a sparse block should have many cells per column.
MIN_SPARSE_CELLS_PER_COLUMN = 100
# Below this fraction of observed cells, loops over them are faster than dense matrix products.
MAX_SPARSE_DENSITY = 0.15

_DESIGN_ONLY_FIELDS = [
    "feature",
    "columns",
    "loadings",
    "shifted_column",
    "is_grouped_with_previous",
]


@dataclass(frozen=True)
class Encoder:
    """The fitted encoding of a table's columns and covariates. It contains no per-row data."""

    schema: Schema
    terms: tuple[Term, ...]
    absorbed_kinds: frozenset[str] = frozenset()
    """The kinds of term that are collinear with unpenalised row or column effects."""
    panel: Panel | None = None

    @cached_property
    def _effects_by_term(self) -> list[list[Effect]]:
        return [list(term.effects(self.schema)) for term in self.terms]

    @property
    def codings(self) -> list[FeatureCoding]:
        return [term.coding for term in self.terms if isinstance(term, CovariateTerm)]

    @property
    def notes(self) -> list[CovariateNote]:
        return [note for coding in self.codings for note in coding.notes]

    def has_effects(self, kind: str) -> bool:
        pairs = zip(self.terms, self._effects_by_term, strict=True)
        return any(effects for term, effects in pairs if term.kind == kind)

    @cached_property
    def effect_metadata(self) -> pd.DataFrame:
        """One row per coefficient: its term's `kind`, and the descriptive fields of `Effect`."""
        pairs = zip(self.terms, self._effects_by_term, strict=True)
        records = [(term.kind, *effect) for term, effects in pairs for effect in effects]
        table = pd.DataFrame(records, columns=["kind", *Effect._fields], dtype=object)
        return table.drop(columns=_DESIGN_ONLY_FIELDS)

    @cached_property
    def design(self) -> Design:
        n_columns = len(self.schema.variable_indices)
        return build_design(self.terms, self._effects_by_term, n_columns, self.absorbed_kinds)

    def to_numeric(self, partition: Partition) -> Array | Cells:
        """Return the variables of the partition, with categories replaced by their codes."""
        table = partition.table
        if not isinstance(table, Cells):
            return self.schema.to_numeric(table)
        if not self.schema.has_categories:
            return table
        # Categories in cells are two numbers, which an affine map sends to 0 and 1.
        category_ranges = np.array(
            [
                (variable.categories[0], variable.categories[-1]) if variable.categories else (0, 1)
                for variable in self.schema.variables
            ]
        )
        rows, columns, values = table.between(0, len(table))
        lower, upper = category_ranges[columns].T
        codes = (values - lower) / np.where(upper > lower, upper - lower, 1)
        return Cells(rows, columns, codes, table.shape)

    def build_blocks(
        self, partition: Partition, *, is_dense: bool = False, profile: TableProfile | None = None
    ) -> list[Block]:
        """Validate and encode a partition.

        Args:
            partition: The rows to encode.
            is_dense: Whether to store every cell however few are observed, as imputation needs.
            profile: The profile of the entire table, which saves a pass over the partition.
        """
        numeric_table = self.to_numeric(partition)
        n_rows = len(partition.table)
        n_columns = len(self.schema.variable_indices)
        statistics = None
        n_stored = n_rows * n_columns
        # The profile describes the input values, so it does not apply to category codes.
        if profile is not None and not self.schema.has_categories:
            statistics = profile.statistics[self.schema.gather_attribute("position")]
            n_stored = round(get_statistic(statistics, "count").sum() * n_rows / profile.n_rows)
        if isinstance(numeric_table, Cells):
            n_stored = len(numeric_table.values)
        self.schema.validate_domains(numeric_table, partition.table.index, statistics)

        builder = _BlockBuilder(
            partition,
            self.schema,
            numeric_table,
            row_features=self._stack_row_features(partition, "row"),
            level_features=self._stack_row_features(partition, "level"),
            cell_terms=select_terms(self.terms, "cell"),
        )
        if is_dense or n_stored >= MAX_SPARSE_DENSITY * n_rows * n_columns:
            return builder.build_dense_blocks(self.panel)
        return builder.build_sparse_blocks(n_stored)

    def _stack_row_features(self, partition: Partition, side: Side) -> Array:
        """Return the constant 1 and the features of `side`, shape `(n_rows, 1 + n_features)`."""
        features = [term.features(partition, None) for term in select_terms(self.terms, side)]
        return np.concatenate([np.ones((len(partition.table), 1)), *features], axis=1)


def _split_rows(n_rows: int, target_block_count: float) -> list[slice]:
    """Split the rows evenly, with every start aligned to the SIMD width."""
    # From half a block of data, an even number of blocks balances the load of the threads.
    n_blocks = 2 * math.ceil(target_block_count / 2) if target_block_count > 0.5 else 1
    boundaries = np.linspace(0, n_rows, n_blocks + 1).astype(int)
    boundaries[:-1] -= boundaries[:-1] % FLOAT64_WIDTH
    return [slice(start, stop) for start, stop in pairwise(boundaries) if stop > start]


@dataclass(frozen=True)
class _BlockBuilder:
    """Splits one partition into blocks."""

    partition: Partition
    schema: Schema
    numeric_table: Array | Cells
    row_features: Array
    level_features: Array
    cell_terms: list[Term]

    def build_dense_blocks(self, panel: Panel | None) -> list[Block]:
        table = self.numeric_table
        n_columns = len(self.schema.variable_indices)
        subjects = None
        if panel is not None:
            subjects = panel.build_subjects(self.partition, self.schema, table)
        # All blocks are views of two allocations. Those get huge pages, and leave the heap to
        # the temporary arrays of the solvers.
        value_buffer = np.empty(len(table) * n_columns)
        mask_buffer = np.empty(len(table) * n_columns, bool)

        def build_block(rows: slice) -> Block:
            cell_slice = slice(rows.start * n_columns, rows.stop * n_columns)
            values = value_buffer[cell_slice].reshape(n_columns, -1)
            is_observed = mask_buffer[cell_slice].reshape(n_columns, -1)
            dense_rows = to_dense_rows(table, rows) if isinstance(table, Cells) else table[rows]
            self.schema.to_model_matrix(dense_rows, values)
            # Only NaN differs from itself. Unlike ~np.isnan, this takes a single pass.
            np.equal(values, values, out=is_observed)
            layout = DenseLayout(rows.stop - rows.start, n_columns)
            block_subjects = None if subjects is None else subjects.take(rows)
            return self._assemble_block(rows, layout, values, is_observed, block_subjects)

        rows_per_block = max(MIN_BLOCK_ROWS, BLOCK_CELLS // n_columns)
        return map_in_threads(build_block, _split_rows(len(table), len(table) / rows_per_block))

    def build_sparse_blocks(self, n_stored: int) -> list[Block]:
        table = self.numeric_table
        n_columns = len(self.schema.variable_indices)

        def build_block(rows: slice) -> Block:
            if isinstance(table, Cells):
                cell_rows, cell_columns, values = table.between(rows.start, rows.stop)
            else:
                cell_rows, cell_columns = np.nonzero(~np.isnan(table[rows]))
                values = table[rows][cell_rows, cell_columns]
            layout = SparseLayout(cell_rows, cell_columns, rows.stop - rows.start, n_columns)
            values = self.schema.standardize_in_place(values.copy(), cell_columns)
            return self._assemble_block(rows, layout, values, np.equal(values, values))

        cells_per_block = max(BLOCK_CELLS, MIN_SPARSE_CELLS_PER_COLUMN * n_columns)
        return map_in_threads(build_block, _split_rows(len(table), n_stored / cells_per_block))

    def _assemble_block(
        self,
        rows: slice,
        layout: Layout,
        values: Array,
        is_observed: Array,
        subjects: Subjects | None = None,
    ) -> Block:
        """Set the missing `values` to 0 in place, and attach the side information."""
        partition = self.partition
        # Clearing the bits of NaN is several times faster than a masked assignment.
        np.multiply(values.view(np.int64), is_observed, out=values.view(np.int64))
        cells = _BlockCells(partition, self.schema, layout, rows, is_observed)
        weights = is_observed
        if partition.weights is not None:
            weights = cells.gather_weights(partition.weights)
        offset = None
        if partition.offset is not None:
            offset = cells.gather_offsets(partition.offset)
        cell_features = None
        if self.cell_terms:
            features = [term.features(partition, cells.indices) for term in self.cell_terms]
            cell_features = sparse.hstack(list(map(sparse.csr_array, features)), format="csr")
        return Block(
            layout,
            partition.first_row + rows.start,
            values,
            weights,
            offset,
            self.row_features[rows],
            self.level_features[rows],
            cell_features,
            subjects=subjects,
        )


@dataclass(frozen=True)
class _BlockCells:
    """Reads per-cell side information at the cells that one block stores, in its layout."""

    partition: Partition
    schema: Schema
    layout: Layout
    row_slice: slice
    is_observed: Array

    @cached_property
    def indices(self) -> CellIndices:
        block_rows, model_columns = get_cell_indices(self.layout)
        return CellIndices(
            rows=block_rows + self.row_slice.start,
            columns=self.schema.table_positions[model_columns],
            model_columns=model_columns,
            row_slice=self.row_slice,
        )

    def _gather_values(self, source: CellValues, expected: str, minimum: float) -> Array:
        """Return floats that, at the observed cells, are finite and at least `minimum`."""
        table = self.partition.table
        rows = self.indices.rows
        columns = self.indices.columns
        try:
            values = np.array(source.get_values(rows, columns, table.shape[1]), dtype=float)
        except (TypeError, ValueError) as error:
            raise InputError(f"Each cell needs {expected}: {error}.") from None
        is_invalid = self.is_observed & ~((values >= minimum) & (values < np.inf))
        if is_invalid.any():
            location = format_cell_location(
                table.index, table.columns, rows[is_invalid][0], columns[is_invalid][0]
            )
            raise InputError(
                f"{location}: {values[is_invalid][0]:g} is not {expected}. "
                "Correct it, or mark the cell as missing."
            )
        return values

    def gather_weights(self, source: CellValues) -> Array:
        weights = self._gather_values(source, "a weight of 0 or more", minimum=0)
        return np.where(self.is_observed, weights, 0)

    def gather_offsets(self, source: CellValues) -> Array:
        """A missing cell without an offset gets the mean offset of its row, or of the block."""
        layout = self.layout
        _, link_factors = self.schema.link_units
        offsets = self._gather_values(source, "a finite offset", minimum=-1e300)
        offsets /= layout.broadcast_columns(link_factors)
        is_finite = np.isfinite(offsets)
        if is_finite.all():
            return offsets
        row_sums = layout.sum_by_row(np.where(is_finite, offsets, 0))
        row_counts = layout.sum_by_row(is_finite)
        block_mean = row_sums.sum() / max(row_counts.sum(), 1)
        row_means = np.where(row_counts > 0, row_sums / np.maximum(row_counts, 1), block_mean)
        return np.where(is_finite, offsets, layout.broadcast_rows(row_means))
