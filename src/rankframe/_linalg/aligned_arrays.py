"""NumPy arrays that are aligned and padded for float64 SIMD vectors."""

import math

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import FLOAT64_WIDTH


def count_vectors(length: int) -> int:
    """Return the number of vectors needed to hold `length` numbers."""
    return (length + FLOAT64_WIDTH - 1) // FLOAT64_WIDTH


def allocate_vectors(*shape: int) -> Array:
    """Allocate shape `(*shape, FLOAT64_WIDTH)`, with each vector aligned to one cache line."""
    size = math.prod(shape) * FLOAT64_WIDTH
    buffer = np.empty(size + FLOAT64_WIDTH)
    start = -(buffer.ctypes.data // buffer.itemsize) % FLOAT64_WIDTH
    return buffer[start : start + size].reshape(*shape, FLOAT64_WIDTH)


def allocate_padded(height: int, width: int) -> Array:
    """Allocate an aligned matrix whose width is rounded up to a multiple of `FLOAT64_WIDTH`."""
    vector_count = count_vectors(width)
    return allocate_vectors(height, vector_count).reshape(height, vector_count * FLOAT64_WIDTH)


def allocate_padded_zeros(height: int, width: int) -> Array:
    matrix = allocate_padded(height, width)
    matrix.fill(0)
    return matrix


def pad_matrix(matrix: Array) -> Array:
    """Return `matrix` aligned, with its rows zero-padded to full vectors. Copy only if needed."""
    height, width = matrix.shape
    if (
        width % FLOAT64_WIDTH == 0
        and matrix.flags.carray
        and matrix.dtype == float
        and matrix.ctypes.data % (FLOAT64_WIDTH * matrix.itemsize) == 0
    ):
        return matrix
    padded = allocate_padded_zeros(height, width)
    padded[:, :width] = matrix
    return padded


def to_simd_layout(matrix: Array) -> Array:
    """Pad `matrix`, and reshape it to `(n_rows, n_vectors, FLOAT64_WIDTH)` for `as_vectors`."""
    padded = pad_matrix(matrix)
    return padded.reshape(len(padded), padded.shape[1] // FLOAT64_WIDTH, FLOAT64_WIDTH)
