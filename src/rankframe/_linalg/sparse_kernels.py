"""Products of a matrix in compressed sparse row (CSR) format with thin dense matrices.

The cells of row i are `row_starts[i]:row_starts[i + 1]` of `columns` and `values`. Thin operands
and outputs have the shape that `aligned_arrays.to_simd_layout` returns.
"""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import as_vectors, sum_lanes
from rankframe._utils.compilation import compile_kernel


@compile_kernel
def add_sampled_product(
    row_starts: Array, columns: Array, left: Array, right: Array, out: Array
) -> None:
    """Add the entries of `left @ right.T` at the stored cells to `out` (SDDMM)."""
    left_vectors = as_vectors(left)
    right_vectors = as_vectors(right)
    vector_count = left_vectors.shape[1]
    for row in range(len(left_vectors)):
        cells = range(row_starts[row], row_starts[row + 1])
        for index in range(0, vector_count - 1, 2):
            first_vector = left_vectors[row, index]
            second_vector = left_vectors[row, index + 1]
            for cell in cells:
                column = columns[cell]
                out[cell] += sum_lanes(
                    first_vector * right_vectors[column, index]
                    + second_vector * right_vectors[column, index + 1]
                )
        if vector_count % 2:
            last_vector = left_vectors[row, -1]
            for cell in cells:
                out[cell] += sum_lanes(last_vector * right_vectors[columns[cell], -1])


@compile_kernel
def multiply_csr(
    row_starts: Array, columns: Array, values: Array, right: Array, out: Array
) -> None:
    """Write `matrix @ right` to `out`, which must contain zeros."""
    out_vectors = as_vectors(out)
    right_vectors = as_vectors(right)
    vector_count = out_vectors.shape[1]
    # Unsigned indices avoid numba's check for negative ones.
    step = np.uint64(1)
    for row in range(len(out_vectors)):
        start = row_starts[row]
        stop = row_starts[row + 1]
        paired_stop = stop - ((stop - start) & step)
        # Two vectors and two cells at a time give four independent dependency chains.
        for index in range(0, vector_count, 2):
            next_index = min(index + 1, vector_count - 1)
            even_sum = even_next_sum = odd_sum = odd_next_sum = out_vectors[row, index]
            for cell in range(start, paired_stop, step + step):
                even_column = columns[cell]
                odd_column = columns[cell + step]
                even_sum += values[cell] * right_vectors[even_column, index]
                even_next_sum += values[cell] * right_vectors[even_column, next_index]
                odd_sum += values[cell + step] * right_vectors[odd_column, index]
                odd_next_sum += values[cell + step] * right_vectors[odd_column, next_index]
            for cell in range(paired_stop, stop):
                even_sum += values[cell] * right_vectors[columns[cell], index]
                even_next_sum += values[cell] * right_vectors[columns[cell], next_index]
            out_vectors[row, index] = even_sum + odd_sum
            out_vectors[row, next_index] = even_next_sum + odd_next_sum


@compile_kernel
def multiply_csr_transposed(
    row_starts: Array, columns: Array, values: Array, left: Array, out: Array
) -> None:
    """Add `matrix.T @ left` to `out`."""
    out_vectors = as_vectors(out)
    left_vectors = as_vectors(left)
    vector_count = left_vectors.shape[1]
    for row in range(len(left_vectors)):
        # Typical operands are one or two vectors wide, and then stay in registers.
        first_vector = left_vectors[row, 0]
        last_vector = left_vectors[row, vector_count - 1]
        for cell in range(row_starts[row], row_starts[row + 1]):
            column = columns[cell]
            value = values[cell]
            out_vectors[column, 0] += value * first_vector
            if vector_count > 1:
                for index in range(1, vector_count - 1):
                    out_vectors[column, index] += value * left_vectors[row, index]
                out_vectors[column, vector_count - 1] += value * last_vector


@compile_kernel
def add_lower_gram(row_starts: Array, columns: Array, values: Array, out: Array) -> None:
    """Add one triangle of `matrix.T @ matrix` to `out`.

    The product of two cells of a row is added at (later cell's column, earlier cell's column),
    which is in the lower triangle if the columns of each row are sorted.
    """
    for row in range(len(row_starts) - 1):
        for cell in range(row_starts[row], row_starts[row + 1]):
            value = values[cell]
            out_row = out[columns[cell]]
            for earlier_cell in range(row_starts[row], cell + 1):
                out_row[columns[earlier_cell]] += value * values[earlier_cell]
