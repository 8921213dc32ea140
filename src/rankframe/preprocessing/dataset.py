"""The input of a LORIS fit: a table and its aligned side information, in partitions of rows."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block, Blocks, LocalBlocks
from rankframe._utils.labels import (
    find_column,
    has_label_column,
    is_default_index,
    is_measurement_column,
    is_text,
    reset_unnamed_integer_index,
)
from rankframe._utils.memory import require_memory
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import locate_labels, normalize_labels
from rankframe.preprocessing.cell_values import CellValues, EffectDictionary
from rankframe.preprocessing.cells import Cells, LongTable
from rankframe.preprocessing.conversion import OutputContainer, to_float_matrix, to_pandas
from rankframe.preprocessing.table import (
    InputSources,
    LabelledTable,
    get_single_column,
    parse_sources,
)

# For speed, possible row numbers are sought in this many rows, and this many columns are tested.
MAX_ROW_NUMBER_SAMPLE = 200
MAX_ROW_NUMBER_CANDIDATES = 20


class SideInformation(NamedTuple):
    """The arguments of `Loris.fit` that are needed for new rows too."""

    row_covariates: Any = None
    cell_covariates: Any = None
    row_groups: Any = None
    dictionary: Any = None
    offset: Any = None
    weights: Any = None

    def normalize_sources(self, n_rows: int, table_columns: pd.Index) -> Self:
        """Convert covariates and groups to `InputSources`, and the dictionary to a mapping."""
        cell_covariates = self.cell_covariates
        if isinstance(cell_covariates, np.ndarray) and cell_covariates.ndim == 3:
            matrices = np.moveaxis(cell_covariates, 2, 0)
            cell_covariates = {f"x{index}": matrix for index, matrix in enumerate(matrices)}
        dictionary = self.dictionary
        if dictionary is not None and not isinstance(dictionary, Mapping):
            if len(getattr(dictionary, "shape", ())) == 2:
                dictionary = [dictionary]
            dictionary = {f"U{index}": matrix for index, matrix in enumerate(dictionary)}
        return self._replace(
            row_covariates=parse_sources(self.row_covariates, n_rows, table_columns),
            cell_covariates=parse_sources(cell_covariates, n_rows, table_columns),
            row_groups=parse_sources(self.row_groups, n_rows, table_columns),
            dictionary=dictionary or None,
        )


@dataclass(frozen=True)
class Partition:
    """Consecutive rows of a dataset, with their side information in the same order.

    An in-memory dataset is a single partition.
    """

    table: pd.DataFrame | Cells
    row_labels: pd.Index
    """The table's index, or its label column."""
    row_covariates: pd.DataFrame | None = None
    groups: pd.DataFrame | None = None
    """One column of group labels per grouping variable."""
    cell_covariates: dict[Hashable, CellValues] = field(default_factory=dict)
    dictionary: EffectDictionary | None = None
    offset: CellValues | None = None
    weights: CellValues | None = None
    first_row: int = 0
    """The index of the first row in the entire dataset."""
    row_parameters: Array | None = None
    """The row factors and row effects [U, a], if they have been fitted and stored."""

    def get_cell_covariates(self, rows: Array, columns: Array) -> pd.DataFrame:
        """Return one row per cell of the flattened `(rows, columns)`, one column per covariate."""
        n_columns = self.table.shape[1]
        return pd.DataFrame(
            {
                name: cell_values.get_values(rows, columns, n_columns).ravel()
                for name, cell_values in self.cell_covariates.items()
            }
        )

    def get_observed_cell_covariates(self) -> pd.DataFrame | None:
        if not self.cell_covariates:
            return None
        if isinstance(self.table, Cells):
            rows, columns, values = self.table.between(0, len(self.table))
            is_observed = ~np.isnan(values)
            return self.get_cell_covariates(rows[is_observed], columns[is_observed])
        return self.get_cell_covariates(*np.nonzero(self.table.notna().to_numpy()))

    def locate_rows(self, requested: pd.Index) -> Array:
        """Return the position of each requested row in this partition, or -1."""
        labels = self.table.index if requested.dtype.kind in "iu" else self.row_labels
        return resolve_positions(requested, labels, "row", self.first_row)


