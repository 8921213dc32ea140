"""Block coordinate descent for a sparse quadratic plus a weighted group lasso penalty."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._utils.compilation import compile_kernel

MAX_NEWTON_ITERATIONS = 50
NEWTON_TOLERANCE = 1e-12


@compile_kernel
def _solve_group_norm(scores: Array, diagonal: Array, weights: Array) -> float:
    """Return r = |w * x| at the x that minimises sum(d * x^2 / 2 - scores * x) + |w * x|.

    Here d is `diagonal` and w is `weights`. Unless it is 0, r solves the secular equation
    |scores / (d * r / w + w)| = 1. Newton's method on the reciprocal norm converges from below.
    """
    group_norm = 0.0
    for _ in range(MAX_NEWTON_ITERATIONS):
        squared_norm = 0.0
        slope = 0.0
        for index in range(len(scores)):
            denominator = diagonal[index] / weights[index] * group_norm + weights[index]
            squared_term = (scores[index] / denominator) ** 2
            squared_norm += squared_term
            slope += squared_term * diagonal[index] / weights[index] / denominator
        if squared_norm <= 1 + NEWTON_TOLERANCE:
            break
        group_norm += (squared_norm**1.5 - squared_norm) / slope
    return group_norm


@compile_kernel
def run_block_coordinate_descent(
    hessian_row_starts: Array,
    hessian_columns: Array,
    hessian_values: Array,
    diagonal: Array,
    l1: Array,
    group_edges: Array,
    point: Array,
    gradient: Array,
    tolerance: float,
    max_sweeps: int,
) -> None:
    """Minimise a quadratic plus the sum over groups of |l1 * point|, in place.

    Args:
        hessian_row_starts: The `indptr` of the Hessian in CSR format.
        hessian_columns: Its `indices`.
        hessian_values: Its `data`.
        diagonal: A diagonal matrix that majorises the Hessian within each group.
        l1: The penalty weight of each coordinate.
        group_edges: Group g is `group_edges[g]:group_edges[g + 1]`. A group of one coordinate has
            the lasso penalty.
        point: The starting point, overwritten by the solution.
        gradient: The quadratic's gradient at `point`, which is updated with it.
        tolerance: Stop when a sweep's sum of `diagonal * step^2` is at most this.
        max_sweeps: The maximum number of passes over the groups.
    """
    scores = np.empty(len(point))
    for _ in range(max_sweeps):
        progress = 0.0
        for group in range(len(group_edges) - 1):
            start = group_edges[group]
            stop = group_edges[group + 1]
            for index in range(start, stop):
                scores[index] = diagonal[index] * point[index] - gradient[index]
            has_group_penalty = stop > start + 1 and l1[start] > 0
            norm = 0.0
            if has_group_penalty:
                norm = _solve_group_norm(scores[start:stop], diagonal[start:stop], l1[start:stop])
            for index in range(start, stop):
                score = scores[index]
                if not has_group_penalty:
                    soft_thresholded = max(score - l1[index], 0.0) + min(score + l1[index], 0.0)
                    new_value = soft_thresholded / diagonal[index]
                elif norm != 0.0:
                    new_value = score / (diagonal[index] + l1[index] ** 2 / norm)
                else:
                    new_value = 0.0
                step = new_value - point[index]
                if step != 0.0:
                    point[index] = new_value
                    progress += diagonal[index] * step * step
                    for entry in range(hessian_row_starts[index], hessian_row_starts[index + 1]):
                        gradient[hessian_columns[entry]] += step * hessian_values[entry]
        if progress <= tolerance:
            return
