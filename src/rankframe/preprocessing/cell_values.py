"""Per-cell side information: offsets, weights, cell covariates and dictionary matrices.

The flat index of a cell is `row * n_columns + column`.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe.errors import InputError


@dataclass(frozen=True)
class CellValues:
    """One value per cell of a table, stored densely or sparsely."""

    values: Array
    """Shape `(n_rows, n_columns)` if `flat_indices` is None, and otherwise the shape of those."""
    flat_indices: Array | None = None
    """The sorted flat indices of the stored cells."""
    default: float = np.nan
    """The value of the cells that are not stored."""

    def get_values(self, rows: Array, columns: Array, n_columns: int) -> Array:
        """Return the values of the cells `(rows, columns)`, in their broadcast shape."""
        if self.flat_indices is None:
            return self.values[rows, columns]
        positions = find_sorted_positions(self.flat_indices, rows * n_columns + columns)
        values = pd.api.extensions.take(
            self.values, positions.ravel(), allow_fill=True, fill_value=self.default
        )
        return values.reshape(positions.shape)


def find_sorted_positions(sorted_keys: Array, requested_keys: Array) -> Array:
    """Return the position of each requested non-negative key, or -1, by binary search."""
    positions = np.searchsorted(sorted_keys, requested_keys)
    # The appended -1 is read for keys above the largest, and matches none.
    is_match = np.r_[sorted_keys, -1][positions] == requested_keys
    return np.where(is_match, positions, -1)


def build_sparse_cell_values(
    flat_indices: Array, values: ArrayLike, default: float = np.nan
) -> CellValues:
    """Sort the cells by flat index. Of duplicate cells, the first is kept."""
    unique_indices, first_positions = np.unique(flat_indices, return_index=True)
    return CellValues(np.asarray(values)[first_positions], unique_indices, default)


@dataclass(frozen=True)
class EffectDictionary:
    """The dictionary matrices U^k of `Loris.fit`, flattened to the columns of a sparse matrix."""

    names: tuple[str, ...]
    flat_indices: Array
    """The sorted flat indices of the cells at which some matrix is non-zero."""
    matrix: sparse.csr_array
    """Shape `(len(flat_indices) + 1, len(names))`. The last row is zero, for all other cells."""

    @classmethod
    def from_matrices(cls, matrices: Mapping[Hashable, CellValues]) -> Self:
        indices_by_matrix = []
        values_by_matrix = []
        for name, matrix in matrices.items():
            values = np.asarray(matrix.values, dtype=float).ravel()
            if not np.isfinite(values).all():
                raise InputError(
                    f"The dictionary's matrix {name!r} has a value that is not finite. "
                    "Use 0 for no effect."
                )
            nonzero_positions = np.flatnonzero(values)
            values_by_matrix.append(values[nonzero_positions])
            if matrix.flat_indices is None:
                indices_by_matrix.append(nonzero_positions)
            else:
                indices_by_matrix.append(matrix.flat_indices[nonzero_positions])
        flat_indices, rows = np.unique(np.concatenate(indices_by_matrix), return_inverse=True)
        nonzero_counts = [len(indices) for indices in indices_by_matrix]
        columns = np.repeat(np.arange(len(matrices)), nonzero_counts)
        stacked = sparse.csr_array(
            (np.concatenate(values_by_matrix), (rows, columns)),
            shape=(len(flat_indices) + 1, len(matrices)),
        )
        return cls(tuple(map(str, matrices)), flat_indices, stacked)