def resolve_positions(
    requested: pd.Index, labels: pd.Index, axis_name: str, first_position: int = 0
) -> Array:
    """Return the position in `labels` of each requested label, or -1.

    If `labels` are non-numeric text, requested integers are positions from `first_position`.
    """
    has_text_labels = (
        is_text(labels) and not normalize_labels(labels[:1], [labels.name]).str.isdigit().all()
    )
    if requested.dtype.kind in "iu" and has_text_labels:
        labels = pd.RangeIndex(first_position, first_position + len(labels))
    return locate_labels(requested, labels, f"The table's {axis_name}s").astype(np.int64)


def build_partition(
    table: LabelledTable, side_information: SideInformation, first_row: int = 0
) -> Partition:
    """Align `side_information`, which must be the result of `normalize_sources`, to `table`."""
    row_covariates = table.align_to_rows(side_information.row_covariates, "The row covariates")
    groups = _extract_row_groups(table, side_information.row_groups, row_covariates)
    cell_covariates: dict[Hashable, CellValues] = {}
    for source in side_information.cell_covariates:
        cell_covariates |= table.align_to_cells(source, f"x{len(cell_covariates)}")
    dictionary = None
    if side_information.dictionary:
        matrices = table.align_to_cells(side_information.dictionary, "")
        dictionary = EffectDictionary.from_matrices(matrices)
    return Partition(
        table=table.values,
        row_labels=table.row_axis.get_labels(table.row_axis.label_column),
        row_covariates=row_covariates,
        groups=groups,
        cell_covariates=cell_covariates,
        dictionary=dictionary,
        offset=_align_single_matrix(table, side_information.offset, "offset"),
        weights=_align_single_matrix(table, side_information.weights, "weight"),
        first_row=first_row,
    )


def _extract_row_groups(
    table: LabelledTable, sources: InputSources, row_covariates: pd.DataFrame | None
) -> pd.DataFrame | None:
    """Align the grouping variables. One that names a row covariate is removed from that frame."""
    groups: list[pd.Series | pd.DataFrame | None] = []
    for source in sources:
        if isinstance(source, str):
            if row_covariates is not None:
                covariate_name = find_column(row_covariates, source)
                if covariate_name is not None:
                    groups.append(row_covariates.pop(covariate_name))
                    continue
            if find_column(table.source_frame, source) is None:
                covariate_names = [] if row_covariates is None else list(row_covariates)
                valid_names = format_labels([*covariate_names, *table.source_frame], 12)
                raise InputError(
                    f"The row groups {source!r} are neither a row covariate nor a column of the "
                    f"table. Those are: {valid_names or 'none'}."
                )
        groups.append(table.align_to_rows(InputSources([source]), "The row groups"))
    if not groups:
        return None
    # An unnamed vector has the column name 0.
    return pd.concat(groups, axis=1).rename(columns={0: "group"})


def _align_single_matrix(table: LabelledTable, source: Any, role: str) -> CellValues | None:
    if source is None:
        return None
    values_by_name = table.align_to_cells(source, role, f"{role}s")
    if not values_by_name:
        return None
    return values_by_name[get_single_column(values_by_name, role)]


class ColumnRoles(NamedTuple):
    """The roles of the training table's columns, which also apply to new rows."""

    columns: pd.Index
    label_column: Hashable | None
    """The column that labels the rows, if the index does not."""
    column_references: SideInformation
    """The arguments that consist only of column names. The other fields are None."""
    exclusion_reasons: dict[Hashable, str]
    """By name, the passthrough reasons of columns that are used as side information."""
    measurement_columns: frozenset[Hashable]
    """Columns of distinct integers that are not row numbers, since other columns vary with them."""

    @classmethod
    def from_table(
        cls, table: pd.DataFrame | Cells, side_information: SideInformation, *, is_cells: bool
    ) -> Self:
        """`table` may be a sample of the rows. `side_information` must be normalised."""
        column_references = SideInformation(
            *(argument if _has_only_names(argument) else None for argument in side_information)
        )
        if is_cells or not isinstance(table, pd.DataFrame):
            return cls(table.columns, None, column_references, {}, frozenset())
        label_column = table.columns[0] if has_label_column(table) else None
        measurement_columns = frozenset(
            table.columns[position]
            for position in _find_row_number_candidates(table)
            if is_measurement_column(table, position)
        )
        reasons: dict[Hashable, str] = {}
        for name in side_information.row_covariates.column_names:
            reasons[find_column(table, name)] = "is a row covariate"
        for name in side_information.row_groups.column_names:
            reasons[find_column(table, name)] = "holds the row groups"
        return cls(table.columns, label_column, column_references, reasons, measurement_columns)

    def apply_column_references(self, side_information: SideInformation) -> SideInformation:
        """Default each argument for new rows to the column names that were passed to `fit`."""
        pairs = zip(side_information, self.column_references, strict=True)
        return SideInformation(
            *(default if argument is None else argument for argument, default in pairs)
        )


