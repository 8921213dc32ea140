"""The default solver: alternating Newton steps on L = U V', with an adaptive rank."""

from collections.abc import Callable

import numpy as np

from rankframe._linalg.linear_systems import compute_gram_root
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.alternating_descent import AlternatingDescent, optimize_effects
from rankframe.loris.solvers.duality_gap import certify_optimality, compute_duality_gap
from rankframe.loris.solvers.gradient_spectrum import compute_gradient_spectrum
from rankframe.loris.solvers.problem import Iterate, Problem, Solution, build_initial_iterate
from rankframe.loris.solvers.rank_adaptation import RankAdapter
from rankframe.loris.solvers.state import SolverState

# A cold start first sweeps at rank 0, until the relative decrease is below WARM_UP_TOL.
MAX_WARM_UP_SWEEPS = 10
WARM_UP_TOL = 0.03
# Without an interaction, the effects are optimised to this fraction of `tol`.
EFFECTS_ONLY_TOL_FRACTION = 1e-3


def solve_newton(
    problem: Problem,
    penalty: Penalty,
    start: Iterate | None = None,
    *,
    tol: float = 1e-4,
    max_iter: int = 500,
    should_certify: bool = True,
    on_iteration: Callable[[], object] | None = None,
) -> Solution:
    """Minimise the LORIS objective to a relative duality gap of `tol`.

    With `should_certify=False`, the gap is computed without first optimising the effects. That
    saves a few passes where the fit only serves to compare penalties.
    """
    if np.isinf(penalty.interaction):
        return _solve_without_interaction(problem, penalty, start, tol, should_certify)
    descent = _start_descent(problem, penalty, start)
    rank_adapter = RankAdapter(descent, tol)
    target_gap = tol
    is_stalled = False
    history: list[float] = []
    for iteration in range(max_iter):
        state = descent.state
        history.append(state.objective)
        if on_iteration is not None:
            on_iteration()
        is_stationary = is_stalled or (
            descent.last_decrease <= tol * state.objective_scale
            and _compute_gap_at_current_rank(state) <= target_gap
        )
        is_rank_update_due = rank_adapter.advance_schedule()
        if is_rank_update_due or is_stationary:
            norm_tol = tol / 4 if is_stationary else None
            spectrum = compute_gradient_spectrum(state, rank_adapter.max_new_components, norm_tol)
            gap = compute_duality_gap(state, spectrum.operator_norm)
            if is_stationary and gap <= target_gap:
                if should_certify:
                    state, gap = certify_optimality(state, tol, spectrum.operator_norm)
                if gap <= tol:
                    return state.to_solution(gap, tol, history)
                target_gap /= 2
                descent.restart(state.iterate)
            else:
                sweep_decrease = 0 if is_stationary or iteration == 0 else descent.last_decrease
                if rank_adapter.update_components(spectrum, gap, sweep_decrease):
                    is_stalled = False
        if is_stalled:
            break
        is_stalled = not descent.run_sweep()
    state, gap = certify_optimality(descent.state, tol)
    return state.to_solution(gap, tol, history)


def _start_descent(problem: Problem, penalty: Penalty, start: Iterate | None) -> AlternatingDescent:
    if start is not None:
        return AlternatingDescent(problem, penalty, start, effects_only=False)
    start = build_initial_iterate(problem, penalty)
    descent = AlternatingDescent(problem, penalty, start, effects_only=False)
    if penalty.rows is None and penalty.columns is None and problem.design.n_alpha == 0:
        return descent
    # Without these sweeps, the first components would fit what the effects are about to explain.
    for _ in range(MAX_WARM_UP_SWEEPS):
        if not descent.run_sweep():
            break
        if descent.last_decrease < WARM_UP_TOL * descent.state.objective_scale:
            break
    return descent


def _solve_without_interaction(
    problem: Problem, penalty: Penalty, start: Iterate | None, tol: float, should_certify: bool
) -> Solution:
    state, gap = optimize_effects(problem, penalty, start, EFFECTS_ONLY_TOL_FRACTION * tol)
    if should_certify:
        state, gap = certify_optimality(state, tol)
    return state.to_solution(gap, tol, [state.objective])


def _compute_gap_at_current_rank(state: SolverState) -> float:
    """Compute the duality gap from the norm of G on the span of the current loadings.

    This needs no pass over the blocks: after a row step, G V = -interaction_penalty * U.
    """
    if state.iterate.rank == 0:
        return 0.0
    row_gram, column_gram = state.factor_grams
    row_root = compute_gram_root(row_gram)
    column_root = compute_gram_root(column_gram)
    norm_over_penalty = np.linalg.norm(row_root @ np.linalg.pinv(column_root), 2)
    return compute_duality_gap(state, state.penalty.interaction * norm_over_penalty)
