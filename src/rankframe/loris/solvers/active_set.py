"""An active-set method for a convex quadratic plus a lasso or group lasso penalty.

Coordinate descent identifies the non-zero variables. Newton steps on those then cover the
ill-conditioned directions along which it converges slowly, so collinear variables do no harm.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.loris.objective.coordinate_descent import run_block_coordinate_descent
from rankframe.loris.objective.penalties import DAMPING, compute_group_norms

type Hessian = Array | sparse.sparray

MAX_ITERATIONS = 40
# The iteration stops once it adds less than this fraction to the total decrease.
RELATIVE_TOL = 1e-6
# The same two limits for the coordinate descent within each iteration.
MAX_COORDINATE_SWEEPS = 50
COORDINATE_RELATIVE_TOL = 1e-9
# This fraction of the diagonal is added to the Hessian, which collinear variables make singular.
RELATIVE_DAMPING = 1e-11


def add_diagonal(matrix: Hessian, diagonal: Array) -> Hessian:
    if sparse.issparse(matrix):
        return matrix + sparse.diags_array(diagonal)
    return matrix + np.diag(diagonal)


def minimize_quadratic(
    hessian: Hessian, gradient: Array, l1_weights: Array, groups: Array, start: Array
) -> tuple[Array, float]:
    """Minimise g'd + d'Hd / 2 + the sum of the group norms of `l1_weights` * (`start` + d).

    `groups` holds each variable's group index, and the variables of a group are consecutive.

    Returns:
        The minimiser `start` + d, and the decrease of the objective from `start`.
    """
    hessian = add_diagonal(hessian, RELATIVE_DAMPING * np.abs(hessian.diagonal()) + DAMPING)
    quadratic = _PenalisedQuadratic(hessian, gradient, l1_weights, groups, start)
    if not l1_weights.any():
        point = start - _solve_submatrix(hessian, np.arange(len(start)), gradient)
        return point, -quadratic.evaluate_objective(point)
    return quadratic.run_active_set_method()


class _PenalisedQuadratic:
    """The problem of `minimize_quadratic`. Its objective is 0 at `start`."""

    def __init__(
        self, hessian: Hessian, gradient: Array, l1_weights: Array, groups: Array, start: Array
    ) -> None:
        self._hessian = hessian
        self._start_gradient = gradient
        self._l1_weights = l1_weights
        self._groups = groups
        self._start = start
        self._start_penalties = compute_group_norms(l1_weights * start, groups)
        self._group_bounds = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
        self._group_sizes = np.diff(self._group_bounds)
        self._is_singleton = np.repeat(self._group_sizes == 1, self._group_sizes)

    def evaluate_objective(self, point: Array) -> float:
        step = point - self._start
        penalties = compute_group_norms(self._l1_weights * point, self._groups)
        quadratic_change = step @ (self._start_gradient + self._hessian @ step / 2)
        return quadratic_change + (penalties - self._start_penalties).sum()

    def run_active_set_method(self) -> tuple[Array, float]:
        csr_hessian = sparse.csr_array(self._hessian)
        row_pointers = csr_hessian.indptr.astype(np.int64)
        column_indices = csr_hessian.indices.astype(np.int64)
        curvature_bounds = self._bound_group_curvatures(csr_hessian)
        point = self._start.copy()
        gradient = self._compute_gradient(point)
        objective = 0.0
        for _ in range(MAX_ITERATIONS):
            # The kernel updates `point` and `gradient` in place.
            run_block_coordinate_descent(
                row_pointers,
                column_indices,
                csr_hessian.data,
                curvature_bounds,
                self._l1_weights,
                self._group_bounds,
                point,
                gradient,
                -COORDINATE_RELATIVE_TOL * objective,
                MAX_COORDINATE_SWEEPS,
            )
            step = self._compute_newton_step(point, gradient)
            point, has_sign_change = self._search_line(point, step)
            previous_objective = objective
            objective = self.evaluate_objective(point)
            gradient = self._compute_gradient(point)
            # For the lasso, a full Newton step is exact on the active set, so only the KKT
            # conditions of the zeros remain to be checked.
            is_optimal = (
                self._is_singleton.all()
                and not has_sign_change
                and np.all((point != 0) | (np.abs(gradient) <= self._l1_weights))
            )
            if is_optimal or previous_objective - objective <= -RELATIVE_TOL * objective:
                break
        return point, -objective

    def _compute_gradient(self, point: Array) -> Array:
        """Return the gradient of the quadratic, without the penalty."""
        return self._start_gradient + self._hessian @ (point - self._start)

    def _bound_group_curvatures(self, hessian: sparse.csr_array) -> Array:
        """Return a diagonal that dominates each group's block of the Hessian (Gershgorin)."""
        variable_count = len(self._start)
        row_indices = np.repeat(np.arange(variable_count), np.diff(hessian.indptr))
        is_within_group = self._groups[row_indices] == self._groups[hessian.indices]
        row_sums = np.bincount(row_indices, np.abs(hessian.data) * is_within_group, variable_count)
        return np.maximum(row_sums, DAMPING)

    def _compute_newton_step(self, point: Array, gradient: Array) -> Array:
        """Compute the Newton step in the non-zero groups and the unpenalised variables."""
        l1_weights = self._l1_weights
        norms = np.repeat(compute_group_norms(l1_weights * point, self._groups), self._group_sizes)
        active_indices = np.flatnonzero((norms > 0) | (l1_weights == 0))
        step = np.zeros_like(point)
        if len(active_indices) == 0:
            return step
        # A group's norm is majorised by the ridge penalty that is tangent to it at `point`.
        ridges = divide_or_default(l1_weights * (norms > 0), norms) * l1_weights
        hessian = self._hessian
        if not self._is_singleton.all():
            hessian = add_diagonal(hessian, ridges * ~self._is_singleton)
        active_gradient = (gradient + ridges * point)[active_indices]
        step[active_indices] = -_solve_submatrix(hessian, active_indices, active_gradient)
        return step

    def _search_line(self, point: Array, step: Array) -> tuple[Array, bool]:
        """Choose among no step, the projected full step, and the step to the first sign change.

        Returns:
            The best of those points, and whether the full step changes a lasso variable's sign.
        """
        changes_sign = (self._l1_weights > 0) & self._is_singleton & (point * (point + step) < 0)
        has_sign_change = bool(changes_sign.any())
        candidates = [point, np.where(changes_sign, 0, point + step)]
        if has_sign_change:
            lengths = np.where(changes_sign, -point / np.where(changes_sign, step, 1), np.inf)
            min_length = lengths.min()
            candidates.append(np.where(lengths == min_length, 0, point + min_length * step))
        return min(candidates, key=self.evaluate_objective), has_sign_change


def _solve_submatrix(hessian: Hessian, indices: Array, right_hand_side: Array) -> Array:
    """Solve the system of the principal submatrix of `hessian` at `indices`."""
    submatrix = hessian[indices][:, indices]
    if isinstance(submatrix, np.ndarray):
        return np.linalg.solve(submatrix, right_hand_side)
    # Eliminating the densest variables last keeps the factors of a bordered matrix sparse.
    order = np.argsort(np.diff(submatrix.indptr), kind="stable")
    factorisation = splu(
        submatrix[order][:, order].tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0
    )
    return factorisation.solve(right_hand_side[order])[np.argsort(order)]
