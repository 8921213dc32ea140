"""Monotone block coordinate descent on the factored objective, with Anderson acceleration."""

from dataclasses import replace

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.anderson import AndersonAccelerator
from rankframe.loris.solvers.column_newton import compute_column_step
from rankframe.loris.solvers.effect_newton import build_l1_weights, compute_effect_step
from rankframe.loris.solvers.passes import PassConfig
from rankframe.loris.solvers.problem import Iterate, Problem, build_initial_iterate
from rankframe.loris.solvers.rebalancing import rebalance_iterate
from rankframe.loris.solvers.state import SolverState, Step, evaluate_iterate

# Up to this many columns, G'G costs less than the Hessians, so every pass computes it.
MAX_GRAM_COLUMNS = 64
# Hessians cost rank^2 operations per cell, so conjugate gradients replace them above this rank.
MAX_CHOLESKY_RANK = 12
# Conjugate gradients converge slowly on counts, whose curvature spans orders of magnitude.
MAX_CHOLESKY_RANK_FOR_COUNTS = 48
# Two conjugate gradient steps usually suffice. A slowly converging fit needs more accurate Newton
# steps, so it gets two more after every CG_INCREASE_INTERVAL sweeps.
MIN_CG_STEPS = 2
MAX_CG_STEPS = 12
CG_INCREASE_INTERVAL = 8
# The rows are solved to this fraction of the last sweep's decrease.
ROW_TOLERANCE_FRACTION = 0.02
# The step lengths that backtracking tries after the full step has failed.
BACKTRACKING_LENGTHS = tuple(0.7 * 0.3**attempt for attempt in range(12))
MAX_EFFECT_SWEEPS = 100


