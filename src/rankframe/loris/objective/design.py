"""The main effects as a linear map, with its adjoint and its Hessian.

The *effect vector* is [intercept, column effects, alpha]. It is mapped to coefficients of a *basis*
that consists of a block's three types of feature, in this order:

1. Row features, with one coefficient each.
2. By-column features, with one coefficient per column, ordered by feature and then by column.
3. Cell features, with one coefficient each.

So a column covariate, a product of covariates or a group effect needs no array of the cells' size.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.dense_kernels import FactoredLink
from rankframe._linalg.storage import Layout, get_cell_indices

# Up to this dimension, the map from the effect vector to the basis is a dense matrix.
MAX_DENSE_MAP_SIZE = 100
# Up to this dimension, not counting the row features, the Hessian is assembled as a dense matrix.
MAX_DENSE_BASIS_SIZE = 700
# Up to this number of by-column coefficients, the row effects are eliminated from their Hessian.
MAX_EXACT_SCHUR_SIZE = 128
# Above this number of pairs of by-column features, their products are not stored for all rows.
MAX_FEATURE_PAIRS = 1000

type Matrix = Array | sparse.sparray


@dataclass(frozen=True)
class BasisCoefficients:
    """The coefficients of a block's features."""

    rows: Array
    """Shape `(n_row_features,)`."""
    by_column: Array
    """Shape `(n_columns, n_by_column_features)`."""
    cells: Array
    """Shape `(n_cell_features,)`."""


class BasisMaps(NamedTuple):
    """The matrices that map the effect vector to the coefficients of each type of feature."""

    rows: sparse.csr_array
    by_column: sparse.csr_array
    cells: sparse.csr_array


class CellHessians(NamedTuple):
    """The Hessian's blocks of the cell features against each type of feature."""

    rows: Array
    by_column: sparse.sparray
    cells: sparse.sparray


class EffectSums(NamedTuple):
    """The gradient and Hessian of the loss in the basis, which are additive over blocks.

    The Hessian is the Schur complement that remains after the row effects are eliminated.
    """

    gradient: Array
    row_hessian: Array
    """The block of the row features against themselves."""
    cross_hessian: Array
    """The block of the row features against the by-column coefficients."""
    by_column_hessian: Array
    """For each column, the entries at `Design.by_column_pairs`, before the elimination."""
    by_column_correction: Array | None
    """What the elimination subtracts from that block, if `Design.has_exact_schur_complement`."""
    cell_hessians: CellHessians | None
    row_gain: float = 0.0
    """The decrease of the objective that a Newton step in the row effects alone would give."""


