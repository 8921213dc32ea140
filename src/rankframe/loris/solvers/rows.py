"""Damped Newton steps for the row parameters [U, a] of one block, at fixed column parameters."""

from collections.abc import Callable
from functools import partial

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import (
    BatchedCholesky,
    pack_outer_products,
    solve_conjugate_gradient,
)
from rankframe._linalg.storage import SparseLayout
from rankframe.loris.objective.design import compute_link_values
from rankframe.loris.solvers.block_loss import BlockLoss
from rankframe.loris.solvers.problem import NEGLIGIBLE_PRIOR_WEIGHT, ColumnParameters

# The quadratic model of an exponential is unreliable beyond this root mean square change of X.
TRUST_REGION_RADIUS = 2.0
# The Newton step limit for rows without a warm start.
MAX_COLD_START_STEPS = 50
# Backtracking multiplies the length of a failed step by this factor. After the last backtrack
# the length is 0.
BACKTRACKING_FACTOR = 0.3
MAX_BACKTRACKS = 10
# A block accepts a step if the rows that worsen lose at most this fraction of what the others gain.
MAX_INCREASE_FRACTION = 0.05


def append_ones_column(matrix: Array) -> Array:
    return np.concatenate([matrix, np.ones((len(matrix), 1))], axis=1)


def predict_link_scale(block: Block, row_parameters: Array, parameters: ColumnParameters) -> Array:
    """Return the cell array of X."""
    scores = row_parameters[:, :-1]
    row_effects = row_parameters[:, -1]
    return compute_link_values(block, parameters.basis, row_effects, scores, parameters.loadings)


def apply_row_transform(row_parameters: Array, parameters: ColumnParameters) -> Array:
    """Return [U, a, 1] @ `row_transform` in column-major order, like a dense block's products."""
    transform = parameters.row_transform
    if transform is None:
        return row_parameters
    return (transform[:-1].T @ row_parameters.T + transform[-1:].T).T