def _has_only_names(argument: Any) -> bool:
    return isinstance(argument, InputSources) and len(argument.column_names) == len(argument) > 0


def _find_row_number_candidates(frame: pd.DataFrame) -> list[int]:
    """Locate the columns with string names whose first values are distinct integers."""
    positions = [
        position
        for position, (name, dtype) in enumerate(frame.dtypes.items())
        if isinstance(name, str) and dtype.kind in "iuf"
    ]
    if not positions:
        return []
    sample = np.sort(to_float_matrix(frame.iloc[:MAX_ROW_NUMBER_SAMPLE, positions]), axis=0)
    is_integer = (np.floor(sample) == sample).all(axis=0)
    is_unique = (np.diff(sample, axis=0) > 0).all(axis=0)
    return list(compress(positions, is_integer & is_unique))[:MAX_ROW_NUMBER_CANDIDATES]


PartitionFunction = Callable[[Partition], pd.DataFrame]


class Dataset(Protocol):
    """A partitioned table with its side information, in memory or on a Dask cluster."""

    roles: ColumnRoles
    is_cells: bool

    @property
    def partition(self) -> Partition | None:
        """The entire dataset, if it is in memory."""

    def align_to_columns(
        self, argument: Any, description: str, modelled_positions: Array, /
    ) -> pd.DataFrame | None:
        """Return one row per table column. Only `modelled_positions` must have a match."""

    def map_partitions[T](self, function: Callable[..., T], /, *arguments: Any) -> list[T]:
        """Return `function(partition, *arguments)` for each partition. Results must be small."""

    def build_blocks(
        self, encode_partition: Callable[[Partition], list[Block]], n_cells: float, /
    ) -> Blocks:
        """Encode all partitions. `n_cells` estimates the stored cells, for the memory check."""

    def store_row_parameters(self, parameters_by_block: Any, /) -> None:
        """Store the fitted row parameters in the partitions, if the dataset supports it."""

    def build_imputed_table(self, impute_partition: PartitionFunction, /) -> Any:
        """Return the imputed table, in the container type of the input."""

    def build_numeric_table(self, compute_partition: PartitionFunction, /) -> Any:
        """Return a numeric table with the same rows, in the container type of the input."""

    def find_empty_rows(self, blocks: Any, /) -> pd.Index:
        """Return the labels of the rows whose cells all have weight 0 in `blocks`."""


def align_column_covariates(
    table: LabelledTable, argument: Any, description: str, modelled_positions: Array
) -> pd.DataFrame | None:
    """Like `table.align_to_columns`, but passthrough columns need no match."""
    axis = table.column_axis
    required_positions = modelled_positions
    if axis.required_positions is not None:
        required_positions = np.intersect1d(modelled_positions, axis.required_positions)
    axis = replace(axis, required_positions=required_positions)
    if table.records is None:
        axis = replace(axis, unlabelled_positions=modelled_positions)
    return replace(table, column_axis=axis).align_to_columns(argument, description)


