"""Batched Cholesky solves, conjugate gradients, and matrix factorisations from Gram matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import lapack

from rankframe._linalg import batch_kernels
from rankframe._linalg.aligned_arrays import allocate_padded, allocate_vectors, count_vectors
from rankframe._linalg.arrays import Array, divide_or_default

# Conjugate gradients stop once the squared preconditioned residual falls by this factor.
CONJUGATE_GRADIENT_TOLERANCE = 1e-5
# Singular values below this fraction of the largest are treated as 0.
MIN_RELATIVE_SINGULAR_VALUE = 1e-9
# Avoids dividing by the norm of a zero column.
MIN_SQUARED_NORM = 1e-300


def pack_outer_products(matrix: Array, should_pad: bool = False) -> Array:
    """Return each row's outer product with itself, as a packed lower triangle.

    For `matrix` of shape `(n, k)`, the result has shape `(n, k (k + 1) / 2)`. With `should_pad`,
    its rows are zero-padded to full SIMD vectors, so that the layouts' products need not copy it.
    """
    row_count, size = matrix.shape
    packed_size = size * (size + 1) // 2
    if should_pad:
        packed = allocate_padded(row_count, packed_size)
    else:
        packed = np.empty((row_count, packed_size))
    batch_kernels.pack_outer_products(np.ascontiguousarray(matrix), packed)
    return packed


@cache
def get_packed_indices(size: int) -> Array:
    """Return the packed index of each entry of a symmetric matrix, shape `(size, size)`."""
    indices = np.arange(size)
    rows = np.maximum.outer(indices, indices)
    columns = np.minimum.outer(indices, indices)
    return rows * (rows + 1) // 2 + columns


@cache
def get_packed_multiplicities(size: int) -> Array:
    """Return how often each packed entry occurs in its matrix, for the trace of a product."""
    return np.bincount(get_packed_indices(size).ravel()).astype(float)


def _as_batch(values: Array) -> batch_kernels.Batch:
    """Return `values` or its transpose, whichever is C-contiguous without reordering memory."""
    row_stride, column_stride = values.strides
    is_transposed = row_stride < column_stride
    return np.ascontiguousarray(values.T if is_transposed else values), is_transposed


class BatchedCholesky:
    """The Cholesky factors C of many small matrices C C' = packed + diag(diagonal).

    Where a pivot is lost to rounding, that coordinate is 0 in solutions and in the inverse.

    Args:
        packed: Packed lower triangles, shape `(n_systems, size (size + 1) / 2)`, or padded.
        diagonal: What to add to their diagonals, shape `(n_systems, size)`.
    """

    def __init__(self, packed: Array, diagonal: Array) -> None:
        self._system_count, self._size = diagonal.shape
        self._factors = allocate_vectors(count_vectors(self._system_count), packed.shape[1])
        workspace = allocate_vectors(self._size)
        # `diagonal` may be a read-only broadcast, for which the kernel would be compiled again.
        diagonal_batch = _as_batch(np.array(diagonal))
        batch_kernels.cholesky(_as_batch(packed), diagonal_batch, workspace, self._factors)

    def solve(
        self, right_hand_sides: Array, *, forward: bool = True, backward: bool = True
    ) -> Array:
        """Multiply each row by the inverse of C if `forward`, then by that of C' if `backward`."""
        solutions = np.array(right_hand_sides, dtype=float)
        workspace = allocate_vectors(self._size)
        batch_kernels.solve_triangular(
            self._factors, _as_batch(solutions), workspace, forward, backward
        )
        return solutions

    def compute_inverse(self) -> Array:
        """Return the packed inverse of each C C', in the shape of `packed`."""
        packed_size = self._factors.shape[1]
        inverses = np.empty((self._system_count, packed_size))
        batch_kernels.invert_from_cholesky(
            self._factors, allocate_vectors(self._size**2), allocate_vectors(packed_size), inverses
        )
        return inverses


