"""Predictions of single cells, at a cost that grows with the observed cells alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.storage import DenseLayout, Layout, get_cell_indices
from rankframe._utils.messages import format_labels
from rankframe._utils.threads import map_in_threads
from rankframe.errors import InputError
from rankframe.impute.table_imputer import TableImputer
from rankframe.preprocessing.cell_values import CellValues, find_sorted_positions
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.dataset import Dataset, Partition, resolve_positions
from rankframe.preprocessing.schema import Schema


def _to_index(labels: Any) -> pd.Index:
    return pd.Index(labels if np.iterable(labels) and not isinstance(labels, str) else [labels])


def predict_cells(
    dataset: Dataset, imputer: TableImputer, rows: Any, columns: Any, scale: str
) -> Array:
    """Predict the cells with these labels. One row, or one column, may serve for all the cells."""
    row_labels = _to_index(rows)
    column_labels = _to_index(columns)
    if len(row_labels) != len(column_labels) and 1 not in (len(row_labels), len(column_labels)):
        raise InputError(
            f"There are {len(row_labels):,} rows and {len(column_labels):,} columns. "
            "Give one of each for every cell."
        )
    fitted_labels = imputer.encoder.schema.columns
    column_positions = resolve_positions(column_labels, fitted_labels, "column")
    if (column_positions < 0).any():
        unknown_labels = column_labels[column_positions < 0].unique()
        raise InputError(
            f"The table has no column {format_labels(unknown_labels)}. "
            f"Its columns are {format_labels(fitted_labels)}."
        )
    label_indices, column_positions = np.broadcast_arrays(
        np.arange(len(row_labels)), column_positions
    )
    row_labels = row_labels[label_indices]
    predictions = np.full(len(row_labels), np.nan)
    match_counts = np.zeros(len(row_labels), int)
    for cell_indices, values in dataset.map_partitions(
        _predict_in_partition, imputer, row_labels, column_positions, scale
    ):
        predictions[cell_indices] = values
        match_counts[cell_indices] += 1
    errors = {"no row": match_counts == 0, "more than one row": match_counts > 1}
    for description, is_invalid in errors.items():
        if is_invalid.any():
            invalid_labels = format_labels(row_labels[is_invalid].unique())
            raise InputError(f"The table has {description} {invalid_labels}.")
    return predictions


def _predict_in_partition(
    partition: Partition,
    imputer: TableImputer,
    row_labels: pd.Index,
    column_positions: Array,
    scale: str,
) -> tuple[Array, Array]:
    """Return the indices of the requested cells that lie in this partition, and their values."""
    row_indices = partition.locate_rows(row_labels)
    cell_indices = np.flatnonzero(row_indices >= 0)
    if not len(cell_indices):
        return cell_indices, np.zeros(0)
    return cell_indices, _predict_by_position(
        partition, imputer, row_indices[cell_indices], column_positions[cell_indices], scale
    )


def _find_model_columns(schema: Schema, column_positions: Array) -> Array:
    """Return the column of X for each table column, which must have exactly one."""
    first_columns = np.searchsorted(schema.variable_indices, np.arange(len(schema.variables)))
    by_position = np.full(len(schema.columns), -1)
    is_single = schema.gather_attribute("width") == 1
    by_position[schema.gather_attribute("position")] = np.where(is_single, first_columns, -1)
    model_columns = by_position[column_positions]
    if (model_columns < 0).any():
        label = format_labels(schema.columns[column_positions[model_columns < 0][:1]])
        raise InputError(
            f"Column {label} has no single number for a cell. Use impute() or predict_levels()."
        )
    return model_columns


def _add_missing_cells(cells: Cells, row_indices: Array, column_positions: Array) -> Cells:
    """List the requested cells too. Without a value, they get a prediction and no weight."""
    width = cells.shape[1]
    flat_indices = np.union1d(cells.flat_indices, row_indices * width + column_positions)
    rows, columns = np.divmod(flat_indices, width)
    values = CellValues(cells.values, cells.flat_indices).get_values(rows, columns, width)
    return Cells(rows, columns, values, cells.shape)


def _select_cells(layout: Layout, cell_array: Array, rows: Array, columns: Array) -> Array:
    if isinstance(layout, DenseLayout):
        return cell_array[columns, rows]
    stored = np.ravel_multi_index(get_cell_indices(layout), (layout.n_rows, layout.n_columns))
    return cell_array[find_sorted_positions(stored, rows * layout.n_columns + columns)]


def _predict_by_position(
    partition: Partition,
    imputer: TableImputer,
    row_indices: Array,
    column_positions: Array,
    scale: str,
) -> Array:
    predictor = imputer.get_predictor(scale)
    model_columns = _find_model_columns(imputer.encoder.schema, column_positions)
    if isinstance(partition.table, Cells):
        table = _add_missing_cells(partition.table, row_indices, column_positions)
        partition = replace(partition, table=table)
    order = np.argsort(row_indices, kind="stable")
    predictions = np.empty(len(row_indices))

    def predict_block(pair: tuple[Block, Array | None]) -> None:
        block, row_parameters = pair
        layout = block.layout
        first_row = block.first_row - partition.first_row
        row_range = [first_row, first_row + layout.n_rows]
        start, stop = np.searchsorted(row_indices, row_range, sorter=order)
        if start == stop:
            return
        requested = order[start:stop]
        prediction = predictor.predict(block, row_parameters, imputer.column_parameters)
        predictions[requested] = _select_cells(
            layout,
            imputer.convert_to_scale(layout, prediction, scale),
            row_indices[requested] - first_row,
            model_columns[requested],
        )

    map_in_threads(predict_block, imputer.encode_blocks(partition, is_dense=imputer.is_dense))
    return predictions