class LocalDataset:
    """An in-memory `Dataset`. For new rows, `training_roles` are those of the training table."""

    def __init__(
        self,
        data: Any,
        side_information: SideInformation,
        training_roles: ColumnRoles | None = None,
    ) -> None:
        long_table = data if isinstance(data, LongTable) else None
        table = data if long_table is None else long_table.to_cells()
        self.is_cells = isinstance(table, Cells)
        if self.is_cells:
            is_unlabelled = is_default_index(table.index) and is_default_index(table.columns)
            self._container = OutputContainer("numpy" if is_unlabelled else "pandas")
        else:
            self._container = OutputContainer.from_table(table)
            table = to_pandas(table)
            if self._container.kind != "pandas":
                # The input has no index, so pandas' row numbers cannot refer to its rows.
                side_information = SideInformation(
                    *map(reset_unnamed_integer_index, side_information)
                )
        if training_roles is None:
            _require_nonempty(table)
        else:
            table, column_order = match_columns(table, training_roles.columns)
            if column_order is not None:
                self._container = self._container.reorder_columns(table.columns)

        input_columns = table.columns if long_table is None else long_table.frame.columns
        side_information = side_information.normalize_sources(len(table), input_columns)
        self.roles = training_roles or ColumnRoles.from_table(
            table, side_information, is_cells=self.is_cells
        )
        if long_table is not None:
            self._table = LabelledTable.from_long(long_table, table)
        elif self.roles.label_column in table.columns:
            self._table = LabelledTable.from_wide(table, self.roles.label_column)
        else:
            self._table = LabelledTable.from_wide(table)
        self.partition = build_partition(self._table, side_information)

    def align_to_columns(
        self, argument: Any, description: str, modelled_positions: Array
    ) -> pd.DataFrame | None:
        return align_column_covariates(self._table, argument, description, modelled_positions)

    def map_partitions[T](self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return [function(self.partition, *arguments)]

    def build_blocks(
        self, encode_partition: Callable[[Partition], list[Block]], n_cells: float
    ) -> Blocks:
        n_rows, n_columns = self.partition.table.shape
        require_memory(
            16.0 * n_cells + 200.0 * (n_rows + n_columns),
            f"Fitting a table of {n_rows:,} x {n_columns:,}",
            'Install the extra "dask" and pass a Dask frame, or give `rankframe impute` a '
            "directory of Parquet files.",
        )
        return LocalBlocks(encode_partition(self.partition))

    def store_row_parameters(self, parameters_by_block: Any) -> None:
        self.partition = replace(self.partition, row_parameters=np.concatenate(parameters_by_block))

    def build_imputed_table(self, impute_partition: PartitionFunction) -> Any:
        imputed = impute_partition(self.partition)
        return self._container.wrap_imputed_table(self.partition.table, imputed)

    def build_numeric_table(self, compute_partition: PartitionFunction) -> Any:
        return self._container.wrap_numeric_table(compute_partition(self.partition))

    def find_empty_rows(self, blocks: LocalBlocks) -> pd.Index:
        is_empty = np.concatenate([block.is_empty_row for block in blocks.blocks])
        return self.partition.table.index[is_empty]


def _require_nonempty(table: pd.DataFrame | Cells) -> None:
    if 0 in table.shape:
        # scikit-learn's estimator checks match this wording.
        empty_dimension = "feature" if len(table) else "sample"
        raise InputError(
            f"The table is empty: it has 0 {empty_dimension}(s) (shape={table.shape}) while a "
            "minimum of 1 is required."
        )


def match_columns(
    table: pd.DataFrame | Cells, training_columns: pd.Index, estimator_name: str = "Loris"
) -> tuple[Any, Array | None]:
    """Return new rows with their columns in training order, and the permutation or None.

    Columns are matched by position if either side is unlabelled. The errors start with
    scikit-learn's wording.
    """
    if is_default_index(table.columns) or is_default_index(training_columns):
        if table.shape[1] != len(training_columns):
            raise InputError(
                f"X has {table.shape[1]} features, but {estimator_name} is expecting "
                f"{len(training_columns)} features as input."
            )
        return table, None
    if table.columns.equals(training_columns):
        return table, None
    order = locate_labels(training_columns, table.columns, "The new rows' columns")
    if (order < 0).any() or len(order) < table.shape[1]:
        absent_names = format_labels(training_columns[order < 0])
        new_names = format_labels(table.columns.delete(order[order >= 0]))
        raise InputError(
            "The feature names should match those that were passed during fit. "
            f"Missing: {absent_names or 'none'}. New: {new_names or 'none'}."
        )
    frame = table.to_frame() if isinstance(table, Cells) else table
    return frame.iloc[:, order], order