def _compute_row_inner_products(left: Array, right: Array) -> Array:
    return np.einsum("ik,ik->i", left, right)[:, None]


def solve_conjugate_gradient(
    multiply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    right_hand_side: Array,
    max_iterations: int,
    *,
    is_batched: bool,
) -> Array:
    """Solve A x = `right_hand_side` approximately, by preconditioned conjugate gradients from 0.

    Args:
        multiply: Applies the positive semidefinite matrix A.
        precondition: Applies an approximate inverse of A.
        right_hand_side: An array of the shape of x.
        max_iterations: The maximum number of calls to `multiply`.
        is_batched: Whether each row is an independent system, with a separate step length.
    """
    inner_product: Callable[..., Array] = _compute_row_inner_products if is_batched else np.vdot
    solution = np.zeros_like(right_hand_side)
    residual = right_hand_side.copy()
    direction = precondition(residual)
    squared_norm = inner_product(residual, direction)
    tolerance = CONJUGATE_GRADIENT_TOLERANCE * squared_norm.sum()
    for iteration in range(max_iterations):
        product = multiply(direction)
        step_length = divide_or_default(squared_norm, inner_product(direction, product))
        solution += step_length * direction
        if iteration == max_iterations - 1:
            break
        residual -= step_length * product
        preconditioned_residual = precondition(residual)
        previous_squared_norm = squared_norm
        squared_norm = inner_product(residual, preconditioned_residual)
        if squared_norm.sum() <= tolerance:
            break
        momentum = divide_or_default(squared_norm, previous_squared_norm)
        direction = preconditioned_residual + momentum * direction
    return solution


def compute_covariance_root(covariances: Array) -> Array:
    """Return R such that R R' is the nearest positive semidefinite matrix to each covariance."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[..., None, :]


def compute_gram_root(gram: Array) -> Array:
    """Return R such that R'R = `gram`, by pivoted Cholesky factorisation.

    `gram` is first scaled to a unit diagonal, so R is accurate even if the column norms differ by
    many orders of magnitude.
    """
    column_norms = np.sqrt(np.maximum(gram.diagonal(), MIN_SQUARED_NORM))
    factor, pivots, rank, _ = lapack.dpstrf(gram / column_norms / column_norms[:, None])
    # LAPACK writes only the first `rank` rows of the upper triangle, and numbers pivots from 1.
    indices = np.arange(len(gram))
    is_written = (indices[:, None] <= indices) & (indices[:, None] < rank)
    root = np.empty_like(gram)
    root[:, pivots - 1] = factor * is_written
    return root * column_norms


def compute_nuclear_norm(left_gram: Array, right_gram: Array) -> float:
    """Return the nuclear norm of U V', from `left_gram` = U'U and `right_gram` = V'V."""
    core = compute_gram_root(left_gram) @ compute_gram_root(right_gram).T
    return float(np.linalg.svdvals(core).sum())


@dataclass(frozen=True)
class BalancingTransform:
    """The change of basis that balances the factors of U V'.

    `U @ left` and `V @ right` have the same product U V', and both have the Gram matrix
    `diag(singular_values)`.
    """

    left: Array
    right: Array
    singular_values: Array


def compute_balancing_transform(left_gram: Array, right_gram: Array) -> BalancingTransform:
    """Balance U V' from U'U and V'V, and drop its components with negligible singular values."""
    left_root = compute_gram_root(left_gram)
    right_root = compute_gram_root(right_gram)
    left_vectors, singular_values, right_vectors = np.linalg.svd(left_root @ right_root.T)
    is_kept = singular_values > MIN_RELATIVE_SINGULAR_VALUE * singular_values.max(initial=0)
    scales = np.sqrt(singular_values[is_kept])
    return BalancingTransform(
        left=right_root.T @ right_vectors[is_kept].T / scales,
        right=left_root.T @ left_vectors[:, is_kept] / scales,
        singular_values=singular_values[is_kept],
    )
