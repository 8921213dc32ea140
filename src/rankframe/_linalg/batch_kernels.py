"""Cholesky factorisation, solves and inverses of many small matrices, one in each SIMD lane.

A *tile* is `FLOAT64_WIDTH` consecutive systems. Symmetric and triangular matrices are *packed*:
entry (i, j) of the lower triangle has the index i (i + 1) / 2 + j.

Factors have shape `(n_tiles, n_packed_entries, FLOAT64_WIDTH)`, and store the reciprocal of each
diagonal entry. A workspace holds one tile, and has shape `(n_entries, FLOAT64_WIDTH)`.
"""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import (
    FLOAT64_WIDTH,
    Vector,
    as_vectors,
    is_greater,
    load,
    make_zero_vector,
    maximum,
    sqrt,
    store,
)
from rankframe._utils.compilation import compile_inline, compile_nonallocating_kernel

# A pivot below this fraction of its diagonal entry is rounding error.
MIN_RELATIVE_PIVOT = 1e-14
# Keeps the square root of such a pivot positive.
MIN_PIVOT = 1e-300

type Batch = tuple[Array, bool]
"""`(values, is_transposed)`. The shape of `values` is `(n_systems, n_entries)`, or its reverse."""


@compile_nonallocating_kernel
def pack_outer_products(matrix: Array, out: Array) -> None:
    """Write each row's packed outer product with itself to `out`, and zero any padding."""
    for row_index in range(matrix.shape[0]):
        row = matrix[row_index]
        start = 0
        for i in range(matrix.shape[1]):
            packed_row = out[row_index, start : start + i + 1]
            for j in range(i + 1):
                packed_row[j] = row[i] * row[j]
            start += i + 1
        for padding_index in range(start, out.shape[1]):
            out[row_index, padding_index] = 0


@compile_inline
def _load_tile(batch: Batch, tile: int, out: Array) -> None:
    """Copy one tile to `out`. In an incomplete tile, the unused lanes repeat the last system."""
    values, is_transposed = batch
    system_count, entry_count = values.shape[::-1] if is_transposed else values.shape
    first_system = tile * FLOAT64_WIDTH
    if is_transposed and first_system + FLOAT64_WIDTH <= system_count:
        for entry in range(entry_count):
            store(out, entry, 0, load(values, entry, first_system, make_zero_vector(FLOAT64_WIDTH)))
        return
    for lane in range(FLOAT64_WIDTH):
        system = min(first_system + lane, system_count - 1)
        for entry in range(entry_count):
            out[entry, lane] = values[entry, system] if is_transposed else values[system, entry]


@compile_inline
def _store_tile(workspace: Array, tile: int, batch: Batch) -> None:
    """Copy `workspace` to one tile of `batch`, without the unused lanes."""
    values, is_transposed = batch
    system_count, entry_count = values.shape[::-1] if is_transposed else values.shape
    first_system = tile * FLOAT64_WIDTH
    if is_transposed and first_system + FLOAT64_WIDTH <= system_count:
        for entry in range(entry_count):
            vector = load(workspace, entry, 0, make_zero_vector(FLOAT64_WIDTH))
            store(values, entry, first_system, vector)
        return
    for system in range(first_system, min(first_system + FLOAT64_WIDTH, system_count)):
        for entry in range(entry_count):
            index = (entry, system) if is_transposed else (system, entry)
            values[index] = workspace[entry, system - first_system]


