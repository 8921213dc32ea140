"""The linear map of the main effects, against its explicit design matrix."""

import numpy as np
import pytest
from scipy import sparse

from rankframe._linalg.blocks import Block
from rankframe._linalg.storage import DenseLayout, SparseLayout, get_cell_indices
from rankframe.loris.objective.design import (
    Design,
    as_dense,
    build_row_sum_matrix,
    compute_effect_derivatives,
    compute_link_values,
    compute_row_adjoints,
)

ROW_COUNT = 9
COLUMN_COUNT = 4


@pytest.fixture(params=["dense", "sparse"])
def layout(request):
    if request.param == "dense":
        return DenseLayout(ROW_COUNT, COLUMN_COUNT)
    observed_mask = np.random.default_rng(0).random((ROW_COUNT, COLUMN_COUNT)) < 0.7
    observed_mask[2] = False
    return SparseLayout(*np.nonzero(observed_mask), ROW_COUNT, COLUMN_COUNT)


def build_example(layout, rng):
    """Return a block with every type of feature, its design, and the explicit design matrix."""
    row_features = np.c_[np.ones(ROW_COUNT), rng.normal(size=ROW_COUNT)]
    by_column_features = np.c_[np.ones(ROW_COUNT), rng.normal(size=ROW_COUNT)]
    cell_features = sparse.csr_array(rng.normal(size=(np.prod(layout.shape), 2)))
    zeros = np.zeros(layout.shape)
    block = Block(layout, 0, zeros, zeros, None, row_features, by_column_features, cell_features)
    basis_matrix = sparse.csr_array(rng.normal(size=(2 + 2 * COLUMN_COUNT + 2, 3)))
    design = Design(COLUMN_COUNT, 2, (0, 1), 2, basis_matrix)
    no_interaction = (np.zeros((ROW_COUNT, 0)), np.zeros((COLUMN_COUNT, 0)))
    columns = [
        compute_link_values(
            block, design.expand_effects(unit_vector), np.zeros(ROW_COUNT), *no_interaction
        ).ravel()
        for unit_vector in np.eye(design.size)
    ]
    return block, design, np.column_stack(columns)


def build_row_indicators(layout):
    rows, _ = get_cell_indices(layout)
    return np.eye(ROW_COUNT)[rows.ravel()]


def test_row_sum_matrix_computes_weighted_row_sums(layout):
    weights, values = np.random.default_rng(0).normal(size=(2, *layout.shape))
    np.testing.assert_allclose(
        build_row_sum_matrix(layout, weights) @ values.ravel(), layout.sum_by_row(weights * values)
    )


def test_row_adjoints_match_design_matrix(layout):
    rng = np.random.default_rng(0)
    block, design, design_matrix = build_example(layout, rng)
    cells = rng.normal(size=layout.shape)
    expected = build_row_indicators(layout).T @ (cells.reshape(-1, 1) * design_matrix)
    np.testing.assert_allclose(compute_row_adjoints(block, design, cells), expected, atol=1e-12)


@pytest.mark.parametrize("is_above_size_limits", [False, True])
def test_hessian_is_schur_complement_of_row_effects(monkeypatch, layout, is_above_size_limits):
    if is_above_size_limits:
        for name in ("MAX_DENSE_MAP_SIZE", "MAX_DENSE_BASIS_SIZE", "MAX_FEATURE_PAIRS"):
            monkeypatch.setattr(f"rankframe.loris.objective.design.{name}", 0)
    rng = np.random.default_rng(0)
    block, design, design_matrix = build_example(layout, rng)
    cell_gradient = rng.normal(size=layout.shape)
    cell_curvature = rng.random(layout.shape)
    row_ridges = np.r_[np.inf, rng.random(ROW_COUNT - 1)]

    sums = compute_effect_derivatives(block, design, cell_gradient, cell_curvature, row_ridges)
    gradient, hessian = design.build_quadratic(sums)

    weighted_matrix = cell_curvature.reshape(-1, 1) * design_matrix
    coupling = build_row_indicators(layout).T @ weighted_matrix
    row_curvatures = layout.sum_by_row(cell_curvature) + row_ridges
    expected = design_matrix.T @ weighted_matrix - coupling.T / row_curvatures @ coupling
    assert sparse.issparse(hessian) == is_above_size_limits
    np.testing.assert_allclose(gradient, design_matrix.T @ cell_gradient.ravel(), atol=1e-12)
    np.testing.assert_allclose(as_dense(hessian), expected, atol=1e-10)
