"""The compiled products and factorisations against NumPy, at shapes that end inside a tile."""

import numpy as np
import pytest

from rankframe._linalg.dense_kernels import (
    FactoredLink,
    compute_least_squares_products,
    multiply_thin,
)
from rankframe._linalg.linear_systems import (
    BatchedCholesky,
    compute_nuclear_norm,
    get_packed_indices,
    pack_outer_products,
)
from rankframe._linalg.storage import SparseLayout


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("width", [2, 8, 13, 25, 32, 33, 71])
@pytest.mark.parametrize(("height", "depth"), [(2, 90), (7, 3), (100, 5)])
def test_thin_product_matches_numpy(height, depth, width, order):
    rng = np.random.default_rng(0)
    left = rng.normal(size=(height, depth))
    right = rng.normal(size=(depth, width))
    product = multiply_thin(np.asarray(left, order=order), np.asarray(right, order=order))
    np.testing.assert_allclose(product, left @ right, atol=1e-12)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("has_weights_and_offset", [False, True])
@pytest.mark.parametrize(
    ("row_count", "column_count", "rank"), [(1, 1, 1), (5, 3, 0), (203, 61, 4), (16, 700, 9)]
)
def test_streamed_least_squares_products_match_numpy(
    row_count, column_count, rank, has_weights_and_offset, by_rows
):
    rng = np.random.default_rng(0)
    y, offset = rng.normal(size=(2, column_count, row_count))
    left = rng.normal(size=(row_count, rank))
    right = rng.normal(size=(column_count, rank))
    residual = right @ left.T - y
    if has_weights_and_offset:
        link = FactoredLink(left, right, offset)
        weights = rng.random(y.shape)
        column_weights = rng.random(column_count)
        residual += offset
        curvature = weights * column_weights[:, None]
    else:
        link = FactoredLink(left, right, None)
        weights = rng.random(y.shape) < 0.7
        column_weights = None
        curvature = weights.astype(float)
    gradient = curvature * residual
    operand_height = column_count if by_rows else row_count
    gradient_operand = rng.normal(size=(operand_height, 3))
    curvature_operand = rng.normal(size=(operand_height, 11))

    row_losses, gradient_product, curvature_product = compute_least_squares_products(
        link, y, weights, column_weights, (gradient_operand, curvature_operand), by_rows
    )

    np.testing.assert_allclose(row_losses, (gradient * residual).sum(axis=0) / 2)
    if by_rows:
        gradient = gradient.T
        curvature = curvature.T
    np.testing.assert_allclose(gradient_product, gradient @ gradient_operand, atol=1e-10)
    np.testing.assert_allclose(curvature_product, curvature @ curvature_operand, atol=1e-10)


@pytest.mark.parametrize("width", [0, 1, 8, 9, 30])
def test_sparse_products_match_dense_products(width):
    rng = np.random.default_rng(0)
    observed_mask = rng.random((21, 13)) < 0.3
    observed_mask[4] = False
    observed_mask[:, 2] = False
    table = np.where(observed_mask, rng.normal(size=observed_mask.shape), 0)
    layout = SparseLayout(*np.nonzero(observed_mask), 21, 13)
    cells = table[observed_mask]
    left = rng.normal(size=(21, width))
    right = rng.normal(size=(13, width))
    np.testing.assert_allclose(layout.multiply(cells, right), table @ right)
    np.testing.assert_allclose(layout.multiply_transposed(cells, left), table.T @ left)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("should_pad", [False, True])
@pytest.mark.parametrize("system_count", [1, 8, 19])
def test_batched_cholesky_solves_and_inverts(system_count, should_pad, order):
    rng = np.random.default_rng(0)
    vectors, right_hand_sides, diagonal = rng.random((3, system_count, 5))
    matrices = vectors[:, :, None] * vectors[:, None] + diagonal[:, None] * np.eye(5)
    packed = np.asarray(pack_outer_products(vectors, should_pad), order=order)
    factorisation = BatchedCholesky(packed, np.asarray(diagonal, order=order))
    solutions = factorisation.solve(np.asarray(right_hand_sides, order=order))
    np.testing.assert_allclose(np.einsum("ijk,ik->ij", matrices, solutions), right_hand_sides)
    inverses = factorisation.compute_inverse()[:, get_packed_indices(5)]
    np.testing.assert_allclose(inverses, np.linalg.inv(matrices))


def test_nuclear_norm_is_accurate_for_collinear_zero_and_badly_scaled_factors():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 30, 5))
    left[:, 1] = 2 * left[:, 0]
    right[:, 4] = 0
    left[:, 2] *= 1e-9
    right[:, 2] *= 1e9
    expected = np.linalg.norm(left @ right.T, "nuc")
    assert compute_nuclear_norm(left.T @ left, right.T @ right) == pytest.approx(expected, rel=1e-7)