@compile_inline
def _subtract_dot(
    minuend: Vector, left: Array, left_start: int, right: Array, right_start: int, length: int
) -> Vector:
    """Return `minuend - left[left_start:][:length] @ right[right_start:][:length]`."""
    # Unsigned indices avoid numba's check for negative ones.
    left_index = np.uint64(left_start)
    right_index = np.uint64(right_start)
    step = np.uint64(1)
    # Two accumulators halve the dependency chain.
    even_sum = minuend
    # This is 0 in every lane, whereas `minuend * 0` would be NaN for an infinite `minuend`.
    odd_sum = is_greater(minuend, minuend)
    for _ in range(length // 2):
        even_sum -= left[left_index] * right[right_index]
        odd_sum -= left[left_index + step] * right[right_index + step]
        left_index = left_index + step + step
        right_index = right_index + step + step
    if length % 2:
        even_sum -= left[left_index] * right[right_index]
    return even_sum + odd_sum


@compile_nonallocating_kernel
def cholesky(packed: Batch, diagonal: Batch, workspace: Array, out: Array) -> None:
    """Factorise each `packed + diag(diagonal)` as C C', row by row (Cholesky-Banachiewicz).

    The reciprocal of a pivot that is lost to rounding is stored as 0, so that solves return 0 in
    that coordinate.
    """
    added_diagonal = as_vectors(workspace)
    for tile in range(len(out)):
        _load_tile(packed, tile, out[tile])
        _load_tile(diagonal, tile, workspace)
        factor = as_vectors(out[tile])
        i_start = 0
        for i in range(len(workspace)):
            j_start = 0
            for j in range(i):
                entry = _subtract_dot(factor[i_start + j], factor, i_start, factor, j_start, j)
                factor[i_start + j] = entry * factor[j_start + j]
                j_start += j + 1
            diagonal_entry = factor[i_start + i]
            pivot = _subtract_dot(diagonal_entry, factor, i_start, factor, i_start, i)
            pivot += added_diagonal[i]
            is_reliable = is_greater(pivot, MIN_RELATIVE_PIVOT * diagonal_entry)
            factor[i_start + i] = is_reliable / sqrt(maximum(pivot, MIN_PIVOT))
            i_start += i + 1


@compile_nonallocating_kernel
def solve_triangular(
    factors: Array, right_hand_sides: Batch, workspace: Array, forward: bool, backward: bool
) -> None:
    """Overwrite `right_hand_sides` by forward substitution with C, then backward with C'."""
    size = len(workspace)
    solution = as_vectors(workspace)
    for tile in range(len(factors)):
        factor = as_vectors(factors[tile])
        _load_tile(right_hand_sides, tile, workspace)
        if forward:
            for i in range(size):
                i_start = i * (i + 1) // 2
                residual = _subtract_dot(solution[i], factor, i_start, solution, 0, i)
                solution[i] = residual * factor[i_start + i]
        if backward:
            for i in range(size - 1, -1, -1):
                i_start = i * (i + 1) // 2
                coordinate = solution[i] * factor[i_start + i]
                solution[i] = coordinate
                for j in range(i):
                    solution[j] -= factor[i_start + j] * coordinate
        _store_tile(workspace, tile, right_hand_sides)


@compile_nonallocating_kernel
def invert_from_cholesky(
    factors: Array, square_workspace: Array, packed_workspace: Array, out: Array
) -> None:
    """Write the packed inverse of each C C' to a row of `out`, by Takahashi's equations.

    The inverse is built in `square_workspace`, which has size^2 entries, from its last column to
    its first.
    """
    size = int(np.sqrt(len(square_workspace)))
    inverse = as_vectors(square_workspace)
    packed = as_vectors(packed_workspace)
    # Until the inverse is complete, the same memory holds a contiguous copy of one column of C.
    column = packed
    for tile in range(len(factors)):
        factor = as_vectors(factors[tile])
        for j in range(size - 1, -1, -1):
            reciprocal = factor[j * (j + 3) // 2]
            zero = reciprocal * 0
            below_count = size - j - 1
            for i in range(j + 1, size):
                column[i] = factor[i * (i + 1) // 2 + j]
            for i in range(j + 1, size):
                entry = _subtract_dot(zero, inverse, i * size + j + 1, column, j + 1, below_count)
                inverse[i * size + j] = inverse[j * size + i] = entry * reciprocal
            diagonal = j * size + j
            entry = _subtract_dot(reciprocal, inverse, diagonal + 1, column, j + 1, below_count)
            inverse[diagonal] = entry * reciprocal
        for i in range(size):
            for j in range(i + 1):
                packed[i * (i + 1) // 2 + j] = inverse[i * size + j]
        _store_tile(packed_workspace, tile, (out, False))
