"""The largest eigenpairs of a symmetric matrix: directly, or by the block Lanczos method."""

import numpy as np
from scipy.linalg import eigh

from rankframe._linalg.arrays import Array

# Above this size, only the requested eigenpairs are computed.
MAX_FULL_EIGH_SIZE = 64
MAX_LANCZOS_STEPS = 60


def compute_top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` largest eigenvalues in descending order, and their eigenvectors.

    Only the lower triangle of `matrix` is read.
    """
    size = len(matrix)
    if size <= MAX_FULL_EIGH_SIZE or count == 0:
        values, vectors = np.linalg.eigh(matrix)
    else:
        values, vectors = eigh(matrix, subset_by_index=(max(size - count, 0), size - 1))
    return values[::-1][:count], vectors[:, ::-1][:, :count]


class BlockLanczos:
    """Block Lanczos with full reorthogonalisation, in the complement of a deflated subspace.

    The caller multiplies by the matrix A: each step is `update_ritz_pairs(A @ extend_basis())`.

    Args:
        deflated_basis: An orthonormal basis to exclude, shape `(size, deflated_count)`.
        start: The initial block, shape `(size, block_size)`.
    """

    def __init__(self, deflated_basis: Array, start: Array) -> None:
        size, self._deflated_count = deflated_basis.shape
        self._block_size = start.shape[1]
        self.max_steps = min(MAX_LANCZOS_STEPS, (size - self._deflated_count) // self._block_size)
        capacity = self.max_steps * self._block_size
        # The vectors are rows, so that the memory of the unused ones is never touched.
        self._basis = np.empty((self._deflated_count + capacity, size))
        self._basis[: self._deflated_count] = deflated_basis.T
        self._vector_count = self._deflated_count
        self._tridiagonal = np.zeros((capacity, capacity))
        self._residual = np.linalg.qr(self._orthogonalize_block(start)).Q

    def extend_basis(self) -> Array:
        """Append the next orthonormal block to the basis, and return it."""
        block = np.linalg.qr(self._orthogonalize_block(self._residual)).Q
        self._basis[self._vector_count : self._vector_count + self._block_size] = block.T
        self._vector_count += self._block_size
        return block

    def update_ritz_pairs(self, image: Array, count: int) -> tuple[Array, float]:
        """Update the Ritz pairs from `image`, which is A times the last block.

        Returns:
            The `count` largest Ritz values, and the residual norm of the largest.
        """
        block_size = self._block_size
        dimension = self._vector_count - self._deflated_count
        # Up to rounding error, `image` lies in the span of the last two blocks and the next one.
        first = max(dimension - 2 * block_size, 0)
        recent_vectors = self._basis[self._deflated_count + first : self._vector_count]
        last_block = slice(dimension - block_size, dimension)
        self._tridiagonal[last_block, first:dimension] = (recent_vectors @ image).T
        self._residual, coupling = np.linalg.qr(self._orthogonalize_block(image, first))
        ritz_values, self._ritz_coordinates = compute_top_eigenpairs(
            self._tridiagonal[:dimension, :dimension], count
        )
        residual_norm = np.linalg.norm(coupling @ self._ritz_coordinates[-block_size:, 0])
        return ritz_values, float(residual_norm)

    def compute_ritz_vectors(self) -> Array:
        return self._basis[self._deflated_count : self._vector_count].T @ self._ritz_coordinates

    def _orthogonalize_block(self, block: Array, first: int = 0) -> Array:
        """Project out the deflated subspace, and the Lanczos vectors from index `first` on."""
        deflated_vectors = self._basis[: self._deflated_count]
        lanczos_vectors = self._basis[self._deflated_count + first : self._vector_count]
        for vectors in (deflated_vectors, lanczos_vectors):
            block = block - (block.T @ vectors.T @ vectors).T
        return block