@dataclass(frozen=True)
class Design:
    """The structure of the effect vector, and its map to the basis. It contains no row data."""

    n_columns: int
    n_row_features: int = 1
    by_column_set_ids: tuple[int, ...] = (0,)
    """An id for each by-column feature. Features with the same id are mutually exclusive, as the
    indicators of one grouping are: at most one is non-zero in a row."""
    n_cell_features: int = 0
    basis_matrix: Any = None
    """The sparse matrix that maps alpha to the basis, or None if there is no alpha."""
    shifted_columns: Array | None = None
    """For each alpha whose feature is an indicator, the column that it shifts; otherwise -1."""
    is_grouped_with_previous: Array | None = None
    """For each alpha, whether it is in the same group lasso group as the preceding one."""

    @property
    def n_alpha(self) -> int:
        return 0 if self.basis_matrix is None else self.basis_matrix.shape[1]

    @property
    def size(self) -> int:
        """The length of the effect vector."""
        return 1 + self.n_columns + self.n_alpha

    @property
    def columns(self) -> slice:
        """The slice of the column effects in the effect vector."""
        return slice(1, 1 + self.n_columns)

    @property
    def alpha_slice(self) -> slice:
        """The slice of alpha in the effect vector."""
        return slice(1 + self.n_columns, self.size)

    @cached_property
    def groups(self) -> Array:
        """For each entry of the effect vector, the index of its group lasso group."""
        is_group_start = np.ones(self.size, bool)
        if self.is_grouped_with_previous is not None:
            is_group_start[self.alpha_slice] = ~self.is_grouped_with_previous
        return is_group_start.cumsum() - 1

    @property
    def has_exact_schur_complement(self) -> bool:
        """If not, the Hessian majorises the Schur complement, so steps are safe but shorter."""
        return self._by_column_size <= MAX_EXACT_SCHUR_SIZE

    @cached_property
    def _by_column_size(self) -> int:
        return len(self.by_column_set_ids) * self.n_columns

    @cached_property
    def _by_column_slice(self) -> slice:
        """The slice of the by-column coefficients in the basis."""
        return slice(self.n_row_features, self.n_row_features + self._by_column_size)

    @cached_property
    def by_column_pairs(self) -> Array:
        """The pairs of by-column features that can both be non-zero in a row, shape `(2, n)`."""
        set_ids = np.array(self.by_column_set_ids)
        can_overlap = np.not_equal.outer(set_ids, set_ids) | np.eye(len(set_ids), dtype=bool)
        return np.array(np.nonzero(can_overlap))

    @cached_property
    def _map(self) -> Matrix:
        """The matrix that maps the effect vector to the basis."""
        # The intercept and the column effects are the coefficients of the two constant features.
        basis_indices = np.r_[0, self.n_row_features + np.arange(self.n_columns)]
        effect_indices = np.arange(len(basis_indices))
        basis_size = self._by_column_slice.stop + self.n_cell_features
        matrix = sparse.csr_array(
            (np.ones(len(effect_indices)), (basis_indices, effect_indices)),
            shape=(basis_size, len(effect_indices)),
        )
        if self.basis_matrix is not None:
            matrix = sparse.hstack([matrix, self.basis_matrix], format="csr")
        return matrix.toarray() if max(matrix.shape) <= MAX_DENSE_MAP_SIZE else matrix

    @cached_property
    def basis_maps(self) -> BasisMaps:
        matrix = sparse.csr_array(self._map)
        by_column = self._by_column_slice
        return BasisMaps(matrix[: by_column.start], matrix[by_column], matrix[by_column.stop :])

    def expand_effects(self, effects: Array) -> BasisCoefficients:
        """Map the effect vector to the basis."""
        coefficients = self._map @ effects
        by_column = self._by_column_slice
        return BasisCoefficients(
            rows=coefficients[: by_column.start],
            by_column=coefficients[by_column].reshape(-1, self.n_columns).T,
            cells=coefficients[by_column.stop :],
        )

    def apply_adjoint(self, basis: Matrix) -> Matrix:
        """Apply the adjoint of `expand_effects` to a flat vector, or to each column of a matrix."""
        return self._map.T @ basis

    def build_quadratic(self, sums: EffectSums) -> tuple[Array, Matrix]:
        """Return the gradient and the Hessian with respect to the effect vector."""
        is_dense = max(self._map.shape) <= MAX_DENSE_BASIS_SIZE + self.n_row_features
        grid = [
            [sums.row_hessian, sums.cross_hessian],
            [sums.cross_hessian.T, self._assemble_by_column_hessian(sums, is_dense=is_dense)],
        ]
        if sums.cell_hessians is not None:
            grid[0].append(sums.cell_hessians.rows.T)
            grid[1].append(sums.cell_hessians.by_column.T)
            grid.append(list(sums.cell_hessians))
        if is_dense:
            hessian = np.block([[as_dense(part) for part in row] for row in grid])
        else:
            hessian = sparse.block_array([[sparse.coo_array(part) for part in row] for row in grid])
        return self.apply_adjoint(sums.gradient), self.apply_adjoint(hessian @ self._map)

    def _assemble_by_column_hessian(self, sums: EffectSums, *, is_dense: bool) -> Matrix:
        entries = sums.by_column_hessian.T.ravel()
        indices = tuple(
            (features[:, None] * self.n_columns + np.arange(self.n_columns)).ravel()
            for features in self.by_column_pairs
        )
        if is_dense:
            hessian = np.zeros((self._by_column_size, self._by_column_size))
            hessian[indices] = entries
        else:
            hessian = sparse.csr_array((entries, indices))
        if sums.by_column_correction is None:
            return hessian
        return hessian - sums.by_column_correction


