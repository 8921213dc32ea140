"""From a fitted model to labelled tables: imputed values, fitted values and probabilities."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.storage import DenseLayout, Layout
from rankframe._utils.messages import format_labels
from rankframe._utils.threads import map_in_threads
from rankframe._utils.validation import check_option
from rankframe.errors import InputError
from rankframe.impute.convex.model import ConvexPredictor
from rankframe.impute.protocol import Prediction, Predictor
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.model_selection.row_weights import RowDispersionModel
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import resolve_row_parameters
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.conversion import fill_missing_values
from rankframe.preprocessing.covariates import COLUMN_COVARIATE
from rankframe.preprocessing.dataset import Dataset, Partition
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.schema import Variable
from rankframe.preprocessing.structural_missingness import (
    StructuralMissingness,
    find_structural_missingness,
)

SCALES = ("mean", "link", "fill")


@dataclass(frozen=True)
class TableImputer:
    """A fitted model without its training rows, which imputes any partition.

    If a partition has no row parameters, they are fitted from the column parameters.
    """

    encoder: Encoder
    column_parameters: ColumnParameters
    dispersion_model: RowDispersionModel | None
    """It gives the rows their weights, if the fit weighted them."""
    predictor: Predictor
    unidentified_columns: Array
    """The positions of the columns that have no observed cell, and that stay missing."""
    is_dense: bool
    """Whether the training table stored every cell."""
    structural_missingness: tuple[StructuralMissingness, ...] = ()
    """The patterns of missing values that are not imputed."""

    @classmethod
    def from_fit(
        cls, fit: ConvexFit, encoder: Encoder, dataset: Dataset, predictor: Predictor
    ) -> Self:
        schema = encoder.schema
        is_unidentified = schema.gather_attribute("n_observed") == 0
        if _can_predict_empty_columns(fit, encoder):
            is_unidentified[:] = False
        return cls(
            encoder,
            fit.column_parameters,
            fit.dispersion_model if fit.config.should_weight_rows else None,
            predictor,
            schema.gather_attribute("position")[is_unidentified],
            fit.problem.totals.dense_row_count > 0,
            find_structural_missingness(dataset, schema, fit.problem.n_rows),
        )

    def encode_blocks(
        self, partition: Partition, *, is_dense: bool = True
    ) -> list[tuple[Block, Array | None]]:
        """Return the partition's blocks, each with its row parameters if they are known."""
        pairs = []
        for block in self.encoder.build_blocks(partition, is_dense=is_dense):
            row_parameters = partition.row_parameters
            if row_parameters is not None:
                start = block.first_row - partition.first_row
                row_parameters = row_parameters[start : start + block.layout.n_rows]
            if self.dispersion_model is not None:
                block = self.dispersion_model.weight_block(block)
            pairs.append((block, row_parameters))
        return pairs

    def concatenate_blocks(self, cell_arrays: Sequence[Array]) -> Array:
        """Join dense cell arrays, of which there may be none, into columns of X x rows."""
        empty = np.zeros((len(self.column_parameters.loadings), 0))
        return np.concatenate([empty, *cell_arrays], axis=1)

    def compute_row_parameters(self, partition: Partition) -> Array:
        """Return [U, a] for the partition's rows."""
        by_block = [
            resolve_row_parameters(block, row_parameters, self.column_parameters)
            for block, row_parameters in self.encode_blocks(partition, is_dense=False)
        ]
        return np.concatenate([np.zeros((0, self.column_parameters.rank + 1)), *by_block])

    def get_predictor(self, scale: str) -> Predictor:
        """Return the imputation model's predictor for "fill", and else the convex optimum's."""
        check_option("scale", scale, SCALES)
        return self.predictor if scale == "fill" else ConvexPredictor()

    def _predict_partition(
        self,
        partition: Partition,
        predictor: Predictor,
        convert: Callable[[Layout, Prediction], Array],
    ) -> Array:
        """Predict each block, `convert` the predictions, and join them along the rows."""

        def predict_block(pair: tuple[Block, Array | None]) -> Array:
            block, row_parameters = pair
            prediction = predictor.predict(block, row_parameters, self.column_parameters)
            return convert(block.layout, prediction)

        # This gives a partition without rows a result of the right height.
        column_count = len(self.column_parameters.loadings)
        empty = convert(DenseLayout(0, column_count), Prediction(np.zeros((column_count, 0))))
        by_block = map_in_threads(predict_block, self.encode_blocks(partition))
        return np.concatenate([empty, *by_block], axis=1)

    def convert_to_scale(self, layout: Layout, prediction: Prediction, scale: str) -> Array:
        """Return a cell array on one of `SCALES`, in the columns' original units."""
        if scale == "link":
            shifts, scales = map(layout.broadcast_columns, self.encoder.schema.link_units)
            return shifts + scales * prediction.link
        means = prediction.compute_means(layout, self.column_parameters.likelihood)
        means = self._unscale(layout, means)
        return self._clip_to_support(layout, means) if scale == "fill" else means

    def _convert_to_point_estimates(self, layout: Layout, prediction: Prediction) -> Array:
        values = prediction.compute_point_estimates(layout, self.column_parameters.likelihood)
        return self._clip_to_support(layout, self._unscale(layout, values))

    def _unscale(self, layout: Layout, values: Array) -> Array:
        centres, scales = self.encoder.schema.centers_and_scales
        return layout.broadcast_columns(centres) + layout.broadcast_columns(scales) * values

    def _clip_to_support(self, layout: Layout, values: Array) -> Array:
        """Clip in place. A constant column gets its constant, and an unidentified one NaN."""
        schema = self.encoder.schema
        bounds = [
            variable.support if variable.constant_value is None else (variable.constant_value,) * 2
            for variable in schema.variables
        ]
        lower, upper = np.array(bounds, float)[schema.variable_indices].T
        lower = np.where(np.isin(schema.table_positions, self.unidentified_columns), np.nan, lower)
        return np.clip(
            values, layout.broadcast_columns(lower), layout.broadcast_columns(upper), out=values
        )

    def _get_integer_mask(self) -> Array:
        """Return whether each column of X holds integers."""
        schema = self.encoder.schema
        return schema.gather_attribute("is_integer")[schema.variable_indices]

    def compute_fitted_values(self, partition: Partition, scale: str) -> pd.DataFrame:
        schema = self.encoder.schema
        convert = partial(self.convert_to_scale, scale=scale)
        predictor = self.get_predictor(scale)
        index = _to_frame(partition).index
        values = self._predict_partition(partition, predictor, convert)[schema.table_order]
        return pd.DataFrame(values.T, index, schema.labels[schema.table_order], copy=False)

    def impute(self, partition: Partition) -> pd.DataFrame:
        table = _to_frame(partition)
        values = self._predict_partition(
            partition, self.predictor, self._convert_to_point_estimates
        )
        for position in np.flatnonzero((table.dtypes == "object").to_numpy()):
            # A new record's empty field has no dtype that says that the column holds integers.
            if table.iloc[:, position].isna().all():
                is_column = self.encoder.schema.table_positions == position
                should_round = is_column & self._get_integer_mask()
                values[should_round] = np.round(values[should_round])
        return self._fill_table(table, values)

    def decode_draw(self, partition: Partition, values: Array) -> pd.DataFrame:
        """Complete the partition's table by sampled values, which are on the model's scale."""
        column_count, row_count = values.shape
        values = self.unscale_to_support(DenseLayout(row_count, column_count), values)
        return self._fill_table(_to_frame(partition), values)

    def unscale_to_support(self, layout: Layout, values: Array) -> Array:
        """Return sampled values in original units, clipped, and rounded in integer columns."""
        values = self._clip_to_support(layout, self._unscale(layout, values))
        return np.rint(values, out=values, where=layout.broadcast_columns(self._get_integer_mask()))

    def _fill_table(self, table: pd.DataFrame, values: Array) -> pd.DataFrame:
        """Replace the missing values of `table` from an array of columns of X x rows."""
        schema = self.encoder.schema
        has_categories = any(variable.categories for variable in schema.variables)
        is_all_float = set(table.dtypes) == {np.dtype(float)}
        if is_all_float and not has_categories and not schema.passthrough_reasons:
            observed = table.to_numpy()
            completed = np.where(np.isnan(observed), values[schema.table_order].T, observed)
            return pd.DataFrame(completed, index=table.index, columns=table.columns, copy=False)
        imputed_columns = {}
        start = 0
        for variable in schema.variables:
            stop = start + variable.width
            imputed_columns[variable.position] = decode_variable(variable, values[start:stop])
            start = stop
        for pattern in self.structural_missingness:
            filter_column = table.iloc[:, pattern.filter_variable.position]
            is_inapplicable = filter_column.astype(object).isin(pattern.categories).to_numpy()
            imputed_columns[pattern.variable.position][is_inapplicable] = np.nan
        return fill_missing_values(table, imputed_columns)

    def _find_categorical_variable(self, column: Hashable) -> int:
        variables = self.encoder.schema.variables
        for index, variable in enumerate(variables):
            if variable.name == column and variable.categories:
                return index
        names = [variable.name for variable in variables if variable.categories]
        raise InputError(
            f"{column!r} is not a column with levels. "
            f"Those are: {format_labels(names, 20) or 'none'}."
        )

    def predict_probabilities(self, partition: Partition, column: Hashable) -> pd.DataFrame:
        """Return the probability of each category of `column`, as rows x categories."""
        variable_index = self._find_categorical_variable(column)
        variable = self.encoder.schema.variables[variable_index]
        columns = np.flatnonzero(self.encoder.schema.variable_indices == variable_index)

        def convert(_: Layout, prediction: Prediction) -> Array:
            link = prediction.link[columns if len(columns) > 1 else columns[0]]
            probabilities = variable.family.compute_probabilities(link)
            for override in prediction.overrides:
                if override.columns.start == columns[0]:
                    values = override.values.T
                    is_binary = len(values) == 1
                    probabilities[:, override.row_indices] = (
                        np.r_[1 - values, values] if is_binary else values
                    )
            return probabilities

        probabilities = self._predict_partition(partition, self.predictor, convert)
        if variable.constant_value is not None:
            codes = np.full(probabilities.shape[1], variable.constant_value)
            probabilities = np.equal.outer([0, 1], codes).astype(float)
        categories = pd.Index(variable.categories, name=column)
        return pd.DataFrame(probabilities[: len(categories)].T, partition.table.index, categories)


def _can_predict_empty_columns(fit: ConvexFit, encoder: Encoder) -> bool:
    """Return whether neighbouring times or column covariates inform a column without data."""
    penalty = fit.penalty.columns
    if penalty is not None and penalty.precision is not None:
        return True
    return encoder.has_effects(COLUMN_COVARIATE) and COLUMN_COVARIATE not in encoder.absorbed_kinds


def _to_frame(partition: Partition) -> pd.DataFrame:
    return partition.table.to_frame() if isinstance(partition.table, Cells) else partition.table


def decode_variable(variable: Variable, values: Array) -> Array:
    """Return a variable's numbers or categories, from its columns of X x rows."""
    if variable.categories is None:
        return values[0]
    codes = values.argmax(axis=0) if variable.family.is_one_hot else np.round(values[0])
    codes = np.where(np.isnan(values[0]), -1, codes).astype(int)
    return np.fromiter([*variable.categories, np.nan], dtype=object)[codes]
