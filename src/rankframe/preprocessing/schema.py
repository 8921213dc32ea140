"""The mapping between the columns of a table and the columns of the model matrix.

A *variable* is a modelled column of the table. A *model column* is a column of the link-scale
matrix X. A one-hot variable has one model column per category, and any other variable has one.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, log_transform
from rankframe._utils.messages import Option
from rankframe.loris.objective.families import Family
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.preprocessing.cells import Cells, build_invalid_cell_error, format_cell_location
from rankframe.preprocessing.conversion import is_decimal, to_float_array, to_float_matrix
from rankframe.preprocessing.profile import compute_column_statistics, get_statistic

_NON_COUNT_HINT = (" If the column holds no counts, pass ", Option("family", "gaussian"), ".")


@dataclass(frozen=True)
class Variable:
    """A modelled column. It is encoded as `(value - centre) / scale`, or as a category code."""

    name: Hashable
    position: int
    """The position of its column in the table."""
    family: Family
    n_observed: int
    centre: float = 0.0
    scale: float = 1.0
    weight: float = 1.0
    """The factor of its loss in the objective."""
    categories: tuple[Any, ...] | None = None
    """The categories in the order of their codes, or None for a numeric variable."""
    support: tuple[float, float] = (-np.inf, np.inf)
    """The interval to which imputed and sampled values are clipped."""
    is_integer: bool = False
    """Whether sampled values are integers."""
    constant_value: float | None = None
    """The only value or category code of a constant column."""

    @property
    def width(self) -> int:
        """The number of its model columns."""
        return len(self.categories or ()) if self.family.is_one_hot else 1


@dataclass(frozen=True)
class Schema:
    """The variables of a table, and the encoding of their values."""

    columns: pd.Index
    """All column labels of the table, including those of passthrough columns."""
    variables: tuple[Variable, ...]
    """In model order, which groups the variables by family unless the table is `Cells`."""
    passthrough_reasons: dict[int, str] = field(default_factory=dict)
    """By position, why each other column is not modelled."""
    has_common_scale: bool = True
    """Whether all variables are on one scale, so that an effect means the same in each."""

    def gather_attribute(self, attribute: str) -> Array:
        """Return an attribute of every variable, shape `(n_variables,)`."""
        return np.array([getattr(variable, attribute) for variable in self.variables])

    def _gather_by_model_column(self, attribute: str) -> Array:
        return self.gather_attribute(attribute)[self.variable_indices]

    @cached_property
    def has_categories(self) -> bool:
        """Whether any variable is encoded by category codes."""
        return any(variable.categories for variable in self.variables)

    @cached_property
    def variable_indices(self) -> Array:
        """The index in `variables` of each model column."""
        widths = [variable.width for variable in self.variables]
        return np.repeat(np.arange(len(self.variables)), widths)

    @cached_property
    def table_positions(self) -> Array:
        """The position in the table of each model column."""
        return self._gather_by_model_column("position")

    @cached_property
    def table_order(self) -> Array:
        """The permutation that sorts the model columns into the order of the table."""
        return np.argsort(self.table_positions, kind="stable")

    @cached_property
    def labels(self) -> pd.Index:
        """The label of each model column, which is "name=category" for a one-hot variable."""
        if len(self.variable_indices) == len(self.variables):
            return self.columns[self.table_positions]
        labels: list[Hashable] = []
        for variable in self.variables:
            if variable.categories and variable.width > 1:
                labels += [f"{variable.name}={category}" for category in variable.categories]
            else:
                labels.append(variable.name)
        return pd.Index(labels, tupleize_cols=False)

    @cached_property
    def centers_and_scales(self) -> tuple[Array, Array]:
        """The centre and the scale of each model column."""
        return self._gather_by_model_column("centre"), self._gather_by_model_column("scale")

    @cached_property
    def log_origins(self) -> Array:
        """The standardised value of 0 in each strictly positive model column, and else NaN."""
        is_positive = np.array(
            [variable.categories is None and variable.support[0] > 0 for variable in self.variables]
        )
        centres, scales = self.centers_and_scales
        return np.where(is_positive[self.variable_indices], -centres / scales, np.nan)

    def to_log_scale(self, values: Array) -> Array:
        """Log-transform the strictly positive columns, which vary multiplicatively.

        `values` is standardised, and has shape `(n_rows, n_model_columns)`.
        """
        return log_transform(values, self.log_origins)

    @cached_property
    def link_units(self) -> tuple[Array, Array]:
        """The shift and the factor that undo the standardisation of each column of X."""
        units = [
            variable.family.link_units(variable.centre, variable.scale)
            for variable in self.variables
        ]
        shifts, factors = np.array(units).T
        return shifts[self.variable_indices], factors[self.variable_indices]

    @property
    def effect_scale(self) -> float:
        """The factor that converts an effect on all of X to the common unit, or 1 without one."""
        _, factors = self.link_units
        return factors[0] if self.has_common_scale else 1.0

    @cached_property
    def likelihood(self) -> Likelihood:
        def get_group_key(variable: Variable) -> tuple[Family, int | None]:
            # Adjacent variables of one family are evaluated together, unless it is multinomial.
            return variable.family, variable.position if variable.family.is_multinomial else None

        family_slices = []
        start = 0
        for (family, _), variables in groupby(self.variables, get_group_key):
            stop = start + sum(variable.width for variable in variables)
            family_slices.append((family, slice(start, stop)))
            start = stop
        weights = self._gather_by_model_column("weight")
        return Likelihood(tuple(family_slices), None if (weights == 1).all() else weights)

    def to_numeric(self, table: pd.DataFrame) -> Array:
        """Return shape `(n_rows, n_variables)`, with category codes, and NaN for missing values."""
        if not self.has_categories:
            positions = self.gather_attribute("position")
            is_entire_table = np.array_equal(positions, np.arange(table.shape[1]))
            # On failure, the conversion by column below reports the invalid cell.
            with suppress(TypeError, ValueError):
                return to_float_matrix(table if is_entire_table else table.iloc[:, positions])
        return np.column_stack([_encode_column(table, variable) for variable in self.variables])

    def validate_domains(
        self, numeric_table: Array | Cells, row_labels: pd.Index, statistics: Array | None = None
    ) -> None:
        """Raise an `InputError` that locates the first value outside the domain of its family.

        `statistics` are the column statistics of `numeric_table`, or of a table that contains it.
        """
        if statistics is None:
            statistics = compute_column_statistics(numeric_table)
        counts, minima, maxima, fractional_counts = (
            get_statistic(statistics, name) for name in ("count", "min", "max", "n_fractional")
        )
        for index, variable in enumerate(self.variables):
            minimum, maximum, is_integer, expected = variable.family.domain
            is_in_range = minimum <= minima[index] and maxima[index] <= maximum
            if not counts[index] or (is_in_range and not (is_integer and fractional_counts[index])):
                continue
            rows, values = _extract_column(numeric_table, index)
            is_invalid = (values < minimum) | (values > maximum)
            if is_integer:
                is_invalid |= np.floor(values) < values
            # With the statistics of an entire table, the invalid cell may be in another partition.
            if is_invalid.any():
                first = is_invalid.argmax()
                location = format_cell_location(
                    row_labels, self.columns, rows[first], variable.position
                )
                hint = _NON_COUNT_HINT if is_integer else ()
                raise build_invalid_cell_error(location, values[first], expected, *hint)

    def standardize_in_place(self, values: Array, model_columns: Array) -> Array:
        """Standardise and return `values`, against which `model_columns` must broadcast."""
        centres, scales = self.centers_and_scales
        if centres.any() or (scales != 1).any():
            values -= centres[model_columns]
            values /= scales[model_columns]
        return values

    def to_model_matrix(self, numeric_table: Array, out: Array | None = None) -> Array:
        """Standardise and one-hot encode the result of `to_numeric`.

        The result is transposed: it has shape `(n_model_columns, n_rows)`, as does `out`.
        """
        n_model_columns = len(self.variable_indices)
        values = np.empty((n_model_columns, len(numeric_table))) if out is None else out
        if n_model_columns == len(self.variables):
            values[:] = numeric_table.T
        else:
            values[:] = numeric_table.T[self.variable_indices]
        for family, columns in self.likelihood.family_slices:
            if family.is_one_hot:
                codes = values[columns.start]
                indicators = np.equal.outer(np.arange(columns.stop - columns.start), codes)
                values[columns] = np.where(np.isnan(codes), np.nan, indicators)
        return self.standardize_in_place(values, np.arange(n_model_columns)[:, None])


def _encode_column(table: pd.DataFrame, variable: Variable) -> Array:
    column = table.iloc[:, variable.position]
    if variable.categories is not None:
        label_indices, labels = pd.factorize(column)
        category_codes = {category: code for code, category in enumerate(variable.categories)}
        # A category that was absent from the training data is uninformative, so it is NaN here.
        # It is not missing in the table, so it is not imputed.
        label_codes = [category_codes.get(label, np.nan) for label in labels]
        return np.array([*label_codes, np.nan])[label_indices]
    if is_decimal(column.dtype):
        column = column.astype(object)
    values = to_float_array(pd.to_numeric(column, errors="coerce"))
    is_invalid = np.isnan(values) & column.notna().to_numpy()
    if is_invalid.any():
        row = int(is_invalid.argmax())
        location = format_cell_location(table.index, table.columns, row, variable.position)
        raise build_invalid_cell_error(location, column.iloc[row], "a number")
    return values


def _extract_column(numeric_table: Array | Cells, index: int) -> tuple[Array, Array]:
    """Return the row indices and the values of the stored cells of one column."""
    if not isinstance(numeric_table, Cells):
        return np.arange(len(numeric_table)), numeric_table[:, index]
    rows, columns, values = numeric_table.between(0, len(numeric_table))
    is_in_column = columns == index
    return rows[is_in_column], values[is_in_column]