def as_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if isinstance(matrix, sparse.sparray | sparse.spmatrix) else matrix


def build_factored_link(
    block: Block, basis: BasisCoefficients, row_effects: Array, left: Array, right: Array
) -> FactoredLink:
    """Express X, the sum of the offset, all effects and `left @ right.T`, in factored form."""
    left_factors = [left]
    right_factors = [right]
    row_terms = row_effects + block.row_features @ basis.rows
    if row_terms.any():
        left_factors.append(row_terms[:, None])
        right_factors.append(np.ones((block.layout.n_columns, 1)))
    if basis.by_column.any():
        left_factors.append(block.by_column_features)
        right_factors.append(basis.by_column)
    if len(left_factors) > 1:
        left = np.concatenate(left_factors, axis=1)
        right = np.concatenate(right_factors, axis=1)
    cell_offset = block.offset
    if basis.cells.any():
        cell_terms = (block.cell_features @ basis.cells).reshape(block.layout.shape)
        cell_offset = cell_terms if cell_offset is None else cell_terms + cell_offset
    return FactoredLink(left, right, cell_offset)


def evaluate_factored_link(layout: Layout, link: FactoredLink) -> Array:
    """Return X as a new cell array."""
    x = layout.multiply_factors(link.left, link.right)
    if link.cell_offset is not None:
        x += link.cell_offset
    return x


def compute_link_values(
    block: Block, basis: BasisCoefficients, row_effects: Array, left: Array, right: Array
) -> Array:
    """Return X as a new cell array, from the arguments of `build_factored_link`."""
    link = build_factored_link(block, basis, row_effects, left, right)
    return evaluate_factored_link(block.layout, link)


def _compute_basis_adjoint(block: Block, cells: Array) -> Array:
    """Return the inner product of a cell array with each element of the basis."""
    parts = [
        block.layout.sum_by_row(cells) @ block.row_features,
        block.layout.multiply_transposed(cells, block.by_column_features).T.ravel(),
    ]
    if block.cell_features is not None:
        parts.append(block.cell_features.T @ cells.ravel())
    return np.concatenate(parts)


def _build_sum_matrix(group_indices: Array, group_count: int, weights: Array) -> sparse.csr_array:
    """Build the matrix of shape `(group_count, n_cells)` that sums weighted cells by group."""
    cell_count = len(weights)
    # Each cell is a column with one entry, so the CSC arrays need no sorting.
    column_starts = np.arange(cell_count + 1)
    shape = (group_count, cell_count)
    return sparse.csc_array((weights, group_indices, column_starts), shape).tocsr()


def build_row_sum_matrix(layout: Layout, weights: Array) -> sparse.csr_array:
    """Build the matrix of shape `(n_rows, n_cells)` that sums each row's cells with `weights`."""
    rows, _ = get_cell_indices(layout)
    return _build_sum_matrix(rows.ravel(), layout.n_rows, weights.ravel())


def compute_row_adjoints(block: Block, design: Design, cells: Array) -> Array:
    """Apply the adjoint to each row of a cell array separately: shape `(n_rows, design.size)`."""
    layout = block.layout
    maps = design.basis_maps
    adjoints = (layout.sum_by_row(cells)[:, None] * block.row_features) @ maps.rows
    by_column_products = block.by_column_features[:, :, None] * layout.to_matrix(cells)[:, None, :]
    adjoints += by_column_products.reshape(layout.n_rows, -1) @ maps.by_column
    if block.cell_features is not None:
        effect_features = block.cell_features @ maps.cells
        adjoints += as_dense(build_row_sum_matrix(layout, cells) @ effect_features)
    return adjoints


