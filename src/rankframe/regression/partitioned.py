"""Dask input with many rows. Each worker reduces its partitions by QR.

The client receives only one triangular factor of (1 + p + T)^2 numbers for each fold.
"""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from rankframe._utils.memory import require_memory
from rankframe._utils.threads import use_thread_pool
from rankframe.distributed.arrays import map_row_chunks, reduce_row_chunks, to_dask_array
from rankframe.errors import InputError
from rankframe.loris.objective.design import as_dense
from rankframe.preprocessing.dataset import match_columns
from rankframe.regression.alignment import check_dask_row_order, check_row_counts
from rankframe.regression.folds import assign_folds, derive_fold_seed
from rankframe.regression.inputs import (
    FoldFactory,
    TrainingData,
    check_finite_values,
    check_weights,
    get_column_names,
    validate_predictors,
)
from rankframe.regression.solvers.sample import Matrix, Sample, merge_samples

# The entries that one QR decomposition takes from a partition.
ENTRIES_PER_CHUNK = 1_000_000


def _validate_dask_predictors(estimator: BaseEstimator, X: Any, *, reset: bool) -> Any:
    """Return X as a Dask array. Its columns are validated on a dummy row, without computing it."""
    if X.ndim != 2:
        raise InputError(f"X must have two dimensions, rows and predictors, not {X.ndim}.")
    if not hasattr(X, "columns"):
        x = to_dask_array(X)
        validate_predictors(estimator, np.zeros((1, x.shape[1])), reset=reset)
        return x
    for name, dtype in X.dtypes.items():
        if dtype.kind not in "biuf":
            raise InputError(
                f"X, column {name!r} is not numeric. Drop it, or encode it as numbers."
            )
    dummy_row = pd.DataFrame(0.0, index=[0], columns=X.columns)
    validate_predictors(estimator, dummy_row, reset=reset)
    if not reset and estimator.predictor_names_ is not None:
        _, column_order = match_columns(dummy_row, pd.Index(list(estimator.predictor_names_)))
        if column_order is not None:
            X = X[list(X.columns[column_order])]
    return to_dask_array(X)


def _reduce_partition(
    first_row: int,
    x: Matrix,
    y: Matrix,
    weights: np.ndarray | None = None,
    *,
    predictor_names: np.ndarray | None,
    response_names: np.ndarray | None,
    n_folds: int,
    seed: int,
) -> list[Sample]:
    """Return one QR-reduced sample for each fold."""
    x = as_dense(x)
    y = as_dense(y)
    row_indices = first_row + np.arange(len(x))
    if weights is None:
        weights = np.ones(len(y))
    check_finite_values("X", x, predictor_names, row_indices)
    check_finite_values("Y", y, response_names, row_indices)
    check_weights(weights, len(y))
    folds = assign_folds(row_indices, n_folds, seed)
    column_count = 1 + x.shape[1] + y.shape[1]
    chunk_size = max(ENTRIES_PER_CHUNK // column_count, 4 * column_count)
    samples = []
    with use_thread_pool():
        for fold in range(n_folds):
            fold_rows = np.flatnonzero(folds == fold)
            sample = Sample.from_arrays(x[:0], y[:0])
            for rows in np.array_split(fold_rows, len(fold_rows) // chunk_size + 1):
                chunk = Sample.from_arrays(x[rows], y[rows], weights[rows])
                sample = merge_samples([sample, chunk])
            samples.append(sample)
    return samples


def _merge_partitions(*samples_by_partition: list[Sample]) -> list[Sample]:
    with use_thread_pool():
        return [merge_samples(samples) for samples in zip(*samples_by_partition, strict=True)]


def read_training_data(
    estimator: BaseEstimator, X: Any, Y: Any, sample_weight: Any
) -> TrainingData:
    """Reduce the rows in one pass. Partitions of unknown length take one more, to count them."""
    if not isinstance(estimator.cv, Integral):
        raise InputError(f"With Dask input, cv must be a number of folds, not {estimator.cv!r}.")
    n_folds = int(estimator.cv)
    x = _validate_dask_predictors(estimator, X, reset=True)
    y = to_dask_array(Y)
    is_vector = y.ndim == 1
    if is_vector:
        y = y[:, None]
    n_rows = x.shape[0]
    check_row_counts(n_rows, y.shape[0])
    check_dask_row_order(X, Y, "Y")
    arrays = [x, y]
    if sample_weight is not None:
        check_dask_row_order(X, sample_weight, "sample_weight")
        weights = to_dask_array(sample_weight)
        if weights.shape != (n_rows,):
            raise InputError(f"Pass one sample_weight for each of the {n_rows:,} rows.")
        arrays.append(weights)
    column_count = 1 + x.shape[1] + y.shape[1]
    require_memory(
        8 * (4 * n_folds + 6) * column_count * min(column_count, n_rows),
        f"The QR reduction of {column_count - 1:,} columns",
        "Dask distributes rows, not columns: use fewer predictors or responses.",
    )

    predictor_names = get_column_names(X)
    response_names = get_column_names(Y)
    reduce_partition = partial(
        _reduce_partition,
        predictor_names=predictor_names,
        response_names=response_names,
        n_folds=n_folds,
        seed=derive_fold_seed(estimator.random_state),
    )
    fold_samples = reduce_row_chunks(reduce_partition, _merge_partitions, *arrays)
    fold_samples = [sample for sample in fold_samples if sample.size.n_rows]
    if not fold_samples:
        raise InputError("There is no row with a positive weight.")
    full_sample = merge_samples(fold_samples)
    build_folds = partial(_build_folds, fold_samples)
    return TrainingData(full_sample, build_folds, is_vector, predictor_names, response_names)


def _build_folds(fold_samples: list[Sample]) -> list[FoldFactory]:
    def build_fold(fold: int) -> tuple[Sample, Sample]:
        return merge_samples(fold_samples[:fold] + fold_samples[fold + 1 :]), fold_samples[fold]

    if len(fold_samples) < 2:
        return []
    return [partial(build_fold, fold) for fold in range(len(fold_samples))]


def _map_partition(
    x: Matrix, matrix: np.ndarray, offset: np.ndarray | float, predictor_names: np.ndarray | None
) -> np.ndarray:
    check_finite_values("A partition of X", x, predictor_names)
    return x @ matrix + offset


def apply_affine_map(
    estimator: BaseEstimator, X: Any, matrix: np.ndarray, offset: np.ndarray | float
) -> Any:
    """Return `X @ matrix + offset` as a lazy Dask array."""
    x = _validate_dask_predictors(estimator, X, reset=False)
    is_vector = matrix.ndim == 1
    if is_vector:
        matrix = matrix[:, None]
    map_partition = partial(
        _map_partition, matrix=matrix, offset=offset, predictor_names=get_column_names(X)
    )
    result = map_row_chunks(map_partition, x, matrix.shape[1])
    return result[:, 0] if is_vector else result
