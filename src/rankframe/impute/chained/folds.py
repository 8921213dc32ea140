"""The folds that all base estimators share for their out-of-fold predictions."""

from collections.abc import Iterator

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS

N_FOLDS = HYPERPARAMETERS.fold_count


def assign_row_folds(row_count: int) -> Array:
    """Return each row's fold index. The rows must be in random order."""
    return np.arange(row_count) % N_FOLDS


def iter_fold_masks(row_count: int) -> Iterator[Array]:
    folds = assign_row_folds(row_count)
    return (folds == fold for fold in range(N_FOLDS))
