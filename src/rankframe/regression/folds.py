"""Assignment of rows to cross-validation folds."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils import check_random_state

from rankframe._linalg.arrays import hash_integers
from rankframe._utils.validation import derive_seed
from rankframe.errors import InputError

type Split = tuple[np.ndarray, np.ndarray]


def assign_folds(row_indices: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Return a random, balanced fold for each row.

    Each block of `n_folds` consecutive rows gets a random rotation of the folds. It depends only
    on the row index, so every partitioning of a Dask input gives the same folds.
    """
    block_indices = (row_indices // n_folds).astype(np.uint64)
    rotations = hash_integers(block_indices + np.uint64(seed)) % np.uint64(n_folds)
    return (row_indices + rotations.astype(np.int64)) % n_folds


def derive_fold_seed(random_state: Any) -> int:
    """Scramble the seed: for adjacent seeds, `assign_folds` gives shifted copies of one pattern."""
    seed = derive_seed(random_state) % 2**32
    return int(check_random_state(seed).randint(2**31 - 1))


def encode_groups(groups: Any, n_rows: int) -> np.ndarray | None:
    """Validate `groups`, and return them as codes from 0."""
    if groups is None:
        return None
    if np.shape(groups) != (n_rows,):
        raise InputError(
            f"groups has shape {np.shape(groups)}. Pass one value for each of the {n_rows} rows."
        )
    codes, _ = pd.factorize(pd.Series(groups), sort=True)
    if codes.min() < 0:
        raise InputError(
            f"groups is missing in row {codes.argmin()}. Give that row a group, or drop it."
        )
    if not codes.any():
        raise InputError("All rows are in one group, so none can be held out. Leave out groups.")
    return codes


def split_rows(cv: Any, x: Any, y: Any, group_codes: np.ndarray | None, seed: int) -> list[Split]:
    """Return the training and test rows of each fold. An integer `cv` never splits a group."""
    if not isinstance(cv, Integral):
        try:
            return list(check_cv(cv).split(x, y, group_codes))
        except ValueError as error:
            raise InputError(str(error)) from error
    n_folds = int(cv)
    if group_codes is not None:
        return list(GroupKFold(min(n_folds, group_codes.max() + 1)).split(x, y, group_codes))
    folds = assign_folds(np.arange(len(y)), n_folds, seed)
    return [
        (np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(n_folds)
    ]