class AlternatingDescent:
    """Alternates Newton steps for the rows with steps for the columns and the effects.

    With `effects_only`, the interaction stays fixed.

    Attributes:
        state: The current iterate and its sums.
        last_decrease: The decrease of the factored objective in the last sweep. It sets the
            tolerance of the rows in the next one.
    """

    def __init__(
        self, problem: Problem, penalty: Penalty, start: Iterate, *, effects_only: bool
    ) -> None:
        self.problem = problem
        self.penalty = penalty
        self.effects_only = effects_only
        self.last_decrease = np.inf
        self._sweep_count = 0
        self._effect_step: Step | None = None
        self._anderson = AndersonAccelerator(
            build_l1_weights(problem, penalty), problem.design.groups
        )
        is_count_column = problem.likelihood.get_column_mask(lambda family: family.is_count)
        self._max_cholesky_rank = (
            MAX_CHOLESKY_RANK_FOR_COUNTS if is_count_column.mean() > 0.5 else MAX_CHOLESKY_RANK
        )
        # Otherwise the row step, the column step and rebalancing cover all effects.
        self._needs_joint_effect_step = (
            problem.design.n_alpha > 0
            or (penalty.rows is not None and penalty.rows.l1 > 0)
            or (penalty.columns is not None and penalty.columns.l1 > 0)
            or (penalty.has_intercept and penalty.columns is None)
        )
        self.restart(start)

    def restart(self, iterate: Iterate) -> None:
        """Continue from `iterate`, without the acceleration history."""
        self._anderson.reset()
        self._set_state(self._evaluate_iterate(iterate, self.effects_only))

    def try_restart(self, iterate: Iterate) -> bool:
        """Restart from `iterate` if its objective is lower, and return whether it is."""
        candidate = self._evaluate_iterate(iterate, self.effects_only)
        is_better = candidate.objective < self.state.objective
        if is_better:
            self._anderson.reset()
            self._set_state(candidate)
        return is_better

    def get_effect_step(self) -> Step:
        """Return the full Newton step of an `effects_only` descent, cached for each state."""
        if self._effect_step is None:
            self._effect_step = compute_effect_step(self.state, 1.0)
        return self._effect_step

    def run_sweep(self) -> bool:
        """Try the extrapolated step, the full step, then shorter ones. False if all fail."""
        self._sweep_count += 1
        step, rotation = self._propose_step(1.0)
        extrapolated = self._anderson.extrapolate(self.state.iterate, step, rotation)
        if extrapolated is not None:
            if self._try_iterate(extrapolated):
                return True
            self._anderson.reset()
        if self._try_iterate(step.iterate):
            return True
        self._anderson.reset()
        self.last_decrease = 0.0
        for length in BACKTRACKING_LENGTHS:
            step, _ = self._propose_step(length)
            if self._try_iterate(step.iterate):
                return True
        return False

    def _try_iterate(self, iterate: Iterate) -> bool:
        """Accept `iterate` unless it increases the factored objective beyond rounding error."""
        if not np.isfinite(iterate.effects.sum() + iterate.loadings.sum()):
            return False
        objective = self.state.factored_objective
        rounding_error = 1e-13 * objective + 1e-5 * self.problem.totals.loss_resolution
        candidate = self._evaluate_iterate(iterate, self.effects_only)
        is_accepted = candidate.factored_objective <= objective + rounding_error
        if is_accepted:
            self._set_state(candidate)
            self.last_decrease = max(objective - candidate.factored_objective, 0.0)
        return is_accepted

    def _set_state(self, state: SolverState) -> None:
        self.state = state
        self._effect_step = None

    def _propose_step(self, length: float) -> tuple[Step, Array]:
        """Return the rebalanced step of this `length`, and the rotation applied to its loadings."""
        state = self.state
        if self.effects_only:
            step = self.get_effect_step() if length == 1 else compute_effect_step(state, length)
        else:
            step = compute_column_step(state, length)
            if self._needs_joint_effect_step:
                state = self._evaluate_iterate(step.iterate, effects_only=True)
                effect_step = compute_effect_step(state, length)
                step = replace(effect_step, loading_curvature=step.loading_curvature)
        iterate, rotation = rebalance_iterate(
            state,
            step.iterate,
            effects_only=self.effects_only,
            is_joint_step=self.effects_only or self._needs_joint_effect_step,
        )
        return replace(step, iterate=iterate), rotation

    def _evaluate_iterate(self, iterate: Iterate, effects_only: bool) -> SolverState:
        problem = self.problem
        is_intermediate_pass = effects_only != self.effects_only
        config = PassConfig(
            row_tolerance=min(ROW_TOLERANCE_FRACTION * self.last_decrease / problem.n_rows, 1e300),
            cg_steps=self._choose_cg_steps(iterate.rank),
            has_column_effects=self.penalty.columns is not None and not effects_only,
            design=problem.design if effects_only else None,
            should_compute_gram=(
                problem.n_columns <= MAX_GRAM_COLUMNS
                and np.isfinite(self.penalty.interaction)
                and not is_intermediate_pass
            ),
        )
        return evaluate_iterate(problem, self.penalty, iterate, config)

    def _choose_cg_steps(self, rank: int) -> int:
        """Return the number of conjugate gradient steps, or 0 to factorise the Hessians."""
        increase_count = self._sweep_count // CG_INCREASE_INTERVAL
        cg_steps = min(MIN_CG_STEPS + 2 * increase_count, MAX_CG_STEPS)
        # Many steps cost as much as a Hessian, unless a row has too few cells to amortise its
        # factorisation.
        cells_per_row = self.problem.totals.cell_count / self.problem.n_rows
        break_even_rank = min(
            MAX_CHOLESKY_RANK * cg_steps // 2, 1.5 * cells_per_row, MAX_CHOLESKY_RANK_FOR_COUNTS
        )
        return 0 if rank <= max(self._max_cholesky_rank, break_even_rank) else cg_steps


def optimize_effects(
    problem: Problem, penalty: Penalty, start: Iterate | None, tol: float
) -> tuple[SolverState, float]:
    """Minimise over the effects, at the interaction of `start` or else without one.

    Returns:
        The final state, and the relative decrease that one more Newton step predicts. That is at
        most `tol` on convergence.
    """
    if start is None:
        start = build_initial_iterate(problem, penalty)
    descent = AlternatingDescent(problem, penalty, start, effects_only=True)
    for _ in range(MAX_EFFECT_SWEEPS):
        predicted_decrease = descent.get_effect_step().predicted_decrease
        if predicted_decrease <= tol * descent.state.objective_scale:
            break
        # Solve the rows well within the decrease that this step predicts.
        descent.last_decrease = 0.05 * predicted_decrease
        if not descent.run_sweep():
            break
    remaining_decrease = max(descent.get_effect_step().predicted_decrease, 0.0)
    return descent.state, remaining_decrease / descent.state.objective_scale