def compute_effect_derivatives(
    block: Block, design: Design, gradient: Array, curvature: Array, row_ridges: Array
) -> EffectSums:
    """Compute one block's gradient and Hessian in the basis, with the row effects eliminated.

    Row covariates are collinear with the row effects, so a Newton step must account for both.

    Args:
        block: The block, for its layout and features.
        design: The structure of the effect vector.
        gradient: The first derivative of the loss, as a cell array.
        curvature: The second derivative.
        row_ridges: The curvature of each row effect's penalty; infinite if the effect is fixed.
    """
    layout = block.layout
    row_information = layout.sum_by_row(curvature)
    row_variances = 1 / (row_information + row_ridges)
    # The fraction of a row feature that the row effect does not absorb. The cap avoids inf * 0.
    retained_fractions = np.where(
        row_variances > 0, np.minimum(row_ridges, 1e300) * row_variances, 1
    )
    retained_features = block.row_features * retained_fractions[:, None]
    hessian_root = block.row_features * np.sqrt(retained_fractions * row_information)[:, None]
    feature_products = retained_features[:, :, None] * block.by_column_features[:, None, :]
    cross_sums = layout.multiply_transposed(curvature, feature_products.reshape(layout.n_rows, -1))

    by_column_correction = None
    if row_variances.any() and design.has_exact_schur_complement:
        by_column_correction = _compute_by_column_correction(block, curvature, row_variances)
    cell_hessians = None
    if block.cell_features is not None:
        cell_hessians = _compute_cell_hessians(block, curvature, retained_features, row_variances)
    return EffectSums(
        gradient=_compute_basis_adjoint(block, gradient),
        row_hessian=hessian_root.T @ hessian_root,
        cross_hessian=cross_sums.T.reshape(block.row_features.shape[1], -1),
        by_column_hessian=_compute_by_column_hessian(block, design, curvature),
        by_column_correction=by_column_correction,
        cell_hessians=cell_hessians,
    )


def _compute_by_column_hessian(block: Block, design: Design, curvature: Array) -> Array:
    """Return each column's Hessian entries at `by_column_pairs`, shape `(n_columns, n_pairs)`."""
    features = block.by_column_features
    first_indices, second_indices = design.by_column_pairs
    if len(first_indices) <= MAX_FEATURE_PAIRS:
        pair_products = features[:, first_indices] * features[:, second_indices]
        return block.layout.multiply_transposed(curvature, pair_products)
    hessians = (
        (features.T * column_curvature) @ features
        for column_curvature in block.layout.to_matrix(curvature).T
    )
    return np.array([hessian[first_indices, second_indices] for hessian in hessians])


def _compute_by_column_correction(block: Block, curvature: Array, row_variances: Array) -> Array:
    """Return B diag(row_variances) B', where B couples by-column coefficients to row effects."""
    scaled_features = (block.by_column_features * np.sqrt(row_variances)[:, None]).T
    coupling = scaled_features[:, None, :] * block.layout.to_matrix(curvature).T
    coupling = coupling.reshape(-1, block.layout.n_rows)
    return coupling @ coupling.T


def _compute_cell_hessians(
    block: Block, curvature: Array, retained_features: Array, row_variances: Array
) -> CellHessians:
    layout = block.layout
    rows, columns = (indices.ravel() for indices in get_cell_indices(layout))
    weighted_features = sparse.diags_array(curvature.ravel()) @ block.cell_features
    # The Hessian of the row effects against the cell features, and the part that they absorb.
    coupling = build_row_sum_matrix(layout, curvature) @ block.cell_features
    absorbed = sparse.diags_array(row_variances) @ coupling
    transposed_curvature = sparse.csr_array(
        (curvature.ravel(), (columns, rows)), (layout.n_columns, layout.n_rows)
    )
    by_column_parts = []
    for feature in block.by_column_features.T:
        hessian = _build_sum_matrix(columns, layout.n_columns, feature[rows]) @ weighted_features
        correction = transposed_curvature @ (sparse.diags_array(feature) @ absorbed)
        by_column_parts.append(hessian - correction)
    return CellHessians(
        rows=coupling.T @ retained_features,
        by_column=sparse.vstack(by_column_parts, format="csr").T,
        cells=block.cell_features.T @ weighted_features - coupling.T @ absorbed,
    )