def resolve_row_parameters(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> Array:
    """Return the block's current [U, a], fitting them if `row_parameters` is None."""
    if row_parameters is None:
        return RowSolver(block, None, parameters).row_parameters
    return apply_row_transform(row_parameters, parameters)


class RowSolver(BlockLoss):
    """Solves the independent problems of a block's rows, all at once.

    If `row_parameters` is None, the constructor fits them from a cold start.
    """

    def __init__(
        self, block: Block, row_parameters: Array | None, parameters: ColumnParameters
    ) -> None:
        super().__init__(block, parameters)
        if row_parameters is not None:
            self.set_row_parameters(apply_row_transform(row_parameters, parameters))
            return
        self.set_row_parameters(self._build_initial_row_parameters())
        if parameters.rank or parameters.row_penalty is not None:
            self.run_newton_steps(
                cg_steps=0,
                row_tolerance=1e-9 if parameters.rank else 1.0,
                max_steps=MAX_COLD_START_STEPS,
            )

    def _build_initial_row_parameters(self) -> Array:
        """Return zero scores and, for a single non-quadratic family, effects near the row means."""
        parameters = self.column_parameters
        likelihood = parameters.likelihood
        row_penalty = parameters.row_penalty
        layout = self.layout
        row_parameters = np.zeros((parameters.rank + 1, layout.n_rows)).T
        if row_penalty is None or len(likelihood.family_slices) > 1 or likelihood.is_quadratic:
            return row_parameters
        [(family, _)] = likelihood.family_slices
        cell_means = family.mean(predict_link_scale(self.block, row_parameters, parameters))
        weight_sums = layout.sum_by_row(self.weights)
        expected_sums = layout.sum_by_row(self.weights * cell_means)
        expected_means = divide_or_default(expected_sums, weight_sums, 0.5)
        value_sums = layout.sum_by_row(self.weights * self.block.values)
        # Pseudo-observations at the expected mean stand for the penalty.
        prior_strength = NEGLIGIBLE_PRIOR_WEIGHT + row_penalty.ridge + row_penalty.l1
        prior_values = np.minimum(expected_means, 0.5)
        prior_weights = divide_or_default(prior_values, expected_means, 1.0)
        shrunk_means = (value_sums + prior_strength * prior_values) / (
            weight_sums + prior_strength * prior_weights
        )
        row_parameters[:, -1] = family.link(shrunk_means) - family.link(expected_means)
        return row_parameters

    def compute_row_objectives(self) -> Array:
        """Return each row's loss plus its penalties, without the loss's constant."""
        parameters = self.column_parameters
        scores = self.row_parameters[:, :-1]
        objectives = self.row_losses + parameters.ridge / 2 * np.einsum("ik,ik->i", scores, scores)
        if parameters.row_penalty is not None:
            objectives += parameters.row_penalty.compute_values(self.row_parameters[:, -1])
        return objectives

    def get_variable_slice(self, effects_only: bool = False) -> slice:
        """Return the columns of [U, a] that a step may change."""
        rank = self.column_parameters.rank
        start = rank if effects_only else 0
        stop = rank if self.column_parameters.row_penalty is None else rank + 1
        return slice(start, stop)

    def linearize(self, variables: slice, *, packed: bool = True) -> tuple[Array, Array, Array]:
        """Differentiate each row's objective with respect to the `variables` of [U, a].

        Returns:
            The gradient, shape `(n_rows, n_variables)`; the loss's Hessians, as packed lower
            triangles if `packed` and otherwise as diagonals; and the penalties' diagonal curvature.
        """
        parameters = self.column_parameters
        values = self.row_parameters[:, variables]
        loadings = append_ones_column(parameters.loadings)[:, variables]
        if packed:
            products = pack_outer_products(loadings, isinstance(self.layout, SparseLayout))
        else:
            products = loadings * loadings
        loss_gradient, hessians = self.multiply_derivatives(loadings, products, by_rows=True)
        gradient = loss_gradient + parameters.ridge * values
        penalty_curvature = np.full_like(values, parameters.ridge)
        if parameters.row_penalty is not None:
            gradient[:, -1], penalty_curvature[:, -1] = parameters.row_penalty.linearize(
                values[:, -1], loss_gradient[:, -1]
            )
        return gradient, hessians, penalty_curvature

    def compute_link_variance(self) -> Array:
        """Return each cell's variance of X due to its row parameters (Laplace approximation)."""
        variance = np.zeros(self.layout.shape)
        variables = self.get_variable_slice()
        if variables.stop == 0:
            return variance
        loadings = append_ones_column(self.column_parameters.loadings)[:, variables]
        _, hessians, penalty_curvature = self.linearize(variables)
        cholesky = BatchedCholesky(hessians, penalty_curvature)
        for unit_vector in np.eye(loadings.shape[1]):
            unit_vectors = np.tile(unit_vector, (self.layout.n_rows, 1))
            covariance_root = cholesky.solve(unit_vectors, forward=False)
            variance += self.layout.multiply_factors(covariance_root, loadings) ** 2
        return variance

    def compute_leverages(self) -> Array:
        """Return each cell's leverage: the diagonal of the hat matrix of its row's regression."""
        return self.terms.curvature * self.compute_link_variance()

    def run_newton_steps(
        self, *, cg_steps: int, row_tolerance: float, max_steps: int, effects_only: bool = False
    ) -> None:
        """Take Newton steps until the estimated suboptimality per row is below `row_tolerance`.

        `cg_steps` is as in `PassConfig`. With `effects_only`, the scores U stay fixed.
        """
        parameters = self.column_parameters
        variables = self.get_variable_slice(effects_only)
        if variables.start == variables.stop:
            return
        has_l1 = parameters.row_penalty is not None and parameters.row_penalty.l1
        if parameters.likelihood.is_quadratic and not has_l1:
            step, _ = self._compute_newton_step(variables, cg_steps)
            self.set_row_parameters(self._apply_step(self.row_parameters, variables, step))
            return
        objectives = self.compute_row_objectives()
        rounding_error = 1e-14 * np.abs(objectives).sum()
        # step' metric step is the mean square change of X in the non-quadratic columns.
        is_nonquadratic = parameters.likelihood.is_nonquadratic_column
        loadings = append_ones_column(parameters.loadings)[is_nonquadratic, variables]
        metric = loadings.T @ loadings / max(len(loadings), 1)
        for _ in range(max_steps):
            step, predicted_decreases = self._compute_newton_step(variables, cg_steps)
            link_changes = np.sqrt(np.abs(np.einsum("ki,ik->i", metric @ step.T, step)))
            lengths = 1 / np.maximum(1, link_changes / TRUST_REGION_RADIUS)
            objectives, decreases = self._backtrack(
                variables, step, lengths, objectives, rounding_error
            )
            # The quadratic model's error is of third order in the step, and the remaining
            # suboptimality of fourth order.
            squared_errors = (decreases - predicted_decreases) ** 2
            suboptimality = np.minimum(
                2.25 * divide_or_default(squared_errors, predicted_decreases), predicted_decreases
            )
            if suboptimality.sum() <= row_tolerance * len(suboptimality) + rounding_error:
                return

    def _backtrack(
        self,
        variables: slice,
        step: Array,
        lengths: Array,
        previous_objectives: Array,
        rounding_error: float,
    ) -> tuple[Array, Array]:
        """Take `step`, shortening `lengths` in place for the rows whose objective increases.

        Returns:
            The new objective of each row, and its decrease.
        """
        start = self.row_parameters
        for attempt in range(MAX_BACKTRACKS + 2):
            self.set_row_parameters(self._apply_step(start, variables, lengths[:, None] * step))
            objectives = self.compute_row_objectives()
            decreases = previous_objectives - objectives
            # The negated comparison also catches NaN.
            is_worse = ~(decreases >= 0)
            allowed_increase = MAX_INCREASE_FRACTION * decreases[~is_worse].sum() + rounding_error
            if -decreases[is_worse].sum() <= allowed_increase:
                break
            lengths[is_worse] *= BACKTRACKING_FACTOR if attempt < MAX_BACKTRACKS else 0
        return objectives, decreases

    def _compute_newton_step(self, variables: slice, cg_steps: int) -> tuple[Array, Array]:
        """Return each row's Newton step and the decrease that the quadratic model predicts."""
        gradient, hessians, penalty_curvature = self.linearize(variables, packed=not cg_steps)
        if cg_steps:
            solve = self._build_cg_solver(variables, hessians, penalty_curvature, cg_steps)
        else:
            solve = BatchedCholesky(hessians, penalty_curvature).solve
        row_penalty = self.column_parameters.row_penalty
        if row_penalty is not None and row_penalty.l1:
            step = row_penalty.compute_orthant_step(self.row_parameters[:, -1], gradient, solve)
        else:
            step = solve(-gradient)
        return step, -np.einsum("ik,ik->i", step, gradient) / 2

    def _build_cg_solver(
        self, variables: slice, hessian_diagonals: Array, penalty_curvature: Array, cg_steps: int
    ) -> Callable[[Array], Array]:
        """Build a Jacobi-preconditioned conjugate gradient solver of the rows' Newton systems."""
        layout = self.layout
        curvature = self.terms.curvature
        loadings = append_ones_column(self.column_parameters.loadings)[:, variables]
        preconditioner = hessian_diagonals + penalty_curvature
        # An effect held at zero has infinite curvature, and inf * 0 would be NaN.
        finite_penalty_curvature = np.minimum(penalty_curvature, 1e300)

        def multiply_hessians(directions: Array) -> Array:
            loss_product = layout.multiply(
                curvature * layout.multiply_factors(directions, loadings), loadings
            )
            return loss_product + finite_penalty_curvature * directions

        return partial(
            solve_conjugate_gradient,
            multiply_hessians,
            lambda residuals: residuals / preconditioner,
            max_iterations=cg_steps,
            is_batched=True,
        )

    def _apply_step(self, row_parameters: Array, variables: slice, step: Array) -> Array:
        """Return `row_parameters` + `step`, with l1-penalised effects stopping at zero."""
        updated = row_parameters.copy(order="K")
        updated[:, variables] += step
        row_penalty = self.column_parameters.row_penalty
        if row_penalty is not None and row_penalty.l1:
            updated[:, -1] = row_penalty.apply_step(row_parameters[:, -1], step[:, -1])
        return updated
