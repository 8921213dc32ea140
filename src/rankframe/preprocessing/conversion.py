"""Conversion of input tables to pandas, and of results back to the caller's container type."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionDtype
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe.errors import InputError

type ColumnDtype = np.dtype | ExtensionDtype

# A larger array is not copied, so it must not be modified while its model is in use.
MAX_COPY_BYTES = 100_000_000
# The results of `pandas.api.types.infer_dtype` that denote real numbers.
NUMERIC_INFERRED_TYPES = ("floating", "integer", "mixed-integer-float", "decimal")


def is_non_pandas_frame(table: object) -> bool:
    """Whether `table` is an eager frame of another library, such as Polars or Arrow."""
    return not isinstance(table, pd.DataFrame) and nw.dependencies.is_into_dataframe(table)


def is_dask(table: object) -> bool:
    # xarray objects, which have `coords`, implement the Dask collection protocol too.
    return hasattr(table, "__dask_graph__") and not hasattr(table, "coords")


def is_decimal(dtype: ColumnDtype) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and pa.types.is_decimal(dtype.pyarrow_dtype)


def load_into_memory(table: Any) -> Any:
    """Compute a Dask collection. Any other table is returned unchanged."""
    return table.compute() if is_dask(table) else table


def load_first_partition(table: Any) -> Any:
    """Compute the first partition of a Dask collection. Any other table is returned unchanged."""
    return table.partitions[0].compute() if is_dask(table) else table


def reject_complex_dtypes(dtypes: Iterable[ColumnDtype]) -> None:
    if any(dtype.kind == "c" for dtype in dtypes):
        # scikit-learn's estimator checks match the first sentence.
        raise InputError(
            "Complex data not supported. Pass the real and imaginary parts as columns."
        )


def to_float_array(values: pd.Series | pd.Index) -> Array:
    """Convert to float64, with NaN for every kind of missing value."""
    return values.to_numpy(float, na_value=np.nan)


def to_float_matrix(frame: pd.DataFrame) -> Array:
    """Convert numeric columns to float64 with NaN, without a copy if they are float64 already."""
    if all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in set(frame.dtypes)):
        return frame.to_numpy(dtype=float)
    return np.column_stack([to_float_array(column) for _, column in frame.items()])


def to_pandas(table: Any, description: str = "The table") -> pd.DataFrame:
    """Convert a frame or a two-dimensional array-like to a pandas frame.

    Up to `MAX_COPY_BYTES` the data are copied, so later changes to `table` do not affect the
    result. `description` is the subject of the error messages.
    """
    if sparse.issparse(table):
        raise InputError(
            f"{description} is a sparse matrix, and sparse input is not supported until you "
            "specify what its absent cells are. If they are zeros, pass matrix.toarray(). If they "
            "are missing, pass rankframe.Cells.from_sparse(matrix)."
        )
    if hasattr(table, "coords"):
        raise InputError(f"{description} is an xarray object. Pass its `to_pandas()`.")
    if isinstance(table, pd.DataFrame):
        return _replace_nan_with_na(table.copy(deep=table.size * 8 <= MAX_COPY_BYTES))
    if is_non_pandas_frame(table):
        return _convert_non_pandas_frame(table)
    return _convert_array_like(table, description)


def _replace_nan_with_na(frame: pd.DataFrame) -> pd.DataFrame:
    """Unify missing values in place: a nullable float column may contain both NaN and NA."""
    for position, dtype in enumerate(frame.dtypes):
        is_nullable_float = dtype.kind == "f" and isinstance(
            dtype, pd.ArrowDtype | pd.Float32Dtype | pd.Float64Dtype
        )
        if is_nullable_float:
            column = frame.iloc[:, position]
            frame.isetitem(position, column.mask(np.isnan(to_float_array(column))).array)
    return frame


def _convert_non_pandas_frame(table: Any) -> pd.DataFrame:
    frame = nw.from_native(table, eager_only=True)
    result = frame.to_pandas()
    for name, dtype in frame.schema.items():
        if name not in result:
            # The column is an Arrow table's stored pandas index, which is an index again.
            continue
        if dtype.is_integer():
            # `to_pandas` converts integers with nulls to floats, which is inexact above 2**53.
            integers = pd.arrays.ArrowExtensionArray(frame[name].to_arrow())
            result[name] = integers.astype("Int64" if dtype.is_signed_integer() else "UInt64")
        elif dtype == nw.Decimal:
            result[name] = result[name].astype(float)
        elif dtype == nw.Categorical:
            result[name] = result[name].cat.as_unordered()
    return result


def _convert_array_like(table: Any, description: str) -> pd.DataFrame:
    if isinstance(table, np.ma.MaskedArray):
        array = np.ma.filled(table.astype(float), np.nan)
    else:
        array = np.asarray(table)
    if array.dtype.kind in "US" and not isinstance(table, np.ndarray):
        # NumPy converts the numbers in a list of mixed types to strings.
        array = np.array(table, dtype=object)
    if array.ndim == 0:
        raise InputError(
            f"{description} cannot be a {type(table).__name__}. Pass an array or a frame in "
            "memory, such as pandas.read_csv returns."
        )
    if array.ndim != 2:
        raise InputError(
            f"{description} must have rows and columns, but has shape {array.shape}. Reshape your "
            "data: array.reshape(-1, 1) makes one column, and array.reshape(1, -1) one row."
        )
    reject_complex_dtypes([array.dtype])
    if array.nbytes <= MAX_COPY_BYTES:
        array = array.copy()
    return pd.DataFrame(array, copy=False)


@dataclass(frozen=True)
class OutputContainer:
    """The container type of the input table, to which results are converted."""

    kind: Literal["numpy", "pandas", "narwhals"]
    original_frame: Any = None
    """For "narwhals", the input frame. Only its missing values are overwritten, so that observed
    values and dtypes are preserved exactly."""

    @classmethod
    def from_table(cls, table: Any) -> Self:
        if isinstance(table, pd.DataFrame):
            return cls("pandas")
        if is_non_pandas_frame(table):
            return cls("narwhals", nw.from_native(table, eager_only=True).clone())
        return cls("numpy")

    def reorder_columns(self, names: pd.Index) -> OutputContainer:
        """Return the container of the same table with the columns `names` first."""
        if self.original_frame is None:
            return self
        column_order = list(dict.fromkeys([*names, *self.original_frame.columns]))
        return OutputContainer(self.kind, self.original_frame.select(column_order))

    def wrap_numeric_table(self, frame: pd.DataFrame) -> Any:
        """Convert a numeric result to this container type."""
        if self.kind == "pandas":
            return frame
        if self.kind == "numpy":
            return frame.to_numpy(copy=True)
        columns = {str(name): column.to_numpy() for name, column in frame.items()}
        return nw.from_dict(columns, backend=self.original_frame.implementation).to_native()

    def wrap_imputed_table(self, incomplete: Any, imputed: pd.DataFrame) -> Any:
        """Return the input table with the missing values of `incomplete` taken from `imputed`."""
        if self.kind != "narwhals":
            return self.wrap_numeric_table(imputed)
        frame = self.original_frame
        updated_columns = []
        for name, dtype in frame.schema.items():
            if name not in incomplete:
                continue
            imputed_rows = np.flatnonzero(incomplete[name].isna() & imputed[name].notna())
            if len(imputed_rows) == 0:
                continue
            values = imputed[name].iloc[imputed_rows].tolist()
            imputations = nw.new_series(name, values, backend=frame.implementation)
            column = frame[name]
            # The dtype of an entirely missing column is often arbitrary: float, or unknown.
            if len(imputed_rows) == len(column) and not _can_store(dtype, imputations.dtype):
                column = imputations
            else:
                column = column.scatter(imputed_rows.tolist(), imputations.cast(dtype))
            updated_columns.append(column)
        if updated_columns:
            frame = frame.with_columns(*updated_columns)
        return frame.to_native()


def _can_store(column_dtype: nw.dtypes.DType, value_dtype: nw.dtypes.DType) -> bool:
    if column_dtype == nw.Unknown:
        return False
    return value_dtype.is_numeric() or not column_dtype.is_numeric()


def fill_missing_values(frame: pd.DataFrame, imputations: Mapping[int, Array]) -> pd.DataFrame:
    """Return a copy of `frame` with missing values replaced, preserving dtypes where possible.

    `imputations` maps a column position to an array of shape `(n_rows,)`, which is read only at
    the rows where that column is missing.
    """
    columns = {}
    for position, (_, original) in enumerate(frame.items()):
        column = pd.Series(original.array, dtype=original.dtype, copy=True)
        if position in imputations:
            column = _impute_column(column, imputations[position])
        columns[position] = column
    result = pd.DataFrame(columns, copy=False)
    return result.set_axis(frame.index).set_axis(frame.columns, axis=1)


def _impute_column(column: pd.Series, imputations: Array) -> pd.Series:
    """Replace the missing values of `column`, which may be modified in place."""
    missing_rows = np.flatnonzero(column.isna().to_numpy())
    imputed_rows = missing_rows[~pd.isna(imputations[missing_rows])]
    if len(imputed_rows) == 0:
        return column
    dtype = column.dtype
    values = imputations[imputed_rows]
    if isinstance(dtype, pd.SparseDtype):
        return _impute_column(column.sparse.to_dense(), imputations).astype(dtype)
    if isinstance(dtype, pd.CategoricalDtype):
        # The dtype of new rows need not include every category of the training data.
        new_categories = [value for value in pd.unique(values) if value not in dtype.categories]
        column = column.cat.add_categories(new_categories)
    elif dtype.kind in "iuf" and pd.api.types.infer_dtype(values) not in NUMERIC_INFERRED_TYPES:
        # An entirely missing column is float, whatever the type of the variable.
        return pd.Series(np.where(column.isna(), imputations, column)).infer_objects()
    elif isinstance(dtype, pd.ArrowDtype) and is_decimal(dtype):
        values = _cast_to_decimal(values, dtype.pyarrow_dtype)
    elif dtype.kind in "iufb":
        values = _cast_to_numpy_dtype(values, getattr(dtype, "numpy_dtype", dtype))
    array = column.array
    array[imputed_rows] = values
    return pd.Series(array, dtype=column.dtype, copy=False)


def _cast_to_decimal(values: Array, decimal_type: pa.DataType) -> pa.Array:
    max_value = 10.0 ** (decimal_type.precision - decimal_type.scale) - 10.0**-decimal_type.scale
    return pa.array(np.clip(values.astype(float), -max_value, max_value)).cast(decimal_type)


def _cast_to_numpy_dtype(values: Array, dtype: np.dtype) -> Array:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # As a float, the largest 64-bit integer rounds up to a value that overflows.
        max_value = limits.max * (1 - 1e-15) + 0.5
        values = np.clip(np.round(values.astype(float)), limits.min, max_value)
    return values.astype(dtype)
