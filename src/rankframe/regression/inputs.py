"""Validation of in-memory X, Y and weights, and their conversion to training samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from rankframe.errors import InputError
from rankframe.loris.objective.design import as_dense
from rankframe.preprocessing.dataset import match_columns
from rankframe.regression.alignment import check_row_counts, check_row_order, get_row_labels
from rankframe.regression.folds import derive_fold_seed, encode_groups, split_rows
from rankframe.regression.solvers.sample import Matrix, Sample

# Builds the training and the test sample of one fold.
type FoldFactory = Callable[[], tuple[Sample, Sample]]


@dataclass(frozen=True)
class TrainingData:
    """The validated arguments of `fit`."""

    sample: Sample
    build_folds: Callable[[], list[FoldFactory]]
    """Deferred, because a fit without cross-validation needs no folds."""
    is_vector: bool
    """Whether Y had one dimension."""
    predictor_names: np.ndarray | None
    response_names: np.ndarray | None


def get_column_names(data: Any) -> np.ndarray | None:
    if hasattr(data, "columns"):
        return np.array(list(data.columns), dtype=object)
    name = getattr(data, "name", None) if hasattr(data, "index") else None
    return None if name is None else np.array([name], dtype=object)


def _format_column(column_names: np.ndarray | None, index: int) -> str:
    return f"column {index}" if column_names is None else f"column {column_names[index]!r}"


def _check_numeric_columns(argument_name: str, data: Any) -> None:
    """Name a date or text column of a data frame, which scikit-learn's error would not do."""
    if not isinstance(data, pd.DataFrame):
        return
    for name, column in data.loc[:, [dtype.kind in "OmM" for dtype in data.dtypes]].items():
        if column.dtype.kind == "O":
            numbers = pd.to_numeric(column.astype(object), errors="coerce")
            if numbers.count() == column.count():
                continue
        raise InputError(
            f"{argument_name}, column {name!r} is not numeric. Drop it, or encode it as numbers, "
            "for example with pandas.get_dummies."
        )


@contextmanager
def _raise_as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


def check_finite_values(
    argument_name: str,
    values: Matrix,
    column_names: np.ndarray | None,
    row_labels: pd.Index | np.ndarray | None = None,
    *,
    allow_nan: bool = False,
) -> None:
    """Raise `InputError` at the first entry that is infinite or, unless `allow_nan`, missing."""
    stored_values = values if isinstance(values, np.ndarray) else values.data
    with np.errstate(invalid="ignore", over="ignore"):
        if np.isfinite(stored_values.sum()):
            return
    if isinstance(values, np.ndarray):
        rows, columns = np.nonzero(np.isinf(values) if allow_nan else ~np.isfinite(values))
        invalid_values = values[rows, columns]
    else:
        entries = values.tocoo()
        is_invalid = ~np.isfinite(entries.data)
        rows = entries.row[is_invalid]
        columns = entries.col[is_invalid]
        invalid_values = entries.data[is_invalid]
    if not len(rows):
        return
    row_label = int(rows[0]) if row_labels is None else row_labels[rows[0]]
    row_text = repr(row_label) if isinstance(row_label, str) else str(row_label)
    defect = "missing (NaN)" if np.isnan(invalid_values[0]) else "infinite (inf)"
    raise InputError(
        f"{argument_name}, row {row_text}, {_format_column(column_names, columns[0])} is {defect}. "
        "Drop the row, or impute the value first, for example with rankframe.Loris."
    )


def check_weights(weights: np.ndarray, n_rows: int) -> None:
    if weights.shape != (n_rows,):
        raise InputError(
            f"sample_weight has shape {weights.shape}. "
            f"Pass one weight for each of the {n_rows} rows."
        )
    invalid_weights = weights[~(np.isfinite(weights) & (weights >= 0))]
    if len(invalid_weights):
        raise InputError(
            f"sample_weight has the value {invalid_weights[0]}. Weights must be 0 or more."
        )


def validate_predictors(estimator: BaseEstimator, X: Any, *, reset: bool) -> Matrix:
    """Convert X to floats. Record its columns on `estimator` if `reset`, and else match them."""
    fitted_names = None if reset else getattr(estimator, "predictor_names_", None)
    # scikit-learn checks column labels only if they are strings, and otherwise uses positions.
    if (
        fitted_names is not None
        and isinstance(X, pd.DataFrame)
        and not hasattr(estimator, "feature_names_in_")
    ):
        X, _ = match_columns(X, pd.Index(list(fitted_names)), type(estimator).__name__)
    _check_numeric_columns("X", X)
    with _raise_as_input_error():
        x = validate_data(
            estimator,
            X,
            reset=reset,
            accept_sparse="csr",
            dtype=np.float64,
            ensure_all_finite=False,
        )
    check_finite_values("X", x, get_column_names(X), get_row_labels(X))
    return x


def _validate_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, dtype=float)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    check_weights(weights, n_rows)
    if not weights.any():
        raise InputError("Every sample_weight is zero. At least one must be positive.")
    return weights


def _exclude_unobserved_rows(
    y: np.ndarray, weights: np.ndarray | None, response_names: np.ndarray | None
) -> np.ndarray | None:
    """Return `weights` with zeros for the rows without any observed response."""
    observed_mask = ~np.isnan(y)
    if observed_mask.all():
        return weights
    effective_weights = observed_mask.any(axis=1) * (1.0 if weights is None else weights)
    unobserved_responses = np.flatnonzero(effective_weights @ observed_mask == 0)
    if len(unobserved_responses):
        column = _format_column(response_names, unobserved_responses[0])
        raise InputError(f"Y, {column} holds only NaN. Drop that response.")
    return weights if effective_weights.all() else effective_weights


def read_training_data(
    estimator: BaseEstimator, X: Any, Y: Any, sample_weight: Any, groups: Any = None
) -> TrainingData:
    """Validate the arguments of `fit`, and record the columns of X on `estimator`."""
    if Y is None:
        raise InputError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    x = validate_predictors(estimator, X, reset=True)
    _check_numeric_columns("Y", Y)
    with _raise_as_input_error():
        y = check_array(as_dense(Y), ensure_2d=False, dtype=np.float64, ensure_all_finite=False)
    is_vector = y.ndim == 1
    n_rows = len(y)
    y = y.reshape(n_rows, -1)
    response_names = get_column_names(Y)
    check_row_counts(x.shape[0], n_rows)
    check_row_order(X, Y)
    check_finite_values("Y", y, response_names, get_row_labels(Y), allow_nan=True)
    group_codes = encode_groups(groups, n_rows)
    weights = _exclude_unobserved_rows(y, _validate_weights(sample_weight, n_rows), response_names)
    sample = Sample.from_arrays(x, y, weights)

    def select_rows(rows: np.ndarray) -> Sample:
        return Sample.from_arrays(x[rows], y[rows], None if weights is None else weights[rows])

    def build_fold(train_rows: np.ndarray, test_rows: np.ndarray) -> tuple[Sample, Sample]:
        return select_rows(train_rows), select_rows(test_rows)

    def build_folds() -> list[FoldFactory]:
        weighted_rows = np.arange(n_rows) if weights is None else np.flatnonzero(weights)
        seed = derive_fold_seed(estimator.random_state)
        return [
            partial(build_fold, *split)
            for split in split_rows(estimator.cv, x, y, group_codes, seed)
            if all(np.isin(rows, weighted_rows).any() for rows in split)
        ]

    return TrainingData(sample, build_folds, is_vector, get_column_names(X), response_names)
